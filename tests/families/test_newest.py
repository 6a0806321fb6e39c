"""What is particular to the newest families: their other names, and what is refused."""

import shutil

import pytest
import torch

import ckptflow
from ckptflow.checks.logits import check_logits
from tests import model_configs, models, support
from tests.support import refusal


def changed(source, tmp_path, drop=(), **keys):
    folder = shutil.copytree(source, tmp_path / "changed")
    support.edit_json(folder / "config.json", drop, **keys)
    return folder


@pytest.mark.parametrize(
    "name", ["hy_v3", "sarvam_moe", "sarvam_mla", "glm5", "nemotron_3", "minimax_m2"]
)
def test_transformers_names_in_memory_are_the_same_model(name, hf_model, tmp_path):
    models.decoder(name).save_pretrained(tmp_path / "in", save_original_format=False)
    assert (
        models.saved_tensors(tmp_path / "in").keys() != models.saved_tensors(hf_model(name)).keys()
    )
    back = support.convert(tmp_path / "in", tmp_path, "megatron_dist", "hf")
    assert torch.equal(models.logits(back), models.logits(hf_model(name)))


def test_sarvams_published_config_is_the_same_model(hf_model, tmp_path):
    scaling = {
        key: value for key, value in model_configs.DEEPSEEK_YARN.items() if key != "rope_type"
    }
    source = changed(
        hf_model("sarvam_mla"),
        tmp_path,
        ["n_routed_experts", "n_shared_experts", "rope_parameters"],
        architectures=["SarvamMLAForCausalLM"],
        num_experts=12,
        num_shared_experts=2,
        head_dim=36,
        rope_theta=50000.0,
        rope_scaling=scaling | {"type": "deepseek_yarn"},
    )
    back = support.convert(source, tmp_path, "megatron_dist", "hf")
    assert support.config_of(back)["rope_scaling"]["type"] == "deepseek_yarn"
    assert torch.equal(models.logits(back), models.logits(hf_model("sarvam_mla")))


def test_nemotrons_published_config_is_the_same_model(hf_model, tmp_path):
    keys = {"hybrid_override_pattern": "M-*M", "time_step_limit": [0.0, float("inf")]}
    source = changed(hf_model("nemotron_h"), tmp_path, ["layers_block_type"], **keys)
    assert ckptflow.diff(support.convert(source, tmp_path, "megatron"), hf_model("nemotron_h")).same


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("sarvam_moe", {"num_experts": 6}, "contradicts num_experts"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("minimax_m2", {"rotary_dim": 4, "partial_rotary_factor": 0.75}, "rotary_dim=4"),
        ("hy_v3", {"route_norm": False}, "route_norm"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ("glm5", {"layer_types": ["full_attention"] * 4}, "indexed_attention"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon=1e-06"),
        ("nemotron_h", {"mlp_hidden_act": "relu"}, "mlp_hidden_act"),
    ],
)
def test_a_value_that_cannot_be_carried_is_named(name, keys, named, hf_model, tmp_path):
    source = changed(hf_model(name), tmp_path, **keys)
    assert named in refusal(source, tmp_path, "megatron_dist")
    out = support.convert(source, tmp_path, "hf")
    assert models.saved_tensors(out).keys() == models.saved_tensors(source).keys()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("glm5", {"indexer_rope_interleave": False}),
        ("hy_v3", {"route_norm": False}),
        ("minimax_m2", {"scoring_func": "softmax"}),
        ("nemotron_3", {"time_step_limit": [0.0, 0.1], "mlp_hidden_act": "relu"}),
        ("olmoe", {"clip_qkv": 8.0}),
    ],
)
def test_a_model_that_keeps_its_own_keys_still_needs_every_tensor(name, keys, hf_model, tmp_path):
    source = changed(hf_model(name), tmp_path, **keys)
    key = min(key for key in models.saved_tensors(source) if ".layers.1." in key)
    support.edit_weights(source / support.WEIGHTS, lambda tensors: tensors.pop(key))
    assert f"{key} is missing" in refusal(source, tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "settings", "named"),
    [
        ("glm5", {"index_topk_pattern": "FSFF"}, {}, "uneven intervals"),
        ("glm5_shared", {}, {"pp": 4}, "Layers that can start one: 0, 2."),
        ("nemotron_h", {"conv_kernel": 3}, {}, "conv_kernel=3"),
        ("nemotron_h", {"n_groups": 1}, {"tp": 2}, "groups of Mamba"),
        ("nemotron_3_mtp", {}, {"pp": 2, "pipeline": "Et*4|mL"}, "with the last layer"),
    ],
)
def test_what_megatron_cannot_build_is_refused(name, changes, settings, named, tmp_path):
    source = models.save(name, tmp_path / "in", **changes)
    assert named in refusal(source, tmp_path, "megatron", **settings)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm5", "dsa_indexer_scoring_relu", False),
        ("glm5", "dsa_indexer_k_norm_epsilon", 1e-5),
        ("glm5", "dsa_indexer_rope_interleaved", ...),
        ("nemotron_h", "position_embedding_type", "rope"),
        ("nemotron_h", "layernorm_epsilon", 1e-6),
        ("nemotron_3_mtp", "moe_use_norm_before_up_proj", True),
    ],
)
def test_a_run_that_transformers_would_compute_otherwise_is_refused(
    name, key, value, hf_model, tmp_path
):
    def edit(state):
        setattr(state["args"], key, value)
        if value is ...:
            delattr(state["args"], key)

    run = support.as_foreign(support.convert(hf_model(name), tmp_path, "megatron"))
    support.edit_ranks(run, edit)
    message = refusal(run, tmp_path)
    assert key in message or "no supported family" in message


