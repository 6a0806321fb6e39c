"""Computes dequantised and LoRA-merged matrices, alike for any block size, thread or machine."""

import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.blas import one_blas_thread
from ckptflow.tensors.casting import as_floats, round_to_bits
from ckptflow.tensors.dtypes import ITEM_SIZE, Array, numpy_dtype, values
from ckptflow.tensors.formats import FORMATS, fp8
from ckptflow.tensors.formats.base import scales_from_bits
from ckptflow.tensors.operations import narrow
from ckptflow.tensors.recipes import Computed, Decoded, Merged, Tensor, stored_in

Read = Callable[[Tensor], Array]  # returns a tensor's bits
_TILE = 1 << 17  # values at a time, so that intermediate results stay in the CPU's cache
_WORTH_A_TABLE = 2048  # values for each scale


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
        if look_up_decoded(tensor, "float32", out, read):
            return
        rows, columns = _matrix_indices(tensor, 0), _matrix_indices(tensor, 1)
        numbers = _as_matrix(tensor, out).view(np.float32)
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


def _as_matrix(tensor: Computed, out: Array) -> Array:
    """View a tensor's output with its underlying matrix's own two axes, in their order."""
    ordered = out.T if tensor.axes == (1, 0) else out
    return np.expand_dims(ordered, [axis for axis in (0, 1) if axis not in tensor.axes])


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
    expanded: Array = cells.take(_number_cells(columns, cell[1]), axis=1)
    return expanded if len(cells) == 1 else expanded.take(_number_cells(rows, cell[0]), axis=0)


def _number_cells(indices: range, size: int) -> Array:
    """Return the number of each index's cell, counted from that of the first."""
    return np.arange(indices.start, indices.stop, indices.step) // size - indices[0] // size


def _dequantise_tile(matrix: Decoded, rows: range, columns: range, read: Read) -> Array:
    """Return these rows and columns of a quantised matrix as (code - zero point) * scale."""
    form = FORMATS[matrix.form]
    # A unit is the fewest elements that hold whole codes, such as an int32 with eight of them.
    first_unit, last_unit = columns[0] // form.unit_values, columns[-1] // form.unit_values
    unit_size = form.unit_bytes // ITEM_SIZE[matrix.codes.dtype]
    elements = range(first_unit * unit_size, (last_unit + 1) * unit_size)
    codes = _read_bounding_box(matrix.codes, rows, elements, read, (1, 1))
    numbers = form.unpack(codes.view(np.uint8)[:: rows.step], matrix.codes.dtype)
    numbers = numbers[:, columns.start % form.unit_values :: columns.step][:, : len(columns)]
    if matrix.scales is None:
        return numbers
    if matrix.zero_points is not None:  # 4 bits each, with 8 rows in one word
        words = _read_bounding_box(matrix.zero_points, rows, columns, read, (8, matrix.cell[1]))
        shifts = 4 * (np.arange(rows.start, rows.stop, rows.step, dtype=np.uint32) % 8)
        nibbles = _expand_cells(words, rows, columns, (8, matrix.cell[1])) >> shifts[:, None] & 15
        numbers = numbers - (nibbles.astype(np.float32) - 8)
    scales = _read_scales(matrix, rows, columns, read)
    decoded: Array = numbers * _expand_cells(scales, rows, columns, matrix.cell)
    return decoded


def _read_scales(matrix: Decoded, rows: range, columns: range, read: Read) -> Array:
    assert matrix.scales is not None
    bits = _read_bounding_box(matrix.scales, rows, columns, read, matrix.cell)
    return scales_from_bits(bits, matrix.scales.dtype)


def look_up_decoded(tensor: Computed, dtype: str, out: Array, read: Read) -> bool:
    """Decode FP8 straight to ``dtype``, through a table of the 256 results for each scale.

    Return False, with nothing done, if this is no FP8 matrix with large cells, or if rounding
    would turn some result into zero or infinity, which the usual cast counts or refuses.
    """
    matrix = tensor.matrix
    if not isinstance(matrix, Decoded) or matrix.form != "fp8" or dtype == "float64":
        return False
    rows, columns = _matrix_indices(tensor, 0), _matrix_indices(tensor, 1)
    if min(matrix.cell[0], len(rows)) * min(matrix.cell[1], len(columns)) < _WORTH_A_TABLE:
        return False
    with np.errstate(all="ignore"):
        scales = _read_scales(matrix, rows, columns, read)
        exact = scales[:, :, None] * fp8.list_values(matrix.codes.dtype)
        tables = round_to_bits(exact, dtype)
    rounded = as_floats(tables, dtype)
    if (np.isinf(rounded) != np.isinf(exact)).any() or ((rounded == 0) != (exact == 0)).any():
        return False
    codes = _read_bounding_box(matrix.codes, rows, columns, read, (1, 1))
    codes, result = codes[:: rows.step, :: columns.step], _as_matrix(tensor, out)
    index_dtype = np.min_scalar_type(tables[0].size)
    table_starts = (256 * _number_cells(columns, matrix.cell[1])).astype(index_dtype)
    band_of_row = _number_cells(rows, matrix.cell[0])
    band_starts = np.searchsorted(band_of_row, range(len(tables) + 1))
    height = max(_TILE // 4 // len(columns), 1)  # numpy widens each index to 8 bytes
    for table, (start, stop) in zip(tables, itertools.pairwise(band_starts), strict=True):
        for top in range(start, stop, height):
            tile = slice(top, min(top + height, stop))
            table.take(codes[tile] + table_starts, out=result[tile], mode="wrap")
    return True
