"""The mean of steps that Megatron-LM's training loop saved."""

import pytest
import torch

import ckptflow
from tests import models
from tests.layouts.megatron.processes import Split
from tests.source.test_average import torch_mean
from tests.training.reference import tiny_model

pytestmark = pytest.mark.training


def test_the_mean_of_three_saved_steps_is_torchs(train, tmp_path):
    source, run = tiny_model("llama", tmp_path / "in"), tmp_path / "run"
    output = ckptflow.convert(source, tmp_path / "start", "megatron", tp=2)
    train(output, run, Split(tp=2), "--train-iters 4", "--save-interval 1")
    steps = [
        ckptflow.convert(run / f"iter_000000{n}", tmp_path / str(n), base=source).path
        for n in (2, 3, 4)
    ]
    mean = ckptflow.convert(run, tmp_path / "mean", base=source, average=3, verify="logits").path
    found = models.saved_tensors(mean)
    models.assert_same_tensors(found, torch_mean(steps))
    last = models.saved_tensors(steps[-1])
    assert not any(torch.equal(found[key], last[key]) for key in found)
