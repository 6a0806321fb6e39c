"""Inverts a layout's entries: stored tensors become whole logical ones."""

import re

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.families import Opaque
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint, Model, Replica
from ckptflow.layouts.table import COLUMNS, Entry, Part
from ckptflow.tensors.dtypes import FLOATS
from ckptflow.tensors.recipes import Tensor, concat, narrow, rotary, rows, select, transpose

# Buffers that every consumer computes for itself.
_STRAY = re.compile(
    r"(.*[./])?(rope\.freqs|(original_)?inv_freq|freqs_cis|(cos|sin)_cached|position_ids)"
)


def rename(checkpoint: Checkpoint) -> Model:
    description = checkpoint.description
    layout, ties = LAYOUTS[description.layout], description.arch.ties()
    unclaimed = {rank: dict(tensors) for rank, tensors in checkpoint.stored.items()}
    boxes: dict[str, dict[Part, Tensor]] = {}
    replicas, problems = [], []
    for entry in layout.entries(description.arch, description.options):
        stored = unclaimed.get(entry.rank, {}).pop(entry.key, None)
        if (
            stored is None
            and entry.parts[0].name in ties
            and not layout.stores_ties(description.options)
        ):
            continue
        if problem := _problem(
            entry, stored, known_family=not isinstance(description.arch, Opaque)
        ):
            problems.append(f"{_place(entry.rank, entry.key)} {problem}")
            continue
        assert stored is not None
        for part, piece in _pieces(entry, stored):
            held = boxes.setdefault(part.name, {})
            if part not in held:
                held[part] = piece
                continue
            where, exact = _place(entry.rank, entry.key), ""
            if description.options.kv_copies > 1 and entry.rule.split is not None:
                exact = f"{where} should repeat its neighbour's KV head. Check model.num_kv_heads."
            replicas.append(Replica(part.name, where, held[part], piece, exact))
    left = [(rank, key) for rank, tensors in unclaimed.items() for key in tensors]
    unknown = [_place(rank, key) for rank, key in left if not _STRAY.fullmatch(key)]
    problems += [f"{place} is not a tensor of this model" for place in unknown]
    problems += [
        f"{name} has several dtypes across ranks"
        for name, held in boxes.items()
        if len({piece.dtype for piece in held.values()}) > 1
    ]
    shapes = description.arch.shapes()
    if not problems:  # the facts may call for tensors that this layout has no key for
        absent = (name for name in shapes if name not in boxes and name not in ties)
        problems = [f"{name} has no place in the {layout.name} layout" for name in absent]
    if problems:
        raise CkptflowError(
            f"The tensors in {description.path} do not match its architecture ({description.arch.summary()}). "
            f"Check its config and model.*, or download it again.{bullets(problems)}"
        )
    tensors, padding = {}, {}
    for name, held in boxes.items():
        whole = _assemble(held)
        tensors[name] = narrow(whole, 0, 0, rows(shapes[name]))
        if whole.shape != shapes[name]:
            padding[name] = narrow(whole, 0, shapes[name][0], whole.shape[0])
    for name, original in ties.items():
        if tensors.get(name, tensors[original]) != tensors[original]:
            conflict = (
                f"{description.path} is said to tie {name} to {original}, but they differ. If the head "
                "is its own, set the config's tie flag (or model.tied_embeddings) to false."
            )
            replicas.append(Replica(name, name, tensors[original], tensors[name], conflict))
        tensors[name] = tensors[original]
    if left:
        dropped = f"Dropped {len(left)} buffers that hold no weights, such as {left[0][1]}."
        description = replace(description, notes=[*description.notes, dropped])
    return Model(
        description, {name: tensors[name] for name in shapes}, layout.rotary, replicas, padding
    )


def _place(rank: str, key: str) -> str:
    return f"{rank}: {key}" if rank else key


def _problem(entry: Entry, stored: Tensor | None, known_family: bool) -> str | None:
    if stored is None:
        untied = entry.parts[0].name == "head"
        return "is missing" + (", although the embeddings are not said to be tied" * untied)
    if stored.shape != entry.shape:
        return f"has the shape {list(stored.shape)}; expected {list(entry.shape)}"
    if known_family and stored.dtype not in FLOATS:
        return f"is {stored.dtype}; quantised weights are not supported"
    return None


def _pieces(entry: Entry, stored: Tensor) -> list[tuple[Part, Tensor]]:
    for _ in range(entry.rule.unit_axes):
        stored = select(stored, 0)
    if entry.rule.transposed:
        return [(entry.parts[0], transpose(stored))]
    pieces, start = [], 0
    for part in entry.parts:
        stop = start + part.stop - part.start
        pieces.append((part, narrow(stored, 0, start, stop)))
        start = stop
    return pieces


def _assemble(held: dict[Part, Tensor]) -> Tensor:
    """A tensor is cut by rows or by columns, never both."""
    parts = sorted(held, key=lambda part: (part.start, part.columns or ()))
    return concat([held[part] for part in parts], COLUMNS if parts[0].columns else 0)


def in_rotary_order(model: Model, order: str) -> Model:
    if model.rotary == order:
        return model
    to_halves = order == "halves"
    moved = {
        name: rotary(model.tensors[name], head_dim, to_halves)
        for name, head_dim in model.description.arch.rotary_tensors().items()
    }
    return replace(model, tensors=model.tensors | moved, rotary="halves" if to_halves else "pairs")
