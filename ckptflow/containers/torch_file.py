"""What ``torch.save`` writes: the zip, the older plain form, and TorchScript archives."""

import io
import math
import mmap
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ckptflow import limits
from ckptflow.containers import pickling, zip_frame
from ckptflow.containers.base import (
    FileSpec,
    Frame,
    Hole,
    Item,
    checked_shape,
    damage_reported,
    whole_numbers,
)
from ckptflow.containers.unpickling import Record, unpickle
from ckptflow.containers.zip_frame import Member
from ckptflow.errors import CkptflowError
from ckptflow.tensors.dtypes import DTYPES, ITEM_SIZE
from ckptflow.tensors.recipes import Stored, dense_strides

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_UNTYPED = "torch.storage.UntypedStorage"
_STORAGE_DTYPES = {_UNTYPED: "uint8"} | {
    f"torch.{dtype.torch_storage}": name for name, dtype in DTYPES.items() if dtype.torch_storage
}
_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


class _Storage(NamedTuple):
    dtype: str
    offset: int
    nbytes: int


def read(path: Path) -> Any:
    with damage_reported(path, "torch file"), path.open("rb") as file:
        if file.read(2) == b"PK":
            return read_zip(file, path, 0, path.stat().st_size)
        return _read_legacy(file, path)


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
            raise ValueError(f"a header is above the limit of {limits.HEADER_BYTES:,} bytes")
        if not size:
            return b""
        self._file.seek(self._start + self._at)
        self._at += size
        return self._file.read(size)


def read_zip(file: BinaryIO, path: Path, start: int, length: int) -> Any:
    window = _Window(file, start, length)
    archive = zipfile.ZipFile(window)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members:
        raise CkptflowError(f"{path} is a zip archive, but no torch checkpoint. Unpack it first.")

    def small(name: str) -> bytes:
        info = members[name]
        limits.enforce(f"The size of {name} in {path}", info.file_size, limits.HEADER_BYTES)
        if info.compress_type != zipfile.ZIP_STORED and (
            info.compress_type != zipfile.ZIP_DEFLATED or info.file_size > length
        ):
            raise _compressed(path)
        with archive.open(info) as member:
            return member.read(info.file_size)

    def locate(key: str) -> tuple[int, int]:
        info = members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED:
            raise _compressed(path)
        window.seek(info.header_offset)
        signature, name_length, extra_length = struct.unpack("<4s22x2H", window.read(30))
        offset = info.header_offset + 30 + name_length + extra_length
        if signature != b"PK\3\4" or info.header_offset < 0 or offset + info.file_size > length:
            raise ValueError(f"storage {key} lies outside the file")
        return start + offset, info.file_size

    if "byteorder" in members and small("byteorder") != b"little":
        raise CkptflowError(f"{path} is big-endian, which is not supported.")
    return unpickle(small("data.pkl"), 0, partial(_storage, locate), partial(_rebuild, path))[0]


def _compressed(path: Path) -> CkptflowError:
    return CkptflowError(
        f"{path} was zipped again with compression, so it cannot be streamed. "
        "Unzip it and repack it with `zip -0 -r`."
    )


def _read_legacy(file: BinaryIO, path: Path) -> Any:
    """Five pickles, then each storage behind its length. Offsets need a first pass for sizes."""
    sizes: dict[str, int] = {}

    def note_size(reference: Any) -> Record:
        sizes[_key(reference)] = reference[4] * ITEM_SIZE[_STORAGE_DTYPES[reference[1].name]]
        return Record("storage")

    size = path.stat().st_size
    # Nothing says where the pickles end; a map reads no further than the parser goes.
    with mmap.mmap(file.fileno(), min(size, limits.HEADER_BYTES), prot=mmap.PROT_READ) as data:
        magic, at = unpickle(data)
        if magic != _LEGACY_MAGIC:
            raise CkptflowError(
                f"{path} is a plain pickle, not a file that torch.save wrote. "
                "Save its state dict with torch.save."
            )
        system, body = unpickle(data, unpickle(data, at)[1])
        if not system["little_endian"]:
            raise CkptflowError(f"{path} is big-endian, which is not supported.")
        keys, at = unpickle(data, unpickle(data, body, note_size)[1])
        places = {}
        for key in keys:
            nbytes = sizes[key if isinstance(key, str) else ""]
            places[key], at = (at + 8, nbytes), at + 8 + nbytes
        if at > size:
            raise ValueError(f"its header describes {at:,} bytes, and the file has {size:,}")
        storage = partial(_storage, places.__getitem__)
        return unpickle(data, body, storage, partial(_rebuild, path))[0]