@pytest.mark.parametrize("name", ["qwen3", "olmoe"])
def test_one_head_on_each_rank_keeps_its_kind_of_qk_norm(name, tmp_path):
    source = models.save(name, tmp_path / "in", num_attention_heads=4, num_key_value_heads=4)
    ranks = ckptflow.convert(source, tmp_path / "ranks", "megatron", tp=4, verify="logits").path
    assert ckptflow.diff(ranks, source).same
    if name == "olmoe":  # nothing else shows it, and the ranks' norms differ
        assert "layernorm" in refusal(support.as_foreign(ranks), tmp_path)


def test_nothing_but_a_record_tells_glm_5_from_deepseek(hf_model, tmp_path):
    source = hf_model("glm5")
    run = support.as_foreign(support.convert(source, tmp_path, "megatron"))
    support.edit_ranks(run, lambda state: state.pop("args"))
    told = ckptflow.open_checkpoint(source).architecture
    told = {key: told[key] for key in told.keys() - {"model_type", "index_rope_interleaved"}}
    assert "index_rope_interleaved" in refusal(run, tmp_path, model=told)


@pytest.mark.parametrize("name", ["linear_wq_b", "linear_wk", "linear_weights_proj"])
def test_logits_see_an_indexer_that_a_short_input_does_not_use(name, tmp_path):
    def reverse_rows(state):
        weight = state["model"][
            f"decoder.layers.2.self_attention.core_attention.indexer.{name}.weight"
        ]
        weight.copy_(weight.flip(0))

    source = models.save("glm5", tmp_path / "in", index_topk=2048)
    output = support.as_foreign(support.convert(source, tmp_path, "megatron"))
    support.edit_ranks(output, reverse_rows)
    with pytest.raises(ckptflow.CkptflowError, match="layer 2's indexer"):
        check_logits(support.read(source)[0], support.read(output)[0], "keep")


@pytest.mark.parametrize(
    ("key", "value", "config"),
    [
        ("no_rope_freq", 2, {"model_type": "smollm3", "no_rope_layers": [1, 0, 1, 0]}),
        ("no_rope_freq", [1, 0, 0, 0], {"model_type": "smollm3", "no_rope_layers": [0, 1, 1, 1]}),
        ("rotary_interleaved", True, {"model_type": "glm", "partial_rotary_factor": 1.0}),
    ],
)
def test_a_llama_run_with_another_rope_is_another_family(key, value, config, hf_model, tmp_path):
    run = support.as_foreign(support.convert(hf_model("llama"), tmp_path, "megatron"))
    support.edit_ranks(run, lambda state: setattr(state["args"], key, value))
    assert "not of model_type llama" in refusal(run, tmp_path, base=hf_model("llama"))
    back = ckptflow.convert(run, tmp_path / "back", verify="logits").path
    assert support.config_of(back).items() >= config.items()
    models.load_strictly(back)
