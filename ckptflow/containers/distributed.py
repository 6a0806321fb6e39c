"""torch's distributed checkpoint: a pickled index, and files of chunks, each a torch zip."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import pickling, torch_file
from ckptflow.containers.base import (
    FileSpec,
    Frame,
    Hole,
    Item,
    MalformedError,
    checked_shape,
    damage_reported,
    length_of,
    whole_numbers,
)
from ckptflow.containers.unpickling import StandIn, unpickle
from ckptflow.storage import Place
from ckptflow.storage.files import reject_placeholder
from ckptflow.tensors.recipes import Shape, Stored, Tensor, concat

INDEX = ".metadata"
_METADATA = "torch.distributed.checkpoint.metadata."


class Address(NamedTuple):
    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    """Where an item lies in the whole tensor of its key."""

    key: str
    whole_shape: Shape
    corner: Shape


class Index:
    """The entries of a distributed checkpoint. Only chunks that are asked for are opened."""

    def __init__(self, folder: Place) -> None:
        self._folder, self._path = folder, folder / INDEX
        self.shapes: dict[str, Shape] = {}
        self._places: dict[str, dict[Shape, Address]] = {}
        reject_placeholder(self._path)
        limits.enforce(f"The size of {self._path}", self._path.size(), limits.HEADER_BYTES)
        with damage_reported(self._path, "checkpoint index"):
            metadata = _attributes(unpickle(self._path.read_bytes())[0])
            for key, entry in _dict(metadata.get("state_dict_metadata")).items():
                if isinstance(entry, StandIn) and entry.name.endswith("TensorStorageMetadata"):
                    self.shapes[_text(key)] = checked_shape(
                        _numbers(_attributes(entry).get("size"))
                    )
            for index, info in _dict(metadata.get("storage_data")).items():
                self._add_place(_attributes(index), _attributes(info))
            # One wrong bit in a file's name can point at the same place in another rank's file.
            chunks = [place for key in self.shapes for place in self._places.get(key, {}).values()]
            if len(set(chunks)) != len(chunks):
                raise MalformedError("it puts two chunks in one place")

    def _add_place(self, index: dict[Any, Any], where: dict[Any, Any]) -> None:
        if where.get("transform_descriptors"):
            raise CkptflowError(f"{self._folder} has compressed chunks, which are not supported.")
        extent = whole_numbers([where.get("offset"), where.get("length")])
        corner = whole_numbers(_numbers(index["offset"])) if index.get("offset") else ()
        places = self._places.setdefault(_text(index.get("fqn")), {})
        places[corner] = Address(_text(where.get("relative_path")), *extent)

    def __contains__(self, key: str) -> bool:
        return () in self._places.get(key, {})

    def value(self, key: str) -> Any:
        """An entry that is no tensor."""
        return self._open(self._places[key][()])

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        tensors = {}
        for key in filter(wanted, self.shapes):
            with damage_reported(self._path, "checkpoint index"):
                places, rank = self._places.get(key, {}), len(self.shapes[key])
                chunks = [(corner, self._open(place)) for corner, place in places.items()]
                for corner, chunk in chunks:
                    if not isinstance(chunk, Stored) or {len(chunk.shape), len(corner)} != {rank}:
                        raise MalformedError(f"a chunk of {key} is no tensor of {rank} dimensions")
                tensors[key] = _tile(key, chunks, self.shapes[key], 0)
        return tensors

    def _open(self, place: Address) -> Any:
        if Place(place.file).name != place.file or "\0" in place.file:
            raise CkptflowError(f"{self._path} points outside its folder, at {place.file!r}.")
        path = self._folder / place.file
        reject_placeholder(path)
        with damage_reported(path, "chunk file"), path.open() as file:
            if place.offset + place.length > path.size():
                raise MalformedError("it is shorter than the index says")
            return torch_file.read_zip(file, path, place.offset, place.length)


def _dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise MalformedError("a table or a set of attributes is missing")
    return value


def _attributes(value: object) -> dict[Any, Any]:
    return _dict(value.state if isinstance(value, StandIn) else None)


def _numbers(size: object) -> object:
    """What a ``torch.Size`` holds."""
    return size.args[0] if isinstance(size, StandIn) and size.args else None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise MalformedError("a name is not text")
    return value


def _tile(key: str, chunks: list[tuple[Shape, Stored]], shape: Shape, axis: int) -> Tensor:
    """Join a grid of chunks, axis by axis, and require that it covers the shape exactly."""
    if axis == len(shape):
        if len(chunks) != 1:
            raise MalformedError(f"the chunks of {key} do not fit together")
        return chunks[0][1]
    parts: list[Tensor] = []
    end = 0
    ordered = sorted((c for c in chunks if c[1].size), key=lambda chunk: chunk[0][axis])
    for start, group in itertools.groupby(ordered, key=lambda chunk: chunk[0][axis]):
        part = _tile(key, list(group), shape, axis + 1)
        first = parts[0] if parts else part
        if start != end or (part.dtype, part.shape[:axis]) != (first.dtype, first.shape[:axis]):
            raise MalformedError(f"the chunks of {key} do not fit together")
        parts.append(part)
        end += part.shape[axis]
    if not parts or end != shape[axis]:
        raise MalformedError(f"the chunks of {key} do not cover it")
    return concat(parts, axis)


def _chunk_frame(item: Item, index: int, crc: int) -> Frame:
    return torch_file.archive(torch_file.pickled_tensor(item, 0), [(Hole(index, item.nbytes), crc)])


def frame(file: FileSpec, crcs: Sequence[int]) -> Frame:
    for index, item in enumerate(file.items):
        yield from _chunk_frame(item, index, crcs[index])


def index_bytes(
    files: Iterable[tuple[FileSpec, Sequence[Chunk]]], values: dict[str, Address]
) -> bytes:
    """The index of files whose items are these chunks, and of entries that are no tensors."""
    entries: dict[str, StandIn] = {}
    storage: dict[StandIn, StandIn] = {}
    lengths: dict[tuple[str, Shape], int] = {}
    for file, chunks in files:
        offset = 0
        for item, chunk in zip(file.items, chunks, strict=True):
            if chunk.key not in entries:
                entries[chunk.key] = _tensor_entry(item.dtype, chunk.whole_shape)
            if (item.dtype, item.shape) not in lengths:
                lengths[item.dtype, item.shape] = sum(map(length_of, _chunk_frame(item, 0, 0)))
            known, corner = entries[chunk.key].state["chunks"], _size(chunk.corner)
            place = Address(file.name, offset, lengths[item.dtype, item.shape])
            name = _made("MetadataIndex", fqn=chunk.key, index=len(known), offset=corner)
            storage[name] = _storage_info(place)
            known.append(_made("ChunkStorageMetadata", offsets=corner, sizes=_size(item.shape)))
            offset += place.length
    for key, place in values.items():
        entries[key] = _made("BytesStorageMetadata")
        storage[_made("MetadataIndex", fqn=key, index=None)] = _storage_info(place)
    metadata = _made(
        "Metadata",
        state_dict_metadata=entries,
        planner_data=None,
        storage_data=storage,
        storage_meta=None,
        version="1.0.0",
    )
    return pickling.dumps(metadata)


def _made(name: str, **state: Any) -> StandIn:
    return pickling.instance(_METADATA + name, state)


def _size(shape: Shape) -> StandIn:
    return StandIn("torch.Size", (shape,))


def _storage_info(place: Address) -> StandIn:
    state = {"relative_path": place.file, "offset": place.offset, "length": place.length}
    return pickling.instance("torch.distributed.checkpoint.filesystem._StorageInfo", state)


def _tensor_entry(dtype: str, shape: Shape) -> StandIn:
    strided = StandIn("torch.serialization._get_layout", ("torch.strided",))
    contiguous = StandIn(_METADATA + "_MEM_FORMAT_ENCODING", (0,))
    state = (StandIn(f"torch.{dtype}"), strided, False, contiguous, False)
    properties = pickling.instance(_METADATA + "TensorProperties", state)
    return _made("TensorStorageMetadata", properties=properties, size=_size(shape), chunks=[])