def _key(reference: Any) -> str:
    """A persistent id is ("storage", type, key, device, element count)."""
    if reference[0] != "storage" or not isinstance(reference[2], str):
        raise ValueError("it refers to something that is no storage")
    if any(reference[5:]):  # before torch 0.4, a storage could be a slice of another
        raise ValueError("it has storage views, which are not supported")
    whole_numbers([reference[4]])
    return reference[2]


def _storage(locate: Callable[[str], tuple[int, int]], reference: Any) -> _Storage | Record:
    key, dtype = _key(reference), _STORAGE_DTYPES.get(reference[1].name)
    return _Storage(dtype, *locate(key)) if dtype else Record(reference[1].name)


def _rebuild(path: Path, record: Record) -> Any:
    """A tensor becomes a recipe. Any other call stays an inert record."""
    args = record.args or ()
    if record.name in _PARAMETERS:
        return args[0]
    if record.name == "torch._tensor._rebuild_from_type_v2" and isinstance(args[2], tuple):
        return _rebuild(path, Record(args[0].name, args[2]))  # a tensor with attributes
    if record.name not in _TENSORS or not isinstance(args[0], _Storage):
        return record
    storage, shape, strides = args[0], checked_shape(args[2]), whole_numbers(args[3])
    dtype = args[6].name.removeprefix("torch.") if record.name.endswith("v3") else storage.dtype
    flags = args[7 if record.name.endswith("v3") else 6 :]  # a pending negation or conjugation
    if dtype not in DTYPES or any(flags):
        return record
    (first,), item = whole_numbers([args[1]]), ITEM_SIZE[dtype]
    tensor = Stored(dtype, shape, str(path), storage.offset + first * item, strides)
    if len(strides) != len(shape) or (
        tensor.size and (first + tensor.span) * item > storage.nbytes
    ):
        raise ValueError(f"a tensor of shape {shape} reaches outside its storage")
    if tensor.nbytes > storage.nbytes:  # with a stride of 0, a few bytes can pose as terabytes
        limits.enforce(
            f"The size of an expanded view in {path}", tensor.nbytes, limits.EXPANDED_BYTES
        )
    return tensor


def pickled_tensor(item: Item, storage_key: int) -> pickling.Raw:
    typed = DTYPES[item.dtype].torch_storage
    kind, length = (f"torch.{typed}", math.prod(item.shape)) if typed else (_UNTYPED, item.nbytes)
    storage = pickling.persistent(("storage", Record(kind), str(storage_key), "cpu", length))
    hooks = Record("collections.OrderedDict", ())
    args = (storage, 0, item.shape, dense_strides(item.shape), False, hooks)
    if typed:
        return pickling.Raw(pickling.encode(Record(_TENSORS[1], args)))
    return pickling.Raw(
        pickling.encode(Record(_TENSORS[2], (*args, Record(f"torch.{item.dtype}"))))
    )


def archive(value: Any, storages: Sequence[tuple[Hole, int]] = ()) -> Frame:
    """The zip that holds a value, with a hole and its CRC for each storage."""

    def members() -> Iterator[Member]:
        yield Member("archive/data.pkl", pickling.dumps(value))
        yield Member("archive/byteorder", b"little")
        for key, (hole, crc) in enumerate(storages):
            yield Member(f"archive/data/{key}", hole, crc)
        yield Member("archive/version", b"3\n")

    return zip_frame.frame(members())


def saved(value: Any) -> bytes:
    """``torch.save`` of a value with no tensors in it."""
    return b"".join(piece for piece in archive(value) if isinstance(piece, bytes))


def frame(file: FileSpec, crcs: Sequence[int]) -> Frame:
    tree: dict[str, Any] = {}
    leaves = [(item.key, pickled_tensor(item, i)) for i, item in enumerate(file.items)]
    for key, leaf in (*leaves, *((key, None) for key in file.nones)):
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = leaf
    tree |= {alias: tree[original] for alias, original in file.aliases.items()}
    storages = [(Hole(i, item.nbytes), crcs[i]) for i, item in enumerate(file.items)]
    return archive(pickling.dict_of(pickling.pairs(tree) + file.extras), storages)
