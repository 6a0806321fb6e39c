"""Works out every byte of the output before any is written."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ckptflow import containers
from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.containers.base import FileSpec, Hole, Item, group_alike, length_of
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Items
from ckptflow.layouts.checkpoint import SIDECAR, Model
from ckptflow.layouts.entries import build_rearranged
from ckptflow.layouts.table import Box, Entry
from ckptflow.model.architecture import name_pattern
from ckptflow.output.copies import Copy, Slab, Write, divide_into_slabs
from ckptflow.output.outline import SourceAndOutput, describe_output
from ckptflow.output.settings import SLAB_BYTES, Target
from ckptflow.quantization.quantize import Quantised, QuantisedWeight, quantize
from ckptflow.source.rename import permute_heads
from ckptflow.source.sidecar import sidecar_bytes
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.padding import pad
from ckptflow.tensors.recipes import Extent, Tensor, Zeros, interned, resized
from ckptflow.tokenizers import extra_files


class Plan(SourceAndOutput, frozen=True):
    weights: list[FileSpec]
    small_files: dict[str, bytes]
    sizes: dict[str, int]  # of every file
    slabs: list[Slab]
    left_out: list[str]
    launch_flags: list[str]
    config_changes: list[str]
    quantisation_rule: str

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def num_writes(self) -> int:
        return sum(len(copy.writes) for slab in self.slabs for copy in slab)


def split_tp(model: Model, target: Target, slab_size: int = SLAB_BYTES) -> Plan:
    """Fuse, pad and cut a model in the target's rotary order, and give every byte its place."""
    output, layout = describe_output(model.description, target), LAYOUTS[target.layout]
    assert model.rotary == layout.rotary_order(output.arch)
    tensors = {
        name: output.arch.cast(name, model.tensors[name], target.dtype)
        for name in output.arch.shapes()
    }
    quantised = quantize(output, tensors)
    attachments = replace(output.attachments, quantization_keys=quantised.config_keys)
    output = replace(output, attachments=attachments, warnings=output.warnings + quantised.warnings)
    omitted = layout.omitted(output)
    all_entries = layout.entries_to_write(output.arch, output.options)
    entries = (entry for entry in all_entries if entry.name not in omitted)
    package = layout.package(output, output.options, _build_items(entries, tensors, quantised))
    small_files = package.small_files | {SIDECAR: sidecar_bytes(output)}
    sizes = {name: extra_files.size(file) for name, file in output.attachments.extra_files.items()}
    sizes |= {name: len(data) for name, data in small_files.items()}
    copies = _Copies(tensors, output.arch.ties(), quantised)
    weights = [file for file, _ in package.weights]
    entries_by_file = {file.name: entries_of_file for file, entries_of_file in package.weights}
    for alike in group_alike(weights):
        holes, size = _locate_items(alike[0])
        for file in alike:
            sizes[file.name] = size
            for number, entry in enumerate(entries_by_file[file.name]):
                copies.add(entry, file, number, holes[number])
    return Plan(
        source=model.description,
        output=replace(
            output, notes=output.notes + package.notes, warnings=output.warnings + package.warnings
        ),
        dtype=target.dtype,
        weights=weights,
        small_files=small_files,
        sizes=dict(sorted(sizes.items())),
        slabs=divide_into_slabs(copies.to_list(permute_heads(model, "halves").tensors), slab_size),
        left_out=[
            *dict.fromkeys(name_pattern(name) for name in model.tensors if name not in tensors),
            *output.skipped,
        ],
        launch_flags=package.launch_flags,
        config_changes=package.config_changes,
        quantisation_rule=quantised.describe_rule(),
    )


def _build_items(
    entries: Iterable[Entry], tensors: dict[str, Tensor], quantised: Quantised
) -> Items:
    """Pair each entry with the key, dtype and shape of its stored tensor. Refuse mixed dtypes."""
    items: Items = []
    mixed = []
    for entry in entries:
        dtypes = {tensors[box.name].dtype for box in entry.boxes}
        if len(dtypes) > 1:
            mixed.append(f"{entry.key}: {' and '.join(sorted(dtypes))}")
        if weight := quantised.weights.get(entry.key):
            items += ((entry, item) for item in weight.items)
        else:
            items.append((entry, interned(Item((entry.key,), dtypes.pop(), entry.shape))))
    if mixed:
        raise CkptflowError(
            f"Tensors of different dtypes would be fused. Set target.dtype.{bullets(mixed)}"
        )
    return items


def _locate_items(file: FileSpec) -> tuple[dict[int, list[Extent]], int]:
    """Return the byte ranges that each stored tensor has in a file, and the size of the file."""
    holes, position = defaultdict(list), 0
    for piece in containers.frame(file):
        if isinstance(piece, Hole):
            holes[piece.item].append(Extent(position, piece.length))
        position += length_of(piece)
    return holes, position


