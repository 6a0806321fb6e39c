"""Megatron-LM 0.21's own parser, builder, loader and saver, started with the printed flags."""

import itertools
import shlex
import shutil

import pytest
import torch

import ckptflow
from ckptflow.layouts.megatron import trained_with
from tests import models, support
from tests.layouts.megatron import judge
from tests.layouts.megatron.cases import Case, assert_same_logits, assert_same_weights, each
from tests.layouts.megatron.judge import Split

pytestmark = [pytest.mark.te, pytest.mark.xdist_group("megatron-lm")]
# What a user adds, and what a machine with no GPU needs.
OWN_FLAGS = """
--micro-batch-size 1 --train-iters 2 --lr 0 --mock-data --eval-interval 10 --eval-iters 0
--no-save-optim --no-save-rng --save-interval 2 --no-one-logger --use-cpu-initialization
--no-gradient-accumulation-fusion --no-rope-fusion --no-masked-softmax-fusion
--distributed-backend gloo --moe-token-dispatcher-type allgather
"""
# Fields of a model's config that are read under the name of an argument.
RENAMED = {
    "seq_len_interpolation_factor",
    "share_embeddings_and_output_weights",
    "transformer_layer_spec",
}
NESTED = {"transformer", "hybrid_stack_spec"}


@pytest.fixture(scope="module")
def run():
    with judge.with_transformer_engine("0.21.0") as in_that_release:
        yield in_that_release


def test_every_argument_is_known(run):
    ((names,),) = run(Split(), [("known_arguments", {})])
    assert len(names) > 1300
    assert set(names) - trained_with.known_arguments() == {*NESTED, *RENAMED}


@pytest.mark.parametrize(
    ("name", "target", "settings", "split"),
    [
        ("llama3_tied", "megatron", {"tp": 2}, Split(tp=2)),
        ("mistral", "megatron_dist", {"iteration": 1}, Split()),
        ("qwen3_moe", "megatron", {"ep": 2, "iteration": 1}, Split(ep=2)),
    ],
)
def test_a_run_loads_ours_and_its_folder_converts_back(
    name, target, settings, split, run, tmp_path
):
    models.decoder(name).save_pretrained(hf := tmp_path / "hf")
    models.save_tokenizer(hf)
    ours = ckptflow.convert(hf, tmp_path / "ours", target, **settings)
    flags = shlex.split(" ".join(ours.manifest["launch_flags"]) + OWN_FLAGS)
    run(split, [("start_and_save", {"flags": [*flags, "--save", str(tmp_path / "run")]})])
    ours.path.rename(tmp_path / "gone")  # the run's folder must be enough
    assert (tmp_path / "run/iter_0000002/run_config.yaml").is_file()
    back = ckptflow.convert(tmp_path / "run", tmp_path / "back", verify="logits")
    models.assert_same_tensors(models.saved_tensors(back.path), models.saved_tensors(hf))
    assert torch.equal(models.logits(back.path), models.logits(hf))
    assert models.load_strictly(back.path).generation_config.eos_token_id == 7
    assert (back.manifest["assumptions"], back.manifest["warnings"]) == ([], [])
    assert "does not know" not in str(back.manifest["notes"])


NEWER = {
    Split(tp=2, ep=2, etp=1): [
        *("deepseek_v3_mtp", "deepseek_v2 dist", "glm4_moe_mtp dist", "glm4_moe_lite"),
        *("qwen2_moe dist", "qwen3_moe_dense", "qwen3_next_mtp dist", "qwen3_5_moe", "gpt_oss"),
    ],
    Split(): [
        *each(["qwen3_5_mtp", "gpt2", "llama_yarn", "qwen2_windows"], ""),
        *each(["gpt_neox", "phi3", "llama_biases", "ministral"], "dist"),
    ],
    Split(pp=2, vpp=2, pipeline="Et|tt|t|mL"): ["deepseek_v3_mtp"],
}
# torch_dist leaves these to the user.
SIZES_OF_DIST = """
--tensor-model-parallel-size 2 --sequence-parallel
--expert-model-parallel-size 2 --expert-tensor-parallel-size 1
"""
# The judge's own choices, which say nothing of the model.
NOT_OF_THE_MODEL = {"moe_router_load_balancing_type", "moe_token_dispatcher_type"}


def wrong_settings(built, spec):
    """Where the config that the flags gave differs from the one that test_families.py proves."""
    wanted = spec["config"] | spec["model"]
    wanted["seq_length"] = wanted.pop("max_sequence_length")
    if "num_moe_experts" in wanted and "moe_layer_freq" not in wanted:
        del wanted["ffn_hidden_size"]  # no layer is dense
    if "experimental_attention_variant" in wanted:
        wanted["experimental_attention_variant"] = "gdn"  # as this release renames it
    wanted = {k: list(v) if type(v) is tuple else v for k, v in wanted.items()}
    return {
        key: (built.get(key), value)
        for key, value in wanted.items()
        if key not in NOT_OF_THE_MODEL and built.get(key) != value
    }


def with_tokenizer(hf, folder):
    return models.save_tokenizer(shutil.copytree(hf, folder), pad_token="w0")


def assert_comes_back_alone(folder, hf, mtp):
    back = ckptflow.convert(folder, folder.with_name(f"{folder.name} back"))
    assert_same_logits(back.path, hf, mtp)
    assert (back.manifest["assumptions"], back.manifest["warnings"]) == ([], [])
    assert "does not know" not in str(back.manifest["notes"])
    return back.path


