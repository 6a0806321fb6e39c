"""Layers need not be alike."""

import pytest
import torch
import transformers

import ckptflow
from ckptflow.families.decoder.blocks import Attention, Experts, GatedMlp
from ckptflow.families.decoder.family import FAMILIES
from ckptflow.layouts.hf import decoder as hf_decoder
from tests import models, support


@pytest.fixture
def dense_first(tmp_path, monkeypatch):
    """A Qwen3-MoE whose first layer has no experts, and a family that says so."""
    family = FAMILIES["qwen3_moe"]._replace(
        layer=lambda _, number: (Attention, Experts if number else GatedMlp)
    )
    monkeypatch.setitem(FAMILIES, "qwen3_moe", family)
    monkeypatch.setitem(hf_decoder._FIXED, "mlp_only_layers", [0])
    config = transformers.Qwen3MoeConfig(
        **models.SIZES,
        moe_intermediate_size=models.SIZES["intermediate_size"],
        num_experts=4,
        num_experts_per_tok=2,
        mlp_only_layers=[0],
    )
    models.randomise(transformers.Qwen3MoeForCausalLM(config)).save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def test_each_layer_has_the_tensors_of_its_own_blocks(dense_first, tmp_path):
    opened = ckptflow.open_checkpoint(dense_first)
    assert opened.family == "decoder"
    assert {"layers.0.gate", "layers.1.router", "layers.1.experts.3.up"} <= set(opened.shapes)
    assert not {"layers.0.router", "layers.1.gate"} & set(opened.shapes)
    out = ckptflow.convert(dense_first, tmp_path / "out", "hf_bin", verify="logits").path
    assert torch.equal(models.logits(out), models.logits(dense_first))


def test_a_layout_that_cannot_state_such_layers_refuses(dense_first, tmp_path):
    assert "layers of several kinds" in support.refusal(dense_first, tmp_path, "megatron")
