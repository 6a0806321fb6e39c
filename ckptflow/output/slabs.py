"""Writes a plan: slabs of weights in place, in any order and on any host, then all the rest."""

import itertools
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from msgspec import Struct
from zlib_ng import zlib_ng

from ckptflow import containers
from ckptflow.base.runner import Tick, WorkItem, no_tick
from ckptflow.containers import tiktoken
from ckptflow.containers.base import Frame, length_of
from ckptflow.layouts.checkpoint import ExtraFile
from ckptflow.output import parts
from ckptflow.output.parts import Grid, PartWriter, Sent
from ckptflow.output.plan import Copy, Plan, Slab, Write, writes_of
from ckptflow.storage import Place
from ckptflow.storage.files import OpenFiles, hash_of, pieces_of, write_small
from ckptflow.tensors.digest import Digest, Digests
from ckptflow.tensors.dtypes import Array, as_bytes
from ckptflow.tensors.padding import pad
from ckptflow.tensors.recipes import Extent, Tensor, rows
from ckptflow.tensors.stream import CrcLog, Reader

_PAGE = 64 << 10  # the largest that a Linux host uses


class Receipt(Struct, frozen=True):
    """Proof that a slab is stored."""

    crcs: bytes  # four for each write
    digests: list[str]  # of each tensor as it was read, so that verifying need not read it again
    underflows: int
    source_crcs: dict[str, list[Extent]]  # of what was read from files that have CRCs
    sent: Sent  # to a bucket


class _InPlace:
    """Writes into files that have their full size from the start."""

    def __init__(self, folder: str) -> None:
        self._folder, self._files = folder, OpenFiles(writing=True)
        self._written: set[str] = set()

    def write(self, file: str, data: memoryview, offset: int) -> None:
        self._files[f"{self._folder}/{file}"].write_at(data, offset)

    def written(self, write: Write, crc: int) -> None:
        self._written.add(write.file)

    def finish(self, tick: Tick) -> Sent:
        for name in self._written:  # only a sync shows such a file whole
            self._files[f"{self._folder}/{name}"].sync()
            tick(0)
        return Sent()

    def close(self) -> None:
        self._files.close()


def save(slab: Slab, folder: str, grid: Grid | None = None, tick: Tick = no_tick) -> Receipt:
    """Stream one slab of the source into all the files that it belongs to."""
    log, crcs = CrcLog(), [[0] * len(copy.writes) for copy in slab]
    digests = [list(map(Digest, _digested(copy))) for copy in slab]
    writer = PartWriter(folder, grid) if grid else _InPlace(folder)
    with closing(writer), Reader(log) as reader:
        steps = reader.in_blocks([_read_together(copy) for copy in slab])
        for number, its_steps in itertools.groupby(steps, key=lambda step: step[0]):
            copy, elements_before = slab[number], 0
            for _, (recipe, *other) in its_steps:
                if other:
                    block, logical = reader.borrow_both(recipe, *other)
                else:
                    block = logical = reader.borrow(recipe, "copy")
                for digest, its_block in zip(digests[number], (block, logical), strict=False):
                    digest.update(its_block)
                for index, data, offset in _stretches(copy, block, elements_before, reader):
                    crcs[number][index] = zlib_ng.crc32(data, crcs[number][index])
                    writer.write(copy.writes[index].file, data, offset)
                    tick(len(data))
                elements_before += block.size
            for write, crc in zip(copy.writes, crcs[number], strict=True):
                writer.written(write, crc)
        sent = writer.finish(tick)
    packed = array("I", itertools.chain(*crcs)).tobytes()
    texts = [digest.text() for digest in itertools.chain(*digests)]
    return Receipt(packed, texts, reader.underflows, log.by_file(), sent)


def _digested(copy: Copy) -> list[Tensor]:
    return [copy.tensor, copy.made_from] if copy.made_from else [copy.tensor]


def _read_together(copy: Copy) -> tuple[Tensor, ...]:
    """The logical tensor is hashed while its bytes are at hand, so the source is read once."""
    return tuple(dict.fromkeys(pad(each, rows(copy.tensor.shape)) for each in _digested(copy)))


def _stretches(
    copy: Copy, block: Array, elements_before: int, reader: Reader
) -> Iterator[tuple[int, memoryview, int]]:
    """For each write that takes a part of the block: its number, the bytes, and their offset."""
    for number, write in enumerate(copy.writes):
        band = block[:, slice(*write.columns)] if write.columns else block
        band_start = elements_before * band.nbytes // block.size
        start = max(write.start, band_start)
        stop = min(write.start + write.length, band_start + band.nbytes)
        if start >= stop:
            continue
        if write.columns:
            dense = reader.scratch("band", copy.tensor.dtype, band.shape)
            dense[...] = band
            band = dense
        data = as_bytes(band)[start - band_start : stop - band_start]
        yield number, data, write.offset + start - write.start


