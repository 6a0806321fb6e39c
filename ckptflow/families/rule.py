"""How logical tensors make up a stored one. Layouts have tables of these, and families a few."""

from typing import NamedTuple

ROWS, COLUMNS = 0, 1
RANKS, ROW_BY_ROW = "ranks", "rows"


class Rule(NamedTuple):
    """What one key holds."""

    kinds: str  # space-separated; those that a model has are joined by rows
    split: int | None = None  # the axis that tensor ranks divide; None: each rank has a copy
    # Joined kinds take turns: by RANKS, ROW_BY_ROW, or as often as the fact of this name says.
    interleave: str | None = None
    transposed: bool = False  # after joining
    stacked: bool = False  # all experts, on a first axis
    unit_axes: int = 0  # leading axes of length 1
    offset: int = 0  # added to each value
    widened: bool = False  # to float32
    beside: str = ""  # a kind; the rule then holds only in the layers that have it

    @property
    def rearranges(self) -> bool:
        """Whether the stored bytes are other than runs of the logical tensors' rows."""
        return self.transposed or self.interleave == ROW_BY_ROW or bool(self.offset) or self.widened
