"""Lays out an uncompressed zip with holes. ``zipfile`` can only write members one after another."""

import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from ckptflow.containers.base import Crc, Frame, Hole, length_of

ZIP64_FROM = 0xFFFFFFFF
_ALIGNMENT = 64  # what torch.save gives, and mmap=True relies on
_LOCAL_HEADER_BYTES = 30
_FIRST_DAY = 0x21  # 1980-01-01, so that no clock reaches the file


class Member(NamedTuple):
    name: str
    content: bytes | Hole


def frame(members: Iterable[Member]) -> Frame:
    """Yield the pieces of an uncompressed zip: each member, then the central directory.

    A member's content may be a ``Hole``, a placeholder for tensor data that is written later.
    Each CRC is a piece of its own, so that it too can be filled in later.
    """
    directory: list[bytes] = []
    count = position = 0
    for member in members:
        name, size = member.name.encode(), length_of(member.content)
        if isinstance(member.content, Hole):
            crc: bytes = Crc(member.content.item, 0)
        else:
            crc = struct.pack("<I", zlib.crc32(member.content))
        is_zip64 = max(size, position) >= ZIP64_FROM
        size_32bit = 0xFFFFFFFF if is_zip64 else size
        position_32bit = 0xFFFFFFFF if is_zip64 else position
        version = 45 if is_zip64 else 20
        # Both headers share these fields: version needed, flags, compression, time and date;
        # then, after the CRC, the compressed size, the size and the length of the name.
        before_crc = struct.pack("<5H", version, 0, 0, 0, _FIRST_DAY)
        after_crc = struct.pack("<2IH", size_32bit, size_32bit, len(name))
        # The local header, padded so that the content is aligned.
        extra = struct.pack("<2H2Q", 1, 16, size, size) if is_zip64 else b""
        padding = -(position + _LOCAL_HEADER_BYTES + len(name) + len(extra) + 4) % _ALIGNMENT
        # "FB" is the extra field that torch pads with. Its id and length are the 4 bytes above.
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        yield from (b"PK\3\4" + before_crc, crc)
        yield after_crc + struct.pack("<H", len(extra)) + name + extra
        yield member.content
        count += 1
        header_offset = position
        position += _LOCAL_HEADER_BYTES + len(name) + len(extra) + size
        # The member's entry in the central directory.
        extra = struct.pack("<2H3Q", 1, 24, size, size, header_offset) if is_zip64 else b""
        # Lengths of the extra field and comment, disk, two attributes, local header's offset.
        ending = struct.pack("<4H2I", len(extra), 0, 0, 0, 0, position_32bit)
        directory += [b"PK\1\2" + struct.pack("<H", version) + before_crc, crc]
        directory.append(after_crc + ending + name + extra)
    yield from directory
    yield _end_records(count, sum(map(len, directory)), position)


def _end_records(count: int, size: int, start: int) -> bytes:
    """Return the records that end a zip, given its directory's entry count, size and offset."""
    if count < 0xFFFF and start + size < ZIP64_FROM:
        return b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, size, start, 0)
    # Zip64: its end record, that record's locator, then a classic end record with maximal values.
    return (
        b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, count, count, size, start)
        + b"PK\6\7" + struct.pack("<IQI", 0, start + size, 1)
        + b"PK\5\6" + struct.pack("<4H2IH", 0, 0, 0xFFFF, 0xFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0)
    )  # fmt: skip