class _Range(NamedTuple):
    """A range of a tensor's bytes, or of some of its columns, and the tensor's writes."""

    writes: list[Write]
    start: int
    stop: int
    columns: tuple[int, int] | None = None


class _Copies:
    """Collects the writes of each tensor. A rearranged or quantised one is a separate tensor."""

    def __init__(
        self, tensors: dict[str, Tensor], ties: dict[str, str], quantised: Quantised
    ) -> None:
        self._tensors, self._ties, self._quantised = tensors, ties, quantised.weights
        self._copies_of_pieces: dict[str, list[Copy]] = {}  # by a quantised weight's key
        self._plain: dict[str, list[Write]] = defaultdict(list)
        self._rearranged: dict[str, list[Copy]] = defaultdict(list)
        self._rows: dict[str, int] = defaultdict(int)  # with padding

    def add(self, entry: Entry, file: FileSpec, item: int, holes: list[Extent]) -> None:
        """Add the writes that fill one stored tensor of an output file.

        ``item`` is the tensor's index in the file, and ``holes`` are its byte ranges there, in
        order.
        """
        unfilled_holes, bytes_after = iter(holes), sum(hole.length for hole in holes)
        offset = left_in_hole = 0
        for writes, start, stop, columns in self._list_ranges(entry, file.items[item]):
            while start < stop:
                if not left_in_hole:
                    hole = next(unfilled_holes)
                    offset, left_in_hole = hole.offset, hole.length
                length = min(stop - start, left_in_hole)
                bytes_after -= length
                writes.append(Write(file.name, item, offset, start, length, bytes_after, columns))
                start, offset, left_in_hole = start + length, offset + length, left_in_hole - length

    def _list_ranges(self, entry: Entry, item: Item) -> list[_Range]:
        """Return the ranges of tensors that make up a stored tensor, in order."""
        if entry.key in self._quantised:
            return list(self._list_quantised_ranges(self._quantised[entry.key], item.key[0]))
        if not entry.rule.rearranges:
            return [self._range_of_box(box, entry) for box in entry.boxes]
        parts = interned(tuple(dict.fromkeys(box.name for box in entry.boxes)))
        copies = [Copy(each, [], parts=parts) for each in build_rearranged(entry, self._tensors)]
        self._rearranged[entry.name] += copies
        return [_Range(copy.writes, 0, copy.tensor.nbytes) for copy in copies]

    def _list_quantised_ranges(self, weight: QuantisedWeight, key: str) -> Iterator[_Range]:
        """Yield the ranges of a weight's codes, or of its scales. The two share their copies."""
        entry = weight.entry
        if entry.key not in self._copies_of_pieces:
            self._copies_of_pieces[entry.key] = [Copy(piece.tensor, []) for piece in weight.pieces]
            self._rearranged[entry.name] += self._copies_of_pieces[entry.key]
        for copy, piece in zip(self._copies_of_pieces[entry.key], weight.pieces, strict=True):
            if columns := piece.columns_by_key.get(key):
                yield _Range(copy.writes, 0, piece.count_bytes(key), columns)

    def _range_of_box(self, box: Box, entry: Entry) -> _Range:
        """Return the byte range of a slice of a logical tensor, and record the rows it needs.

        A slice may end past the tensor's last row. ``to_list`` then pads the tensor that far.
        """
        if box.filler == "zeros":
            shape = resized(entry.shape, 0, box.stop - box.start)
            zeros = Copy(Zeros(self._tensors[box.name].dtype, shape), [])
            self._rearranged[box.name].append(zeros)
            return _Range(zeros.writes, 0, zeros.tensor.nbytes)
        name = self._ties.get(box.name, box.name)
        self._rows[name] = max(self._rows[name], box.stop)
        tensor = self._tensors[name]
        width = box.columns[1] - box.columns[0] if box.columns else math.prod(tensor.shape[1:])
        row_bytes = width * ITEM_SIZE[tensor.dtype]
        return _Range(self._plain[name], box.start * row_bytes, box.stop * row_bytes, box.columns)

    def to_list(self, logical: dict[str, Tensor]) -> list[Copy]:
        """Return every tensor to write, padded, with its writes.

        ``logical`` has the source's tensors by name, before any cast or padding.
        """
        copies = []
        for name, tensor in self._tensors.items():
            if writes := self._plain.get(name):
                padded = pad(tensor, self._rows[name])
                made_from = None if padded == logical[name] else logical[name]
                copies.append(Copy(padded, writes, made_from, name=name))
            copies += self._rearranged.get(name, [])
        return copies
