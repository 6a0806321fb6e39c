"""llama.cpp's container: typed keys, a record for each tensor, and then the tensors, aligned."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import (
    FileSpec,
    Frame,
    Hole,
    Item,
    MalformedError,
    checked_shape,
    damage_reported,
)
from ckptflow.storage import Place
from ckptflow.tensors.formats import FORMATS
from ckptflow.tensors.recipes import Shape, Stored, dense_strides, remote_of

SUFFIX, MAGIC = ".gguf", b"GGUF"
_VERSION, _ALIGNMENT = 3, 32
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 30}
Q8_0 = "uint8"  # a Q8_0 tensor is read and written as its bytes, 34 for every 32 values of a row
_ALL_CODES = DTYPE_CODES | {Q8_0: 8}
_DTYPE_NAMES = {code: name for name, code in _ALL_CODES.items()}
_QUANTISED = {
    2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
_GROUP_VALUES, _GROUP_BYTES = FORMATS["q8_0"].unit_values, FORMATS["q8_0"].unit_bytes
_U32, _I32, _F32, _BOOL, _STRING, _ARRAY = 4, 5, 6, 7, 8, 9
_STRUCT_FORMATS = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
_MAX_VALUES = 4 * limits.AXIS  # in all keys together: tokens, their types and scores, and merges

# llama.cpp is strict: it wants a lone integer as u32, and a list of them as i32.
Value = bool | int | float | str | list[int] | list[float] | list[str]


class Header(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Stored]


class Record(NamedTuple):
    """What the header says of one tensor."""

    name: str
    code: int  # of its type
    shape: Shape
    offset: int  # from the start of the data

    @property
    def is_quantised(self) -> bool:
        return self.code not in DTYPE_CODES.values()

    @property
    def type_name(self) -> str:
        return _QUANTISED.get(self.code) or _DTYPE_NAMES.get(self.code, f"type {self.code}")


class _Parser:
    def __init__(self, file: BinaryIO, path: Place) -> None:
        self._file, self._path, self._size = file, path, path.size()
        self.position = self._value_count = 0

    def read_bytes(self, length: int) -> bytes:
        self.position += length
        if self.position > self._size:
            raise MalformedError("its header reaches past its end")
        if self.position > limits.HEADER_BYTES:
            limits.enforce(f"The header size of {self._path}", self.position, limits.HEADER_BYTES)
        return self._file.read(length)

    def read_numbers(self, struct_code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(
            f"<{count}{struct_code}", self.read_bytes(count * struct.calcsize(struct_code))
        )

    def read_text(self) -> str:
        length = int.from_bytes(self.read_bytes(8), "little")
        return self.read_bytes(length).decode()

    def read_value(self) -> Any:
        """Read a metadata value after its type code: a scalar, a string or an array of either."""
        (kind,) = self.read_numbers("I")
        if kind != _ARRAY:
            return self._read_values(kind, 1)[0]
        (element_kind,) = self.read_numbers("I")
        (count,) = self.read_numbers("Q")
        return self._read_values(element_kind, count)

    def _read_values(self, kind: int, count: int) -> list[Any]:
        self._value_count += count
        limits.enforce(f"The number of values in {self._path}", self._value_count, _MAX_VALUES)
        if kind == _STRING:
            return [self.read_text() for _ in range(count)]
        if kind not in _STRUCT_FORMATS:
            raise MalformedError(f"a key has the unknown type {kind}")
        return list(self.read_numbers(_STRUCT_FORMATS[kind], count))


def read(path: Place) -> Header:
    """Return a GGUF file's metadata keys, and each tensor's place in the file."""
    keys, records, header_size = read_records(path)
    with damage_reported(path, "GGUF file"):
        alignment = keys.get("general.alignment", _ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise MalformedError("its alignment is no power of two")
        items = [(_as_item(record, path), record.offset) for record in records]
        return Header(keys, _locate_tensors(items, header_size, alignment, path))


def read_records(path: Place) -> tuple[dict[str, Any], list[Record], int]:
    """Return the metadata keys, the records of tensors of any type, and the header's size."""
    with damage_reported(path, "GGUF file"), path.open() as file:
        parser = _Parser(file, path)
        if parser.read_bytes(4) != MAGIC:
            raise MalformedError("it does not begin with GGUF")
        (version,) = parser.read_numbers("I")
        if version not in (2, _VERSION):
            raise CkptflowError(f"{path} is big-endian, or of an unknown version ({version}).")
        tensor_count, key_count = parser.read_numbers("Q", 2)
        for count in (tensor_count, key_count):
            limits.enforce(f"The number of tensors or keys in {path}", count, limits.TENSORS)
        keys = {parser.read_text(): parser.read_value() for _ in range(key_count)}
        records = [_read_tensor_record(parser) for _ in range(tensor_count)]
        if len(keys) != key_count or len({record.name for record in records}) != tensor_count:
            raise MalformedError("its header has a name twice")
        if parser.position + max((record.offset for record in records), default=0) > path.size():
            raise MalformedError(f"its tensors reach past its {path.size():,} bytes")
        return keys, records, parser.position


