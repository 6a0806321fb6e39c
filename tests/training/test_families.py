"""Each family starts in Megatron-LM's training loop with the printed flags, and comes back."""

import pytest

import ckptflow
from tests import model_configs, models, support
from tests.layouts.megatron.cases import Case
from tests.layouts.megatron.processes import Split
from tests.training.reference import largest_difference, tiny_model

pytestmark = pytest.mark.training
TOLERANCE = 2e-4  # on each token's loss, which is about 6
ONE, TP, PP, EP = Split(), Split(tp=2), Split(pp=2), Split(ep=2)
# Each model's split as rank files, and the one that its torch_dist is loaded at.
SPLITS = {
    "llama": (Split(tp=2, pp=2), ONE),
    "llama_mha": (ONE, ONE),
    "llama3_tied": (PP, TP),
    "mistral": (ONE, ONE),
    "qwen2": (ONE, PP),
    "qwen3": (TP, ONE),
    "mixtral": (EP, TP),
    "qwen3_moe": (Split(tp=2, ep=2, etp=1), EP),
    "deepseek_v3": (TP, ONE),
    "deepseek_v3_mtp": (PP, EP),
    "deepseek_v2": (ONE, ONE),
    "glm4_moe": (ONE, ONE),
    "glm4_moe_mtp": (EP, ONE),
    "glm4_moe_lite": (ONE, TP),
    "qwen2_moe": (ONE, ONE),
    "qwen2_moe_sparse": (ONE, ONE),
    "qwen3_moe_dense": (ONE, PP),
    "qwen3_next": (TP, ONE),
    "qwen3_next_mtp": (ONE, ONE),
    "qwen3_5": (ONE, TP),
    "qwen3_5_moe": (ONE, ONE),
    "qwen3_5_mtp": (ONE, ONE),
    "qwen3_5_vision": (ONE, ONE),
    "gpt_oss": (Split(tp=2, ep=2, etp=1), ONE),
    "gpt2": (TP, ONE),
    "gpt_neox": (ONE, ONE),
    "phi3": (ONE, ONE),
    "llama_yarn": (ONE, ONE),
    "llama_biases": (ONE, TP),
    "qwen2_windows": (PP, ONE),
    "ministral": (ONE, ONE),
    "hy_v3": (TP, EP),
    "hy_v3_mtp": (ONE, ONE),
    "mimo_mtp": (TP, ONE),
    "bailing": (EP, TP),
    "bailing_mtp": (ONE, ONE),
    "sarvam_moe": (TP, EP),
    "deepseek_v32": (TP, EP),
    "glm5": (EP, TP),
    "glm5_shared": (PP, ONE),
    "glm5_mtp": (ONE, ONE),
    "nemotron_h": (TP, PP),
    "nemotron_3": (PP, EP),
    "nemotron_3_mtp": (EP, TP),
    "smollm3": (TP, PP),
    "seed_oss": (TP, ONE),
    "glm": (ONE, TP),
    "deepseek_v4": (EP, PP),
    "deepseek_v4_mtp": (PP, EP),
}
# No flags express these, so the conversion must say what they need.
WARNED = {
    "kimi_k2": "beta_fast=1",
    "moonlight": "adds a norm to linear_q_proj",
    "sarvam_mla": "adds a norm to linear_q_proj",
    "minimax_m2": "QK norms over all heads",
    "olmoe": "QK norms over all heads",
    "gemma3": "Megatron-Bridge's Gemma 3",
    "gemma3_vision": "Megatron-Bridge's Gemma 3",
    **dict.fromkeys(("gemma4", "gemma4_e2b", "gemma4_moe"), "no flags for Gemma 4"),
    "llama_reward": "output_layer's place",
    "qwen2_value": "output_layer's place",
}
CASES = [
    *((name, split) for name, (split, _) in SPLITS.items()),
    *(
        (f"{name} dist", split)
        for name, (_, split) in SPLITS.items()
        if split != ONE or support.is_drawn(name)
    ),
    ("llama local", TP),
    ("mistral local dist", ONE),
    ("qwen3_moe local", EP),
    ("mixtral local dist", ONE),
    ("gpt2 local", ONE),
]


