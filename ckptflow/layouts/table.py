"""Layout tables, and their expansion into entries: writing follows those, reading inverts them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.families.base import COUNTERS, Architecture, Facts
from ckptflow.layouts.checkpoint import Options
from ckptflow.tensors.recipes import Shape, Tensor, resized, rows, shared

ROWS, COLUMNS = 0, 1


class Rule(NamedTuple):
    """What one key holds."""

    kinds: str  # several, space-separated, are joined by rows
    split: int | None = None  # the axis that tensor ranks divide; None: each rank has a copy
    # Joined kinds take turns, once for each KV head or for each rank.
    interleave: Literal["heads", "ranks"] | None = None
    transposed: bool = False
    unit_axes: int = 0  # leading axes of length 1
    beside: str = ""  # a kind; the rule then holds only in the layers that have it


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

    @property
    def name(self) -> str:
        """The first logical tensor in it."""
        return self.parts[0].name


class Cut(NamedTuple):
    """One tensor rank's share of a rule: its shape, and its boxes, named by kind."""

    shape: Shape
    boxes: list[Part]


# (key template, layer and expert numbers, tensor rank) -> each (rank file, key) that gets it
Placer = Callable[[str, dict[str, int], int], Iterable[tuple[str, str]]]


def unranked(template: str, index: dict[str, int], _: int) -> Iterable[tuple[str, str]]:
    return [("", template.format_map(index))]


def by_rank(file_name: str) -> Placer:
    return lambda template, index, rank: [(file_name.format(rank), template.format_map(index))]


def expand(rules: Table, arch: Architecture, options: Options, place: Placer) -> Iterator[Entry]:
    """The entries of a model, layer by layer. Rules for kinds that it lacks are passed over."""
    rules = {key: rule for key, rule in rules.items() if all(map(arch.has, rule.kinds.split()))}
    cuts = {key: _cuts(rule, arch, options) for key, rule in rules.items()}
    instances = [
        (template, index)
        for template, rule in rules.items()
        for index in arch.indices(rule.beside or rule.kinds.split()[0])
    ]
    for template, index in sorted(instances, key=lambda instance: tuple(instance[1].values())):
        rule = rules[template]
        names = {kind: arch.KINDS[kind].template.format_map(index) for kind in rule.kinds.split()}
        for tensor_rank, (shape, boxes) in enumerate(cuts[template]):
            parts = tuple(Part(names[box.name], box.start, box.stop, box.columns) for box in boxes)
            for rank, key in place(template, index, tensor_rank):
                yield Entry(shared(rank), shared(key), shape, parts, rule)


def _cuts(rule: Rule, arch: Architecture, options: Options) -> list[Cut]:
    whole = _fused(rule, arch, options)
    if rule.split is None or options.tp == 1:
        return [whole._replace(shape=(1,) * rule.unit_axes + whole.shape)] * options.tp
    holds_kv_heads = arch.KINDS[rule.kinds.split()[0]].axes[0] == "kv_size"
    copies = options.kv_copies if holds_kv_heads else 1  # neighbours that get the same share
    length = whole.shape[rule.split] // (options.tp // copies)
    cuts = []
    for rank in range(options.tp):
        start = rank // copies * length
        if rule.split == COLUMNS:
            boxes = [replace(box, columns=(start, start + length)) for box in whole.boxes]
        else:
            boxes = _between(whole.boxes, start, start + length)
        cuts.append(Cut(resized(whole.shape, rule.split, length), boxes))
    return cuts


def _fused(rule: Rule, arch: Architecture, options: Options) -> Cut:
    """The rule's kinds as one tensor, before any split: padded, and taking turns by rows."""
    shapes = {}
    for kind in rule.kinds.split():
        shape = arch.shape(kind)
        if options.padded_vocab and arch.KINDS[kind].axes[:1] == ("vocab_size",):
            shape = resized(shape, 0, options.padded_vocab)
        shapes[kind] = shape[::-1] if rule.transposed else shape
    kv_heads = getattr(arch, "num_kv_heads", 1)
    turns = {"heads": kv_heads, "ranks": options.tp, None: 1}[rule.interleave]
    boxes = [
        Part(kind, rows(shape) * turn // turns, rows(shape) * (turn + 1) // turns)
        for turn in range(turns)
        for kind, shape in shapes.items()
    ]
    first, *others = shapes.values()
    return Cut(resized(first, 0, sum(map(rows, shapes.values()))) if others else first, boxes)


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
        if tensor is None or not tensor.size:
            continue
        first, *fused_with = rule.kinds.split()
        kind, shape = family.KINDS[first], _logical_shape(tensor, rule, tp)
        if not fused_with and len(shape) == len(kind.axes):
            facts = dict(zip(kind.axes, shape, strict=True)) | facts
        if kind.when and family.fact_types()[kind.when] is bool:
            facts[kind.when] = True
        for counter, fact in COUNTERS.items():
            if f"{{{counter}}}" in template and fact not in facts:
                facts[fact] = _count(template, counter, tensors)
    return facts


def _logical_shape(tensor: Tensor, rule: Rule, tp: int) -> list[int]:
    shape = [n * tp if axis == rule.split else n for axis, n in enumerate(tensor.shape)]
    shape = shape[rule.unit_axes :]
    return shape[::-1] if rule.transposed else shape


def _count(template: str, counter: str, keys: Iterable[str]) -> int:
    """How many layers, or experts of the first layer, these keys are numbered for."""
    before = template.partition(f"{{{counter}}}")[0].format(layer=0)
    numbered = re.compile(re.escape(before) + r"(\d{1,9})\.")
    return 1 + max(int(match[1]) for match in map(numbered.match, keys) if match)
