"""Megatron-LM 0.21's own parser, builder, loader and saver, started with the printed flags."""

import shlex

import pytest
import torch

import ckptflow
from ckptflow.layouts.megatron import trained_with
from tests import models
from tests.layouts.megatron import judge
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


@pytest.fixture(scope="module")
def run():
    with judge.with_transformer_engine("0.21.0") as in_that_release:
        yield in_that_release


def test_every_argument_is_known(run):
    ((names,),) = run(Split(), [("known_arguments", {})])
    assert len(names) > 1300
    assert set(names) - trained_with.known_arguments() == {"transformer", *RENAMED}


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
