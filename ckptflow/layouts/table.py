"""Layout tables, and their expansion into entries: writing follows those, reading inverts them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from ckptflow.families.base import COUNTERS, Architecture, Facts
from ckptflow.layouts.checkpoint import Options
from ckptflow.tensors.recipes import Shape, Tensor, resized, rows

ROWS, COLUMNS = 0, 1


class Rule(NamedTuple):
    """What one key holds."""

    kinds: str  # several, space-separated, are joined by rows
    split: int | None = None  # the axis that tensor ranks divide; None: each rank has a copy
    # Joined kinds take turns, once for each KV head or for each rank.
    interleave: Literal["heads", "ranks"] | None = None
    transposed: bool = False
    unit_axes: int = 0  # leading axes of length 1


Table = dict[str, Rule]  # by key template


def table(prefix: str, rules: Mapping[str, Rule | str]) -> Table:
    return {prefix + key: r if isinstance(r, Rule) else Rule(r) for key, r in rules.items()}


def with_biases(rules: Table) -> Table:
    """Add a ``bias`` beside each ``weight``. Where columns are split, each rank has all of it."""
    biases = {
        key.removesuffix("weight") + "bias": rule._replace(
            kinds=" ".join(f"{kind}_bias" for kind in rule.kinds.split()),
            split=ROWS if rule.split == ROWS else None,
        )
        for key, rule in rules.items()
    }
    return rules | biases


def aliased(alias: str, rules: Table) -> Table:
    """The same rules for a second set of kinds, such as a text tower's."""
    return {
        key: rule._replace(kinds=" ".join(alias + kind for kind in rule.kinds.split()))
        for key, rule in rules.items()
    }


class Part(Struct, frozen=True, gc=False):
    """A box of a logical tensor. Rows past the tensor's end are padding."""

    name: str
    start: int
    stop: int
    columns: tuple[int, int] | None = None


class Entry(Struct, frozen=True, gc=False):
    """A stored tensor: its parts, one under another."""

    rank: str
    key: str
    shape: Shape
    parts: tuple[Part, ...]
    rule: Rule


# (key template, layer and expert numbers, tensor rank) -> each (rank file, key) that gets it
Placer = Callable[[str, dict[str, int], int], Iterable[tuple[str, str]]]


def unranked(template: str, index: dict[str, int], _: int) -> Iterable[tuple[str, str]]:
    return [("", template.format_map(index))]


def by_rank(file_name: str) -> Placer:
    return lambda template, index, rank: [(file_name.format(rank), template.format_map(index))]


def expand(rules: Table, arch: Architecture, options: Options, place: Placer) -> list[Entry]:
    """The entries of a model, layer by layer. Rules for kinds that it lacks are passed over."""
    numbered: list[tuple[tuple[int, ...], list[Entry]]] = []
    for template, rule in rules.items():
        kinds = rule.kinds.split()
        if not all(map(arch.has, kinds)):
            continue
        cuts = _cuts(rule, kinds, arch, options)
        for index in arch.indices(kinds[0]):
            names = {kind: arch.KINDS[kind].template.format_map(index) for kind in kinds}
            entries: list[Entry] = []
            for tensor_rank, (shape, boxes) in enumerate(cuts):
                parts = tuple(Part(names[b.name], b.start, b.stop, b.columns) for b in boxes)
                places = place(template, index, tensor_rank)
                entries += (Entry(rank, key, shape, parts, rule) for rank, key in places)
            numbered.append((tuple(index.values()), entries))
    return [entry for _, entries in sorted(numbered, key=lambda n: n[0]) for entry in entries]


def _cuts(
    rule: Rule, kinds: list[str], arch: Architecture, options: Options
) -> list[tuple[Shape, list[Part]]]:
    """Each tensor rank's shape and boxes, named by kind."""
    shapes = {kind: arch.shape(kind)[:: -1 if rule.transposed else 1] for kind in kinds}
    axes = arch.KINDS[kinds[0]].axes
    if axes[:1] == ("vocab_size",) and options.padded_vocab:
        shapes = {kind: resized(shape, 0, options.padded_vocab) for kind, shape in shapes.items()}
    kv_heads = getattr(arch, "num_kv_heads", 1)
    turns = {"heads": kv_heads, "ranks": options.tp, None: 1}[rule.interleave]
    boxes = [
        Part(kind, rows(shape) * turn // turns, rows(shape) * (turn + 1) // turns)
        for turn in range(turns)
        for kind, shape in shapes.items()
    ]
    whole = shapes[kinds[0]] and resized(shapes[kinds[0]], 0, sum(map(rows, shapes.values())))
    if rule.split is None or options.tp == 1:
        return [((1,) * rule.unit_axes + whole, boxes)] * options.tp
    copies = options.kv_copies if axes[0] == "kv_size" else 1
    step = whole[rule.split] // (options.tp // copies)
    spans = [(r // copies * step, (r // copies + 1) * step) for r in range(options.tp)]
    shape = resized(whole, rule.split, step)
    if rule.split == COLUMNS:
        return [(shape, [Part(b.name, b.start, b.stop, span) for b in boxes]) for span in spans]
    return [(shape, _between(boxes, *span)) for span in spans]


def _between(boxes: list[Part], start: int, stop: int) -> list[Part]:
    """Rows ``start`` to ``stop`` of the stacked boxes."""
    kept = []
    for box in boxes:
        height = box.stop - box.start
        if start < height and stop > 0:
            kept.append(Part(box.name, box.start + max(start, 0), box.start + min(stop, height)))
        start, stop = start - height, stop - height
    return kept


def measure(
    rules: Table, family: type[Architecture], tensors: Mapping[str, Tensor], tp: int = 1
) -> Facts:
    """The sizes that one rank's tensors show, by axis name. The first rule to show one wins."""
    facts: Facts = {}
    for template, rule in rules.items():
        tensor = tensors.get(template.format_map(dict.fromkeys(COUNTERS, 0)))
        if tensor is None or not math.prod(tensor.shape):
            continue
        kind = family.KINDS[rule.kinds.split()[0]]
        if kind.when in family.__struct_fields__ and kind.when not in COUNTERS.values():
            facts.setdefault(kind.when, True if kind.when not in kind.axes else None)
        shape = [n * tp if axis == rule.split else n for axis, n in enumerate(tensor.shape)]
        shape = shape[rule.unit_axes :][:: -1 if rule.transposed else 1]
        if " " not in rule.kinds and len(shape) == len(kind.axes):
            facts |= {a: n for a, n in zip(kind.axes, shape, strict=True) if not facts.get(a)}
        for counter, fact in COUNTERS.items():
            before, marker, _ = template.partition(f"{{{counter}}}")
            if marker and fact not in facts:
                pattern = re.compile(re.escape(before.format(layer=0)) + r"(\d{1,9})\.")
                facts[fact] = 1 + max(int(m[1]) for m in map(pattern.match, tensors) if m)
    return {name: value for name, value in facts.items() if value is not None}
