"""Between a stored tensor and the boxes of logical tensors in it, in both directions."""

from collections.abc import Iterator, Mapping

from ckptflow.layouts.table import Box, Entry
from ckptflow.model.rule import ROW_BY_ROW
from ckptflow.tensors.recipes import (
    Tensor,
    alternate,
    cast,
    concat,
    every,
    narrow,
    select,
    shift,
    transpose,
)


def _group_by_expert(entry: Entry) -> list[tuple[Box, ...]]:
    """Return the boxes of each expert in a stacked entry, or all boxes as one group."""
    size = len(entry.boxes) // entry.shape[0] if entry.rule.stacked else len(entry.boxes)
    return [entry.boxes[start : start + size] for start in range(0, len(entry.boxes), size)]


def split_into_boxes(entry: Entry, stored: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Yield each box with its values, which still have the rule's offset in them."""
    rule = entry.rule
    for _ in range(rule.unit_axes):
        stored = select(stored, 0)
    for expert, boxes in enumerate(_group_by_expert(entry)):
        fused = select(stored, expert) if rule.stacked else stored
        if rule.transposed:
            fused = transpose(fused)
        start = 0
        for position, box in enumerate(boxes):
            stop = start + box.stop - box.start
            if rule.interleave == ROW_BY_ROW:
                yield box, every(fused, len(boxes), position)
            else:
                yield box, narrow(fused, 0, start, stop)
            start = stop


def build_rearranged(entry: Entry, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """Yield the stored tensor of a rule that rearranges values: whole, or an expert at a time."""
    rule = entry.rule
    for boxes in _group_by_expert(entry):
        pieces = [narrow(tensors[box.name], 0, box.start, box.stop) for box in boxes]
        fused = alternate(pieces) if rule.interleave == ROW_BY_ROW else concat(pieces)
        if rule.widened:
            fused = cast(fused, "float32", entry.name)
        yield shift(transpose(fused) if rule.transposed else fused, rule.offset)
