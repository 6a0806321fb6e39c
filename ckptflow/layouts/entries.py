"""Between a stored tensor and the boxes of logical tensors in it, in both directions."""

from collections.abc import Iterator, Mapping

from ckptflow.layouts.table import Box, Entry
from ckptflow.model.rule import COLUMNS, ROW_BY_ROW
from ckptflow.tensors.operations import (
    alternate,
    cast,
    concat,
    every,
    narrow,
    select,
    shift,
    stack,
    transpose,
)
from ckptflow.tensors.padding import pad
from ckptflow.tensors.recipes import Tensor


def _group_by_expert(entry: Entry) -> list[tuple[Box, ...]]:
    """Return the row ranges (boxes) of a tensor of fused experts, one tuple for each expert.

    Any other tensor gives a single tuple.
    """
    size = len(entry.boxes) // entry.shape[0] if entry.rule.stacked else len(entry.boxes)
    return [entry.boxes[start : start + size] for start in range(0, len(entry.boxes), size)]


def split_into_boxes(entry: Entry, stored: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Unfuse a stored tensor: yield each logical row range (box) in it, with its values.

    ``rule.offset``, a constant that the layout adds to each value, is not yet subtracted.
    """
    rule = entry.rule
    for _ in range(rule.unit_axes):
        stored = select(stored, 0)
    for expert, boxes in enumerate(_group_by_expert(entry)):
        fused = select(stored, expert) if rule.stacked else stored
        if rule.transposed:
            fused = transpose(fused)
        if rule.halves_swapped:
            fused = _swap_halves(fused)
        start = 0
        for position, box in enumerate(boxes):
            stop = start + box.stop - box.start
            if rule.interleave == ROW_BY_ROW:
                yield box, every(fused, len(boxes), position)
            else:
                yield box, narrow(fused, 0, start, stop)
            start = stop


def _swap_halves(matrix: Tensor) -> Tensor:
    width = matrix.shape[COLUMNS]
    halves = narrow(matrix, COLUMNS, width // 2, width), narrow(matrix, COLUMNS, 0, width // 2)
    return concat(list(halves), COLUMNS)


def _read_box(tensor: Tensor, box: Box) -> Tensor:
    rows = narrow(tensor, 0, box.start, box.stop)
    return narrow(rows, COLUMNS, *box.columns) if box.columns else rows


def build_stored(entry: Entry, tensors: Mapping[str, Tensor]) -> Tensor:
    """Return a stored tensor as one recipe, made of the logical ``tensors``."""
    padded = {box.name: tensors[box.name] for box in entry.boxes}
    for box in entry.boxes:
        padded[box.name] = pad(padded[box.name], box.stop)
    matrices = list(build_rearranged(entry, padded))
    stored = stack(matrices) if entry.rule.stacked else matrices[0]
    for _ in range(entry.rule.unit_axes):
        stored = stack([stored])
    return stored


def build_rearranged(entry: Entry, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """Build a stored tensor that needs a transpose, offset, cast or row-by-row interleaving.

    Yield it whole or, for fused experts, one expert at a time. ``tensors`` has the logical ones.
    """
    rule = entry.rule
    for boxes in _group_by_expert(entry):
        pieces = [_read_box(tensors[box.name], box) for box in boxes]
        fused = alternate(pieces) if rule.interleave == ROW_BY_ROW else concat(pieces)
        if rule.halves_swapped:
            fused = _swap_halves(fused)
        if rule.widened:
            fused = cast(fused, "float32", entry.name)
        yield shift(transpose(fused) if rule.transposed else fused, rule.offset)
