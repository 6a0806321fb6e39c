"""Padding rows enter Megatron's softmax, so they must take almost none of it."""

import pytest
import torch

import ckptflow
from tests import models, support
from tests.layouts.megatron.processes import Split
from tests.training import reference

pytestmark = pytest.mark.training
TOKENS = 1130  # 1,152 rows, or 1,280 if they are padded for TP 2 and 1,536 for TP 4


def model_with_low_logits(folder):
    """All its logits are far below 0, as the real GPT-2's are, so a row of zeros would win."""
    hf = reference.tiny_model("gpt_neox", folder, vocab_size=TOKENS)

    def lower_the_logits(tensors):
        head = next(
            tensors[key] for key in ("embed_out.weight", "lm_head.weight") if key in tensors
        )
        tensors["gpt_neox.final_layer_norm.weight"][0] = 0
        tensors["gpt_neox.final_layer_norm.bias"][0] = 5
        head[:, 0] = -6

    support.edit_weights(hf / support.WEIGHTS, lower_the_logits)
    assert models.logits(hf).max() < -15
    return hf


@pytest.mark.parametrize(
    ("target", "tp"), [("megatron", 1), ("megatron_dist", 1), ("megatron_dist", 4)]
)
def test_padding_leaves_the_first_loss_alone(target, tp, train, tmp_path):
    hf = model_with_low_logits(tmp_path / "hf")
    settings = {"tp": tp} if target == "megatron" else {}
    output = ckptflow.convert(hf, tmp_path / "ours", target, **settings)
    size = f"--tensor-model-parallel-size {tp}"
    run = train(output, tmp_path / "run", Split(tp=tp), size, rate=1e-4)
    back = ckptflow.convert(tmp_path / "run", tmp_path / "back").path
    assert support.config_of(back)["vocab_size"] == TOKENS
    for folder, forward_pass in ((hf, run.first), (back, run.last)):
        expected = reference.losses(folder, forward_pass["samples"]).mean()
        torch.testing.assert_close(forward_pass["losses"].mean(), expected, rtol=0, atol=0.02)
