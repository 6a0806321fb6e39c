"""Finds the members of a torch zip, without trusting its directory alone."""

import io
import struct
import zipfile
import zlib
from typing import BinaryIO

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import MalformedError
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Extent

_LOCAL_HEADER = struct.Struct("<4s22x2H")  # signature, lengths of the name and of the extra field
_UTF8_NAME = 0x800


class _Window(io.RawIOBase):
    """A stretch of a file, as a file: a distributed checkpoint keeps many zips in one."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._length)[whence], 0)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._length - self._at, 0)
        size = left if size is None or size < 0 else min(size, left)
        if size > limits.HEADER_BYTES:
            raise MalformedError(f"a header is above the limit of {limits.HEADER_BYTES:,} bytes")
        if not size:
            return b""
        self._file.seek(self._start + self._at)
        self._at += size
        return self._file.read(size)


class Archive:
    """Members go by their names below the zip's one top folder."""

    def __init__(self, file: BinaryIO, path: Place, start: int, length: int) -> None:
        self._path, self._start, self._length = path, start, length
        self._window = _Window(file, start, length)
        try:
            listed = zipfile.ZipFile(self._window).infolist()
        except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
            raise MalformedError(str(error)) from None
        # zipfile puts up with other bytes in front, so a wrong start could show another zip.
        if listed and min(info.header_offset for info in listed) != 0:
            raise MalformedError("its first member is not at its start")
        self._members = {info.filename.partition("/")[2]: info for info in listed}

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def extent(self, name: str) -> Extent:
        """Where a member's bytes lie in the file."""
        if name not in self._members:
            raise MalformedError(f"it has no member {name}")
        info = self._members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise self._compressed()
        return Extent(self._start + self._content_offset(info), info.file_size, info.CRC)

    def read(self, name: str) -> bytes:
        info = self._members[name]
        limits.enforce(f"The size of {name} in {self._path}", info.file_size, limits.HEADER_BYTES)
        deflated = info.compress_type == zipfile.ZIP_DEFLATED and 0 < info.file_size <= self._length
        if info.compress_type != zipfile.ZIP_STORED and not deflated:
            raise self._compressed()
        self._window.seek(self._content_offset(info))
        content = self._window.read(info.compress_size)
        if deflated:
            try:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, info.file_size)
            except zlib.error as error:
                raise MalformedError(f"{name}: {error}") from None
        if info.CRC not in (0, zlib.crc32(content)):  # torch writes 0 when told to compute none
            raise MalformedError(f"{name} does not match its CRC")
        return content

    def _content_offset(self, info: zipfile.ZipInfo) -> int:
        name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
        self._window.seek(info.header_offset)
        header = self._window.read(_LOCAL_HEADER.size + len(name))
        if header[_LOCAL_HEADER.size :] != name:
            raise MalformedError(f"{info.filename} is not where its directory says")
        signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        offset: int = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if signature != b"PK\3\4" or name_length != len(name):
            raise MalformedError(f"{info.filename} is not where its directory says")
        if info.compress_type == zipfile.ZIP_STORED and info.compress_size != info.file_size:
            raise MalformedError(f"{info.filename} has two sizes")
        if offset + info.compress_size > self._length:
            raise MalformedError(f"{info.filename} reaches past its end")
        return offset

    def _compressed(self) -> CkptflowError:
        return CkptflowError(
            f"{self._path} was zipped again with compression, so it cannot be streamed. "
            "Unzip it and repack it with `zip -0 -r`."
        )
