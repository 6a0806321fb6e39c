"""Each format's bytes are a real encoder's, and a real loader reads them."""

import math
import shutil

import pytest
import torch

import ckptflow
from tests import models, support
from tests.quantization import common, judge

pytestmark = pytest.mark.trainers
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(scope="module")
def bridge():
    return judge.load_bridge_encoders()


def as_fp8(bridge, tensors, scale_dtype=torch.float32):
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        like = torch.empty([math.ceil(n / 128) for n in tensors[key].shape], dtype=scale_dtype)
        encoded = bridge.quantize_fp8_e4m3fn_like_scale(tensors[key], like)
        tensors[key], tensors[f"{key}_scale_inv"] = encoded
    return tensors


def as_int4(bridge, tensors, marker):
    for key in [key for key in tensors if key.endswith("_proj.weight") and marker in key]:
        encoded = bridge.quantize_to_int4(tensors.pop(key))
        tensors |= dict(
            zip((f"{key}_packed", f"{key}_scale", f"{key}_shape"), encoded, strict=True)
        )
    return tensors


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fp8_is_bridges(bridge, tmp_path, dtype):
    source = common.save("qwen3_moe", tmp_path / "in", dtype, **common.EXPERTS)
    out = common.from_megatron(source, tmp_path, split={"tp": 2, "ep": 2}, quantize="fp8")
    expected = as_fp8(bridge, models.saved_tensors(source))
    assert any((scales == 1).any() for key, scales in expected.items() if "scale" in key)
    models.assert_same_tensors(models.saved_tensors(out), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "marker"), [("qwen3_moe", ".experts."), ("llama", "")])
def test_int4_is_bridges(bridge, tmp_path, name, marker, dtype):
    source = common.save(name, tmp_path / "in", dtype, **common.EXPERTS)
    out = common.from_megatron(source, tmp_path, quantize="int4")
    expected = as_int4(bridge, models.saved_tensors(source), marker)
    models.assert_same_tensors(models.saved_tensors(out), expected)


def test_mxfp4_is_torchaos(tmp_path):
    sources = [common.save("gpt_oss", tmp_path / str(dtype), dtype) for dtype in DTYPES[::2]]
    for source, encoded in zip(sources, judge.run(judge.encode_mxfp4, *sources), strict=True):
        out = common.from_megatron(source, tmp_path / f"{source.name}-out", quantize="mxfp4")
        plain = models.saved_tensors(source)
        plain = {key: plain[key] for key in plain if f"{key}_blocks" not in encoded}
        assert len(encoded) == 8
        models.assert_same_tensors(models.saved_tensors(out), plain | encoded)


def release(source, folder, encode, settings):
    shutil.copytree(source, folder)
    support.edit_weights(folder / support.WEIGHTS, encode)
    support.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def test_an_int4_release_returns_from_megatron_byte_for_byte(bridge, tmp_path):
    source = common.save(
        "deepseek_v3",
        tmp_path / "in",
        num_hidden_layers=3,
        num_key_value_heads=8,
        head_dim=8,
        **common.EXPERTS,
    )
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    settings = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj"],
    }

    def encode(tensors):
        for tensor in tensors.values():  # a group below the smallest scale would not return
            tensor[tensor.abs() < 1e-15] = 0
        as_int4(bridge, tensors, ".experts.")

    base = release(source, tmp_path / "base", encode, settings)
    split = {"tp": 2, "ep": 2, "dequantize": True}
    out = common.from_megatron(base, tmp_path, split=split, base=base, quantize="base")
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(base))
    assert support.config_of(out)["quantization_config"] == settings


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.float32], ids=str)
def test_a_base_with_ue8m0_scales(bridge, tmp_path, scale_dtype):
    def encode(tensors):
        for key in as_fp8(bridge, tensors, torch.float8_e8m0fnu):
            if key.endswith("scale_inv"):
                tensors[key] = tensors[key].to(scale_dtype)

    source = common.save("qwen3", tmp_path / "in")
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    base = release(source, tmp_path / "base", encode, settings)
    out = common.from_megatron(source, tmp_path, base=base, quantize="base")
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(base))
    assert "max / 448 rounded up to a power of two" in common.verdict(out)


def test_transformers_loads_each_format(tmp_path):
    # transformers decodes FP8 only in whole blocks.
    whole = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 256, "num_hidden_layers": 2}
    whole |= {"num_attention_heads": 8}
    cases = [("qwen3", "fp8"), ("qwen3_moe", "fp8"), ("llama", "int4"), ("qwen3_moe", "int4")]
    sources, outputs = [], []
    for name, choice in [*cases, ("gpt_oss", "mxfp4")]:
        home = tmp_path / f"{name}-{choice}"
        sources.append(models.save(name, home / "in", moe_intermediate_size=128, **whole))
        outputs.append(common.from_megatron(sources[-1], home, quantize=choice, dtype="bf16"))
    loaded = judge.run(judge.load_in_transformers, *outputs)
    for source, out, result in zip(sources, outputs, loaded, strict=True):
        decoded = ckptflow.convert(out, out.with_name("decoded"), dequantize=True).path
        original = models.logits(source)
        print(out.parent.name, (result["logits"] - original).norm() / original.norm())
        torch.testing.assert_close(result["logits"], models.logits(decoded), atol=1e-4, rtol=0)
