"""The verdict names the tensors that lie beside the model in a trainer's shards."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptflow
from ckptflow.report import words
from tests import models, support
from tests.stores.common import assert_converts_to, copied, only
from tests.stores.test_folders import ADAM, WEIGHTS, trainer, verl

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
PROGRESS = {"step": torch.tensor(3), "rng": torch.ones(8), "dataloader": {"order": torch.ones(8)}}


@pytest.mark.parametrize(
    ("state", "named"),
    [
        ({"model": WEIGHTS, "adam": ADAM} | PROGRESS, None),
        ({"model": WEIGHTS, "ema": WEIGHTS, "optimizer": ADAM} | PROGRESS, "ema"),
        ({"model": WEIGHTS, "log_temperature": torch.ones(4)}, "log_temperature"),
        ({"app": {"model": WEIGHTS, "critic": {"net": {"model": WEIGHTS}}}}, "app.critic"),
        ({"state_dict": {"module": WEIGHTS, "ema": WEIGHTS}, "b": WEIGHTS}, "b, state_dict.ema"),
    ],
)
def test_other_entries_of_a_distributed_checkpoint(tmp_path, state, named):
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    out = ckptflow.convert(tmp_path / "in", tmp_path / "out")
    models.assert_same_tensors(models.saved_tensors(out.path), WEIGHTS)
    assert out.manifest["not_read"] == ([f"{named} in the checkpoint"] if named else [])
    verdict = words.verdict(support.read_manifest(out.path))
    assert f"not read: {named} in" in verdict if named else "not read" not in verdict


def test_a_chunk_file_that_the_index_does_not_refer_to(made, tmp_path):
    folder = copied(run := made("dcp"), tmp_path)
    shutil.copy(chunks := only(folder, "__0_0.distcp"), chunks.with_name("__9_0.distcp"))
    manifest = assert_converts_to(run.hf, folder, tmp_path, base=run.base)
    assert manifest["not_read"] == ["__9_0.distcp in the checkpoint"]


def test_a_second_model_of_accelerate(made, tmp_path):
    run, model = trainer(made, tmp_path / "run")
    shutil.copytree(model, model.with_name("pytorch_model_fsdp_1"))
    not_read = assert_converts_to(run.hf, model.parent, tmp_path)["not_read"]
    assert not_read and all(name.startswith("pytorch_model_fsdp_1/") for name in not_read)


@pytest.mark.parametrize("source", ["", "global_step_9"])
def test_the_critic_beside_an_actors_rank_files(made, tmp_path, source):
    run, actor = verl(made, tmp_path / "run")
    shutil.copytree(actor, actor.with_name("critic"))
    not_read = assert_converts_to(run.hf, tmp_path / "run" / source, tmp_path)["not_read"]
    assert any("critic/" in name for name in not_read)


def test_rank_files_of_another_model_are_not_taken_for_optimizer_state(made, tmp_path):
    run, actor = verl(made, tmp_path / "run")
    first = only(actor, "model_*_rank_0.pt")
    shutil.copy(first, first.with_name(first.name.replace("model", "optim")))
    assert assert_converts_to(run.hf, actor, tmp_path)["not_read"] == []
    other = shutil.copy(first, first.with_name(first.name.replace("model", "ema")))
    assert other.name in support.refusal(actor, tmp_path / "again")


@pytest.mark.trainers
@pytest.mark.parametrize("kind", ["zero2", "zero3"])
def test_client_state_of_deepspeed(made, tmp_path, kind):
    run = made(kind, tied=True, frozen=True)
    assert assert_converts_to(run.hf, run.ckpt, tmp_path, base=run.base)["not_read"] == []
    for path in copied(run, tmp_path).glob("*/*model_states.pt"):
        torch.save(torch.load(path, weights_only=False) | {"ema": WEIGHTS}, path)
    manifest = assert_converts_to(run.hf, tmp_path / "run", tmp_path, base=run.base)
    assert manifest["not_read"] == ["ema in the checkpoint"]
