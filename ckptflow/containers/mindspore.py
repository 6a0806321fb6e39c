"""MindSpore's .ckpt: a protobuf of named tensors, indexed by seeking over the payloads."""

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick
from ckptflow.containers.base import (
    FileSpec,
    Frame,
    Hole,
    MalformedError,
    checked_shape,
    damage_reported,
)
from ckptflow.storage import Place
from ckptflow.storage.files import BLOCK_BYTES
from ckptflow.tensors.dtypes import DTYPES
from ckptflow.tensors.recipes import Shape, Stored, dense_strides, remote_of

PIECE_BYTES = 512 << 20  # protobuf cannot hold 2 GB in one message; MindSpore cuts here
_ENTRY, _NAME, _TENSOR, _MAP = 0x0A, 0x0A, 0x12, 0x1A
_DIMENSION, _DTYPE, _CONTENT = 0x08, 0x12, 0x1A
_VARINT, _LENGTH_DELIMITED = 0, 2  # protobuf's wire types
_TRAILER, _TRAILER_BYTES = b"crc_num", 17
_DTYPE_NAMES = {dtype.mindspore: name for name, dtype in DTYPES.items() if dtype.mindspore}


class _Pieces(NamedTuple):
    """The consecutive entries of one tensor."""

    dtype: str
    shape: Shape
    payloads: list[tuple[int, int]]  # the offset and length of each entry's data


def read(path: Place) -> dict[str, Stored]:
    """Return each tensor's place in the file, by name. Entries of strings are left out.

    MindSpore splits a large tensor into consecutive entries of one name, which are joined here.
    """
    pieces: dict[str, _Pieces] = {}
    previous_name = None
    with damage_reported(path, "MindSpore checkpoint"), path.open() as file:
        end, _crc = _read_trailer(file)
        for number, (key, length) in enumerate(_read_fields(file, 0, end)):
            limits.enforce(f"The number of tensors in {path}", number, limits.TENSORS)
            if key != _ENTRY:
                raise MalformedError("it has an unknown field; an encrypted file looks like this")
            name, dtype, shape, payload = _read_entry(file, length, path)
            if name != previous_name:  # a name that comes back later replaces the earlier tensor
                pieces[name] = _Pieces(dtype, shape, [])
            elif (pieces[name].dtype, pieces[name].shape) != (dtype, shape):
                raise MalformedError(f"the pieces of {name} disagree")
            pieces[name].payloads.append(payload)
            previous_name = name
        return {
            name: _join_pieces(path, name, *found)
            for name, found in pieces.items()
            if found.dtype != "str"
        }


def _read_entry(
    file: BinaryIO, length: int, path: Place
) -> tuple[str, str, Shape, tuple[int, int]]:
    """Return an entry's name, dtype and shape, and the offset and length of its payload."""
    name, dtype, payload = "", "", (0, 0)
    dimensions: list[int] = []
    for key, size in _read_fields(file, file.tell(), length):
        if key == _NAME:
            name = file.read(min(size, 4096)).decode()
        elif key == _MAP:
            raise CkptflowError(
                f"{path}: {name} is a hash-table parameter, which is not supported."
            )
        elif key == _TENSOR:
            for tensor_key, value in _read_fields(file, file.tell(), size):
                if tensor_key == _DIMENSION:
                    # Checked at each step, so that a damaged file cannot grow the list for ever.
                    dimensions = [*checked_shape(dimensions), value]
                elif tensor_key == _DTYPE:
                    dtype = file.read(min(value, 64)).decode()
                elif tensor_key == _CONTENT:
                    payload = (file.tell(), value)
    if dimensions == [0]:  # how MindSpore records a scalar
        dimensions = []
    return name, dtype, checked_shape(dimensions), payload


