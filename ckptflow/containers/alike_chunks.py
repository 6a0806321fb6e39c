"""Spares a request for each chunk of a remote checkpoint: those of one shape are framed alike."""

import re
import zlib
from typing import BinaryIO

from msgspec.structs import replace

from ckptflow.containers.zip_reading import Archive
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Extent, Remote, Stored

_OWN_ID = ".data/serialization_id"
_LONGEST_FRAME = 1 << 16


def as_pattern(chunk: Stored, file: BinaryIO, start: int, length: int) -> Stored | None:
    """A chunk that was parsed, moved to offset 0, with the bytes that its like must have too."""
    member = chunk.checksummed
    if not (chunk.remote and member) or not 0 < length - member.length <= _LONGEST_FRAME:
        return None
    if (chunk.offset, chunk.span, chunk.nbytes) != (member.offset, chunk.size, member.length):
        return None
    file.seek(start)
    before = file.read(member.offset - start)
    file.seek(member.offset + member.length)
    after = file.read(length - len(before) - member.length)
    archive, crc = Archive(file, Place(chunk.path), start, length), _four_bytes(member.crc)
    varying = [crc]
    if _OWN_ID in archive:
        varying += [archive.read(_OWN_ID), _four_bytes(archive.crc_of(_OWN_ID))]
    if after.count(crc) not in (1, 2) or before.count(crc) > 1:  # it may be there by chance
        return None
    marks = _marks(before, -len(before), varying) + _marks(after, member.length, varying)
    remote = Remote(chunk.remote.version, marks, crc_at=member.length + after.rindex(crc))
    return replace(chunk, offset=len(before), remote=remote)


def placed(pattern: Stored, start: int) -> Stored:
    offset = start + pattern.offset
    return replace(pattern, offset=offset, checksummed=Extent(offset, pattern.nbytes))


def _four_bytes(crc: int) -> bytes:
    return crc.to_bytes(4, "little")


def _marks(frame: bytes, offset: int, varying: list[bytes]) -> tuple[Extent, ...]:
    marks = []
    pieces = re.split(b"(" + b"|".join(re.escape(each) for each in varying if each) + b")", frame)
    for number, piece in enumerate(pieces):
        if piece and number % 2 == 0:
            marks.append(Extent(offset, len(piece), zlib.crc32(piece)))
        offset += len(piece)
    return tuple(marks)
