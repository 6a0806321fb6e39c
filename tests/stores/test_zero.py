"""What is DeepSpeed's own: masters and working weights, and flat groups."""

import itertools
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptflow
from ckptflow.source.locate import locate
from ckptflow.source.settings import Source
from ckptflow.stores.flat import unflatten
from ckptflow.tensors.operations import narrow, select
from ckptflow.tensors.recipes import Stored
from ckptflow.tensors.stream import Reader
from tests import models, support
from tests.stores.common import assert_converts_to, copied, notes_of, only

trainers = pytest.mark.trainers


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    np.arange(1000, dtype=np.uint32).tofile(path := tmp_path_factory.mktemp("flat") / "numbers")
    return str(path)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sets(st.integers(1, 200)))
def test_flat_values_take_any_shape_wherever_they_are_cut(counting, shape, cuts):
    size = math.prod(shape)
    ends = sorted({0, size, *(cut % size for cut in cuts)})
    vectors = [
        Stored("uint32", (b - a,), counting, 4 * a, (1,)) for a, b in itertools.pairwise(ends)
    ]
    tensor, expected = unflatten(vectors, tuple(shape)), np.arange(size).reshape(shape)
    with Reader() as reader:
        assert np.array_equal(reader.read(tensor), expected)
        assert np.array_equal(reader.read(select(tensor, shape[0] - 1)), expected[-1])
        half = narrow(tensor, len(shape) - 1, shape[-1] // 2, shape[-1])
        assert np.array_equal(reader.read(half), expected[..., shape[-1] // 2 :])


@trainers
@pytest.mark.parametrize("kind", ["zero1", "zero3"])
def test_the_masters_round_to_the_working_weights(made, tmp_path, kind):
    run = made(kind, tied=True, frozen=True)
    manifest = assert_converts_to(run.hf16, run.ckpt, tmp_path, base=run.base, dtype="bfloat16")
    assert "Joined the master weights of 3 ranks" in notes_of(manifest)
    assert "2 frozen parameters have no master" in notes_of(manifest)


@trainers
def test_parameters_that_were_dealt_out_in_turns(made, tmp_path):
    """Here DeepSpeed's own gathering of the masters is wrong, so the working weights judge."""
    run = made("zero2", zero={"round_robin_gradients": True})
    assert_converts_to(run.hf16, run.ckpt, tmp_path, base=run.base, dtype="bfloat16")


@trainers
def test_before_stage_3_the_working_weights_need_no_other_file(made, tmp_path):
    folder = copied(run := made("zero2"), tmp_path)
    only(folder, "*rank_1_*").unlink()
    manifest = assert_converts_to(run.hf16, only(folder, "mp_rank*"), tmp_path, base=run.base)
    assert "Took the working weights" in notes_of(manifest)
    for path in folder.glob("*/*optim_states.pt"):
        path.unlink()
    assert_converts_to(run.hf16, folder, tmp_path, base=run.base)


@trainers
def test_at_stage_3_they_are_in_the_optimizers_files(made, tmp_path):
    for path in copied(made("zero3"), tmp_path).glob("*/*optim_states.pt"):
        path.unlink()
    assert "lacks the *_optim_states.pt" in support.refusal(tmp_path / "run", tmp_path)


@trainers
def test_a_missing_model_file_at_stage_3(made, tmp_path):
    folder = copied(made("zero3", tied=True, frozen=True), tmp_path)
    (path := only(folder, "zero_pp_rank_2_*_model_states.pt")).unlink()
    assert f"{path.name} is missing" in support.refusal(folder, tmp_path)


@trainers
def test_masters_of_another_run_with_the_same_shapes(made, tmp_path):
    folder, other = (
        copied(run := made("zero2"), tmp_path),
        made("zero2", config={"rms_norm_eps": 1.0}),
    )
    shutil.copy(only(other.ckpt, "*rank_1_*"), path := only(folder, "*rank_1_*"))
    assert f"{path} holds master weights" in support.refusal(folder, tmp_path, base=run.base)


@trainers
def test_masters_of_another_step(made, tmp_path):
    folder, other = copied(run := made("zero3"), tmp_path), made("zero3", steps=3)
    shutil.copy(only(other.ckpt, "bf16*rank_1_*"), path := only(folder, "bf16*rank_1_*"))
    message = support.refusal(folder, tmp_path, base=run.base)
    assert str(path) in message and "another step" in message


@trainers
def test_whole_weights_beside_the_shards_are_taken_unless_those_are_asked_for(made, tmp_path):
    folder = copied(run := made("zero2"), tmp_path)
    torch.save(models.saved_tensors(run.hf16), folder / "joined.bin")
    assert_converts_to(run.hf16, folder, tmp_path, base=run.base)
    assert_converts_to(run.hf, folder / "global_step2", tmp_path, base=run.base)
    run = made("trainer-zero2")
    assert ckptflow.open_checkpoint(run.ckpt).layout == "hf"
    manifest = assert_converts_to(run.hf, only(run.ckpt, "global_step2"), tmp_path)
    assert manifest["source"]["layout"] == "zero"
    assert locate(Source(path=str(run.ckpt), layout="zero")).layout == "zero"


@trainers
@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("mp_rank_01_model_states.pt", "model parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
    ],
)
def test_other_splits_are_refused(made, tmp_path, name, what):
    whole = only(copied(made("zero2"), tmp_path), "mp_rank*")
    shutil.copy(whole, whole.with_name(name))
    for source in (tmp_path / "run", whole):
        assert what in support.refusal(source, tmp_path)
