"""Evaluates decoded and merged matrices. No value depends on the block, thread or machine."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.blas import one_blas_thread
from ckptflow.tensors.dtypes import Array, numpy_dtype, values
from ckptflow.tensors.recipes import Computed, Decoded, Merged, Tensor, narrow, stored_in

Read = Callable[[Tensor], Array]  # gives a tensor's bits
_TILE = 1 << 17  # values at a time, so that the steps between stay in the CPU's cache
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENTS = ("uint8", "float8_e8m0fnu")


class Computer:
    """For one thread. It keeps what every block of the current matrix needs."""

    def __init__(self) -> None:
        self._right: tuple[Tensor, Array] | None = None
        self._gains: tuple[Merged, Array] | None = None
        self._limits = ExitStack()

    def close(self) -> None:
        self._limits.close()

    def fill(self, tensor: Computed, out: Array, read: Read) -> None:
        lengths = dict(zip(tensor.axes, tensor.shape, strict=True))
        rows, columns = (
            range(start, start + lengths.get(axis, 1) * step, step)
            for axis, (start, step) in enumerate(zip(tensor.starts, tensor.steps, strict=True))
        )
        numbers = out.view(np.float32).T if tensor.axes == (1, 0) else out.view(np.float32)
        numbers = np.expand_dims(numbers, [axis for axis in (0, 1) if axis not in tensor.axes])
        height = max(_TILE // len(columns), 1)
        with np.errstate(all="ignore"):
            for top in range(0, len(rows), height):
                tile = rows[top : top + height]
                if isinstance(tensor.matrix, Decoded):
                    numbers[top : top + height] = _decoded(tensor.matrix, tile, columns, read)
                else:
                    numbers[top : top + height] = self._merged(tensor.matrix, tile, columns, read)

    def _merged(self, matrix: Merged, rows: range, columns: range, read: Read) -> Array:
        merged = self._sum(matrix, rows, columns, read)
        if matrix.magnitudes is None:
            return merged
        if not self._gains or self._gains[0] != matrix:
            wanted = values(read(matrix.magnitudes), matrix.magnitudes.dtype).astype(np.float32)
            self._gains = matrix, wanted / self._lengths(matrix, read)
        gains = self._gains[1]
        merged *= gains[_as_slice(columns)] if matrix.of_columns else gains[_as_slice(rows), None]
        return merged

    def _sum(self, matrix: Merged, rows: range, columns: range, read: Read) -> Array:
        if matrix.left is None:
            update = _numbers(matrix.right, rows, columns, read)
        else:
            if not self._right:
                self._limits.enter_context(one_blas_thread())
            if not self._right or self._right[0] != matrix.right:
                self._right = matrix.right, _on_a_grid(matrix.right, 0, read)
            left = _on_a_grid(narrow(matrix.left, 0, rows[0], rows[-1] + 1), 1, read)
            update = (left[:: rows.step] @ self._right[1][:, _as_slice(columns)]).astype(np.float32)
            update += np.float32(0)  # a sum of zeros is -0 or 0, by the order of adding
        update *= np.float32(matrix.scale)
        if matrix.update_dtype != "float32":
            update = update.astype(numpy_dtype(matrix.update_dtype)).astype(np.float32)
        update += _numbers(matrix.base, rows, columns, read)
        return update

    def _lengths(self, matrix: Merged, read: Read) -> Array:
        """Over the whole matrix, in tiles that are the same whatever was asked for."""
        rows, columns = map(range, matrix.base.shape)
        height = max(_TILE // len(columns), 1)
        squares = np.zeros(len(columns) if matrix.of_columns else len(rows))
        for top in range(0, len(rows), height):
            tile = self._sum(matrix, rows[top : top + height], columns, read).astype(np.float64)
            if matrix.of_columns:
                squares += (tile * tile).sum(0)
            else:
                squares[top : top + height] = (tile * tile).sum(1)
        lengths: Array = np.sqrt(squares).astype(np.float32)
        return lengths


def operands(tensor: Computed) -> list[Tensor]:
    """About what ``fill`` reads: whole rows of each operand."""
    matrix, first = tensor.matrix, tensor.starts[0]
    height = dict(zip(tensor.axes, tensor.shape, strict=True)).get(0, 1)
    last = first + (height - 1) * tensor.steps[0]
    if isinstance(matrix, Decoded):
        by_rows = [(matrix.codes, 1), (matrix.scales, matrix.cell[0]), (matrix.zero_points, 8)]
        whole = []
    else:
        by_rows, whole = [(matrix.base, 1), (matrix.left, 1)], [matrix.right]
    cut = (narrow(each, 0, first // per, last // per + 1) for each, per in by_rows if each)
    return [*cut, *whole]


def _on_a_grid(factor: Tensor, inner_axis: int, read: Read) -> Array:
    """A factor in float64, rounded so that every sum of its products is exact, in any order.

    Each vector along the inner axis becomes whole multiples of a power of two: at a rank of 128,
    with 23 bits for the largest. That rounds about as much as one float32 addition does.
    """
    numbers = values(read(factor), factor.dtype).astype(np.float64)
    largest = np.abs(numbers).max(inner_axis, keepdims=True)
    if not np.isfinite(largest).all():
        raise CkptflowError(f"{next(stored_in(factor)).path} holds inf or NaN in an adapter.")
    bits = (53 - math.ceil(math.log2(factor.shape[inner_axis]))) // 2
    unit = np.ldexp(1.0, np.frexp(largest)[1] - bits)
    rounded: Array = np.rint(numbers / unit) * unit
    return rounded


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _box(tensor: Tensor, rows: range, columns: range, read: Read, per: tuple[int, int]) -> Array:
    """The bits of all that lies between these, where an element covers ``per`` of them."""
    for axis, indices in enumerate((rows, columns)):
        tensor = narrow(tensor, axis, indices[0] // per[axis], indices[-1] // per[axis] + 1)
    return read(tensor)


def _numbers(tensor: Tensor, rows: range, columns: range, read: Read) -> Array:
    bits = _box(tensor, rows, columns, read, (1, 1))[:: rows.step, :: columns.step]
    return values(bits, tensor.dtype).astype(np.float32)


def _spread(cells: Array, rows: range, columns: range, per: tuple[int, int]) -> Array:
    """The value of its cell, for each of these rows and columns."""
    row_cells, column_cells = (
        np.arange(indices.start, indices.stop, indices.step) // size - indices[0] // size
        for indices, size in zip((rows, columns), per, strict=True)
    )
    spread: Array = cells.take(column_cells, axis=1)
    return spread if len(cells) == 1 else spread.take(row_cells, axis=0)


def _decoded(matrix: Decoded, rows: range, columns: range, read: Read) -> Array:
    codes_each = {"fp8": 1, "mxfp4": 2, "int4": 8}[matrix.form]
    packed = _box(matrix.codes, rows, columns, read, (1, codes_each)).view(np.uint8)[:: rows.step]
    numbers = _meanings(matrix.form, matrix.codes.dtype).take(packed, axis=0).reshape(len(rows), -1)
    numbers = numbers[:, columns.start % codes_each :: columns.step][:, : len(columns)]
    if matrix.zero_points is not None:  # packed along the rows
        words = _box(matrix.zero_points, rows, columns, read, (8, matrix.cell[1]))
        shifts = 4 * (np.arange(rows.start, rows.stop, rows.step, dtype=np.uint32) % 8)
        nibbles = _spread(words, rows, columns, (8, matrix.cell[1])) >> shifts[:, None] & 15
        numbers = numbers - (nibbles.astype(np.float32) - 8)
    bits = _box(matrix.scales, rows, columns, read, matrix.cell)
    if matrix.scales.dtype in _EXPONENTS:
        scales = np.ldexp(np.float32(1), bits.astype(np.int32) - 127)
    else:
        scales = values(bits, matrix.scales.dtype).astype(np.float32)
    decoded: Array = numbers * _spread(scales, rows, columns, matrix.cell)
    return decoded


@cache
def _meanings(form: str, dtype: str) -> Array:
    """For each byte, the one or two numbers that it holds: the low nibble first."""
    every_byte = np.arange(256, dtype=np.uint8)
    if form == "fp8":
        return values(every_byte, dtype).astype(np.float32)
    nibbles = np.array([*_FP4, *(-float(n) for n in _FP4)] if form == "mxfp4" else range(-8, 8))
    return np.stack([nibbles[every_byte & 15], nibbles[every_byte >> 4]], 1).astype(np.float32)
