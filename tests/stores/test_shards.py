"""Each kind of shard gives the weights that were live in the trainer, bit for bit."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ckptflow
from ckptflow.layouts import LAYOUTS
from ckptflow.source.locate import locate
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from tests import models, support
from tests.stores.common import assert_converts_to, case, notes_of
from tests.stores.producers.kinds import SHARDS, TORCH_ALONE

MANY = {"world": 12, "layers": 1}  # ranks 10 and 11 sort before 2, and get nothing of most tensors
HSDP = {"world": 6, "replicas": 2}
ODD = {"tied": True, "frozen": True}
UNKNOWN = {"family": "olmo2", "buffer": True}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *map(case, TORCH_ALONE | SHARDS),
        *(case(kind, **MANY) for kind in ("dcp", "dcp-safetensors", "ranks", "zero2", "zero3")),
        *(case(kind, **HSDP) for kind in ("dcp", "dcp-safetensors", "ranks", "verl-fsdp1")),
        *(case(kind, **ODD) for kind in ("dcp", "dcp-safetensors", "ranks", "verl-sharded")),
        *(case(kind, **ODD) for kind in ("zero1", "zero2", "zero3", "trainer-zero3")),
        case("verl-sharded", **MANY),
        case("dcp", world=4, tp=2),
        case("dcp", world=2, dtype="bfloat16"),
        case("ranks-fsdp1", world=1),
        case("zero3", world=1),
        case("zero2", dtype="float32"),
        case("zero3", zero={"sub_group_size": 9000}),
        case("zero2", zero={"parameter_alignment": True}, hidden=36, heads=2, ffn=35),
        case("zero1", deepspeed={"data_types": {"grad_accum_dtype": "fp32"}}),
    ],
)
def test_to_hugging_face(made, tmp_path, kind, options):
    run = made(kind, **options)
    manifest = assert_converts_to(run.hf, run.ckpt, tmp_path, base=run.base, verify="logits")
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(run.hf))
    assert manifest["assumptions"] == []


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(case(kind, moe=True) for kind in ("dcp", "dcp-safetensors", "ranks", "zero2", "zero3")),
        case("verl-columns", moe=True),
        case("dcp", family="mixtral"),
    ],
)
def test_experts_that_were_fused_in_memory(made, tmp_path, kind, options):
    run = made(kind, **options)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(run.hf))
    model.load_state_dict(models.saved_tensors(run.hf))
    model.save_pretrained(tmp_path / "published")  # which gives each expert its own tensors
    assert_converts_to(tmp_path / "published", run.ckpt, tmp_path, base=run.base)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *map(case, ("dcp", "dcp-safetensors", "ranks", "titan", "verl-columns")),
        case("zero3", **ODD),
        case("zero3", moe=True),
    ],
)
@pytest.mark.parametrize(("target", "split"), [("megatron", {"tp": 2}), ("megatron_dist", {})])
def test_to_megatron(made, tmp_path, kind, options, target, split):
    run = made(kind, **options)
    direct = ckptflow.convert(run.ckpt, tmp_path / "direct", target, base=run.base, **split)
    assert support.fingerprint(direct.path) == support.fingerprint(run.hf)
    back = support.convert(direct.path, tmp_path, "hf")
    assert torch.equal(models.logits(back), models.logits(run.hf))


@pytest.mark.parametrize(
    ("kind", "options"),
    [case(kind, **UNKNOWN) for kind in ("dcp", "dcp-safetensors", "ranks", "zero2", "zero3")],
)
def test_a_model_of_an_unsupported_architecture_keeps_its_names_and_buffers(
    made, tmp_path, kind, options
):
    run = made(kind, **options)
    assert_converts_to(run.hf, run.ckpt, tmp_path, base=run.base)
    assert "model.marker" in models.saved_tensors(tmp_path / "out")
    assert support.config_of(tmp_path / "out")["model_type"] == "olmo2"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(case("dcp", family=name) for name in ("gpt2", "gpt_oss")),
        case("ranks", family="gemma3_text", tied=True),
        case("zero3", family="gpt_oss", frozen=True),
    ],
)
def test_families_whose_tensors_are_transposed_interleaved_or_shifted(
    made, tmp_path, kind, options
):
    run = made(kind, **options)
    back = support.convert(run.ckpt, tmp_path, "hf", base=run.base)
    assert support.fingerprint(back) == support.fingerprint(run.hf)
    assert torch.equal(models.logits(back), models.logits(run.hf))
    outputs = [
        ckptflow.convert(source, tmp_path / source.name, "megatron", base=run.base, tp=2).path
        for source in (run.ckpt, run.hf)
    ]
    assert support.fingerprint(outputs[0]) == support.fingerprint(outputs[1])


@pytest.mark.parametrize(("kind", "options"), map(case, ("dcp", "trainer", "titan", "zero3")))
def test_with_no_config_the_base_is_asked_for(made, tmp_path, kind, options):
    assert "source.base" in support.refusal(made(kind).ckpt, tmp_path)


@pytest.mark.parametrize(("kind", "options"), map(case, ("ranks", "verl", "trainer-zero3")))
def test_the_trainers_own_config_is_enough(made, tmp_path, kind, options):
    assert_converts_to(made(kind).hf, made(kind).ckpt, tmp_path)
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(made(kind).hf))


@pytest.mark.parametrize(("kind", "options"), map(case, ("dcp", "trainer", "verl", "zero2")))
def test_optimizer_state_is_noted_and_does_not_travel(made, tmp_path, kind, options):
    run = made(kind)
    manifest = assert_converts_to(run.hf, run.ckpt, tmp_path, base=run.base)
    assert "Optimizer state was skipped" in notes_of(manifest)
    assert not [name for name in manifest["files"] if "optim" in name or name.endswith(".py")]


@pytest.mark.trainers
@pytest.mark.parametrize("kind", ["trainer-lora", "verl-lora"])
def test_a_store_gives_an_adapters_tensors_under_their_own_names(made, kind):
    located = locate(Source(path=str(made(kind).ckpt)))
    tensors = LAYOUTS[located.layout].store.read(list(map(Place, located.weights)), [])
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B"
    assert tensors[name + (".default.weight" if "verl" in kind else ".weight")].shape == (88, 4)


def test_shards_are_no_target(hf_model, tmp_path):
    assert "megatron_dist" in support.refusal(hf_model(), tmp_path, "zero")
