"""Works out every byte of the output before any is written."""

import hashlib
import math
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from ckptflow import containers
from ckptflow.base.errors import CkptflowError, bullets, some
from ckptflow.base.threads import even_runs
from ckptflow.containers.base import FileSpec, Hole, Item, length_of
from ckptflow.families import Opaque
from ckptflow.families.base import kind_of
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Items, Layout, WeightFile
from ckptflow.layouts.checkpoint import SIDECAR, Description, Model, Options
from ckptflow.layouts.table import Entry
from ckptflow.output.settings import SLAB_BYTES, Target
from ckptflow.source import side_files
from ckptflow.source.sidecar import sidecar_bytes
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.recipes import Tensor, cast, pad, shared, transpose


class Write(Struct, frozen=True, array_like=True, gc=False):
    """A stretch of a tensor's bytes, or of a band of its columns, and where in a file it goes."""

    file: str
    item: int
    offset: int
    start: int
    length: int
    columns: tuple[int, int] | None

    def __post_init__(self) -> None:
        force_setattr(self, "file", shared(self.file))


class Copy(Struct, frozen=True, array_like=True):
    """A tensor, read once, and every place that it is written to."""

    tensor: Tensor
    writes: list[Write]


Slab = list[Copy]


class Plan(Struct, frozen=True, kw_only=True):
    source: Description
    description: Description  # of the output
    dtype: str
    weights: list[FileSpec]
    small_files: dict[str, bytes]
    sizes: dict[str, int]  # of every file
    slabs: list[Slab]
    left_out: list[str]
    launch_flags: list[str]

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()


def slab_bytes(slab: Slab) -> int:
    return sum(write.length for copy in slab for write in copy.writes)


def describe_output(source: Description, target: Target) -> Description:
    """The target's architecture and options, or the reason that this model cannot go there."""
    layout = LAYOUTS[target.layout]
    if problem := _refusal(source, layout):
        raise CkptflowError(
            f"target={layout.name} cannot hold {source.path}: {problem}. "
            f"Its targets are: {', '.join(targets_of(source))}."
        )
    arch, options = layout.kept(source.arch), target.options
    source.require_stated(but=layout.needless_facts(options))
    if problem := layout.tp_problem(arch, options):
        valid = ", ".join(map(str, valid_tp_sizes(source, layout)))
        raise CkptflowError(f"target.tp={options.tp} {problem}. Valid sizes: {valid}.")
    unknown = source.unknown_settings
    if layout.source == "hf":
        unknown = [setting for setting in unknown if not setting.kept_in_hf]
    notes = list(source.notes)
    if others := [setting.text for setting in unknown if not setting.may_change_outputs]:
        notes.append(f"Passed over settings that ckptflow does not know: {some(others, 6)}.")
    return replace(
        source,
        layout=layout.name,
        arch=arch,
        options=layout.complete_options(arch, options),
        attachments=replace(
            source.attachments, side_files=layout.side_files(source.attachments.side_files)
        ),
        unknown_settings=unknown,
        notes=notes,
    )


def targets_of(description: Description) -> list[str]:
    return sorted(name for name, layout in LAYOUTS.items() if not _refusal(description, layout))


def valid_tp_sizes(description: Description, layout: Layout) -> list[int]:
    """Empty if the layout cannot hold the model, or has no tensor ranks."""
    if (
        "tp" not in layout.settings
        or _refusal(description, layout)
        or "num_heads" in description.unstated
    ):
        return []
    sizes = range(1, min(description.arch.split_counts().values()) + 1)
    return [tp for tp in sizes if not layout.tp_problem(description.arch, Options(tp=tp))]


def _refusal(description: Description, layout: Layout) -> str | None:
    if not isinstance(description.arch, layout.families):
        return f"it is a {description.arch.TITLE}" + (
            f" ({description.no_family})" * bool(description.no_family)
        )
    if isinstance(description.arch, Opaque):
        return None
    arch = layout.kept(description.arch)
    placed = {
        kind for rule in layout.table(arch, Options()).values() for kind in rule.kinds.split()
    }
    if homeless := [kind for kind in arch.KINDS if arch.has(kind) and kind not in placed]:
        return f"that layout has no place for {some(homeless)}"
    if obstacles := [*layout.obstacles(arch), *arch.settings_beyond(layout.allowed)]:
        return f"that layout cannot state {' or '.join(obstacles)}, and outputs would change"
    return None


