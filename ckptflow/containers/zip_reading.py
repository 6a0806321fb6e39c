"""Finds the members of a torch zip, without trusting its directory alone."""

import io
import itertools
import struct
import zipfile
import zlib
from typing import BinaryIO

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import MalformedError
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Extent, Remote, remote_of

_LOCAL_HEADER = struct.Struct("<4s22x2H")  # signature, lengths of the name and of the extra field
_UTF8_NAME, _HAS_DESCRIPTOR = 0x800, 0x8
_ALIGNMENT, _MAX_EXTRA_BYTES = 64, 128


class _Window(io.RawIOBase):
    """A byte range of a file, as a file: a distributed checkpoint keeps many zips in one."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = (0, self._position, self._length)  # of SEEK_SET, SEEK_CUR and SEEK_END
        self._position = max(offset + origins[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        remaining = max(self._length - self._position, 0)
        size = remaining if size is None or size < 0 else min(size, remaining)
        if size > limits.HEADER_BYTES:
            raise MalformedError(f"a header is above the limit of {limits.HEADER_BYTES:,} bytes")
        if not size:
            return b""
        self._file.seek(self._start + self._position)
        self._position += size
        return self._file.read(size)


def _encoded_name(info: zipfile.ZipInfo) -> bytes:
    return info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")


def _predict_header(info: zipfile.ZipInfo, offset: int) -> tuple[Extent, ...]:
    """Return the byte ranges and CRCs that a zip member's unread local header should have.

    ``offset`` is where the member's content is assumed to begin, and the ranges count from there,
    so their offsets are negative. One covers the signature. The other covers the name and, before
    it, the lengths of the name and of the extra field.
    """
    name = _encoded_name(info)
    header_length = offset - info.header_offset
    extra_length = header_length - _LOCAL_HEADER.size - len(name)
    lengths_and_name = struct.pack("<2H", len(name), extra_length) + name
    return (
        Extent(-header_length, 4, zlib.crc32(b"PK\3\4")),
        Extent(
            -header_length + _LOCAL_HEADER.size - 4,
            len(lengths_and_name),
            zlib.crc32(lengths_and_name),
        ),
    )


class Archive:
    """A torch zip. Members are named without the zip's single top folder."""

    def __init__(self, file: BinaryIO, path: Place, start: int, length: int) -> None:
        """Read the directory of the zip that takes ``length`` bytes from ``start`` in the file."""
        self._path, self._start, self._length = path, start, length
        self._window = _Window(file, start, length)
        try:
            directory = zipfile.ZipFile(self._window)
        except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
            if isinstance(error.__context__, OSError):  # zipfile takes a failed read for a bad zip
                raise error.__context__ from None
            raise MalformedError(str(error)) from None
        listed = directory.infolist()
        # zipfile puts up with other bytes in front, so a wrong start could show another zip.
        if listed and min(info.header_offset for info in listed) != 0:
            raise MalformedError("its first member is not at its start")
        self._members = {info.filename.partition("/")[2]: info for info in listed}
        self._remote = remote_of(path)
        # Each member's start -> its end. If the zip is a whole remote file, this lets ``locate``
        # predict local headers instead of making a request for each.
        self._member_ends: dict[int, int] = {}
        if self._remote and length == path.size():
            starts = sorted(info.header_offset for info in listed)
            self._member_ends = dict(
                itertools.pairwise([*starts, min(directory.start_dir, length)])
            )

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def locate(self, name: str) -> tuple[Extent, Remote | None]:
        """Return a member's byte range in the file, and what reading it remotely needs.

        For a remote file the range is predicted if possible, to save a request. The ``Remote``
        then describes the expected local header, which is checked when the data is fetched.
        """
        if name not in self._members:
            raise MalformedError(f"it has no member {name}")
        info = self._members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise self._compression_error()
        if self._remote and (offset := self._predicted_offset(info)):
            remote = Remote(self._remote.version, _predict_header(info, offset))
            return Extent(offset, info.file_size, info.CRC), remote
        offset = self._start + self._content_offset(info)
        return Extent(offset, info.file_size, info.CRC), self._remote

    def _predicted_offset(self, info: zipfile.ZipInfo) -> int | None:
        """Predict the content's offset by counting back from the next member.

        Return None unless the result is aligned as torch aligns it.
        """
        end = self._member_ends.get(info.header_offset)
        if end is None or not info.CRC or info.compress_size != info.file_size:
            return None
        name_end = info.header_offset + _LOCAL_HEADER.size + len(_encoded_name(info))
        # A data descriptor after the content takes 16 bytes, or 24 in zip64.
        descriptor_sizes = (16, 24) if info.flag_bits & _HAS_DESCRIPTOR else (0,)
        for descriptor_size in descriptor_sizes:
            offset = end - descriptor_size - info.file_size
            if offset % _ALIGNMENT == 0 and 0 <= offset - name_end <= _MAX_EXTRA_BYTES:
                return offset
        return None

    def crc_of(self, name: str) -> int:
        return self._members[name].CRC

    def read(self, name: str) -> bytes:
        """Return a small member's content, inflated if need be and checked against its CRC."""
        info = self._members[name]
        limits.enforce(f"The size of {name} in {self._path}", info.file_size, limits.HEADER_BYTES)
        deflated = info.compress_type == zipfile.ZIP_DEFLATED and 0 < info.file_size <= self._length
        if info.compress_type != zipfile.ZIP_STORED and not deflated:
            raise self._compression_error()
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
        """Read and check a member's local header, and return the offset of its content."""
        name = _encoded_name(info)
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

    def _compression_error(self) -> CkptflowError:
        return CkptflowError(
            f"{self._path} was zipped again with compression, so it cannot be streamed. "
            "Unzip it and repack it with `zip -0 -r`."
        )
