"""Computes dequantised and LoRA-merged matrices, alike for any block size, thread or machine."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.blas import one_blas_thread
from ckptflow.tensors.dtypes import Array, numpy_dtype, values
from ckptflow.tensors.operations import narrow
from ckptflow.tensors.recipes import Computed, Decoded, Merged, Tensor, stored_in

Read = Callable[[Tensor], Array]  # returns a tensor's bits
_TILE = 1 << 17  # values at a time, so that intermediate results stay in the CPU's cache
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_DTYPES = ("uint8", "float8_e8m0fnu")


class MatrixEvaluator:
    """Evaluates ``Computed`` recipes for one thread, caching what a matrix's blocks share."""

    def __init__(self) -> None:
        self._cached_right: tuple[Tensor, Array] | None = None
        self._cached_gains: tuple[Merged, Array] | None = None
        self._blas_limit = ExitStack()

    def close(self) -> None:
        self._blas_limit.close()

    def fill(self, tensor: Computed, out: Array, read: Read) -> None:
        """Compute the tensor's float32 values into ``out``, a tile of rows at a time."""
        rows, columns = _matrix_indices(tensor, 0), _matrix_indices(tensor, 1)
        # View the output with the matrix's own two axes, in their order.
        numbers = out.view(np.float32)
        if tensor.axes == (1, 0):
            numbers = numbers.T
        numbers = np.expand_dims(numbers, [axis for axis in (0, 1) if axis not in tensor.axes])
        height = max(_TILE // len(columns), 1)
        with np.errstate(all="ignore"):
            for top in range(0, len(rows), height):
                tile = rows[top : top + height]
                if isinstance(tensor.matrix, Decoded):
                    computed = _dequantise_tile(tensor.matrix, tile, columns, read)
                else:
                    computed = self._merge_tile(tensor.matrix, tile, columns, read)
                numbers[top : top + height] = computed

    def _merge_tile(self, matrix: Merged, rows: range, columns: range, read: Read) -> Array:
        """Return these rows and columns of a LoRA-merged matrix, rescaled if it has DoRA."""
        merged = self._add_update(matrix, rows, columns, read)
        if matrix.magnitudes is None:
            return merged
        if not self._cached_gains or self._cached_gains[0] != matrix:
            magnitudes = values(read(matrix.magnitudes), matrix.magnitudes.dtype).astype(np.float32)
            self._cached_gains = matrix, magnitudes / self._compute_norms(matrix, read)
        _, gains = self._cached_gains
        merged *= gains[_as_slice(columns)] if matrix.of_columns else gains[_as_slice(rows), None]
        return merged

    def _add_update(self, matrix: Merged, rows: range, columns: range, read: Read) -> Array:
        """Return these rows and columns of the base matrix plus the adapter's scaled update."""
        if matrix.left is None:  # ``right`` is the whole update, not a low-rank factor
            update = _read_float32(matrix.right, rows, columns, read)
        else:
            if not self._cached_right:  # the first matrix product of this evaluator
                self._blas_limit.enter_context(one_blas_thread())
            if not self._cached_right or self._cached_right[0] != matrix.right:
                self._cached_right = matrix.right, _round_for_exact_sums(matrix.right, 0, read)
            left = _round_for_exact_sums(narrow(matrix.left, 0, rows[0], rows[-1] + 1), 1, read)
            _, right = self._cached_right
            update = (left[:: rows.step] @ right[:, _as_slice(columns)]).astype(np.float32)
            # Turn -0 into 0: the sign of a sum of zeros depends on the order of adding.
            update += np.float32(0)
        update *= np.float32(matrix.scale)
        if matrix.update_dtype != "float32":
            update = update.astype(numpy_dtype(matrix.update_dtype)).astype(np.float32)
        update += _read_float32(matrix.base, rows, columns, read)
        return update

    def _compute_norms(self, matrix: Merged, read: Read) -> Array:
        """Return the L2 norm of each row, or each column, of the whole merged matrix.

        The tiles do not depend on the block that was requested, so neither does the result.
        """
        rows, columns = map(range, matrix.base.shape)
        height = max(_TILE // len(columns), 1)
        squares = np.zeros(len(columns) if matrix.of_columns else len(rows))
        for top in range(0, len(rows), height):
            tile = self._add_update(matrix, rows[top : top + height], columns, read).astype(
                np.float64
            )
            if matrix.of_columns:
                squares += (tile * tile).sum(0)
            else:
                squares[top : top + height] = (tile * tile).sum(1)
        norms: Array = np.sqrt(squares).astype(np.float32)
        return norms


def list_operands(tensor: Computed) -> list[Tensor]:
    """Return roughly what evaluating the tensor reads: whole rows of each operand."""
    matrix, rows = tensor.matrix, _matrix_indices(tensor, 0)
    first, last = rows.start, rows.stop - rows.step
    # Each operand comes with the number of the matrix's rows that one of its own rows covers.
    if isinstance(matrix, Decoded):
        # The int4 zero points of 8 rows are packed into one word.
        read_by_rows = [(matrix.codes, 1), (matrix.scales, matrix.cell[0]), (matrix.zero_points, 8)]
        read_whole = []
    else:
        read_by_rows = [(matrix.base, 1), (matrix.left, 1)]
        read_whole = [matrix.right]
    slices = [
        narrow(operand, 0, first // covered, last // covered + 1)
        for operand, covered in read_by_rows
        if operand
    ]
    return [*slices, *read_whole]


def _matrix_indices(tensor: Computed, axis: int) -> range:
    """Return the indices that a view selects along one axis of its underlying matrix."""
    length = tensor.shape[tensor.axes.index(axis)] if axis in tensor.axes else 1
    start, step = tensor.starts[axis], tensor.steps[axis]
    return range(start, start + length * step, step)


def _round_for_exact_sums(factor: Tensor, inner_axis: int, read: Read) -> Array:
    """Read a LoRA factor as float64, rounded so that sums of its products are exact in any order.

    Each vector along the inner axis becomes whole multiples of a power of two: at a rank of 128,
    with 23 bits for the largest. That rounds about as much as one float32 addition does.
    """
    numbers = values(read(factor), factor.dtype).astype(np.float64)
    largest = np.abs(numbers).max(inner_axis, keepdims=True)
    if not np.isfinite(largest).all():
        raise CkptflowError(f"{next(stored_in(factor)).path} holds inf or NaN in an adapter.")
    # Of float64's 53 bits, the sum needs log2(rank), and the two factors share the rest.
    bits = (53 - math.ceil(math.log2(factor.shape[inner_axis]))) // 2
    _, exponent = np.frexp(largest)
    unit = np.ldexp(1.0, exponent - bits)
    rounded: Array = np.rint(numbers / unit) * unit
    return rounded


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _read_bounding_box(
    tensor: Tensor, rows: range, columns: range, read: Read, cell: tuple[int, int]
) -> Array:
    """Read the smallest rectangle of ``tensor`` that covers these rows and columns of a matrix.

    One element of ``tensor``, such as a scale, stands for ``cell`` (rows, columns) of the matrix.
    """
    for axis, indices in enumerate((rows, columns)):
        tensor = narrow(tensor, axis, indices[0] // cell[axis], indices[-1] // cell[axis] + 1)
    return read(tensor)


def _read_float32(tensor: Tensor, rows: range, columns: range, read: Read) -> Array:
    bits = _read_bounding_box(tensor, rows, columns, read, (1, 1))[:: rows.step, :: columns.step]
    return values(bits, tensor.dtype).astype(np.float32)


def _expand_cells(cells: Array, rows: range, columns: range, cell: tuple[int, int]) -> Array:
    """Repeat per-block values, such as scales, to get one for each of these rows and columns.

    ``cells`` has a value for each block of ``cell`` (rows, columns), from the first block that they
    touch. A single row of blocks is left for the caller to broadcast.
    """
    row_cells, column_cells = (
        np.arange(indices.start, indices.stop, indices.step) // size - indices[0] // size
        for indices, size in zip((rows, columns), cell, strict=True)
    )
    expanded: Array = cells.take(column_cells, axis=1)
    return expanded if len(cells) == 1 else expanded.take(row_cells, axis=0)


def _dequantise_tile(matrix: Decoded, rows: range, columns: range, read: Read) -> Array:
    """Return these rows and columns of a quantised matrix as (code - zero point) * scale."""
    codes_per_element = {"fp8": 1, "mxfp4": 2, "int4": 8}[matrix.form]
    codes = _read_bounding_box(matrix.codes, rows, columns, read, (1, codes_per_element))
    packed = codes.view(np.uint8)[:: rows.step]
    table = _decoding_table(matrix.form, matrix.codes.dtype)
    numbers = table.take(packed, axis=0).reshape(len(rows), -1)
    # Whole elements were unpacked, so drop the columns that were not asked for.
    numbers = numbers[:, columns.start % codes_per_element :: columns.step][:, : len(columns)]
    if matrix.zero_points is not None:  # 4 bits each, with 8 rows in one word
        words = _read_bounding_box(matrix.zero_points, rows, columns, read, (8, matrix.cell[1]))
        shifts = 4 * (np.arange(rows.start, rows.stop, rows.step, dtype=np.uint32) % 8)
        nibbles = _expand_cells(words, rows, columns, (8, matrix.cell[1])) >> shifts[:, None] & 15
        numbers = numbers - (nibbles.astype(np.float32) - 8)
    bits = _read_bounding_box(matrix.scales, rows, columns, read, matrix.cell)
    if matrix.scales.dtype in _EXPONENT_DTYPES:  # powers of two, with a bias of 127
        scales = np.ldexp(np.float32(1), bits.astype(np.int32) - 127)
    else:
        scales = values(bits, matrix.scales.dtype).astype(np.float32)
    decoded: Array = numbers * _expand_cells(scales, rows, columns, matrix.cell)
    return decoded


@cache
def _decoding_table(form: str, dtype: str) -> Array:
    """Return the one or two numbers that each byte encodes, the low nibble first."""
    every_byte = np.arange(256, dtype=np.uint8)
    if form == "fp8":
        return values(every_byte, dtype).astype(np.float32)
    if form == "mxfp4":
        nibbles = np.array([*_FP4_VALUES, *(-float(value) for value in _FP4_VALUES)])
    else:
        nibbles = np.arange(-8, 8)
    return np.stack([nibbles[every_byte & 15], nibbles[every_byte >> 4]], 1).astype(np.float32)