def split(model: Model, target: Target, slab_size: int = SLAB_BYTES) -> Plan:
    """Fuse, pad and cut a model that is already in the target's rotary order."""
    description, layout = describe_output(model.description, target), LAYOUTS[target.layout]
    assert model.rotary == layout.rotary
    ties = description.arch.ties()
    tensors = {n: cast(model.tensors[n], target.dtype, n) for n in description.arch.shapes()}
    entries = layout.entries(description.arch, description.options)
    omitted = layout.omitted(description)
    entries = [entry for entry in entries if entry.parts[0].name not in omitted]
    package = layout.package(description, description.options, _items(entries, tensors))
    small_files = package.small_files | {SIDECAR: sidecar_bytes(description)}
    sizes = {
        name: side_files.size(file) for name, file in description.attachments.side_files.items()
    }
    sizes |= {name: len(data) for name, data in small_files.items()}
    writes: dict[tuple[str, bool], list[Write]] = {}
    heights: dict[str, int] = {}
    for weight_file in package.weights:
        file = weight_file[0]
        holes, sizes[file.name] = _holes(file)
        for name, transposed, height, write in _writes(weight_file, holes, tensors):
            name = ties.get(name, name)
            writes.setdefault((name, transposed), []).append(write)
            heights[name] = max(heights.get(name, 0), height)
    copies = [
        Copy(transpose(tensor) if flipped else pad(tensor, heights[name]), writes[name, flipped])
        for name, tensor in tensors.items()
        for flipped in (False, True)
        if (name, flipped) in writes
    ]
    left_out = list(dict.fromkeys(kind_of(name) for name in model.tensors if name not in tensors))
    description = replace(
        description,
        notes=description.notes + package.notes,
        warnings=description.warnings + package.warnings,
    )
    return Plan(
        source=model.description,
        description=description,
        dtype=target.dtype,
        weights=[file for file, _ in package.weights],
        small_files=small_files,
        sizes=dict(sorted(sizes.items())),
        slabs=even_runs(copies, lambda copy: slab_bytes([copy]), slab_size),
        left_out=left_out,
        launch_flags=package.launch_flags,
    )


def _items(entries: list[Entry], tensors: dict[str, Tensor]) -> Items:
    items, mixed = [], []
    for entry in entries:
        dtypes = {tensors[part.name].dtype for part in entry.parts}
        if len(dtypes) > 1:
            mixed.append(f"{entry.key}: {' and '.join(sorted(dtypes))}")
        items.append((entry, Item((entry.key,), dtypes.pop(), entry.shape)))
    if mixed:
        raise CkptflowError(
            f"Tensors of unlike dtypes would be fused. Set target.dtype.{bullets(mixed)}"
        )
    return items


def _holes(file: FileSpec) -> tuple[dict[int, list[tuple[int, int]]], int]:
    """The offset and length of each stretch of each item, and the size of the file."""
    holes: dict[int, list[tuple[int, int]]] = {}
    position = 0
    for piece in containers.frame(file):
        if isinstance(piece, Hole):
            holes.setdefault(piece.item, []).append((position, piece.length))
        position += length_of(piece)
    return holes, position


def _writes(
    weight_file: WeightFile, holes: dict[int, list[tuple[int, int]]], tensors: dict[str, Tensor]
) -> Iterator[tuple[str, bool, int, Write]]:
    """Lay each entry's parts end to end into its holes."""
    file, entries = weight_file
    for index, entry in enumerate(entries):
        free, offset, room = iter(holes.get(index, ())), 0, 0
        for part in entry.parts:
            tensor, flipped = tensors[part.name], entry.rule.transposed
            width = math.prod((tensor.shape[::-1] if flipped else tensor.shape)[1:])
            if part.columns:
                width = part.columns[1] - part.columns[0]
            row_bytes = width * ITEM_SIZE[tensor.dtype]
            start, stop = part.start * row_bytes, part.stop * row_bytes
            while start < stop:
                if not room:
                    offset, room = next(free)
                length = min(stop - start, room)
                write = Write(file.name, index, offset, start, length, part.columns)
                yield part.name, flipped, part.stop, write
                start, offset, room = start + length, offset + length, room - length
