"""Saves parsing each chunk of a distributed checkpoint: equal shapes have equal zip headers.

Zips of one dtype and shape differ only in their data, its CRC and torch's serialization id. On a
disk, the other bytes are compared at once. In a bucket that would take a request for each chunk,
so they are predicted, and checked when the data is fetched.
"""

import re
import zlib
from collections import defaultdict
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple

from msgspec.structs import replace

from ckptflow.containers import torch_file
from ckptflow.containers.zip_reading import Archive
from ckptflow.storage import Place
from ckptflow.storage.base import File
from ckptflow.tensors.recipes import Extent, Remote, Stored

_SERIALIZATION_ID = ".data/serialization_id"
_MAX_FRAME_BYTES = 1 << 16
_MAX_TEMPLATES_OF_ONE_LENGTH = 8  # a chunk is compared with each


class _Frame(NamedTuple):
    """The bytes of a chunk's zip around its data."""

    before: bytes
    after: bytes
    crc: bytes  # of the data
    others_that_vary: list[bytes]


class _LocalTemplate:
    """Recognises the chunks on a disk whose zip is that of an earlier one, around other data."""

    def __init__(self, chunk: Stored, frame: _Frame) -> None:
        self._chunk = chunk
        self._lengths = len(frame.before), len(frame.after)
        pattern, has_crc = b"", False
        varying = [frame.crc, *frame.others_that_vary]
        for number, piece in enumerate(_split_at(frame.before + frame.after, varying)):
            if number % 2 == 0:
                pattern += re.escape(piece)
            elif piece == frame.crc:  # all of its copies must be equal
                pattern += b"(?P=crc)" if has_crc else b"(?P<crc>.{4})"
                has_crc = True
            else:
                pattern += b".{%d}" % len(piece)
        self._pattern = re.compile(pattern, re.DOTALL)

    def read(self, file: File, path: str, start: int) -> Stored | None:
        """Return the chunk at offset ``start``, or None if it must be parsed."""
        (before, after), nbytes = self._lengths, self._chunk.nbytes
        headers = memoryview(bytearray(before + after))
        length = file.read_into(headers[:before], start)
        length += file.read_into(headers[before:], start + before + nbytes)
        match = self._pattern.fullmatch(headers[:length])
        if not match or not (crc := int.from_bytes(match["crc"], "little")):
            return None
        member = Extent(start + before, nbytes, crc)
        return replace(self._chunk, path=path, offset=member.offset, checksummed=member)


class LocalChunks:
    """Reads the headers of one checkpoint's chunks, parsing only the first of each kind."""

    def __init__(self) -> None:
        self._templates: dict[int, list[_LocalTemplate]] = defaultdict(list)  # by the zip's length

    def read(self, path: Place, ranges: list[tuple[int, int]]) -> list[Any]:
        """Return the value in the zip at each (offset, length) of a file."""
        with path.open() as file, closing(path.storage.open(str(path))) as unbuffered:
            return [
                self._recognise(unbuffered, str(path), start, length)
                or self._parse(file, path, start, length)
                for start, length in ranges
            ]

    def _recognise(self, file: File, path: str, start: int, length: int) -> Stored | None:
        for template in self._templates[length]:
            if chunk := template.read(file, path, start):
                return chunk
        return None

    def _parse(self, file: BinaryIO, path: Place, start: int, length: int) -> Any:
        value, templates = torch_file.read_zip(file, path, start, length), self._templates[length]
        has_room = isinstance(value, Stored) and len(templates) < _MAX_TEMPLATES_OF_ONE_LENGTH
        if has_room and (frame := _read_frame(value, file, start, length)):
            templates.append(_LocalTemplate(value, frame))
        return value


def read_remote(path: Place, ranges: list[tuple[int, int, object]]) -> list[Any]:
    """Return the value in the zip at each (offset, length, signature) of a remote file.

    A signature is the dtype and shape that the index gives, or None.
    """
    values: list[Any] = []
    templates: dict[object, Stored | None] = {}
    with path.open() as file:
        for start, length, signature in ranges:
            if template := templates.get((signature, length)):
                member = Extent(start + template.offset, template.nbytes)
                values.append(replace(template, offset=member.offset, checksummed=member))
                continue
            values.append(value := torch_file.read_zip(file, path, start, length))
            if signature and isinstance(value, Stored):
                templates[signature, length] = _make_remote_template(value, file, start, length)
    return values


def _make_remote_template(chunk: Stored, file: BinaryIO, start: int, length: int) -> Stored | None:
    """Return ``chunk`` as if its zip began at offset 0, with the CRCs of its constant bytes."""
    frame = _read_frame(chunk, file, start, length)
    if not (frame and chunk.remote):
        return None
    before, after, crc, others = frame
    extents = _constant_extents(before, -len(before), [crc, *others])
    extents += _constant_extents(after, chunk.nbytes, [crc, *others])
    remote = Remote(chunk.remote.version, extents, crc_at=chunk.nbytes + after.rindex(crc))
    return replace(chunk, offset=len(before), remote=remote)


def _read_frame(chunk: Stored, file: BinaryIO, start: int, length: int) -> _Frame | None:
    """Return the bytes around a chunk's data, or None if they are no safe guide to other chunks."""
    member = chunk.checksummed
    if not member or not 0 < length - member.length <= _MAX_FRAME_BYTES:
        return None
    # The tensor must fill its zip member, and not be a view of a part of it.
    if (chunk.offset, chunk.span, chunk.nbytes) != (member.offset, chunk.size, member.length):
        return None
    file.seek(start)
    before = file.read(member.offset - start)
    file.seek(member.offset + member.length)
    after = file.read(length - len(before) - member.length)
    archive = Archive(file, Place(chunk.path), start, length)
    crc, others = _crc_bytes(member.crc), []
    if _SERIALIZATION_ID in archive:
        others = [archive.read(_SERIALIZATION_ID), _crc_bytes(archive.crc_of(_SERIALIZATION_ID))]
    # A zip has the CRC in its directory, and may have it in the local header and data descriptor.
    # Any further match is other bytes that equal it by chance.
    if after.count(crc) not in (1, 2) or before.count(crc) > 1:
        return None
    # Whatever may vary must not also be a part of the pickle, which says what the data is.
    if any(value in archive.read("data.pkl") for value in (crc, *others)):
        return None
    return _Frame(before, after, crc, others)


def _split_at(headers: bytes, varying: list[bytes]) -> list[bytes]:
    """Return the constant and the varying pieces in turn, beginning with a constant one."""
    any_varying = b"|".join(re.escape(value) for value in varying if value)
    return re.split(b"(" + any_varying + b")", headers)


def _crc_bytes(crc: int) -> bytes:
    return crc.to_bytes(4, "little")


def _constant_extents(headers: bytes, offset: int, varying: list[bytes]) -> tuple[Extent, ...]:
    """Split zip headers at the ``varying`` byte strings, and return each piece's range and CRC.

    ``offset`` is the position that the first byte of ``headers`` has in the returned ranges.
    """
    extents = []
    for number, piece in enumerate(_split_at(headers, varying)):
        if piece and number % 2 == 0:
            extents.append(Extent(offset, len(piece), zlib.crc32(piece)))
        offset += len(piece)
    return tuple(extents)
