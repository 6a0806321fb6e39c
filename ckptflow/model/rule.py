"""Rules say how logical tensors make up a stored one. A table has a rule for each stored key."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

ROWS, COLUMNS = 0, 1
RANKS, ROW_BY_ROW = "ranks", "rows"
TEXT = "text"  # the name of a model's main component


@dataclass(frozen=True)
class Rule:
    """What one key holds."""

    tensors: str | tuple[str, ...]  # of several, those that the block has are joined by rows
    split: int | None = None  # the axis that TP divides; with None, each rank has a copy
    # Joined tensors take turns: by RANKS, ROW_BY_ROW, or as often as the setting of this name says.
    interleave: str | None = None
    head_by_head: tuple[str, ...] = ()  # its first tensors, which also take turns within a turn
    sections: int = 1  # each tensor is so many matrices, such as q, k and v, that take turns too
    transposed: bool = False  # after joining and splitting
    halves_swapped: bool = False  # the second half of its columns comes first
    stacked: bool = False  # all experts, on a first axis
    unit_axes: int = 0  # leading axes of length 1
    offset: int = 0  # added to each value
    widened: bool = False  # to float32
    # It has rows even for those of its tensors that the block lacks. The model never uses them.
    keeps_unused_rows: bool = False
    no_extra_state: bool = False  # in Megatron: its module is not Transformer Engine's
    # Layouts set the rest, to say where the rule applies.
    component: str = TEXT
    block: type | None = None  # with None, it applies to any block that has its tensors
    repeated_in: str = ""  # a component whose layers each store a copy

    @property
    def names(self) -> tuple[str, ...]:
        return (self.tensors,) if isinstance(self.tensors, str) else self.tensors

    @property
    def is_for_experts(self) -> bool:
        return "{expert}" in self.names[0]

    @property
    def rearranges(self) -> bool:
        """Whether storing changes values or their order, beyond copying ranges of rows."""
        reorders = self.transposed or self.halves_swapped or self.interleave == ROW_BY_ROW
        return reorders or bool(self.offset) or self.widened


# Keys are templates, in which {layer} and {expert} stand for numbers.
Table = dict[str, Rule]
ShortTable = Mapping[str, Rule | str | tuple[str, ...]]  # tensor names stand for a plain rule
Rules = list[tuple[str, Rule]]  # unlike in a table, two blocks may use one key


def as_rules(rules: ShortTable) -> Table:
    """Return the table with each bare tensor name made into a plain Rule."""
    return {key: rule if isinstance(rule, Rule) else Rule(rule) for key, rule in rules.items()}


def with_prefix(prefix: str, rules: ShortTable) -> Table:
    """Return the table with ``prefix`` before each key."""
    return {prefix + key: rule for key, rule in as_rules(rules).items()}


def with_biases(weights: ShortTable) -> Table:
    """Return the rules for these weights, and a rule for the bias of each.

    A bias is split with its weight's rows. If TP splits the columns, each rank has the whole bias.
    """
    rules = as_rules(weights)
    biases = {
        key.removesuffix("weight") + "bias": replace(
            rule,
            tensors=tuple(f"{name}_bias" for name in rule.names),
            split=ROWS if rule.split == ROWS else None,
            transposed=False,
        )
        for key, rule in rules.items()
    }
    return rules | biases


def in_component(component: str, rules: ShortTable, prefix: str = "") -> Table:
    """Return the rules for the tensors of another component than the main one."""
    return {
        key: replace(rule, component=component) for key, rule in with_prefix(prefix, rules).items()
    }


def limit_to_block(block: type, rules: Table, component: str = TEXT) -> Rules:
    """Return the rules, limited to the blocks of one class."""
    return [(key, replace(rule, block=block, component=component)) for key, rule in rules.items()]