def _read_tensor_record(parser: _Parser) -> Record:
    name = parser.read_text()
    (ndim,) = parser.read_numbers("I")
    # One axis above the limit is enough for checked_shape to refuse a damaged count.
    innermost_first = parser.read_numbers("Q", min(ndim, limits.DIMENSIONS + 1))
    shape = checked_shape(innermost_first[::-1])
    (code,) = parser.read_numbers("I")
    (offset,) = parser.read_numbers("Q")
    return Record(name, code, shape, offset)


def _as_item(record: Record, path: Place) -> Item:
    dtype, shape = _DTYPE_NAMES.get(record.code), record.shape
    if dtype is None:
        raise CkptflowError(
            f"{path} is quantised ({record.name:.80} is {record.type_name}). Only F32, F16, BF16 "
            "and Q8_0 are read. Use the model that it was made from."
        )
    if dtype == Q8_0:
        if len(shape) not in (2, 3) or not all(shape) or shape[-1] % _GROUP_VALUES:
            raise MalformedError(f"{record.name} is Q8_0, which cannot have the shape {shape}")
        shape = (*shape[:-1], shape[-1] // _GROUP_VALUES * _GROUP_BYTES)
    return Item((record.name,), dtype, shape)


def shape_in_values(dtype: str, shape: Shape) -> Shape:
    """Return a tensor's shape as the header has it, given that of its bytes if it is Q8_0."""
    return (*shape[:-1], shape[-1] // _GROUP_BYTES * _GROUP_VALUES) if dtype == Q8_0 else shape


def _locate_tensors(
    records: list[tuple[Item, int]], header_size: int, alignment: int, path: Place
) -> dict[str, Stored]:
    """Return each tensor's place in the file. Raise unless the tensors fill it, in order.

    ``records`` pairs each tensor with its offset from the start of the data, which follows the
    header. The header and each tensor are padded to a multiple of ``alignment``.
    """
    tensors, file_size, remote = {}, path.size(), remote_of(path)
    data_start = position = header_size + -header_size % alignment
    for item, offset in records:
        if data_start + offset != position:
            raise MalformedError("its tensors overlap or leave gaps")
        if position + item.nbytes > file_size:
            raise MalformedError(f"{item.key[0]} reaches past its {file_size:,} bytes")
        strides = dense_strides(item.shape)
        tensor = Stored(item.dtype, item.shape, str(path), position, strides, remote=remote)
        tensors[item.key[0]] = tensor
        position += item.nbytes + -item.nbytes % alignment
    if file_size > position:
        raise MalformedError(
            f"its header describes {position:,} bytes, and the file has {file_size:,}"
        )
    return tensors


def _encode_text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _encode_value(value: Value) -> bytes:
    if not isinstance(value, list):
        kind = {bool: _BOOL, int: _U32, float: _F32, str: _STRING}[type(value)]
        return struct.pack("<I", kind) + _pack_values(kind, [value])
    element_type = type(value[0]) if value else str
    kind = {int: _I32, float: _F32, str: _STRING}[element_type]
    return struct.pack("<2IQ", _ARRAY, kind, len(value)) + _pack_values(kind, value)


def _pack_values(kind: int, values: Sequence[Any]) -> bytes:
    if kind == _STRING:
        return b"".join(map(_encode_text, values))
    return struct.pack(f"<{len(values)}{_STRUCT_FORMATS[kind]}", *values)


def encoded(keys: Mapping[str, Value]) -> bytes:
    """Encode metadata keys and their values, for ``FileSpec.extras``."""
    pairs = (_encode_text(key) + _encode_value(value) for key, value in keys.items())
    return struct.pack("<Q", len(keys)) + b"".join(pairs)


def frame(file: FileSpec) -> Frame:
    """Yield the pieces of a GGUF file: header and padding bytes, and a ``Hole`` for each weight.

    ``file.vectors`` are float32 tensors of settings, whose bytes are at hand. They follow the
    weights.
    """
    vectors = [Item((key,), "float32", (len(data) // 4,)) for key, data in file.vectors.items()]
    items, offset = [*file.items, *vectors], 0
    header = bytearray(MAGIC + struct.pack("<IQ", _VERSION, len(items)) + file.extras)
    for item in items:
        shape, dtype_code = shape_in_values(item.dtype, item.shape), _ALL_CODES[item.dtype]
        header += _encode_text(item.key[0])
        # GGUF lists the innermost axis first.
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], dtype_code, offset)
        offset += item.nbytes + -item.nbytes % _ALIGNMENT
    yield bytes(header) + bytes(-len(header) % _ALIGNMENT)
    for index, item in enumerate(items):
        if index < len(file.items):
            yield Hole(index, item.nbytes)
        else:
            yield file.vectors[item.key[0]]
        yield bytes(-item.nbytes % _ALIGNMENT)
