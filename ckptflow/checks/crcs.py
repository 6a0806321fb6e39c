"""Checks the CRCs in a source's zip files, reusing the CRCs that were computed while saving."""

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
    """Raise if a zip member of the source does not match its CRC.

    Only the bytes that saving did not read, such as replicas and padding, are read here.
    """
    extents_with_crcs: dict[str, list[Extent]] = defaultdict(list)
    for receipt in receipts:
        for path, extents in receipt.source_crcs.items():
            extents_with_crcs[path] += extents
    for extents in extents_with_crcs.values():
        extents.sort(key=_offset)
    with Reader() as reader:
        for (path, member, crc_at), name in _find_zip_members(model).items():
            compute_crc = partial(_compute_crc, path, extents_with_crcs[path], reader, tick)
            if not _matches_stored_crc(member, crc_at, compute_crc):
                raise CkptflowError(
                    f"{path} is damaged: the bytes of {name} do not match their CRC. Download or "
                    "copy it again. If you edited it in place, save it again with torch.save."
                )


def _matches_stored_crc(member: Extent, crc_at: int, compute_crc: Callable[[Extent], int]) -> bool:
    """Return whether a zip member's bytes match the CRC that the zip stores for it.

    With ``crc_at`` 0, that CRC is ``member.crc``. Otherwise it was not read with the headers, and
    lies ``crc_at`` bytes after the member's start.
    """
    if not crc_at:
        return compute_crc(member) == member.crc
    # Saving did not keep the four bytes of the stored CRC, only the CRC of those bytes.
    found = compute_crc(member).to_bytes(4, "little")
    return zlib_ng.crc32(found) == compute_crc(Extent(member.offset + crc_at, 4))


def _offset(extent: Extent) -> int:
    return extent.offset


def _find_zip_members(model: Model) -> dict[tuple[str, Extent, int], str]:
    """Map each zip member with model weights, as (path, extent, crc_at), to a tensor's name."""
    replicas = ((replica.name, replica.copy) for replica in model.replicas)
    members = {}
    for name, tensor in (
        *model.tensors.items(),
        *model.padding.items(),
        *model.replaced.items(),
        *replicas,
    ):
        for stored in stored_in(tensor):
            if stored.checksummed:
                crc_at = stored.remote.crc_at if stored.remote else 0
                members[stored.path, stored.checksummed, crc_at] = name
    return members


def _compute_crc(
    path: str, extents_with_crcs: list[Extent], reader: Reader, tick: Tick, member: Extent
) -> int:
    """Return a zip member's CRC, reading only the bytes that ``extents_with_crcs`` leaves out.

    ``extents_with_crcs`` has byte ranges of the file whose CRCs were computed while saving, sorted
    by offset.
    """
    crc, position, end = 0, member.offset, member.offset + member.length
    first = bisect.bisect_left(extents_with_crcs, position, key=_offset)
    last = bisect.bisect_left(extents_with_crcs, end, key=_offset)
    # The empty extent at the end makes the loop read the last gap too.
    for extent in [*extents_with_crcs[first:last], Extent(end, 0)]:
        if extent.offset < position or extent.offset + extent.length > end:  # views may overlap
            continue
        crc = reader.crc(path, position, extent.offset - position, tick, crc)
        crc = zlib_ng.crc32_combine(crc, extent.crc, extent.length)
        position = extent.offset + extent.length
    return crc
