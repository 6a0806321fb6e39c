"""Inverts a layout's entries: stored tensors become whole logical ones."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.families import Unsupported
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Layout
from ckptflow.layouts.checkpoint import Checkpoint, Model, Replica, in_rank
from ckptflow.layouts.entries import split_into_boxes
from ckptflow.layouts.table import Box, Entry
from ckptflow.model.architecture import Architecture
from ckptflow.model.rule import COLUMNS
from ckptflow.tensors.dtypes import FLOATS
from ckptflow.tensors.operations import concat, narrow, rotary, shift
from ckptflow.tensors.recipes import Tensor, rows

BoxesByTensor = dict[str, dict[Box, Tensor]]  # by logical tensor
# Buffers that every consumer computes for itself.
_COMPUTED_BUFFERS = re.compile(
    r"(.*[./])?(rope\.freqs|(original_)?inv_freq|freqs_cis|(cos|sin)_cached|position_ids"
    r"|(h\.\d+\.attn|layers\.\d+\.attention)\.(masked_)?bias)"  # GPT-2's and NeoX's causal mask
)


class _Pieces(NamedTuple):
    boxes: BoxesByTensor
    offsets: dict[str, int]  # what the layout has added to a tensor's values
    replicas: list[Replica]
    buffers: list[str]  # the keys that were dropped


def rename(checkpoint: Checkpoint) -> Model:
    """Turn a checkpoint's stored tensors into whole tensors under layout-independent names.

    This joins the ranks' shards, splits fused tensors, trims padding, and checks that nothing is
    missing or left over.
    """
    description = checkpoint.description
    shapes, ties = description.stored_arch.shapes(), description.arch.ties()
    boxes, offsets, replicas, buffers = _cut_into_pieces(checkpoint)
    tensors, padding = {}, {}
    for name in list(boxes):
        # Subtract the constant, if any, that the layout adds to the values that it stores.
        whole = shift(_assemble(boxes.pop(name)), -offsets.get(name, 0))
        tensors[name] = narrow(whole, 0, 0, rows(shapes[name]))
        if whole.shape != shapes[name]:
            padding[name] = narrow(whole, 0, shapes[name][0], whole.shape[0])
    for name, original in ties.items():
        # If both tied weights are stored, add a check that their values are equal.
        if tensors.get(name, tensors[original]) != tensors[original]:
            conflict = (
                f"{description.path} is said to tie {name} to {original}, but they differ. If the "
                "head is its own, set the config's tie flag (or model.tied_embeddings) to false."
            )
            replicas.append(Replica(name, "", name, tensors[original], tensors[name], conflict))
        tensors[name] = tensors[original]
    if buffers:
        dropped = f"Dropped {len(buffers)} buffers that hold no weights, such as {buffers[0]}."
        description = replace(description, notes=[*description.notes, dropped])
    ordered = {name: tensors[name] for name in shapes} | checkpoint.other_tensors
    order = LAYOUTS[description.layout].rotary_order(description.arch)
    return Model(description, ordered, order, replicas + checkpoint.replicas, padding)


def _cut_into_pieces(checkpoint: Checkpoint) -> _Pieces:
    """Cut each stored tensor into pieces of logical tensors, which are unsharded and unfused.

    A box says where a piece lies in its logical tensor. Raise an error that lists every tensor that
    is missing, misshapen or left over.
    """
    description = checkpoint.description
    layout, arch = LAYOUTS[description.layout], description.stored_arch
    options = description.options
    omittable_tied = {} if layout.stores_ties(options) else arch.ties()
    unclaimed = {rank: dict(tensors) for rank, tensors in checkpoint.stored.items()}
    boxes: BoxesByTensor = {}
    offsets = {}
    replicas, problems = [], []
    for entry in layout.entries(arch, options):
        stored = unclaimed.get(entry.rank, {}).pop(entry.key, None)
        if stored is None and entry.name in omittable_tied:
            continue
        if problem := _find_problem(entry, stored, arch):
            problems.append(in_rank(entry.rank, f"{entry.key} {problem}"))
            continue
        assert stored is not None
        for box, piece in split_into_boxes(entry, stored):
            if box.filler:
                continue
            if entry.rule.offset:
                offsets[box.name] = entry.rule.offset
            first = boxes.setdefault(box.name, {}).setdefault(box, piece)
            if first is not piece:  # the same piece is stored again, as on another rank
                replicas.append(_build_replica_check(entry, box, first, piece, options.kv_copies))
    left_over = [(rank, key) for rank, tensors in unclaimed.items() for key in tensors]
    unexpected = (
        in_rank(rank, key) for rank, key in left_over if not _COMPUTED_BUFFERS.fullmatch(key)
    )
    problems += [f"{place} is not a tensor of this model" for place in unexpected]
    with_mixed_dtypes = (
        name
        for name, pieces in boxes.items()
        if len({piece.dtype for piece in pieces.values()}) > 1
    )
    problems += [f"{name} has several dtypes across ranks" for name in with_mixed_dtypes]
    if not problems:  # the settings may call for tensors that this layout has no key for
        absent = arch.shapes().keys() - boxes.keys() - arch.ties().keys()
        problems = [f"{name} has no place in the {layout.name} layout" for name in sorted(absent)]
    if problems:
        raise CkptflowError(
            f"The tensors in {description.path} do not match its architecture ({arch.summary()}). "
            f"{_advice(layout)}{arch.plugin_advice()}{bullets(problems)}"
        )
    return _Pieces(boxes, offsets, replicas, [key for _, key in left_over])


def extra_keys(checkpoint: Checkpoint) -> list[str]:
    """Return the keys of an unsharded checkpoint that its architecture has no use for."""
    description = checkpoint.description
    entries = LAYOUTS[description.layout].entries(description.arch, description.options)
    unused = checkpoint.stored[""].keys() - {entry.key for entry in entries}
    return sorted(key for key in unused if not _COMPUTED_BUFFERS.fullmatch(key))


def _advice(layout: Layout) -> str:
    remedy = "Check its config and model.*, and how it was saved."
    if layout.group == "hf":
        remedy += " To copy the tensors as they are, set source.treat_as=raw."
    return remedy


def _build_replica_check(
    entry: Entry, box: Box, first: Tensor, copy: Tensor, kv_copies: int
) -> Replica:
    """Return the check that a replicated piece equals its first copy.

    Replicas may drift a little, but a repeated KV head must be exact. ``kv_copies`` is the number
    of times that the checkpoint stores each KV head.
    """
    replica = Replica(box.name, entry.rank, entry.key, first, copy)
    if kv_copies == 1 or entry.rule.split is None:
        return replica
    conflict = f"{replica.where} should repeat its neighbour's KV head. Check model.num_kv_heads."
    return replace(replica, must_equal=conflict)


def _find_problem(entry: Entry, stored: Tensor | None, arch: Architecture) -> str | None:
    """Describe what is wrong with a stored tensor, or return None."""
    if stored is None and entry.name == "head":
        return "is missing, although the embeddings are not said to be tied"
    if stored is None:
        return "is missing"
    if stored.shape != entry.shape:
        return f"has the shape {list(stored.shape)}; expected {list(entry.shape)}"
    if isinstance(arch, Unsupported):
        return None
    if entry.name in arch.integer_tensors:
        return None if stored.dtype in ("int32", "int64") else f"is {stored.dtype}; expected int32"
    if stored.dtype not in FLOATS:
        return f"is {stored.dtype}; quantised weights are not supported"
    return None


def _assemble(pieces: dict[Box, Tensor]) -> Tensor:
    """Join a logical tensor's pieces. They are cut by rows or by columns, never both."""
    boxes = sorted(pieces, key=lambda box: (box.start, box.columns or ()))
    return concat([pieces[box] for box in boxes], COLUMNS if boxes[0].columns else 0)


def permute_heads(model: Model, order: str) -> Model:
    """Put the rows of q and k in a RoPE order: each head's ``halves``, or adjacent ``pairs``."""
    if model.rotary == order:
        return model
    to_halves = order == "halves"
    moved = {
        name: rotary(model.tensors[name], head_dim, to_halves)
        for name, head_dim in model.description.arch.rotary_tensors().items()
    }
    return replace(model, tensors=model.tensors | moved, rotary="halves" if to_halves else "pairs")
