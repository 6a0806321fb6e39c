"""Tensors that one layout stores with 1 subtracted. Rounding that can lose bits."""

from ckptflow.checks.distance import distance
from ckptflow.output.manifest import Offsets
from ckptflow.tensors.recipes import Shifted, Tensor, shift
from ckptflow.tensors.stream import Reader


def as_stored(source: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """What the output's files must hold for a logical tensor, and what they do hold."""
    undone = -output.by if isinstance(output, Shifted) else 0
    return shift(source, undone), shift(output, undone)


def crosses(source: Tensor, output: Tensor) -> bool:
    return isinstance(source, Shifted) != isinstance(output, Shifted)


def cost_of(pairs: list[tuple[Tensor, Tensor]]) -> Offsets | None:
    """For pairs of logical tensors that ``as_stored`` has found equal."""
    if not (crossing := [pair for pair in pairs if crosses(*pair)]):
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


def in_words(offsets: Offsets) -> str:
    what = f"{offsets.tensors:,} norm weights {'plus' if offsets.by > 0 else 'minus'} 1"
    if not offsets.lost:
        return f"{what}, all of whose values would return"
    return (
        f"{what}, rounded, of whose {offsets.values:,} values {offsets.lost:,} would not return "
        f"(by up to {offsets.largest:.2g})"
    )
