"""Checks the CRCs in a source's zip files, reusing the CRCs of the bytes that were read anyway."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator

from zlib_ng import zlib_ng

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.layouts.checkpoint import Model
from ckptflow.tensors.dtypes import as_bytes
from ckptflow.tensors.recipes import Extent, Remote, Stored, stored_in
from ckptflow.tensors.stream import Reader

ExtentsByFile = dict[str, list[Extent]]
Piece = Extent | Stored  # a range whose CRC is known, or one that must be read


def check_crcs(model: Model, logs: Iterable[ExtentsByFile], tick: Tick = no_tick) -> None:
    """Raise if a zip member of the source does not match its CRC.

    ``logs`` have the CRCs of what saving and comparing replicas read. Only the rest is read here.
    """
    known: ExtentsByFile = defaultdict(list)
    for log in logs:
        for path, extents in log.items():
            known[path] += extents
    for extents in known.values():
        extents.sort(key=_offset)
    members = _find_zip_members(model)

    def list_pieces(path: str, extent: Extent, remote: Remote | None) -> Iterator[Piece]:
        return _cut_at_known_crcs(path, extent, remote, known[path])

    unread = [
        piece
        for path, member, remote in members
        for extent in _list_extents(member, remote)
        for piece in list_pieces(path, extent, remote)
        if isinstance(piece, Stored)
    ]
    fresh = _read_crcs(sorted(set(unread), key=lambda each: (each.path, each.offset)), tick)
    for (path, member, remote), name in members.items():
        found, *of_stored_crc = (
            _combine(list_pieces(path, extent, remote), fresh)
            for extent in _list_extents(member, remote)
        )
        if of_stored_crc:  # its four bytes were not kept, only their own CRC
            matches = of_stored_crc == [zlib_ng.crc32(found.to_bytes(4, "little"))]
        else:
            matches = found == member.crc
        if not matches:
            raise CkptflowError(
                f"{path} is damaged: the bytes of {name} do not match their CRC. Download or "
                "copy it again. If you edited it in place, save it again with torch.save."
            )


def _offset(extent: Extent) -> int:
    return extent.offset


def _find_zip_members(model: Model) -> dict[tuple[str, Extent, Remote | None], str]:
    """Map each zip member with model weights, as (path, extent, remote), to a tensor's name."""
    replicas = ((replica.name, replica.copy) for replica in model.replicas)
    tensors = (*model.tensors.items(), *model.padding.items(), *model.replaced.items(), *replicas)
    return {
        (stored.path, stored.checksummed, stored.remote): name
        for name, tensor in tensors
        for stored in stored_in(tensor)
        if stored.checksummed
    }


def _list_extents(member: Extent, remote: Remote | None) -> list[Extent]:
    """Return a member's bytes and, if its CRC was not read with the headers, those of that."""
    return (
        [member, Extent(member.offset + remote.crc_at, 4)] if remote and remote.crc_at else [member]
    )


def _cut_at_known_crcs(
    path: str, whole: Extent, remote: Remote | None, known: list[Extent]
) -> Iterator[Piece]:
    """Yield the pieces of a range in order. ``known`` is sorted by offset."""
    position, end = whole.offset, whole.offset + whole.length
    first, last = (bisect.bisect_left(known, offset, key=_offset) for offset in (position, end))
    version = Remote(remote.version) if remote else None
    # The empty extent at the end makes the loop yield the last gap too.
    for extent in [*known[first:last], Extent(end, 0)]:
        if extent.offset < position or extent.offset + extent.length > end:  # views may overlap
            continue
        if extent.offset > position:
            yield Stored("uint8", (extent.offset - position,), path, position, (1,), remote=version)
        yield extent
        position = extent.offset + extent.length


def _read_crcs(ranges: list[Stored], tick: Tick) -> dict[Stored, int]:
    """Return the CRC of each range. In a bucket, their requests are joined, and overlap."""
    crcs = [0] * len(ranges)
    with Reader() as reader:
        for index, (block,) in reader.in_blocks([(each,) for each in ranges]):
            crcs[index] = zlib_ng.crc32(as_bytes(reader.borrow(block, "crc")), crcs[index])
            tick(0)
    return dict(zip(ranges, crcs, strict=True))


def _combine(pieces: Iterable[Piece], fresh: dict[Stored, int]) -> int:
    crc = 0
    for piece in pieces:
        if isinstance(piece, Stored):
            crc = zlib_ng.crc32_combine(crc, fresh[piece], piece.nbytes)
        else:
            crc = zlib_ng.crc32_combine(crc, piece.crc, piece.length)
    return crc
