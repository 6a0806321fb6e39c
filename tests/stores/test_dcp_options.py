"""Distributed checkpoints that torch saved with options other than its defaults."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from ckptflow.storage import Place
from ckptflow.stores import readiness
from tests import models, support
from tests.stores.common import assert_converts_to

pytestmark = pytest.mark.filterwarnings("ignore:::torch")
SAFETENSORS = {"serialization_format": SerializationFormat.SAFETENSORS}
NORM = "model.norm.weight"


def save_by_rank(model, folder, ranks=3, drift=0, **options):
    """Each rank has a share of the matrices, and a copy of the vectors."""
    weights = models.saved_tensors(model)
    for rank in range(ranks):
        dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
        try:
            mesh = init_device_mesh("cpu", (ranks,))
            share = {
                key: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) if t.ndim > 1 else t
                for key, t in weights.items()
            }
            share[NORM] = share[NORM] + drift * rank
            state = {"model": share, "rng_state": {"cpu": torch.ones(rank + 1)}, "step": 7}
            writer = dcp.FileSystemWriter(folder, sync_files=False, **options)
            dcp.save(state, storage_writer=writer, use_collectives=False)
        finally:
            dist.destroy_process_group()
    shutil.copy(model / "config.json", folder)
    return folder


@pytest.mark.parametrize("options", [{}, SAFETENSORS, {"thread_count": 2}], ids=str)
def test_dcp_without_collectives(llama, tmp_path, options):
    assert_converts_to(llama, save_by_rank(llama, tmp_path / "in", **options), tmp_path)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        ("__0.metadata", "__0.metadata is missing"),
        ("__2.metadata", "__2.metadata is missing"),
        ("__1*", "__1.metadata is missing"),
        ("__2*", "__2.metadata and its chunks are missing"),
        ("__1_0.distcp", "__1_0.distcp"),
    ],
)
def test_a_rank_with_its_own_index_is_missing(llama, tmp_path, pattern, named):
    source = save_by_rank(llama, tmp_path / "in")
    for path in source.glob(pattern):
        path.unlink()
    assert named in support.refusal(source, tmp_path)


def test_copies_that_differ_between_ranks(llama, tmp_path):
    source = save_by_rank(llama, tmp_path / "in", drift=1)
    assert f"__1_0.distcp should repeat the model.{NORM}" in support.refusal(source, tmp_path)


@pytest.mark.parametrize("name", ["__{}.metadata", "__{}_0.distcp"])
def test_one_ranks_file_in_the_place_of_another(llama, tmp_path, name):
    source = save_by_rank(llama, tmp_path / "in", **SAFETENSORS)
    shutil.copy(source / name.format(0), source / name.format(1))
    assert "another rank's" in support.refusal(source, tmp_path)


def test_a_step_is_finished_once_every_rank_has_its_index(llama, tmp_path):
    step = save_by_rank(llama, tmp_path / "checkpoint-3")
    assert not readiness.is_unfinished(Place(str(step)))
    (step / "__1.metadata").unlink()
    assert readiness.is_unfinished(Place(str(step)))


@pytest.mark.parametrize(
    ("others", "options"), [({}, {}), ({"step": 7}, {}), ({}, {"single_file_per_rank": False})]
)
def test_dcp_of_safetensors(llama, tmp_path, others, options):
    writer = dcp.FileSystemWriter(
        source := tmp_path / "in", sync_files=False, **SAFETENSORS | options
    )
    dcp.save({"model": models.saved_tensors(llama)} | others, storage_writer=writer, no_dist=True)
    shutil.copy(llama / "config.json", source)
    assert_converts_to(llama, source, tmp_path)
    chunks = source / "__0_0.distcp"
    chunks.write_bytes(chunks.read_bytes()[:-4])
    assert "__0_0.distcp is a damaged or cut-off" in support.refusal(source, tmp_path)
