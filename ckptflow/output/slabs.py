"""Writes a plan: slabs of weights in place, in any order and on any host, then all the rest."""

import os
import shutil
from pathlib import Path

from msgspec import Struct
from zlib_ng import zlib_ng

from ckptflow import containers
from ckptflow.containers.base import length_of
from ckptflow.layouts.checkpoint import SideFile
from ckptflow.output.plan import Copy, Plan, Slab
from ckptflow.source import tiktoken
from ckptflow.storage.files import sha256_of, sync
from ckptflow.tensors.digest import Digest, SourceDigests
from ckptflow.tensors.dtypes import as_bytes
from ckptflow.tensors.recipes import Extent
from ckptflow.tensors.stream import BLOCK_BYTES, CrcLog, OpenFiles, Reader, Tick, no_tick

_PAGE = 64 << 10  # the largest that a Linux host uses


class Receipt(Struct, frozen=True):
    """Proof that a slab is on the disk."""

    crcs: list[int]  # one for each write
    digests: list[str]  # of each tensor as it was read, so that verifying need not read it again
    underflows: int
    source_crcs: dict[str, list[Extent]]  # of what was read from files that have CRCs


def write_slab(slab: Slab, folder: str, tick: Tick = no_tick) -> Receipt:
    files, log, crcs, digests = OpenFiles(os.O_WRONLY), CrcLog(), [], []
    try:
        with Reader(log) as reader:
            for copy in slab:
                copy_crcs, digest = _write_copy(copy, reader, files, folder, tick)
                crcs += copy_crcs
                digests.append(digest)
        # A file written in place has its full size from the start, so only a sync shows it whole.
        for name in {write.file for copy in slab for write in copy.writes}:
            os.fsync(files[f"{folder}/{name}"])
            tick(0)
    finally:
        files.close()
    return Receipt(crcs, digests, reader.underflows, log.by_file())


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
            _write_at(files[f"{folder}/{write.file}"], data, write.offset + start - write.start)
            tick(stop - start)
        elements_before += block.size
    return crcs, digest.text()


def source_digests(slabs: list[Slab], receipts: list[Receipt]) -> SourceDigests:
    return [
        (copy.tensor, digest)
        for slab, receipt in zip(slabs, receipts, strict=True)
        for copy, digest in zip(slab, receipt.digests, strict=True)
    ]


def _write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    while data:
        done = os.pwrite(descriptor, data, offset)
        data, offset = data[done:], offset + done


def slab_holds(slab: Slab, folder: str, receipt: Receipt, tick: Tick = no_tick) -> bool:
    """Whether the disk still has what an earlier run's receipt says."""
    files, buffer = OpenFiles(os.O_RDONLY), memoryview(bytearray(BLOCK_BYTES))
    try:
        for write, expected in zip((w for c in slab for w in c.writes), receipt.crcs, strict=True):
            crc = 0
            for start in range(0, write.length, BLOCK_BYTES):
                part = buffer[: write.length - start]
                done = os.preadv(files[f"{folder}/{write.file}"], [part], write.offset + start)
                crc = zlib_ng.crc32(part[:done], crc)
                tick(0)
            if crc != expected:
                return False
    finally:
        files.close()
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
            for copy in slab
            for write in copy.writes
            for position in (write.offset, write.offset + write.length - 1)
        }
        group = next((group for group in groups if group[1].isdisjoint(ends)), None)
        if group is None:
            groups.append(group := ([], set()))
        group[0].append(number)
        group[1].update(ends)
    return [numbers for numbers, _ in groups]


def seal(plan: Plan, receipts: list[Receipt], folder: Path) -> None:
    """Write headers, zip directories and small files. What is already right is left untouched."""
    stretches = sorted(
        (write.file, write.offset, write.item, write.length, crc)
        for slab, receipt in zip(plan.slabs, receipts, strict=True)
        for write, crc in zip((w for c in slab for w in c.writes), receipt.crcs, strict=True)
    )
    crcs = {file.name: [0] * len(file.items) for file in plan.weights}
    for name, _, item, length, crc in stretches:
        crcs[name][item] = zlib_ng.crc32_combine(crcs[name][item], crc, length)
    for file in plan.weights:
        with (folder / file.name).open("r+b", buffering=0) as opened:
            position = 0
            for piece in containers.frame(file, crcs[file.name]):
                if (
                    isinstance(piece, bytes)
                    and os.pread(opened.fileno(), len(piece), position) != piece
                ):
                    _write_at(opened.fileno(), piece, position)
                position += length_of(piece)
            os.fsync(opened.fileno())
    for name, side_file in plan.description.attachments.side_files.items():
        _write_side_file(folder / name, side_file)
    for name, data in plan.small_files.items():
        write_small(folder / name, data)


def _write_side_file(path: Path, file: SideFile) -> None:
    if file.from_tiktoken:
        write_small(path, tiktoken.as_json(Path(file.path)))
    elif not file.path:
        write_small(path, file.text.encode())
    else:
        if not path.is_file() or sha256_of(path) != file.sha256:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.path, path)
        sync(path)


def write_small(path: Path, data: bytes) -> None:
    if not path.is_file() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    sync(path)
