"""Saves a request for each chunk of a remote checkpoint: equal shapes have equal zip headers."""

import re
import zlib
from typing import BinaryIO

from msgspec.structs import replace

from ckptflow.containers.zip_reading import Archive
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Extent, Remote, Stored

_SERIALIZATION_ID = ".data/serialization_id"
_MAX_FRAME_BYTES = 1 << 16


def make_template(chunk: Stored, file: BinaryIO, start: int, length: int) -> Stored | None:
    """Return a template that locates similar chunks of a remote DCP file without parsing them.

    ``chunk`` is the tensor parsed from the torch zip at ``start``, of ``length`` bytes. Zips of
    equal dtype and shape differ only in their data, its CRC and torch's serialization id. The
    template is ``chunk`` as if its zip began at offset 0, with the CRCs of all other bytes of the
    zip, which are checked when the data is fetched. Return None if no prediction is safe.
    """
    member = chunk.checksummed
    if not (chunk.remote and member) or not 0 < length - member.length <= _MAX_FRAME_BYTES:
        return None
    # The tensor must fill its zip member, and not be a view of a part of it.
    if (chunk.offset, chunk.span, chunk.nbytes) != (member.offset, chunk.size, member.length):
        return None
    file.seek(start)
    before = file.read(member.offset - start)
    file.seek(member.offset + member.length)
    after = file.read(length - len(before) - member.length)
    archive = Archive(file, Place(chunk.path), start, length)
    crc = _crc_bytes(member.crc)
    varying = [crc]
    if _SERIALIZATION_ID in archive:
        varying += [archive.read(_SERIALIZATION_ID), _crc_bytes(archive.crc_of(_SERIALIZATION_ID))]
    # A zip has the CRC in its directory, and may have it in the local header and data descriptor.
    # Any further match is other bytes that equal it by chance.
    if after.count(crc) not in (1, 2) or before.count(crc) > 1:
        return None
    extents = _constant_extents(before, -len(before), varying) + _constant_extents(
        after, member.length, varying
    )
    remote = Remote(chunk.remote.version, extents, crc_at=member.length + after.rindex(crc))
    return replace(chunk, offset=len(before), remote=remote)


def apply_template(template: Stored, start: int) -> Stored:
    """Return the tensor that the template predicts for the chunk at offset ``start``."""
    offset = start + template.offset
    return replace(template, offset=offset, checksummed=Extent(offset, template.nbytes))


def _crc_bytes(crc: int) -> bytes:
    return crc.to_bytes(4, "little")


def _constant_extents(headers: bytes, offset: int, varying: list[bytes]) -> tuple[Extent, ...]:
    """Split zip headers at the ``varying`` byte strings, and return each piece's range and CRC.

    ``offset`` is the position that the first byte of ``headers`` has in the returned ranges.
    """
    extents = []
    any_varying = b"|".join(re.escape(value) for value in varying if value)
    pieces = re.split(b"(" + any_varying + b")", headers)  # the matches are the odd-numbered pieces
    for number, piece in enumerate(pieces):
        if piece and number % 2 == 0:
            extents.append(Extent(offset, len(piece), zlib.crc32(piece)))
        offset += len(piece)
    return tuple(extents)
