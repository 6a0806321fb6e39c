"""Expands a layout's rules into entries. Writing follows the entries, and reading inverts them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ckptflow.layouts.checkpoint import Options
from ckptflow.model.architecture import Architecture
from ckptflow.model.block import Block
from ckptflow.model.component import PlacedBlock
from ckptflow.model.rule import COLUMNS, RANKS, ROW_BY_ROW, Rule, Rules
from ckptflow.tensors.recipes import Shape, interned, resized, rows


class Box(Struct, frozen=True, gc=False):
    """Some rows of a logical tensor, and maybe only some columns. Rows past its end are padding."""

    name: str
    start: int
    stop: int
    columns: tuple[int, int] | None = None
    # Rows that the model never uses: a copy of these, or zeros of their dtype. None are read back.
    filler: Literal["", "copy", "zeros"] = ""


class Entry(Struct, frozen=True, gc=False):
    """A stored tensor: its boxes, one under another."""

    rank: str
    key: str
    shape: Shape
    boxes: tuple[Box, ...]
    rule: Rule

    @property
    def name(self) -> str:
        """The first logical tensor in it."""
        return self.boxes[0].name


class _Shard(NamedTuple):
    """One tensor rank's share of a rule. Its boxes have the block's own names for the tensors."""

    shape: Shape
    boxes: list[Box]


class _Binding(NamedTuple):
    """A rule, applied to one block of the model."""

    template: str
    rule: Rule
    placed: PlacedBlock
    shards: list[_Shard]  # by tensor rank


# Given a key's template, its layer and expert numbers and a tensor rank, a placer returns each
# (rank file, key) that stores that shard.
Placer = Callable[[str, dict[str, int], int], Iterable[tuple[str, str]]]


def place_in_one_file(template: str, numbers: dict[str, int], _: int) -> list[tuple[str, str]]:
    """Return the (rank file, key) of a tensor in a layout with no ranks, so no file name."""
    return [("", template.format_map(numbers))]


def place_by_tensor_rank(file_name: str) -> Placer:
    """Return a function that puts each TP shard in the file ``file_name.format(rank)``."""

    def place(template: str, numbers: dict[str, int], rank: int) -> list[tuple[str, str]]:
        return [(file_name.format(rank), template.format_map(numbers))]

    return place


def _find_tensors(rule: Rule, block: Block) -> list[str]:
    """Return the rule's tensors that it stores for this block."""
    if rule.block not in (None, type(block)):
        return []
    stored = block.TENSORS if rule.keeps_unused_rows else block.shapes
    return [name for name in rule.names if name in stored]


def list_unplaced_tensors(rules: Rules, arch: Architecture) -> dict[str, list[str]]:
    """Return, by component, the names of the tensors that none of the rules stores."""
    unplaced: dict[str, list[str]] = {}
    for name, component in arch.components.items():
        own_rules = [rule for _, rule in rules if rule.component == name]
        for block in dict.fromkeys(placed.block for placed in component.placed_blocks()):
            stored = {tensor for rule in own_rules for tensor in _find_tensors(rule, block)}
            for tensor in block.shapes:
                if tensor not in stored and tensor not in unplaced.setdefault(name, []):
                    unplaced[name].append(tensor)
    return unplaced


def expand(rules: Rules, arch: Architecture, options: Options, place: Placer) -> Iterator[Entry]:
    """Yield an entry for every stored tensor, by applying the rules to each layer and rank.

    Entries come layer by layer, and within a layer in the order of the rules. ``place`` gives each
    rank file and key that stores a TP shard.
    """
    uses = [
        (numbers, binding)
        for binding in _bind(rules, arch, options)
        for numbers in _list_numbers(binding, arch)
    ]
    uses.sort(key=lambda use: tuple(use[0].values()))  # by layer number, then expert number
    for numbers, (template, rule, placed, shards) in uses:
        experts: Iterable[int | None] = [numbers.get("expert")]
        expert_axis: Shape = ()
        if rule.stacked:  # one tensor has all the experts, on its first axis
            expert_axis = (placed.block.settings["num_experts"],)
            experts = range(expert_axis[0])
        own_names = {box.name for shard in shards for box in shard.boxes}
        logical_names = [
            {name: placed.prefix + name.format(expert=expert) for name in own_names}
            for expert in experts
        ]
        for tensor_rank, shard in enumerate(shards):
            boxes = tuple(
                Box(names[box.name], box.start, box.stop, box.columns, box.filler)
                for names in logical_names
                for box in shard.boxes
            )
            for rank_file, key in place(template, numbers, tensor_rank):
                yield Entry(
                    interned(rank_file), interned(key), expert_axis + shard.shape, boxes, rule
                )


def _bind(rules: Rules, arch: Architecture, options: Options) -> Iterator[_Binding]:
    """Pair each rule with every block of the model that has its tensors, split for TP."""
    blocks = {name: component.placed_blocks() for name, component in arch.components.items()}
    for template, rule in rules:
        shards: dict[Block, list[_Shard]] = {}  # a cache, since most layers have equal blocks
        for placed in blocks.get(rule.component, []):
            if names := _find_tensors(rule, placed.block):
                if placed.block not in shards:
                    shards[placed.block] = _split(rule, names, placed.block, options)
                yield _Binding(template, rule, placed, shards[placed.block])


