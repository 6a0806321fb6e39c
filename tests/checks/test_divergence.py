"""NaNs and infinities are counted, named, and refused if the user asks."""

import pytest
import torch

import ckptflow
from ckptflow.report import words
from ckptflow.tensors.dtypes import RAW_BITS_DTYPE
from ckptflow.tensors.non_finite import count_non_finite
from tests import models, support

DTYPES = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_counts_are_torchs(dtype):
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randint(256, (1 << 18,), generator=generator).byte().view(getattr(torch, dtype))
    edges = torch.tensor([torch.inf, -torch.inf, torch.nan, -torch.nan, 0]).to(numbers.dtype)
    for each in (numbers, *edges.split(1), numbers[numbers.double().isfinite()]):
        bits = each.view(torch.uint8).numpy().view(RAW_BITS_DTYPE[dtype])
        counts = count_non_finite(bits, dtype)
        assert (counts["nan"], counts["inf"]) == (
            each.double().isnan().sum(),
            each.double().isinf().sum(),
        )


def diverge(folder, name="llama"):
    def spoil(tensors):
        tensors["model.layers.1.self_attn.k_proj.weight"][:] = torch.nan
        tensors["lm_head.weight"][-1, :2] = torch.tensor([-torch.inf, torch.nan])

    support.edit_weights(models.save(name, folder) / support.WEIGHTS, spoil)
    return {"head": {"nan": 1, "inf": 1}, "layers.1.k": {"nan": 32 * 96, "inf": 0}}


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("hf", {}),
        ("meta", {"dtype": "bf16"}),
        ("megatron", {"tp": 2, "verify": "none"}),
        ("gguf", {}),
    ],
)
def test_they_are_named_or_refused(tmp_path, target, settings):
    expected = diverge(source := tmp_path / "in")
    done = ckptflow.convert(source, tmp_path / "out", target, **settings)
    assert done.manifest["non_finite"] == expected
    assert "head (1 NaN and 1 infinite), layers.1.k (3,072 NaN)" in str(done.manifest["warnings"])
    assert "NaN or infinite values in head, layers.1.k" in words.verdict(
        support.read_manifest(done.path)
    )
    assert "layers.1.k" in support.refusal(source, tmp_path, target, on_nan="fail", **settings)
    support.edit_json(done.path / "conversion.json", drop=["non_finite"])  # as an earlier release's
    with pytest.raises(ckptflow.CkptflowError, match="may have diverged"):
        ckptflow.convert(source, done.path, target, on_nan="fail", **settings)


def test_the_part_of_a_fused_tensor_is_named(tmp_path):
    source = models.save("gpt_oss", tmp_path / "in")
    key = "model.layers.2.mlp.experts.gate_up_proj"
    support.edit_weights(source / support.WEIGHTS, lambda all: all[key][1, 0, 3].fill_(torch.inf))
    ranks = ckptflow.convert(source, tmp_path / "ranks", "megatron")
    back = ckptflow.convert(ranks.path, tmp_path / "back")
    expected = {"layers.2.experts.1.up": {"nan": 0, "inf": 1}}
    assert ranks.manifest["non_finite"] == back.manifest["non_finite"] == expected


def test_gemma_4s_clipping_bounds_may_be_infinite(vision_model, tmp_path):
    source = ckptflow.convert(vision_model("gemma4"), tmp_path / "in").path

    def unclip(tensors):
        bounds = [key for key in tensors if key.endswith(("_min", "_max"))]
        assert bounds
        for key in bounds:
            tensors[key].fill_(torch.inf if key.endswith("max") else -torch.inf)

    support.edit_weights(support.as_foreign(source) / support.WEIGHTS, unclip)
    assert ckptflow.convert(source, tmp_path / "out", on_nan="fail").manifest["non_finite"] == {}


def test_diff_reports_them(hf_model, tmp_path):
    expected = diverge(tmp_path / "in")
    assert ckptflow.diff(hf_model(), tmp_path / "in").non_finite == {"A": {}, "B": expected}