def source_digests(slabs: list[Slab], receipts: list[Receipt]) -> Digests:
    tensors = (tensor for slab in slabs for copy in slab for tensor in _digested(copy))
    texts = (text for receipt in receipts for text in receipt.digests)
    return dict(zip(tensors, texts, strict=True))


def jobs_of(plan: Plan, folder: str, step: Callable[..., Receipt], tick: Tick) -> list[WorkItem]:
    """A call of ``step``, which is ``save``, for each slab."""
    in_a_bucket = Place(folder).is_remote
    grids = parts.grids(plan) if in_a_bucket else [None] * len(plan.slabs)
    survey = parts.Survey(folder) if in_a_bucket else None

    def still_holds(slab: Slab, receipt: Receipt) -> bool:
        if survey:
            return survey.holds({write.file for write in writes_of(slab)}, receipt.sent)
        return _is_on_the_disk(slab, folder, tick, receipt)

    return [
        WorkItem(
            step,
            (slab, folder, grid),
            nbytes=sum(write.length for write in writes_of(slab)),
            still_holds=partial(still_holds, slab),
        )
        for slab, grid in zip(plan.slabs, grids, strict=True)
    ]


def _with_crcs(slab: Slab, receipt: Receipt) -> Iterator[tuple[Write, int]]:
    return zip(writes_of(slab), array("I", receipt.crcs), strict=True)


def _is_on_the_disk(slab: Slab, folder: str, tick: Tick, receipt: Receipt) -> bool:
    """Whether the disk still has what an earlier run's receipt says."""
    with Reader() as reader:
        for write, expected in _with_crcs(slab, receipt):
            path = f"{folder}/{write.file}"
            if reader.crc(path, write.offset, write.length, tick) != expected:
                return False
    return True


def waves(slabs: list[Slab]) -> list[list[int]]:
    """Groups of slabs of which no two touch one page of a file.

    Hosts on a network file system write whole pages back, so two that hold one page at a time
    would undo each other's bytes.
    """
    groups: list[tuple[list[int], set[tuple[str, int]]]] = []
    for number, slab in enumerate(slabs):
        ends = {
            (write.file, position // _PAGE)
            for write in writes_of(slab)
            for position in (write.offset, write.offset + write.length - 1)
        }
        group = next((group for group in groups if group[1].isdisjoint(ends)), None)
        if group is None:
            groups.append(group := ([], set()))
        group[0].append(number)
        group[1].update(ends)
    return [numbers for numbers, _ in groups]


def write_the_rest(plan: Plan, receipts: list[Receipt], folder: Place, tick: Tick) -> None:
    """Headers, zip directories and small files. What is already right is left untouched."""
    crcs = {file.name: array("L", [0] * len(file.items)) for file in plan.weights}
    for slab, receipt in zip(plan.slabs, receipts, strict=True):
        for write, crc in _with_crcs(slab, receipt):
            # An item's CRC is the XOR of its stretches', each moved past the bytes after it.
            crcs[write.file][write.item] ^= zlib_ng.crc32_combine(crc, 0, write.after)
    frames = {file.name: partial(containers.frame, file, crcs[file.name]) for file in plan.weights}
    if folder.is_remote:
        parts.complete(str(folder), plan.sizes, frames, [each.sent for each in receipts], tick)
    else:
        for name, frame in frames.items():
            _write_frame(folder / name, frame())
    for name, side_file in plan.output.attachments.extra_files.items():
        _write_side_file(folder / name, side_file)
    for name, data in plan.small_files.items():
        write_small(folder / name, data)


def _write_frame(path: Place, frame: Frame) -> None:
    with closing(path.storage.open(str(path), writing=True)) as file:
        position = 0
        for is_bytes, pieces in itertools.groupby(frame, lambda piece: isinstance(piece, bytes)):
            run = list(pieces)
            if is_bytes:
                data = b"".join(piece for piece in run if isinstance(piece, bytes))
                file.read_into(memoryview(there := bytearray(len(data))), position)
                if there != data:
                    file.write_at(data, position)
            position += sum(map(length_of, run))


def _write_side_file(path: Place, file: ExtraFile) -> None:
    if file.from_tiktoken:
        write_small(path, tiktoken.as_json(Place(file.path)))
    elif not file.path:
        write_small(path, file.text.encode())
    elif not path.is_file() or hash_of(path) != file.sha256:
        path.storage.put(str(path), pieces_of(Place(file.path)))
