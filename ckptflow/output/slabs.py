"""Writes a plan: slabs of weights in place, in any order and on any host, then all the rest."""

import struct
from array import array
from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct
from zlib_ng import zlib_ng

from ckptflow import containers
from ckptflow.base.runner import Tick, no_tick
from ckptflow.containers.base import Frame, length_of
from ckptflow.layouts.checkpoint import SideFile
from ckptflow.output.plan import Copy, Plan, Slab, Write, writes_of
from ckptflow.source import tiktoken
from ckptflow.storage import Place
from ckptflow.storage.files import OpenFiles, hash_of, pieces_of, write_small
from ckptflow.tensors.digest import Digest, Digests
from ckptflow.tensors.dtypes import as_bytes
from ckptflow.tensors.recipes import Extent
from ckptflow.tensors.stream import CrcLog, Reader

_PAGE = 64 << 10  # the largest that a Linux host uses


class Receipt(Struct, frozen=True):
    """Proof that a slab is on the disk."""

    crcs: bytes  # four for each write
    digests: list[str]  # of each tensor as it was read, so that verifying need not read it again
    underflows: int
    source_crcs: dict[str, list[Extent]]  # of what was read from files that have CRCs


def save(slab: Slab, folder: str, tick: Tick = no_tick) -> Receipt:
    """Stream one slab of the source into all the files that it belongs to."""
    log, crcs, digests = CrcLog(), [], []
    with closing(OpenFiles(writing=True)) as files, Reader(log) as reader:
        for copy in slab:
            copy_crcs, digest = _write_copy(copy, reader, files, folder, tick)
            crcs += copy_crcs
            digests.append(digest)
        # A file written in place has its full size from the start, so only a sync shows it whole.
        for name in {write.file for write in writes_of(slab)}:
            files[f"{folder}/{name}"].sync()
            tick(0)
    return Receipt(struct.pack(f"<{len(crcs)}I", *crcs), digests, reader.underflows, log.by_file())


def _write_copy(
    copy: Copy, reader: Reader, files: OpenFiles, folder: str, tick: Tick
) -> tuple[list[int], str]:
    crcs, digest, elements_before = [0] * len(copy.writes), Digest(copy.tensor), 0
    for block in reader.stream(copy.tensor):
        digest.update(block)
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
            crcs[number] = zlib_ng.crc32(data, crcs[number])
            files[f"{folder}/{write.file}"].write_at(data, write.offset + start - write.start)
            tick(stop - start)
        elements_before += block.size
    return crcs, digest.text()


def source_digests(slabs: list[Slab], receipts: list[Receipt]) -> Digests:
    return {
        copy.tensor: digest
        for slab, receipt in zip(slabs, receipts, strict=True)
        for copy, digest in zip(slab, receipt.digests, strict=True)
    }


def _with_crcs(slab: Slab, receipt: Receipt) -> Iterator[tuple[Write, int]]:
    return zip(
        writes_of(slab), (crc for (crc,) in struct.iter_unpack("<I", receipt.crcs)), strict=True
    )


def slab_holds(slab: Slab, folder: str, tick: Tick, receipt: Receipt) -> bool:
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


def write_the_rest(plan: Plan, receipts: list[Receipt], folder: Place) -> None:
    """Headers, zip directories and small files. What is already right is left untouched."""
    crcs = {file.name: array("L", [0] * len(file.items)) for file in plan.weights}
    for slab, receipt in zip(plan.slabs, receipts, strict=True):
        for write, crc in _with_crcs(slab, receipt):
            # An item's CRC is the XOR of its stretches', each moved past the bytes after it.
            crcs[write.file][write.item] ^= zlib_ng.crc32_combine(crc, 0, write.after)
    for file in plan.weights:
        _write_frame(folder / file.name, containers.frame(file, crcs[file.name]))
    for name, side_file in plan.output.attachments.side_files.items():
        _write_side_file(folder / name, side_file)
    for name, data in plan.small_files.items():
        write_small(folder / name, data)


def _write_frame(path: Place, frame: Frame) -> None:
    with closing(path.storage.open(str(path), writing=True)) as file:
        position = 0
        for piece in frame:
            if isinstance(piece, bytes):
                file.read_into(memoryview(there := bytearray(len(piece))), position)
                if there != piece:
                    file.write_at(piece, position)
            position += length_of(piece)


def _write_side_file(path: Place, file: SideFile) -> None:
    if file.from_tiktoken:
        write_small(path, tiktoken.as_json(Place(file.path)))
    elif not file.path:
        write_small(path, file.text.encode())
    elif not path.is_file() or hash_of(path) != file.sha256:
        path.storage.put(str(path), pieces_of(Place(file.path)))
