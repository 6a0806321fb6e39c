"""Tensors that one layout stores with 1 subtracted. Rounding that can lose bits."""

from ckptflow.checks.distance import distance
from ckptflow.output.manifest import Offsets
from ckptflow.tensors.operations import shift
from ckptflow.tensors.recipes import Shifted, Tensor
from ckptflow.tensors.stream import Reader


def as_stored(source: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Return the expected and the actual values of a tensor, as the output's files store it.

    If the output's layout stores the tensor minus 1, both get that shift.
    """
    stored_shift = -output.by if isinstance(output, Shifted) else 0
    return shift(source, stored_shift), shift(output, stored_shift)


def is_shifted_on_one_side(source: Tensor, output: Tensor) -> bool:
    """Return whether exactly one of the two is stored with an offset."""
    return isinstance(source, Shifted) != isinstance(output, Shifted)


def measure_rounding(pairs: list[tuple[Tensor, Tensor]]) -> Offsets | None:
    """Measure what a round trip loses in the (source, output) pairs with just one side shifted.

    A shifted tensor is a norm weight that is stored minus 1. Return None if there is no such pair.
    """
    shifted_pairs = [pair for pair in pairs if is_shifted_on_one_side(*pair)]
    if not shifted_pairs:
        return None
    first_source, _ = shifted_pairs[0]
    with Reader() as reader:
        # Exchanging source and output gives the result of converting back.
        distances = [
            distance(reader, *as_stored(output, source)) for source, output in shifted_pairs
        ]
    return Offsets(
        tensors=len(shifted_pairs),
        by=1 if isinstance(first_source, Shifted) else -1,
        values=sum(source.size for source, _ in shifted_pairs),
        lost=sum(each.elements for each in distances),
        largest=max(each.largest for each in distances),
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
