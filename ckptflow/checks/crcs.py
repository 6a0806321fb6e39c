"""Checks the CRCs that a source's zips have of their weights, from the reads that saving made."""

import bisect
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from zlib_ng import zlib_ng

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.layouts.checkpoint import Model
from ckptflow.output.slabs import Receipt
from ckptflow.tensors.recipes import Extent, stored_in
from ckptflow.tensors.stream import Reader


def check_crcs(model: Model, receipts: list[Receipt], tick: Tick = no_tick) -> None:
    """Only what saving did not read, such as replicas and padding, is read here."""
    runs: dict[str, list[Extent]] = defaultdict(list)
    for receipt in receipts:
        for path, extents in receipt.source_crcs.items():
            runs[path] += extents
    for extents in runs.values():
        extents.sort(key=_offset)
    with Reader() as reader:
        for (path, member, crc_at), name in _members(model).items():
            crc_of = partial(_crc_of, path, runs[path], reader, tick)
            if not _is_as_stated(member, crc_at, crc_of):
                raise CkptflowError(
                    f"{path} is damaged: the bytes of {name} do not match their CRC. Download or "
                    "copy it again. If you edited it in place, save it again with torch.save."
                )


def _is_as_stated(member: Extent, crc_at: int, crc_of: Callable[[Extent], int]) -> bool:
    if not crc_at:
        return crc_of(member) == member.crc
    # Of the four bytes that state it, saving logged only their own CRC.
    found = crc_of(member).to_bytes(4, "little")
    return zlib_ng.crc32(found) == crc_of(Extent(member.offset + crc_at, 4))


def _offset(extent: Extent) -> int:
    return extent.offset


def _members(model: Model) -> dict[tuple[str, Extent, int], str]:
    """Each zip member that holds a part of the model, and the name of a tensor in it."""
    copies = ((replica.name, replica.copy) for replica in model.replicas)
    return {
        (stored.path, stored.checksummed, stored.remote.crc_at if stored.remote else 0): name
        for name, tensor in (*model.tensors.items(), *model.padding.items(), *copies)
        for stored in stored_in(tensor)
        if stored.checksummed
    }


def _crc_of(path: str, runs: list[Extent], reader: Reader, tick: Tick, member: Extent) -> int:
    crc, position, end = 0, member.offset, member.offset + member.length
    first, last = (bisect.bisect_left(runs, at, key=_offset) for at in (position, end))
    for run in [*runs[first:last], Extent(end, 0)]:
        if run.offset < position or run.offset + run.length > end:  # views may overlap
            continue
        crc = reader.crc(path, position, run.offset - position, tick, crc)
        crc = zlib_ng.crc32_combine(crc, run.crc, run.length)
        position = run.offset + run.length
    return crc