def _list_numbers(binding: _Binding, arch: Architecture) -> list[dict[str, int]]:
    """Return the values of ``{layer}`` and ``{expert}`` for each key of a rule in one block."""
    rule, placed = binding.rule, binding.placed
    if rule.repeated_in:  # each layer of that component, such as MTP, stores a copy
        component = arch.components[rule.repeated_in]
        return [{"layer": component.first_layer + n} for n in range(len(component.layers))]
    numbers = {} if placed.layer is None else {"layer": placed.layer}
    if not rule.is_for_experts:
        return [numbers]
    count = 1 if rule.stacked else placed.block.settings["num_experts"]
    return [numbers | {"expert": expert} for expert in range(count)]


def _split(rule: Rule, names: list[str], block: Block, options: Options) -> list[_Shard]:
    """Fuse the block's tensors ``names``, and return each TP rank's shard of the result."""
    ranks = options.expert_tp if rule.is_for_experts else options.tp
    whole = _fuse(rule, names, block, options.padded_vocab, ranks)
    if rule.split is None or ranks == 1:
        shape = whole.shape[::-1] if rule.transposed else whole.shape
        return [whole._replace(shape=(1,) * rule.unit_axes + shape)] * ranks
    # With more ranks than KV heads, neighbouring ranks may store the same head.
    copies = options.kv_copies if block.TENSORS[names[0]].axes[0] == "kv_size" else 1
    length = whole.shape[rule.split] // (ranks // copies)
    shards = []
    for rank in range(ranks):
        start = rank // copies * length
        if rule.split == COLUMNS:
            boxes = [replace(box, columns=(start, start + length)) for box in whole.boxes]
        else:
            boxes = _take_rows(whole.boxes, start, start + length)
        shape = resized(whole.shape, rule.split, length)
        shards.append(_Shard(shape[::-1] if rule.transposed else shape, boxes))
    return shards


def _fuse(
    rule: Rule, names: list[str], block: Block, padded_vocab: int | None, ranks: int
) -> _Shard:
    """Join the block's tensors ``names`` by rows, before any TP split, padding the vocabulary.

    If the rule interleaves, each tensor is cut into equal groups of rows, and the groups alternate:
    for Megatron's QKV, q0 k0 v0 q1 k1 v1. ``ranks`` is the TP size.
    """
    shapes = {name: block.shape_of(name) for name in names}
    for name, shape in shapes.items():
        if padded_vocab and block.TENSORS[name].axes[:1] == ("vocab_size",):
            shapes[name] = resized(shape, 0, padded_vocab)
    groups = 1  # ROW_BY_ROW would need a box for each row, so entries.py interleaves those
    if rule.interleave and rule.interleave != ROW_BY_ROW:
        groups = ranks if rule.interleave == RANKS else getattr(block, rule.interleave)
    turns = [
        Box(name, *_cut(rows(shape), section * groups + group, rule.sections * groups))
        for group in range(groups)
        for name, shape in shapes.items()
        for section in range(rule.sections)
    ]
    boxes = [
        box if box.name in block.shapes else _as_filler(box, names, block)
        for box in _pair_heads(turns, rule.head_by_head, block)
    ]
    fused_shape, *others = shapes.values()
    if others:
        fused_shape = resized(fused_shape, 0, sum(map(rows, shapes.values())))
    return _Shard(fused_shape, boxes)


def _as_filler(box: Box, fused_with: list[str], block: Block) -> Box:
    """Return what is stored in the place of a tensor that the block lacks."""
    if (stand_in := block.TENSORS[box.name].stand_in) in block.shapes:
        return replace(box, name=stand_in, filler="copy")
    with_its_dtype = next(name for name in (*fused_with, *block.shapes) if name in block.shapes)
    return replace(box, name=with_its_dtype, filler="zeros")


def _cut(length: int, number: int, pieces: int) -> tuple[int, int]:
    """Return the start and the stop of one of several equal pieces."""
    return length * number // pieces, length * (number + 1) // pieces


def _pair_heads(boxes: list[Box], names: tuple[str, ...], block: Block) -> list[Box]:
    """Make neighbouring boxes of the tensors ``names`` take turns, one head at a time."""
    if not names or not all(name in block.shapes for name in names):
        return boxes
    size, result = block.settings["head_dim"], []
    for is_paired, neighbours in itertools.groupby(boxes, lambda box: box.name in names):
        group = list(neighbours)
        if is_paired:
            starts = range(group[0].start, group[0].stop, size)
            group = [Box(box.name, start, start + size) for start in starts for box in group]
        result += group
    return result


def _take_rows(boxes: list[Box], start: int, stop: int) -> list[Box]:
    """Return the row ranges that make up rows ``start:stop`` of the boxes' concatenation."""
    kept = []
    for box in boxes:
        height = box.stop - box.start
        if start < height and stop > 0:
            first, last = box.start + max(start, 0), box.start + min(stop, height)
            kept.append(replace(box, start=first, stop=last))
        start, stop = start - height, stop - height  # now relative to the next box
    return kept
