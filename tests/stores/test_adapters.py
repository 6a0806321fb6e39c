"""Adapters that peft saved, against its own merge and the model that it trained."""

import shutil

import pytest
import torch
from huggingface_hub import snapshot_download

import ckptflow
from ckptflow.report import words
from tests import models, support
from tests.layouts.megatron import judge
from tests.layouts.megatron.judge import TOKENS, Split
from tests.stores.common import case, copied, only
from tests.stores.producers.kinds import ADAPTERS

pytestmark = pytest.mark.trainers
EMBEDDING = {"target_modules": ["embed_tokens", "q_proj"]}
ONE_STACK = {"target_parameters": ["mlp.experts.down_proj"]}
BY_PARAMETER = {"alpha_pattern": {"experts.gate_up_proj": 3}, "rank_pattern": {"down_proj": 5}}


def assert_within_rounding(found, expected):
    """A last place of the largest weight, since a weight and its update may cancel."""
    found, expected = (ckptflow.open_checkpoint(folder) for folder in (found, expected))
    assert found.shapes == expected.shapes
    for name in expected.shapes:
        ours, theirs = found.tensor(name), expected.tensor(name)
        assert ours.dtype == theirs.dtype, name
        last_place = torch.finfo(ours.dtype).eps * theirs.abs().max().item()
        places = 4 if ours.dtype == torch.float32 else 1
        torch.testing.assert_close(ours, theirs, atol=places * last_place, rtol=0, msg=name)
        if ours.dtype != torch.float32:
            assert (ours != theirs).float().mean() < 0.002, name


def assert_same_logits(found, expected, tolerance):
    torch.testing.assert_close(
        models.logits(found), models.logits(expected), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *map(case, ADAPTERS),
        *(case(kind, dtype="float32") for kind in ("lora", "lora-dora", "lora-experts")),
        case("lora", dtype="float16", family="gemma3_text", config={"head_dim": 16}),
        case("lora", family="qwen2", lora={"lora_bias": True, "target_modules": ["q_proj"]}),
        case("lora-dora", lora=EMBEDDING, dtype="float32"),  # peft rounds its norm to the dtype
        case("lora-gpt2", lora={"use_dora": True}),
        case("lora-experts", lora=ONE_STACK),
        case("lora-experts", lora=BY_PARAMETER),
        case("lora-experts", family="mixtral"),
        case("lora-experts", family="gpt_oss", ffn=64),
        *(case(kind, tied=True) for kind in ("lora", "lora-resized", "lora-tokens", "lora-saved")),
        case("lora-saved", tied=True, lora={"ensure_weight_tying": True}),
    ],
)
def test_a_merge_is_pefts(made, tmp_path, kind, options):
    run = made(kind, **options)
    out = ckptflow.convert(run.ckpt, tmp_path / "out", base=run.base, verify="logits")
    assert_within_rounding(out.path, run.hf)
    assert_same_logits(out.path, run.hf, 1e-4 if options.get("dtype") == "float32" else 1e-2)
    assert out.manifest["computed"]["base"] == str(run.base)
    assert f"the adapter merged into {run.base}" in words.verdict(support.read_manifest(out.path))


@pytest.mark.parametrize(
    ("kind", "options"),
    [case("trainer-lora"), case("verl-lora"), case("verl-lora", tied=True, world=2)],
)
def test_adapters_inside_shards(made, tmp_path, kind, options):
    run = made(kind, **options)
    source, base = copied(run, tmp_path), {}
    if kind == "trainer-lora":
        base = {"base": run.base}
        assert "nothing records its alpha" in support.refusal(source, tmp_path, **base)
        (source / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 12}')
        assert "source.base" in support.refusal(source, tmp_path)
    out = ckptflow.convert(source, tmp_path / "out", "megatron", tp=2, **base).path
    assert_within_rounding(out, run.hf)
    assert_same_logits(support.convert(out, tmp_path, "hf"), run.hf, 1e-4)


def test_a_tied_pair_that_was_adapted_apart_is_untied(made, tmp_path):
    """peft's own merge adds both updates to the one matrix, so the untied model is the judge."""
    tied, untied = (made("lora-embedding", tied=flag, dtype="float32") for flag in (True, False))
    base = shutil.copytree(tied.base, tmp_path / "base")
    embedding = models.saved_tensors(base)["model.embed_tokens.weight"]
    out = ckptflow.convert(tied.ckpt, tmp_path / "out", base=base)
    assert support.config_of(out.path)["tie_word_embeddings"] is False
    assert "untied" in str(out.manifest["notes"])
    factors, merged = models.saved_tensors(tied.ckpt), models.saved_tensors(out.path)
    head, embed = "base_model.model.lm_head.lora_", "base_model.model.model.embed_tokens.lora_"
    updates = {
        "lm_head.weight": factors[head + "B.weight"] @ factors[head + "A.weight"],
        "model.embed_tokens.weight": (
            factors[embed + "embedding_B"] @ factors[embed + "embedding_A"]
        ).T,
    }
    for key, update in updates.items():
        torch.testing.assert_close(merged[key], embedding + 12 / 8 * update)
    assert merged.keys() == models.saved_tensors(untied.hf).keys()


def test_experts_that_the_base_stacks(made, tmp_path):
    run = made("lora-experts")
    base = tmp_path / "base"
    models.load_strictly(run.base).bfloat16().save_pretrained(base, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in models.saved_tensors(base)
    merged = [
        ckptflow.convert(run.ckpt, tmp_path / str(n), base=b).path
        for n, b in enumerate((base, run.base))
    ]
    assert ckptflow.diff(*merged).same


def test_the_base_is_the_one_that_the_adapter_names(made, tmp_path):
    run = made("lora")
    source = copied(run, tmp_path)
    support.edit_json(only(source, "adapter_config.json"), base_model_name_or_path=str(run.base))
    assert_within_rounding(ckptflow.convert(source, tmp_path / "out").path, run.hf)


def test_smollm2_is_merged_straight_into_megatron(made, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    run = made("lora", base=snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    source = copied(run, tmp_path)
    support.edit_json(source / "adapter_config.json", base_model_name_or_path=name)
    out = ckptflow.convert(source, tmp_path / "out", "megatron", tp=3)
    assert out.manifest["computed"]["base"].startswith(f"hf://{name}@")
    assert (out.path / "tokenizer.json").exists()
    assert_within_rounding(out.path, run.hf)
    (outputs,) = judge.run(Split(tp=3), [judge.logits_job(run.hf, out.path)])
    ours = support.convert(source, tmp_path, "hf")
    distances = [
        judge.distance(outputs, models.logits(hf, TOKENS)) for hf in (ours, run.hf, run.base)
    ]
    print(distances)
    assert distances[0] < 1e-4
    assert distances[1] < 1e-2 < 0.1 < distances[2]
    shutil.rmtree(tmp_path)
