"""torch's distributed checkpoint: a pickled index, and files of chunks, each a torch zip."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.base.threads import on_threads
from ckptflow.containers import alike_chunks, pickling, safetensors_chunks, torch_file
from ckptflow.containers.base import (
    FileSpec,
    Frame,
    Hole,
    Item,
    KeyPath,
    MalformedError,
    checked_shape,
    damage_reported,
    length_of,
    whole_numbers,
)
from ckptflow.containers.chunks import Chunks, tile
from ckptflow.containers.unpickling import StandIn, unpickle
from ckptflow.storage import Place
from ckptflow.storage.files import reject_placeholder
from ckptflow.storage.remote import REQUESTS_AT_ONCE
from ckptflow.tensors.recipes import Shape, Stored, Tensor, interned

INDEX = ".metadata"
_ONE_PLACE = "it puts two chunks in one place"
_METADATA = "torch.distributed.checkpoint.metadata."


class Address(NamedTuple):
    file: str
    offset: int
    length: int


class _ChunkName(NamedTuple):
    key: str
    corner: Shape


class Chunk(NamedTuple):
    """Where an item lies in the whole tensor of its key."""

    key: str
    whole_shape: Shape
    corner: Shape


class Index:
    """The entries of a distributed checkpoint. Only chunks that are asked for are opened."""

    def __init__(self, folder: Place, index_name: str = INDEX) -> None:
        self._folder, self._path = folder, folder / index_name
        self.shapes: dict[str, Shape] = {}
        self.paths: dict[
            str, KeyPath
        ] = {}  # where each key was in the nest of dicts that was saved
        self._places: dict[str, dict[Shape, Address]] = {}
        self._forms: dict[str, dict[Shape, object]] = {}  # of remote chunks: dtype and shape
        self._is_remote = folder.is_remote
        reject_placeholder(self._path)
        limits.enforce(f"The size of {self._path}", self._path.size(), limits.HEADER_BYTES)
        with damage_reported(self._path, "checkpoint index"):
            metadata = _attributes(unpickle(self._path.read_bytes(), built=self._shrink)[0])
            for key, entry in _dict(metadata.get("state_dict_metadata")).items():
                if isinstance(entry, StandIn) and entry.name.endswith("TensorStorageMetadata"):
                    self.shapes[_text(key)] = checked_shape(
                        _numbers(_attributes(entry).get("size"))
                    )
                    self._forms[key] = _attributes(entry).get("forms", {})
            for name, place in _dict(metadata.get("storage_data")).items():
                self._add_place(name, place)
            if isinstance(paths := metadata.get("planner_data"), dict):
                self.paths = {
                    key: path for key, each in paths.items() if (path := _path(key, each))
                }
            self._check_places()

    def _check_places(self) -> None:
        """One wrong bit in a file's name can point at the same place in another rank's file."""
        offsets: dict[str, list[int]] = {}
        for key in self.shapes:
            for place in self._places.get(key, {}).values():
                offsets.setdefault(place.file, []).append(place.offset)
        # Only in a file of safetensors do all chunks have one offset.
        self._chunks_at_one_offset = {
            name: len(each) for name, each in offsets.items() if len(set(each)) == 1
        }
        if any(1 < len(set(each)) < len(each) for each in offsets.values()):
            raise MalformedError(_ONE_PLACE)

    def _shrink(self, record: StandIn) -> None:
        """Hundreds of ranks make a million records, so each keeps only what is needed of it."""
        if record.name.endswith(".MetadataIndex"):
            state = _attributes(record)
            corner = whole_numbers(_numbers(state["offset"])) if state.get("offset") else ()
            record.state = _ChunkName(interned(_text(state.get("fqn"))), interned(corner))
        elif record.name.endswith("._StorageInfo"):
            state = _attributes(record)
            if state.get("transform_descriptors"):
                raise CkptflowError(
                    f"{self._folder} has compressed chunks, which are not supported."
                )
            extent = map(interned, whole_numbers([state.get("offset"), state.get("length")]))
            record.state = Address(interned(_text(state.get("relative_path"))), *extent)
        elif record.name.endswith(".TensorStorageMetadata"):
            state = _attributes(record)
            forms = _forms_of_chunks(state) if self._is_remote else {}
            record.state = {"size": state.get("size"), "forms": forms}

    def _add_place(self, name: object, place: object) -> None:
        match name, place:
            case StandIn(state=_ChunkName(key, corner)), StandIn(state=Address() as address):
                self._places.setdefault(key, {})[corner] = address
            case _:
                raise MalformedError("a chunk has no name or no place")

    def __contains__(self, key: str) -> bool:
        return () in self._places.get(key, {})

    def path_of(self, key: str) -> KeyPath:
        return self.paths.get(key, (key,))

    def value(self, key: str) -> Any:
        """An entry that is no tensor."""
        place = self._places[key][()]
        return self._open(place.file, [(place, None)])[0]

    def list_files(self) -> list[str]:
        """Return the names of the chunk files that the index refers to."""
        return sorted({place.file for each in self._places.values() for place in each.values()})

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        chunks = self.open_chunks(wanted)
        with damage_reported(self._path, "checkpoint index"):
            return {key: tile(key, held, self.shapes[key]) for key, held in chunks.items()}

    def open_chunks(self, wanted: Callable[[str], bool]) -> dict[str, Chunks]:
        """Return the chunks of each wanted tensor, which need not cover it."""
        chunks: dict[str, Chunks] = {key: [] for key in filter(wanted, self.shapes)}
        by_file: dict[str, list[tuple[str, Shape, Address]]] = {}
        for key in chunks:
            for corner, place in self._places.get(key, {}).items():
                by_file.setdefault(place.file, []).append((key, corner, place))

        def open_file(name: str) -> list[Any]:
            if count := self._chunks_at_one_offset.get(name):
                path, start = self._locate(name), by_file[name][0][2].offset
                if safetensors_chunks.starts_at(path, start):
                    held = [(key, corner) for key, corner, _ in by_file[name]]
                    return safetensors_chunks.read_indexed_chunks(path, start, held)
                if count > 1:
                    raise MalformedError(_ONE_PLACE)
            return self._open(name, [(at, self._forms[k].get(c)) for k, c, at in by_file[name]])

        each_file = partial(on_threads, workers=REQUESTS_AT_ONCE) if self._is_remote else map
        with damage_reported(self._path, "checkpoint index"):
            for held, opened in zip(by_file.values(), each_file(open_file, by_file), strict=True):
                for (key, corner, _), chunk in zip(held, opened, strict=True):
                    rank = len(self.shapes[key])
                    if not isinstance(chunk, Stored) or {len(chunk.shape), len(corner)} != {rank}:
                        raise MalformedError(f"a chunk of {key} is no tensor of {rank} dimensions")
                    chunks[key].append((corner, chunk))
        return chunks

    def _locate(self, name: str) -> Place:
        if Place(name).name != name or "\0" in name:
            raise CkptflowError(f"{self._path} points outside its folder, at {name!r}.")
        reject_placeholder(path := self._folder / name)
        return path

    def _open(self, name: str, places: list[tuple[Address, object]]) -> list[Any]:
        """What some places of one file hold. Of those with one form, only the first is read."""
        path = self._locate(name)
        with damage_reported(path, "chunk file"), path.open() as file:
            if max(place.offset + place.length for place, _ in places) > path.size():
                raise MalformedError("it is shorter than the index says")
            opened: list[Any] = []
            patterns: dict[object, Stored | None] = {}
            for (_, start, length), form in places:
                if pattern := patterns.get((form, length)):
                    opened.append(alike_chunks.placed(pattern, start))
                    continue
                opened.append(chunk := torch_file.read_zip(file, path, start, length))
                if form and isinstance(chunk, Stored):
                    patterns[form, length] = alike_chunks.as_pattern(chunk, file, start, length)
            return opened


def _forms_of_chunks(entry: dict[Any, Any]) -> dict[Shape, object]:
    """By corner. None, if the entry is not as torch writes it."""
    match entry:
        case {"properties": StandIn(state=(StandIn(name=dtype), *_)), "chunks": list(chunks)}:
            boxes = (
                [whole_numbers(_numbers(_attributes(chunk).get(n))) for n in ("offsets", "sizes")]
                for chunk in chunks
            )
            return {interned(corner): interned((dtype, sizes)) for corner, sizes in boxes}
    return {}


def _path(key: object, path: object) -> KeyPath:
    """Empty unless it is what the key was joined from."""
    if not isinstance(path, tuple) or len(path) > limits.NESTING:
        return ()
    names = tuple(str(name) for name in path if isinstance(name, str | int))
    return names if ".".join(names) == key else ()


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
