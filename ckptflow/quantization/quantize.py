"""Builds the tensors that store each quantised weight: its codes, its scales and its shape."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.containers.base import Item
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Description, WeightFormat
from ckptflow.layouts.entries import build_rearranged
from ckptflow.layouts.table import Entry
from ckptflow.quantization import selection
from ckptflow.tensors import quantizing
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.formats import FORMATS
from ckptflow.tensors.operations import concat, shift, transpose
from ckptflow.tensors.recipes import Encoding, Tensor, Zeros


class Piece(NamedTuple):
    """A matrix whose columns are divided among stored tensors, which take them row by row."""

    tensor: Tensor
    columns_by_key: dict[str, tuple[int, int]]

    def count_bytes(self, key: str) -> int:
        """Return how many bytes of the stored tensor ``key`` this piece gives."""
        start, stop = self.columns_by_key[key]
        return self.tensor.shape[0] * (stop - start) * ITEM_SIZE[self.tensor.dtype]


class QuantisedWeight(NamedTuple):
    entry: Entry
    encoding: Encoding
    items: list[Item]  # the tensors that store it
    pieces: list[Piece]  # their contents, in order


class Quantised(NamedTuple):
    weights: dict[str, QuantisedWeight]  # by the key that each has in floats
    config_keys: dict[str, Any]
    warnings: list[str]

    def describe_rule(self) -> str:
        encodings = dict.fromkeys(weight.encoding for weight in self.weights.values())
        rules = (FORMATS[encoding.form].describe(encoding) for encoding in encodings)
        return " and ".join(dict.fromkeys(rules))


def quantize(output: Description, tensors: Mapping[str, Tensor]) -> Quantised:
    """Return the output's quantised weights, which are none without target.quantize.

    ``tensors`` are the logical ones, cast and in the layout's rotary order.
    """
    if not output.options.quantize:
        return Quantised({}, {}, [])
    layout = LAYOUTS[output.layout]
    omitted, every_entry = (
        layout.omitted(output),
        layout.entries_to_write(output.arch, output.options),
    )
    entries = [entry for entry in every_entry if entry.name not in omitted]
    formats = selection.select_weights(output, entries)
    chosen = [(entry, formats[entry.key]) for entry in entries if entry.key in formats]
    if problems := [problem for pair in chosen if (problem := _find_shape_problem(*pair))]:
        raise CkptflowError(
            f"target.quantize={output.options.quantize} cannot hold these weights of "
            f"{output.path}.{bullets(problems)}"
        )
    return Quantised(
        {entry.key: _build_weight(entry, each, tensors) for entry, each in chosen},
        selection.build_config_keys(output, entries, formats),
        selection.warn_for_vllm(entries, formats)
        + selection.warn_for_transformers(entries, formats),
    )


def _is_transposed_back(entry: Entry, weight_format: WeightFormat) -> bool:
    """Return whether it is gpt-oss's experts, which are inputs x outputs only in floats."""
    return weight_format.encoding.form == "mxfp4" and len(entry.shape) == 3


def _find_shape_problem(entry: Entry, weight_format: WeightFormat) -> str | None:
    if len(entry.shape) != (3 if entry.rule.stacked else 2) or not math.prod(entry.shape):
        return f"{entry.key} is {list(entry.shape)}, and no matrix"
    columns = entry.shape[-2 if _is_transposed_back(entry, weight_format) else -1]
    _, group_size = weight_format.encoding.cell
    if weight_format.encoding.form != "fp8" and columns % group_size:
        return f"{entry.key} has rows of {columns} values, which is no multiple of {group_size}"
    return None


def _build_weight(
    entry: Entry, weight_format: WeightFormat, tensors: Mapping[str, Tensor]
) -> QuantisedWeight:
    encoding, matrices = weight_format.encoding, list(build_rearranged(entry, tensors))
    if _is_transposed_back(entry, weight_format):
        matrices = list(map(transpose, matrices))
    codes, *scales = items = _list_items(entry, weight_format, matrices[0].shape)
    pieces = []
    for matrix in matrices:
        for bands in quantizing.encode(matrix, encoding, entry.key):
            end_of_codes = quantizing.find_scales(bands)
            columns = {codes.key[0]: (0, end_of_codes)}
            columns |= {item.key[0]: (end_of_codes, bands.shape[1]) for item in scales}
            pieces.append(Piece(bands, columns))
    if dtype := weight_format.shape_dtype:
        key, zero = f"{entry.key}_shape", Zeros(dtype, (1, 1))
        lengths = concat([shift(zero, by=length) for length in entry.shape], axis=1)
        items.append(Item((key,), dtype, (2,)))
        pieces.append(Piece(lengths, {key: (0, 2)}))
    return QuantisedWeight(entry, encoding, items, pieces)


def _list_items(entry: Entry, weight_format: WeightFormat, shape: tuple[int, ...]) -> list[Item]:
    """Return the codes' tensor, and the scales' if they have one. ``shape`` is one matrix's."""
    encoding, (rows, columns), experts = weight_format.encoding, shape, entry.shape[:-2]
    names = {"key": entry.key, "module": entry.key.removesuffix(".weight")}
    cells = math.ceil(rows / encoding.cell[0]), math.ceil(columns / encoding.cell[1])
    row_length = (
        quantizing.count_code_bytes(encoding, columns) // ITEM_SIZE[weight_format.codes_dtype]
    )
    # gpt-oss has an axis for the bytes of each cell.
    row = (
        (cells[1], row_length // cells[1])
        if _is_transposed_back(entry, weight_format)
        else (row_length,)
    )
    codes_key, scales_key = weight_format.codes_key, weight_format.scales_key
    items = [
        Item((codes_key.format_map(names),), weight_format.codes_dtype, (*experts, rows, *row))
    ]
    if scales_key:
        items.append(
            Item((scales_key.format_map(names),), encoding.scale_dtype, (*experts, *cells))
        )
    return items
