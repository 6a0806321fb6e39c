"""Between a stored tensor and the boxes of logical tensors in it, in both directions."""

from collections.abc import Iterator, Mapping

from ckptflow.layouts.table import ROW_BY_ROW, Box, Entry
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


def _by_expert(entry: Entry) -> list[tuple[Box, ...]]:
    each = len(entry.boxes) // entry.shape[0] if entry.rule.stacked else len(entry.boxes)
    return [entry.boxes[start : start + each] for start in range(0, len(entry.boxes), each)]


def pieces(entry: Entry, stored: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Each part, still with the rule's offset in it."""
    rule = entry.rule
    for _ in range(rule.unit_axes):
        stored = select(stored, 0)
    for expert, parts in enumerate(_by_expert(entry)):
        joined = select(stored, expert) if rule.stacked else stored
        if rule.transposed:
            joined = transpose(joined)
        start = 0
        for turn, part in enumerate(parts):
            stop = start + part.stop - part.start
            if rule.interleave == ROW_BY_ROW:
                yield part, every(joined, len(parts), turn)
            else:
                yield part, narrow(joined, 0, start, stop)
            start = stop


def rearranged(entry: Entry, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """The stored tensor of a rule that rearranges: whole, or an expert at a time."""
    rule = entry.rule
    for parts in _by_expert(entry):
        boxes = [narrow(tensors[part.name], 0, part.start, part.stop) for part in parts]
        joined = alternate(boxes) if rule.interleave == ROW_BY_ROW else concat(boxes)
        if rule.widened:
            joined = cast(joined, "float32", entry.name)
        yield shift(transpose(joined) if rule.transposed else joined, rule.offset)
