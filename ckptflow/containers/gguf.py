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
from ckptflow.tensors.recipes import Stored, dense_strides, remote_of

SUFFIX, MAGIC = ".gguf", b"GGUF"
_VERSION, _ALIGNMENT = 3, 32
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 30}
_QUANTISED = {
    2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K",
    13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS", 39: "MXFP4",
}  # fmt: skip
_U32, _I32, _F32, _BOOL, _STRING, _ARRAY = 4, 5, 6, 7, 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MOST_VALUES = 4 * limits.AXIS  # in all keys together: tokens, their types and scores, and merges

# llama.cpp is strict: it wants a lone integer as u32, and a list of them as i32.
Value = bool | int | float | str | list[int] | list[float] | list[str]


class Header(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Stored]


class _Parser:
    def __init__(self, file: BinaryIO, path: Place) -> None:
        self._file, self._path, self._size = file, path, path.size()
        self.position = self._values = 0

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > self._size:
            raise MalformedError("its header reaches past its end")
        if self.position > limits.HEADER_BYTES:
            limits.enforce(f"The header size of {self._path}", self.position, limits.HEADER_BYTES)
        return self._file.read(length)

    def numbers(self, letter: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{letter}", self.take(count * struct.calcsize(letter)))

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode()

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self._values_of(kind, 1)[0]
        return self._values_of(*self.numbers("I"), *self.numbers("Q"))

    def _values_of(self, kind: int, count: int) -> list[Any]:
        self._values += count
        limits.enforce(f"The number of values in {self._path}", self._values, _MOST_VALUES)
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise MalformedError(f"a key has the unknown type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))


def read(path: Place) -> Header:
    with damage_reported(path, "GGUF file"), path.open() as file:
        parser = _Parser(file, path)
        if parser.take(4) != MAGIC:
            raise MalformedError("it does not begin with GGUF")
        if (version := parser.numbers("I")[0]) not in (2, _VERSION):
            raise CkptflowError(f"{path} is big-endian, or of an unknown version ({version}).")
        tensor_count, key_count = parser.numbers("Q", 2)
        for count in (tensor_count, key_count):
            limits.enforce(f"The number of tensors or keys in {path}", count, limits.TENSORS)
        keys = {parser.text(): parser.value() for _ in range(key_count)}
        records = [_record(parser, path) for _ in range(tensor_count)]
        alignment = keys.get("general.alignment", _ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise MalformedError("its alignment is no power of two")
        tensors = _placed(records, parser.position, alignment, path)
        if len(keys) != key_count or len(tensors) != tensor_count:
            raise MalformedError("its header has a name twice")
        return Header(keys, tensors)


def _record(parser: _Parser, path: Place) -> tuple[Item, int]:
    name, (rank,) = parser.text(), parser.numbers("I")
    shape = checked_shape(parser.numbers("Q", min(rank, limits.DIMENSIONS + 1))[::-1])
    (code,), (offset,) = parser.numbers("I"), parser.numbers("Q")
    dtype = next((name for name, its in DTYPE_CODES.items() if its == code), None)
    if dtype is None:
        raise CkptflowError(
            f"{path} is quantised ({name:.80} is {_QUANTISED.get(code, f'of type {code}')}). Only "
            "F32, F16 and BF16 are read. Use the model that it was made from."
        )
    return Item((name,), dtype, shape), offset


def _placed(
    records: list[tuple[Item, int]], header_size: int, alignment: int, path: Place
) -> dict[str, Stored]:
    tensors, size, remote = {}, path.size(), remote_of(path)
    start = position = header_size + -header_size % alignment
    for item, offset in records:
        if start + offset != position:
            raise MalformedError("its tensors overlap or leave gaps")
        if position + item.nbytes > size:
            raise MalformedError(f"{item.key[0]} reaches past its {size:,} bytes")
        strides = dense_strides(item.shape)
        tensor = Stored(item.dtype, item.shape, str(path), position, strides, remote=remote)
        tensors[item.key[0]] = tensor
        position += item.nbytes + -item.nbytes % alignment
    if size > position:
        raise MalformedError(f"its header describes {position:,} bytes, and the file has {size:,}")
    return tensors


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _value(value: Value) -> bytes:
    if not isinstance(value, list):
        kind = {bool: _BOOL, int: _U32, float: _F32, str: _STRING}[type(value)]
        return struct.pack("<I", kind) + _packed(kind, [value])
    kind = {int: _I32, float: _F32, str: _STRING}[type(value[0]) if value else str]
    return struct.pack("<2IQ", _ARRAY, kind, len(value)) + _packed(kind, value)


def _packed(kind: int, values: Sequence[Any]) -> bytes:
    if kind == _STRING:
        return b"".join(map(_text, values))
    return struct.pack(f"<{len(values)}{_NUMBERS[kind]}", *values)


def encoded(keys: Mapping[str, Value]) -> bytes:
    """For ``FileSpec.extras``."""
    pairs = (_text(key) + _value(value) for key, value in keys.items())
    return struct.pack("<Q", len(keys)) + b"".join(pairs)


def frame(file: FileSpec, crcs: Sequence[int]) -> Frame:
    vectors = [Item((key,), "float32", (len(data) // 4,)) for key, data in file.vectors.items()]
    items, offset = [*file.items, *vectors], 0
    header = bytearray(MAGIC + struct.pack("<IQ", _VERSION, len(items)) + file.extras)
    for item in items:
        rank, code = len(item.shape), DTYPE_CODES[item.dtype]
        header += _text(item.key[0])
        header += struct.pack(f"<I{rank}QIQ", rank, *item.shape[::-1], code, offset)
        offset += item.nbytes + -item.nbytes % _ALIGNMENT
    yield bytes(header) + bytes(-len(header) % _ALIGNMENT)
    for index, item in enumerate(items):
        yield Hole(index, item.nbytes) if index < len(file.items) else file.vectors[item.key[0]]
        yield bytes(-item.nbytes % _ALIGNMENT)