def _join_pieces(
    path: Place, name: str, dtype: str, shape: Shape, payloads: list[tuple[int, int]]
) -> Stored:
    """Return one tensor for data that the file stores in several pieces.

    ``payloads`` has each piece's offset and length. The entry headers between the pieces become
    the tensor's ``gaps``, which reading skips.
    """
    if dtype not in _DTYPE_NAMES:
        raise CkptflowError(
            f"{path}: {name} has the dtype {dtype!r}, which is not supported. "
            "If the weights are quantised, convert the unquantised model."
        )
    gaps = []
    start, _ = payloads[0]
    position = end = start  # ``position`` leaves out the gaps, and ``end`` includes them
    for offset, length in payloads:
        if offset != end:
            gaps.append((position, offset - end))
        position, end = position + length, offset + length
    strides, remote = dense_strides(shape), remote_of(path)
    tensor = Stored(
        _DTYPE_NAMES[dtype], shape, str(path), start, strides, tuple(gaps), None, remote
    )
    if position - tensor.offset != tensor.nbytes:
        raise MalformedError(f"{name} has {position - tensor.offset} bytes for the shape {shape}")
    return tensor


def _read_fields(file: BinaryIO, start: int, length: int) -> Iterator[tuple[int, int]]:
    """Yield the key and the varint of each protobuf field in a byte range.

    The varint is the field's value or, if the field is length-delimited, its payload's length.
    In that case the file is positioned at the payload, for the caller to read or ignore.
    """
    end = start + length
    while start < end:
        file.seek(start)
        key, number = _read_varint(file), _read_varint(file)
        wire_type = key & 7
        start = file.tell() + (number if wire_type == _LENGTH_DELIMITED else 0)
        if start > end or wire_type not in (_VARINT, _LENGTH_DELIMITED):
            raise MalformedError("a field is malformed or reaches past the end")
        yield key, number


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        raw = file.read(1)
        if not raw:
            raise MalformedError("it ends inside a number")
        byte = raw[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise MalformedError("a number is too long")


def _read_trailer(file: BinaryIO) -> tuple[int, int | None]:
    """Return the offset at which the entries end, and the CRC after them if there is one."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - _TRAILER_BYTES, 0))
    tail = file.read()
    if len(tail) == _TRAILER_BYTES and tail.startswith(_TRAILER):
        return size - _TRAILER_BYTES, int.from_bytes(tail[len(_TRAILER) :], "big")
    return size, None


def check_crc(path: Place, tick: Tick) -> None:
    """Raise if the file ends with a CRC that does not match its content.

    The CRC is optional, and MindSpore itself checks it only on request.
    """
    with path.open() as file:
        end, expected = _read_trailer(file)
        if expected is None:
            return
        file.seek(0)
        crc = 0
        for start in range(0, end, BLOCK_BYTES):
            crc = zlib_ng.crc32(file.read(min(BLOCK_BYTES, end - start)), crc)
            tick(0)  # reports no progress, but raises if the run was stopped
    if crc != expected:
        raise CkptflowError(f"{path} does not match its own CRC. Download or copy it again.")


def _encode_field(key: int, number: int) -> bytes:
    """Encode a protobuf field's key and its varint, which is a value or a payload's length."""
    code = bytearray([key])
    while number >= 0x80:
        code.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*code, number])


def frame(file: FileSpec) -> Frame:
    """Yield the pieces of a MindSpore file: protobuf headers, and ``Hole``s for tensor data.

    A tensor above ``PIECE_BYTES`` takes several entries. No CRC is written.
    """
    for index, item in enumerate(file.items):
        name, dtype = item.key[0].encode(), str(DTYPES[item.dtype].mindspore).encode()
        dimensions = b"".join(_encode_field(_DIMENSION, length) for length in item.shape)
        for start in range(0, item.nbytes, PIECE_BYTES):
            length = min(PIECE_BYTES, item.nbytes - start)
            tensor_header = (
                dimensions
                + _encode_field(_DTYPE, len(dtype))
                + dtype
                + _encode_field(_CONTENT, length)
            )
            entry_header = (
                _encode_field(_NAME, len(name))
                + name
                + _encode_field(_TENSOR, len(tensor_header) + length)
                + tensor_header
            )
            yield _encode_field(_ENTRY, len(entry_header) + length) + entry_header
            yield Hole(index, length)
