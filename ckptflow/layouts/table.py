"""Layout tables, and their expansion into entries: writing follows those, reading inverts them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.families.base import COUNTERS, Architecture, Settings
from ckptflow.families.rule import COLUMNS, RANKS, ROW_BY_ROW, ROWS, Rule
from ckptflow.layouts.checkpoint import Options
from ckptflow.tensors.recipes import Shape, Tensor, interned, resized, rows

__all__ = ["COLUMNS", "RANKS", "ROWS", "ROW_BY_ROW", "Rule"]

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


class Box(Struct, frozen=True, gc=False):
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
    boxes: tuple[Box, ...]
    rule: Rule

    @property
    def name(self) -> str:
        """The first logical tensor in it."""
        return self.boxes[0].name


class Cut(NamedTuple):
    """One tensor rank's share of a rule: its shape, and its boxes, named by kind."""

    shape: Shape
    boxes: list[Box]


# (key template, layer and expert numbers, tensor rank) -> each (rank file, key) that gets it
Placer = Callable[[str, dict[str, int], int], Iterable[tuple[str, str]]]


def unranked(template: str, index: dict[str, int], _: int) -> Iterable[tuple[str, str]]:
    return [("", template.format_map(index))]


def by_rank(file_name: str) -> Placer:
    return lambda template, index, rank: [(file_name.format(rank), template.format_map(index))]


def expand(rules: Table, arch: Architecture, options: Options, place: Placer) -> Iterator[Entry]:
    """The entries of a model, layer by layer. Kinds that it lacks are passed over."""
    rules = {key: narrowed for key, rule in rules.items() if (narrowed := _for(arch, rule))}
    cuts = {key: _cuts(rule, arch, options) for key, rule in rules.items()}
    instances = [
        (template, index)
        for template, rule in rules.items()
        for index in arch.indices(rule.beside or rule.kinds.split()[0])
        if not (rule.stacked and index["expert"])
    ]
    for template, index in sorted(instances, key=lambda instance: tuple(instance[1].values())):
        rule, held = rules[template], [index]
        if rule.stacked:
            held = [index | {"expert": n} for n in range(getattr(arch, COUNTERS["expert"]))]
        templates = {kind: arch.KINDS[kind].template for kind in rule.kinds.split()}
        names = [{kind: t.format_map(each) for kind, t in templates.items()} for each in held]
        for tensor_rank, (shape, boxes) in enumerate(cuts[template]):
            parts = tuple(
                Box(name[box.name], box.start, box.stop, box.columns)
                for name in names
                for box in boxes
            )
            whole = (len(held), *shape) if rule.stacked else shape
            for rank, key in place(template, index, tensor_rank):
                yield Entry(interned(rank), interned(key), whole, parts, rule)


def _for(arch: Architecture, rule: Rule) -> Rule | None:
    kinds = [kind for kind in rule.kinds.split() if arch.has(kind)]
    return rule._replace(kinds=" ".join(kinds)) if kinds else None


def _cuts(rule: Rule, arch: Architecture, options: Options) -> list[Cut]:
    kind = arch.KINDS[rule.kinds.split()[0]]
    ranks = options.expert_tp if "{expert}" in kind.template else options.tp
    whole = _fused(rule, arch, options.padded_vocab, ranks)
    if rule.split is None or ranks == 1:
        shape = whole.shape[::-1] if rule.transposed else whole.shape
        return [whole._replace(shape=(1,) * rule.unit_axes + shape)] * ranks
    # Neighbours may get the same share of the KV heads.
    copies = options.kv_copies if kind.axes[0] == "kv_size" else 1
    length = whole.shape[rule.split] // (ranks // copies)
    cuts = []
    for rank in range(ranks):
        start = rank // copies * length
        if rule.split == COLUMNS:
            boxes = [replace(box, columns=(start, start + length)) for box in whole.boxes]
        else:
            boxes = _between(whole.boxes, start, start + length)
        cuts.append(Cut(resized(whole.shape, rule.split, length), boxes))
    return cuts


def _fused(rule: Rule, arch: Architecture, padded_vocab: int | None, ranks: int) -> Cut:
    """The rule's kinds as one tensor, before any split: padded, and taking turns by rows."""
    shapes = {kind: arch.shape(kind) for kind in rule.kinds.split()}
    for kind, shape in shapes.items():
        if padded_vocab and arch.KINDS[kind].axes[:1] == ("vocab_size",):
            shapes[kind] = resized(shape, 0, padded_vocab)
    turns = 1  # ROW_BY_ROW would take a box for each row, so a recipe does that
    if rule.interleave and rule.interleave != ROW_BY_ROW:
        turns = ranks if rule.interleave == RANKS else getattr(arch, rule.interleave)
    boxes = [
        Box(kind, rows(shape) * turn // turns, rows(shape) * (turn + 1) // turns)
        for turn in range(turns)
        for kind, shape in shapes.items()
    ]
    first, *others = shapes.values()
    return Cut(resized(first, 0, sum(map(rows, shapes.values()))) if others else first, boxes)


def _between(boxes: list[Box], start: int, stop: int) -> list[Box]:
    """Rows ``start`` to ``stop`` of the stacked boxes."""
    kept = []
    for box in boxes:
        height = box.stop - box.start
        if start < height and stop > 0:
            kept.append(Box(box.name, box.start + max(start, 0), box.start + min(stop, height)))
        start, stop = start - height, stop - height
    return kept


def measure(
    rules: Table, family: type[Architecture], tensors: Mapping[str, Tensor], tp: int = 1
) -> Settings:
    """The sizes that one rank's tensors show, by axis name. The first rule to show one wins."""
    settings: Settings = {}
    for template, rule in rules.items():
        tensor = tensors.get(template.format_map(dict.fromkeys(COUNTERS, 0)))
        if tensor is None or not tensor.size:
            continue
        first, *fused_with = rule.kinds.split()
        kind, shape = family.KINDS[first], _logical_shape(tensor, rule, tp)
        if not fused_with and not rule.stacked and len(shape) == len(kind.axes):
            settings = dict(zip(kind.axes, shape, strict=True)) | settings
        if kind.when and family.setting_types().get(kind.when) is bool:
            settings[kind.when] = True
        for counter, setting in COUNTERS.items():
            if f"{{{counter}}}" in template and setting not in settings:
                settings[setting] = _count(template, counter, tensors)
    return settings


def _logical_shape(tensor: Tensor, rule: Rule, tp: int) -> list[int]:
    shape = [n * tp if axis == rule.split else n for axis, n in enumerate(tensor.shape)]
    shape = shape[rule.unit_axes :]
    return shape[::-1] if rule.transposed else shape


def _count(template: str, counter: str, keys: Iterable[str]) -> int:
    """How many layers, or experts of the first layer, these keys are numbered for."""
    before = template.partition(f"{{{counter}}}")[0].format(layer=0)
    numbered = re.compile(re.escape(before) + r"(\d{1,9})\.")
    return 1 + max(int(match[1]) for match in map(numbered.match, keys) if match)
