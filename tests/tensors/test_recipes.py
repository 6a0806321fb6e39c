"""Any recipe, streamed in blocks of any size, gives what numpy and torch give."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptflow import CkptflowError
from ckptflow.tensors import blocking, operations, recipes, stream
from ckptflow.tensors.dtypes import numpy_dtype, values
from ckptflow.tensors.recipes import Noise, Stored
from ckptflow.tensors.stream import Reader

NUMBERS = np.arange(60_000, dtype=np.int32)


@pytest.fixture(scope="module")
def numbers_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "numbers"
    NUMBERS.tofile(path)
    return str(path)


def streamed(recipe):
    with Reader() as reader:
        blocks = [block.flatten() for block in reader.stream(recipe)]
        whole = reader.read(recipe)
    assert np.array_equal(np.concatenate(blocks), whole.flatten())
    return values(whole, recipe.dtype)


def draw_view(data, path, shape):
    strides = tuple(data.draw(st.integers(0, 300)) for _ in shape)
    first = data.draw(st.integers(0, 100))
    view = np.lib.stride_tricks.as_strided(NUMBERS[first:], shape, [4 * s for s in strides])
    return Stored("int32", shape, path, 4 * first, strides), view


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data())
def test_recipes_equal_numpy(numbers_file, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=3)))
    recipe, expected = draw_view(data, numbers_file, shape)
    for operation in data.draw(st.lists(st.sampled_from("cnstpe"), max_size=5)):
        axis = data.draw(st.integers(0, expected.ndim - 1))
        start = data.draw(st.integers(0, expected.shape[axis] - 1))
        if operation == "c":
            other = draw_view(data, numbers_file, recipes.resized(recipe.shape, axis, 3))
            recipe = operations.concat([recipe, other[0]], axis)
            expected = np.concatenate([expected, other[1]], axis)
        elif operation == "n":
            stop = data.draw(st.integers(start + 1, expected.shape[axis]))
            recipe = operations.narrow(recipe, axis, start, stop)
            expected = expected.take(range(start, stop), axis)
        elif operation == "s" and axis == 0 and expected.ndim > 1:
            recipe, expected = operations.select(recipe, start), expected[start]
        elif operation == "t" and expected.ndim == 2:
            recipe, expected = operations.transpose(recipe), expected.T
        elif operation == "e" and axis == 0 and "Zeros" not in repr(recipe):
            step = data.draw(st.integers(start + 1, start + 3))
            recipe, expected = operations.every(recipe, step, start), expected[start::step]
        elif operation == "p":
            recipe = operations.concat([recipe, recipes.Zeros("int32", (2, *recipe.shape[1:]))])
            expected = np.concatenate([expected, np.zeros((2, *expected.shape[1:]), np.int32)])
    with pytest.MonkeyPatch.context() as patch:
        for module in (blocking, stream):
            patch.setattr(module, "BLOCK_BYTES", data.draw(st.sampled_from([8, 40, 300, 1 << 20])))
        patch.setattr(blocking, "_TRANSPOSED_BLOCK_BYTES", 2 * stream.BLOCK_BYTES)
        patch.setattr(stream, "_WORTH_A_SEEK", data.draw(st.sampled_from([16, 1 << 14])))
        assert np.array_equal(streamed(recipe), expected)


@pytest.mark.parametrize("block", [16, 1 << 20])
def test_rotary_order(numbers_file, monkeypatch, block):
    for module in (blocking, stream):
        monkeypatch.setattr(module, "BLOCK_BYTES", block)
    rows = Stored("int32", (12, 1), numbers_file, 0, (1, 1))
    halves = operations.rotary(rows, 6, to_halves=True)
    assert streamed(halves)[:, 0].tolist() == [0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]
    pairs = operations.rotary(rows, 6, to_halves=False)
    assert streamed(pairs)[:, 0].tolist() == [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]
    assert operations.rotary(halves, 6, to_halves=False) == rows


@pytest.mark.parametrize("block", [16, 1 << 20])
def test_alternating_rows_and_columns(numbers_file, monkeypatch, block):
    for module in (blocking, stream):
        monkeypatch.setattr(module, "BLOCK_BYTES", block)
    monkeypatch.setattr(blocking, "_TRANSPOSED_BLOCK_BYTES", block)
    whole, expected = Stored("int32", (10, 3), numbers_file, 0, (3, 1)), NUMBERS[:30].reshape(10, 3)
    joined = operations.alternate([operations.every(whole, 2, first) for first in (0, 1)])
    assert np.array_equal(streamed(joined), expected)
    assert np.array_equal(streamed(operations.transpose(joined)), expected.T)


def stored(tensor, path):
    tensor.view(torch.uint8).numpy().tofile(path)
    return Stored(str(tensor.dtype).removeprefix("torch."), (len(tensor),), str(path), 0, (1,))


@pytest.mark.parametrize("old", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("new", ["float16", "bfloat16", "float32"])
def test_casts_round_as_torch_does(tmp_path, old, new):
    """Every 16-bit value; for wider types, those and their neighbours, ties included."""
    patterns = torch.arange(1 << 16).to(torch.int16)
    numbers = torch.cat(
        [patterns.view(torch.float16).float(), patterns.view(torch.bfloat16).float()]
    )
    steps = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    numbers = (numbers.view(torch.int32)[:, None] + steps).view(torch.float32).flatten()
    source = numbers.to(getattr(torch, old))
    expected = source.to(getattr(torch, new))
    fits = ~expected.isinf() | source.isinf()
    with Reader() as reader:
        bits = reader.read(operations.cast(stored(source[fits], tmp_path / "t"), new, "t"))
    found, expected = torch.from_numpy(bits).view(expected.dtype), expected[fits]
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(t[~t.isnan()].view(torch.uint8) for t in (found, expected)))
    assert reader.underflows == ((expected == 0) & (source[fits] != 0)).sum()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("by", [1, -1])
def test_a_shift_rounds_as_torch_does(tmp_path, dtype, by):
    numbers = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).to(dtype)
    numbers = numbers[numbers.isfinite()]
    with Reader() as reader:
        bits = reader.read(operations.shift(stored(numbers, tmp_path / "t"), by))
    assert torch.equal(torch.from_numpy(bits).view(dtype), numbers + by)


@pytest.mark.parametrize("old", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("new", ["float16", "bfloat16", "float32"])
def test_a_cast_gives_each_nan_the_bits_that_ml_dtypes_does(tmp_path, old, new):
    """Earlier releases cast with it, and their outputs must still verify."""
    patterns = np.arange(1 << 16, dtype=np.uint32)
    patterns = patterns << 16 | 1 if old == "float32" else patterns.astype(np.uint16)
    with np.errstate(invalid="ignore"):
        nans = values(patterns[np.isnan(values(patterns, old))], old)
        expected = nans if old == new else nans.astype(np.float32).astype(numpy_dtype(new))
    nans.tofile(tmp_path / "t")
    recipe = operations.cast(Stored(old, nans.shape, str(tmp_path / "t"), 0, (1,)), new, "t")
    with Reader() as reader:
        assert reader.read(recipe).tobytes() == expected.tobytes()


def test_a_cast_fills_a_scalar_and_a_band_of_columns(tmp_path):
    numbers = torch.tensor([1.3, 0, -6e-8, -2.7, float("inf"), 3e-5], dtype=torch.float16)
    matrix = Stored("float16", (3, 2), stored(numbers, tmp_path / "t").path, 0, (2, 1))
    band = operations.cast(matrix, "bfloat16", "t")
    scalar = Stored("float16", (), matrix.path, 4, ())
    with Reader() as reader:
        both = reader.read(recipes.Concat("bfloat16", (3, 4), (band, band), 1))
        one = reader.read(operations.cast(scalar, "bfloat16", "t"))
    expected = numbers.bfloat16().reshape(3, 2)
    assert torch.equal(torch.from_numpy(both).view(torch.bfloat16), expected.repeat(1, 2))
    assert torch.from_numpy(one).view(torch.bfloat16) == expected[1, 0]


def test_a_cast_that_overflows_names_the_tensor(tmp_path):
    recipe = operations.cast(stored(torch.tensor([1.0, -7e4]), tmp_path / "t"), "float16", "head")
    with pytest.raises(CkptflowError, match="head holds -70000, which becomes inf in float16"):
        streamed(recipe)


def test_noise_does_not_depend_on_the_block_size(monkeypatch):
    noise = Noise("float32", (301, 67), seed=5, mean=1.0, deviation=0.5)
    whole = streamed(noise)
    assert abs(whole.mean() - 1) < 0.02 and abs(whole.std() - 0.5) < 0.02
    for module in (blocking, stream):
        monkeypatch.setattr(module, "BLOCK_BYTES", 900)
    assert np.array_equal(streamed(noise), whole)
