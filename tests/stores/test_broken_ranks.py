"""A rank that is missing, doubled, foreign or cut is named, and nothing is written."""

import shutil

import pytest
import torch

from ckptflow.load import load
from ckptflow.source.settings import Source
from ckptflow.tensors.recipes import stored_in
from tests import support
from tests.stores.common import assert_converts_to, case, copied, notes_of, only

# Every rank's files have one shape, and no family says how large the tensors should be.
EVEN = {"world": 4, "vocab": 132, "family": "olmo2"}
FILES = {
    "dcp": "__{}_0.distcp",
    "dcp-safetensors": "shard-0000{next}-model-00002-of-00002.safetensors",
    "ranks": "model_world_size_4_rank_{}.pt",
    "ranks-sharded": "model_world_size_4_rank_{}.pt",
    "accelerate-ranks": "pytorch_model_fsdp_0_rank{}.bin",
    "zero2": "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt",
    "zero3": "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt",
}
each_kind = pytest.mark.parametrize(("kind", "options"), [case(kind, **EVEN) for kind in FILES])


def rank_file(folder, kind, rank):
    return only(folder, FILES[kind].format(rank, next=rank + 1))


@each_kind
@pytest.mark.parametrize("rank", [0, 2, 3])
def test_a_missing_rank(made, tmp_path, kind, options, rank):
    run = made(kind, **options)
    (path := rank_file(folder := copied(run, tmp_path), kind, rank)).unlink()
    uncounted = (kind, rank) == ("accelerate-ranks", 3)
    message = support.refusal(folder, tmp_path, base=run.base)
    assert f"{'rank 3' if uncounted else path.name} is missing" in message


@each_kind
def test_one_ranks_file_in_anothers_place(made, tmp_path, kind, options):
    folder = copied(run := made(kind, **options), tmp_path)
    shutil.copy(rank_file(folder, kind, 1), path := rank_file(folder, kind, 2))
    assert path.name in support.refusal(folder, tmp_path, base=run.base)


@each_kind
def test_a_file_that_is_cut_off(made, tmp_path, kind, options):
    folder = copied(run := made(kind, **options), tmp_path)
    path = rank_file(folder, kind, 2)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 8])
    assert f"{path.name} is a damaged or cut-off" in support.refusal(
        folder, tmp_path, base=run.base
    )


@each_kind
def test_a_rank_of_another_model(made, tmp_path, kind, options):
    folder, other = copied(run := made(kind, **options), tmp_path), made(kind, **EVEN, ffn=96)
    shutil.copy(rank_file(other.ckpt, kind, 1), path := rank_file(folder, kind, 1))
    assert path.name in support.refusal(folder, tmp_path, base=run.base)


@pytest.mark.parametrize(
    ("kind", "options"), [case(kind, **EVEN) for kind in ("dcp", "ranks", "zero3")]
)
def test_a_changed_bit_fails_its_crc(made, tmp_path, kind, options):
    folder = copied(run := made(kind, **options), tmp_path)
    tensors = load(Source(path=str(folder), base=str(run.base))).stored[""]
    *_, last = stored_in(tensors["model.layers.1.mlp.up_proj.weight"])
    support.flip_lowest_bit(last)
    assert f"{last.path} is damaged" in support.refusal(folder, tmp_path, base=run.base)


@pytest.mark.parametrize("options", [EVEN, {}])
def test_sharded_safetensors_without_their_last_rank(made, tmp_path, options):
    """They leave no gap, and torch's own tool would give shorter tensors."""
    folder = copied(run := made("dcp-safetensors", **options), tmp_path)
    last = f"shard-0000{options.get('world', 3)}-*"
    for path in folder.glob(last):
        path.unlink()
    assert f"{last} is missing" in support.refusal(folder, tmp_path, base=run.base)
    assert "source.base" in support.refusal(folder, tmp_path)


def test_a_distributed_checkpoint_without_its_hidden_index(made, tmp_path):
    (copied(made("dcp"), tmp_path) / ".metadata").unlink()
    assert ".metadata is missing" in support.refusal(tmp_path / "run", tmp_path)


def test_ranks_of_two_world_sizes(made, tmp_path):
    folder = copied(made("ranks"), tmp_path)
    shutil.copy(rank_file(made("ranks", **EVEN).ckpt, "ranks", 3), folder)
    assert "has model_world_size_4_rank_3.pt, which is not" in support.refusal(folder, tmp_path)


def saved_again(path, change=lambda state: None):
    """Through a file object, so that the zip does not keep its name."""
    state = torch.load(path, weights_only=False)
    change(state)
    with path.open("wb") as file:
        torch.save(state, file)


def test_the_mesh_shows_a_misplaced_rank_whose_file_does_not(made, tmp_path):
    folder = copied(made("ranks", **EVEN), tmp_path)
    shutil.copy(rank_file(folder, "ranks", 1), path := rank_file(folder, "ranks", 2))
    saved_again(path)
    assert "rank_2.pt does not go with rank 0's file: it holds part 1" in support.refusal(
        folder, tmp_path
    )


def test_replicas_that_disagree(made, tmp_path):
    folder = copied(run := made("ranks", world=6, replicas=2), tmp_path)
    torch.serialization.set_crc32_options(False)  # so that they must be read to be compared
    try:
        saved_again(path := folder / "model_world_size_6_rank_4.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_converts_to(run.hf, folder, tmp_path)
    saved_again(path, lambda state: state["lm_head.weight"]._local_tensor[-1, -1].add_(1e-6))
    message = support.refusal(folder, tmp_path)
    assert "rank_4.pt should repeat the lm_head.weight of model_world_size_6_rank_1.pt" in message


def test_buffers_may_differ_between_ranks_with_a_note(made, tmp_path):
    folder = copied(run := made("ranks", family="olmo2", buffer=True), tmp_path)
    saved_again(
        folder / "model_world_size_3_rank_1.pt", lambda state: state["model.marker"].add_(1)
    )
    manifest = assert_converts_to(run.hf, folder, tmp_path)
    assert "rank 0's were taken: model.marker" in notes_of(manifest)


def test_rank_files_with_tensor_parallelism_are_refused(made, tmp_path):
    assert "tensor parallelism" in support.refusal(made("ranks", world=4, tp=2).ckpt, tmp_path)


def test_one_ranks_file_alone_points_to_its_folder(made, tmp_path):
    lone = made("ranks").ckpt / "model_world_size_3_rank_0.pt"
    assert "set source.path to its folder" in support.refusal(lone, tmp_path)


def test_flat_parameters_are_refused(tmp_path):
    (tmp_path / "run").mkdir()
    for rank in range(2):
        torch.save(
            {"_flat_param": torch.ones(2)}, tmp_path / f"run/pytorch_model_fsdp_rank{rank}.bin"
        )
    assert "LOCAL_STATE_DICT" in support.refusal(tmp_path / "run", tmp_path)


@pytest.mark.parametrize(("options", "converts"), [({}, True), (EVEN, False)])
def test_pipeline_stages_of_sharded_safetensors(made, tmp_path, options, converts):
    """Each stage has only its own parts, which only a known family can show to be all."""
    folder = copied(run := made("dcp-safetensors", **options), tmp_path)
    for path in list(folder.glob("*-model-00002-*")):
        rank = int(path.name[6:11]) + options.get("world", 3)
        path.rename(folder / f"shard-{rank:05d}{path.name[11:]}")
    if converts:
        assert_converts_to(run.hf, folder, tmp_path, base=run.base)
    else:
        assert "is missing" in support.refusal(folder, tmp_path, base=run.base)