@pytest.mark.parametrize("split", NEWER, ids=str)
def test_the_flags_build_each_newer_family(split, run, hf_model, tmp_path, subtests):
    cases, jobs = list(map(Case, NEWER[split])), []
    for case in cases:
        home = tmp_path / case.text.replace(" ", "_")
        hf = with_tokenizer(hf_model(case.name), home / "hf")
        named = {"mtp_name": "mtp_model_layer"} if case.mtp and not case.says("dist") else {}
        ours = case.convert(hf, home / "ours", split, **named)
        sizes = SIZES_OF_DIST if case.says("dist") and split.tp > 1 else ""
        flags = shlex.split(" ".join(ours.manifest["launch_flags"]) + OWN_FLAGS + sizes)
        jobs.append(("start_and_save", {"flags": [*flags, "--save", str(home / "run")]}))
    for case, (built, *_) in zip(cases, run(split, jobs), strict=True):
        with subtests.test(case.text):
            home = tmp_path / case.text.replace(" ", "_")
            assert not wrong_settings(built, judge.describe(home / "hf", case.mtp))
            shutil.rmtree(home / "ours")  # the run's folder must be enough
            assert_comes_back_alone(home / "run", home / "hf", case.mtp)


def test_yarn_is_asked_for_where_only_run_config_is_left(run, tmp_path):
    """As Megatron-Bridge saves. That file has no field for YaRN on ordinary attention."""
    hf = models.save_tokenizer(models.save("llama_yarn", tmp_path / "hf", vocab_size=128), 128)
    ours = ckptflow.convert(hf, tmp_path / "ours", "megatron")
    flags = shlex.split(" ".join(ours.manifest["launch_flags"]) + OWN_FLAGS)
    run(Split(), [("start_and_save", {"flags": [*flags, "--save", str(tmp_path / "run")]})])
    torch.save({"iteration": 2}, tmp_path / "run/iter_0000002/common.pt")  # with no args
    assert "rope_original_context" in support.refusal(tmp_path / "run", tmp_path)
    assert_same_logits(ckptflow.convert(tmp_path / "run", tmp_path / "back", base=hf).path, hf)


# The tiny Qwen3.5 and Qwen3-Next, as one would start them in pretrain_hybrid.py.
HYBRID = """
--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec
--hidden-size 96 --ffn-hidden-size 168 --num-attention-heads 12 --group-query-attention
--num-query-groups 2 --kv-channels 20 --seq-length 512 --max-position-embeddings 512
--position-embedding-type rope --rotary-base 50000 --rotary-percent 0.5 --normalization RMSNorm
--norm-epsilon 3e-4 --apply-layernorm-1p --swiglu --disable-bias-linear --qk-layernorm
--attention-output-gate --linear-conv-kernel-dim 3 --linear-num-key-heads 4
--linear-key-head-dim 6 --linear-num-value-heads 8 --linear-value-head-dim 14
--tensor-model-parallel-size 2 --sequence-parallel --tokenizer-type HuggingFaceTokenizer
"""
HYBRID_EXPERTS = """
--num-experts 6 --moe-router-topk 3 --moe-ffn-hidden-size 36 --moe-shared-expert-gate
--moe-shared-expert-intermediate-size 52 --untie-embeddings-and-output-weights
"""
HYBRIDS = {
    "qwen3_5_moe": "--hybrid-layer-pattern GE*EGE*E" + HYBRID_EXPERTS,
    "qwen3_next_mtp": "--hybrid-layer-pattern GE*EGE*E/*E --mtp-num-layers 1" + HYBRID_EXPERTS,
    "qwen3_5_mtp": "--hybrid-layer-pattern G-*-G-*-/*- --mtp-num-layers 1",
}


def test_a_hybrid_models_checkpoints_convert_back(run, hf_model, tmp_path, subtests):
    jobs, forms = [], ("torch", "torch_dist")
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer")
    for name, own in HYBRIDS.items():
        home, named = tmp_path / name, {"mtp_name": "mtp_model_layer"}
        ours = Case(name).convert(hf_model(name), home / "ours", Split(tp=2), **named)
        for form in forms:
            flags = [*shlex.split(own + HYBRID + OWN_FLAGS), "--tokenizer-model", str(tokenizer)]
            flags += ["--ckpt-format", form, "--save", str(home / form)]
            jobs.append(("save_hybrid", {"flags": flags, "source": ours.path}))
    run(Split(tp=2), jobs)
    for name, form in itertools.product(HYBRIDS, forms):
        with subtests.test(f"{name} {form}"):
            hf, saved = hf_model(name), tmp_path / name / form
            assert_comes_back_alone(saved, hf, Case(name).mtp)
            assert_same_weights(ckptflow.convert(saved, f"{saved} on base", base=hf).path, hf)

    config = tmp_path / "qwen3_5_mtp/torch_dist/iter_0000002/run_config.yaml"
    stock = "megatron.core.ssm.gated_delta_net.gdn.GatedDeltaNet"
    config.write_text(config.read_text().replace(stock, "own.DeltaNet"))
    assert "builds the model with own.DeltaNet" in support.refusal(config.parents[1], tmp_path)