def sizes_for_torch_dist(split):
    """A torch_dist loads at any split, so the user names it."""
    sizes = {"tensor": split.tp, "pipeline": split.pp, "expert": split.ep}
    return [f"--{kind}-model-parallel-size {size}" for kind, size in sizes.items()]


def assert_trains_and_comes_back(hf, output, train, tmp_path, split=ONE, *flags):
    run = train(output, tmp_path / "run", split, *flags)
    assert run.passes == 3
    assert largest_difference(hf, run.first) < TOLERANCE
    assert largest_difference(hf, run.last) > 0.1, "The steps changed nothing."
    # No argument tells MiMo from a Qwen2, whose files have no place for MTP.
    told = {"model_type": "mimo"} if support.config_of(hf)["model_type"] == "mimo" else {}
    back = ckptflow.convert(tmp_path / "run", tmp_path / "back", model=told)
    assert largest_difference(back.path, run.last) < TOLERANCE
    assert (back.manifest["assumptions"], back.manifest["warnings"]) == ([], [])


def test_no_family_is_left_out():
    assert SPLITS.keys() | WARNED.keys() == model_configs.ALL.keys()


@pytest.mark.parametrize(("text", "split"), CASES, ids=str)
def test_a_family_trains_from_the_printed_flags(text, split, train, tmp_path):
    case = Case(text)
    hf = tiny_model(case.name, tmp_path / "hf")
    named = {"mtp_name": "mtp_model_layer"} if case.mtp and not case.says("dist") else {}
    output = case.convert(hf, tmp_path / "ours", split, **named)
    flags = sizes_for_torch_dist(split) if case.says("dist") else []
    assert_trains_and_comes_back(hf, output, train, tmp_path, split, *flags)


@pytest.mark.parametrize(
    ("name", "target"), [("deepseek_v2", "megatron"), ("deepseek_v3", "megatron_dist")]
)
def test_latent_attention_without_experts(name, target, train, tmp_path):
    layers = model_configs.SIZES["num_hidden_layers"]
    hf = tiny_model(name, tmp_path / "hf", first_k_dense_replace=layers)
    warned = ckptflow.convert(hf, tmp_path / "warned", target)
    assert "every layer is dense" in " ".join(warned.manifest["warnings"])
    support.edit_json(hf / "config.json", n_routed_experts=0)  # as the warning says
    output = ckptflow.convert(hf, tmp_path / "ours", target)
    assert output.manifest["warnings"] == []
    assert_trains_and_comes_back(hf, output, train, tmp_path)
    assert not [key for key in models.saved_tensors(tmp_path / "back") if "expert" in key]
    again = ckptflow.convert(tmp_path / "back", tmp_path / "again", target)
    assert again.manifest["verification"]["verdict"] == "verified"


def rotate_the_indexers_halves(output):
    output.manifest["launch_flags"].remove("--dsa-indexer-rope-interleaved")


def exchange_b_and_c(output):
    def edit(state):
        for key, weight in state["model"].items():
            if key.endswith("mixer.in_proj.weight"):
                b_and_c = weight[-88:-8]
                b_and_c.copy_(b_and_c.roll(40, 0))

    support.edit_ranks(output.path, edit)


def exchange_the_latent_projections(output):
    def edit(state):
        into, out_of = (
            state["model"][f"decoder.layers.1.mlp.fc{n}_latent_proj.weight"] for n in (1, 2)
        )
        into.copy_(out_of.T)

    support.edit_ranks(output.path, edit)


def rotate_in_every_layer(output):
    output.manifest["launch_flags"].remove("--no-rope-freq '[0,1,1,0]'")


