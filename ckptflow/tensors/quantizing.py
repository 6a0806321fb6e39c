"""Quantises matrices, alike for any block size, thread or machine."""

import math

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.casting import as_floats
from ckptflow.tensors.dtypes import ITEM_SIZE, Array
from ckptflow.tensors.formats import FORMATS, q8_0
from ckptflow.tensors.formats.base import scales_from_bits, scales_to_bits
from ckptflow.tensors.operations import narrow, row_multiple
from ckptflow.tensors.recipes import Encoded, Encoding, Tensor

_TILE = 1 << 17  # values at a time, so that intermediate results stay in the CPU's cache


def count_code_bytes(encoding: Encoding, columns: int) -> int:
    """Return the size of the codes of so many values of one row."""
    form = FORMATS[encoding.form]
    return columns // form.unit_values * form.unit_bytes


def encode(matrix: Tensor, encoding: Encoding, name: str) -> list[Encoded]:
    """Return the recipe of a matrix's whole bands of cells, and of a last, lower band if any."""
    (rows, columns), height = matrix.shape, encoding.cell[0]
    scale_bytes = math.ceil(columns / encoding.cell[1]) * ITEM_SIZE.get(encoding.scale_dtype, 0)

    def build(first_row: int, bands: int, band_rows: int) -> Encoded:
        shape = (bands, band_rows * count_code_bytes(encoding, columns) + scale_bytes)
        return Encoded("uint8", shape, matrix, encoding, first_row, band_rows, name)

    whole_bands, last_rows = divmod(rows, height)
    recipes = build(0, whole_bands, height), build(rows - last_rows, 1, last_rows)
    return [recipe for recipe in recipes if recipe.shape[0] and recipe.band_rows]


def find_scales(tensor: Encoded) -> int:
    """Return the column at which each band's codes end, and its scales begin."""
    return tensor.band_rows * count_code_bytes(tensor.encoding, tensor.base.shape[1])


def find_operand(tensor: Encoded) -> tuple[Tensor, int]:
    """Return the rows of the matrix to read, and how many of them come before the first band.

    A band may begin or end inside an attention head, which can only be read whole.
    """
    multiple = row_multiple(tensor.base)
    skipped_rows = tensor.first_row % multiple
    stop = tensor.first_row + tensor.shape[0] * tensor.band_rows
    operand = narrow(tensor.base, 0, tensor.first_row - skipped_rows, stop + -stop % multiple)
    return operand, skipped_rows


def fill(tensor: Encoded, out: Array, bits: Array) -> None:
    """Quantise into ``out``, a tile at a time. ``bits`` begin with the first band's rows."""
    band_count, band_rows, columns = tensor.shape[0], tensor.band_rows, tensor.base.shape[1]
    encoding, cell_width = tensor.encoding, tensor.encoding.cell[1]
    bands = bits[: band_count * band_rows].reshape(band_count, band_rows, columns)
    codes, scales = np.split(out, [find_scales(tensor)], axis=1)
    codes = codes.reshape(band_count, band_rows, -1)  # splitting an axis always gives a view
    tile_width = max(_TILE // band_rows // cell_width, 1) * cell_width
    tile_bands = max(_TILE // band_rows // columns, 1)
    for top in range(0, band_count, tile_bands):
        down = slice(top, top + tile_bands)
        for left in range(0, columns, tile_width):
            tile_codes, tile_scales = _encode_tile(tensor, bands[down, :, left : left + tile_width])
            start = count_code_bytes(encoding, left)
            codes[down, :, start : start + tile_codes.shape[2]] = tile_codes
            if encoding.scale_dtype:
                start = left // cell_width * tile_scales.itemsize
                scale_bytes = tile_scales.view(np.uint8)
                scales[down, start : start + scale_bytes.shape[1]] = scale_bytes


def _encode_tile(tensor: Encoded, bits: Array) -> tuple[Array, Array]:
    """Return the codes and the scales' bits of a tile, which is bands x rows x columns."""
    encoding, dtype, form = tensor.encoding, tensor.base.dtype, FORMATS[tensor.encoding.form]
    bands, band_rows, columns = bits.shape
    if missing := -columns % encoding.cell[1]:  # the matrix's last cell is narrower
        bits = np.pad(bits, ((0, 0), (0, 0), (0, missing)))
    cells = bits.reshape(bands, band_rows, -1, encoding.cell[1])
    # Without their signs, floats are ordered as their bits are, with infinity and NaN on top.
    magnitudes = cells & (np.iinfo(bits.dtype).max >> 1)
    with np.errstate(all="ignore"):
        largest = as_floats(magnitudes.max(axis=1).max(axis=-1), dtype).astype(np.float32)
        scales = form.choose_scales(largest, encoding)
        scale_dtype = encoding.scale_dtype or q8_0.SCALE_DTYPE
        scale_bits = scales_to_bits(scales, scale_dtype)
        _require_finite(tensor, largest, scales_from_bits(scale_bits, scale_dtype))
        numbers = as_floats(cells, dtype).astype(np.float32, copy=False)
        codes = form.pack(numbers, scales[:, None, :, None]).reshape(bands, band_rows, -1)
    return codes[:, :, : count_code_bytes(encoding, columns)], scale_bits


def _require_finite(tensor: Encoded, largest: Array, stored_scales: Array) -> None:
    if not np.isfinite(largest).all():
        what = "a NaN" if np.isnan(largest).any() else "an infinity"
        raise CkptflowError(
            f"{tensor.name} holds {what}, which cannot be quantised. Take an earlier checkpoint, "
            "or leave out target.quantize."
        )
    if not np.isfinite(stored_scales).all():
        raise CkptflowError(
            f"{tensor.name} holds {largest.max():g}, which is too large for the scales of "
            f"{tensor.encoding.form}. Leave out target.quantize."
        )
