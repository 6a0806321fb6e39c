"""Tensors that one layout stores with 1 subtracted. Rounding that can lose bits."""

from ckptflow.checks.distance import distance
from ckptflow.output.manifest import Offsets
from ckptflow.tensors.recipes import Shifted, Tensor, shift
from ckptflow.tensors.stream import Reader


def as_stored(source: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values that the output's files must have for a logical tensor, and do have."""
    undone = -output.by if isinstance(output, Shifted) else 0
    return shift(source, undone), shift(output, undone)


def is_shifted_on_one_side(source: Tensor, output: Tensor) -> bool:
    """Return whether exactly one of the two is stored with an offset."""
    return isinstance(source, Shifted) != isinstance(output, Shifted)


def measure_rounding(pairs: list[tuple[Tensor, Tensor]]) -> Offsets | None:
    """Measure what rounding loses in those pairs of source and output where one is shifted."""
    if not (crossing := [pair for pair in pairs if is_shifted_on_one_side(*pair)]):
        return None
    with Reader() as reader:
        # Converting back is converting with the two exchanged.
        gaps = [distance(reader, *as_stored(output, source)) for source, output in crossing]
    return Offsets(
        tensors=len(crossing),
        by=1 if isinstance(crossing[0][0], Shifted) else -1,
        values=sum(source.size for source, _ in crossing),
        lost=sum(gap.elements for gap in gaps),
        largest=max(gap.largest for gap in gaps),
    )


def describe(offsets: Offsets) -> str:
    """Describe the shifted tensors for the verdict."""
    what = f"{offsets.tensors:,} norm weights {'plus' if offsets.by > 0 else 'minus'} 1"
    if not offsets.lost:
        return f"{what}, which converting back restores exactly"
    return (
        f"{what}, rounded: converting back changes {offsets.lost:,} of their {offsets.values:,} "
        f"values (by up to {offsets.largest:.2g})"
    )