def rotate_halves(output):
    support.edit_ranks(
        output.path, lambda state: setattr(state["args"], "rotary_interleaved", False)
    )


def _flip(output, suffix):
    def edit(state):
        for key, weight in state["model"].items():
            if key.endswith(suffix):
                weight.copy_(weight.flip(0))

    support.edit_ranks(output.path, edit)


def reverse_the_compressors_positions(output):
    _flip(output, "core_attention.compressor.ape")


def reverse_the_hash_table(output):
    _flip(output, "tid2eid")


def reverse_the_hyper_connections_biases(output):
    _flip(output, "hyper_connection.bias")


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("glm5", rotate_the_indexers_halves),
        ("nemotron_h", exchange_b_and_c),
        ("nemotron_3_mtp", exchange_the_latent_projections),
        ("smollm3", rotate_in_every_layer),
        ("glm", rotate_halves),
        ("deepseek_v4", reverse_the_compressors_positions),
        ("deepseek_v4", reverse_the_hash_table),
        ("deepseek_v4", reverse_the_hyper_connections_biases),
    ],
)
def test_a_mistake_in_a_newer_block_changes_the_loss(name, mistake, train, tmp_path):
    hf = tiny_model(name, tmp_path / "hf")
    mistake(output := ckptflow.convert(hf, tmp_path / "ours", "megatron"))
    assert largest_difference(hf, train(output, tmp_path / "run").first) > 100 * TOLERANCE


@pytest.mark.parametrize("way", ["", "dist"])
@pytest.mark.parametrize("name", WARNED)
def test_what_no_flag_expresses_is_warned_of(name, way, hf_model, tmp_path):
    output = Case(f"{name} {way}").convert(hf_model(name), tmp_path / "ours", ONE)
    assert WARNED[name] in " ".join(output.manifest["warnings"])


@pytest.mark.parametrize("target", ["megatron", "megatron_dist"])
def test_an_iteration_skips_no_step(target, train, tmp_path):
    hf = tiny_model("llama", tmp_path / "hf")
    output = ckptflow.convert(hf, tmp_path / "ours", target, iteration=1)
    assert_trains_and_comes_back(hf, output, train, tmp_path)


@pytest.mark.parametrize(
    ("target", "scaling"),
    [
        ("megatron", {"rope_type": "linear", "factor": 4.0}),
        ("megatron_dist", model_configs.LLAMA3_ROPE | {"factor": 32.0}),
    ],
)
def test_this_release_applies_a_rope_factor(target, scaling, train, tmp_path):
    hf = tiny_model("llama3_tied", tmp_path / "hf", rope_scaling=scaling)
    output = ckptflow.convert(hf, tmp_path / "ours", target)
    assert_trains_and_comes_back(hf, output, train, tmp_path)


def test_a_run_that_clamped_before_the_bias_is_warned_of(train, tmp_path):
    hf = tiny_model("gpt_oss", tmp_path / "hf")
    output = ckptflow.convert(hf, tmp_path / "ours", "megatron")
    output.manifest["launch_flags"].remove("--no-bias-gelu-fusion")
    run = train(output, tmp_path / "run")
    back = ckptflow.convert(tmp_path / "run", tmp_path / "back")
    assert largest_difference(back.path, run.last) > 0.1
    assert "Train with --no-bias-gelu-fusion" in " ".join(back.manifest["warnings"])


def test_local_layers_cannot_train_split_experts_as_warned(train, tmp_path):
    hf = tiny_model("mixtral", tmp_path / "hf")
    output = ckptflow.convert(hf, tmp_path / "ours", "megatron", tp=2, norms="local")
    assert "cannot train experts at a TP above 1" in " ".join(output.manifest["warnings"])
    with pytest.raises(RuntimeError, match="sequence parallel not supported by torch"):
        train(output, tmp_path / "run", TP, "--sequence-parallel")
