"""Reads torch's distributed checkpoint: a pickled index, and files of chunks, each a torch zip."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.base.threads import map_on_threads
from ckptflow.containers import alike_chunks, safetensors_chunks
from ckptflow.containers.base import (
    KeyPath,
    MalformedError,
    checked_shape,
    damage_reported,
    whole_numbers,
)
from ckptflow.containers.chunks import Chunks, tile
from ckptflow.containers.unpickling import StandIn, unpickle
from ckptflow.storage import Place
from ckptflow.storage.files import reject_placeholder
from ckptflow.storage.remote import REQUESTS_AT_ONCE
from ckptflow.tensors.recipes import Shape, Stored, Tensor, interned

INDEX = ".metadata"
_SHARED_ADDRESS = "it puts two chunks in one place"


class Address(NamedTuple):
    file: str
    offset: int
    length: int


class _ChunkName(NamedTuple):
    key: str
    corner: Shape


class Index:
    """The entries of a distributed checkpoint. Only chunks that are asked for are opened."""

    def __init__(self, folder: Place, index_name: str = INDEX) -> None:
        """Parse the pickled ``.metadata``: each tensor's shape, and where each chunk is stored."""
        self._folder, self._path = folder, folder / index_name
        self.shapes: dict[str, Shape] = {}
        self.paths: dict[str, KeyPath] = {}  # where each key was in the saved nested dicts
        self._addresses: dict[str, dict[Shape, Address]] = {}
        self._signatures: dict[str, dict[Shape, object]] = {}  # of remote chunks: dtype and shape
        self._is_remote, self._local_chunks = folder.is_remote, alike_chunks.LocalChunks()
        reject_placeholder(self._path)
        limits.enforce(f"The size of {self._path}", self._path.size(), limits.HEADER_BYTES)
        with damage_reported(self._path, "checkpoint index"):
            pickled_metadata, _ = unpickle(self._path.read_bytes(), built=self._compact_record)
            metadata = _attributes(pickled_metadata)
            for key, entry in _require_dict(metadata.get("state_dict_metadata")).items():
                if isinstance(entry, StandIn) and entry.name.endswith("TensorStorageMetadata"):
                    attributes = _attributes(entry)
                    shape = checked_shape(_unwrap_size(attributes.get("size")))
                    self.shapes[_require_text(key)] = shape
                    self._signatures[key] = attributes.get("signatures", {})
            for name, storage_info in _require_dict(metadata.get("storage_data")).items():
                self._add_address(name, storage_info)
            planner_data = metadata.get("planner_data")
            if isinstance(planner_data, dict):
                for key, saved_path in planner_data.items():
                    if path := _parse_key_path(key, saved_path):
                        self.paths[key] = path
            self._check_addresses()

    def _check_addresses(self) -> None:
        """Raise if two chunks have the same file and offset, unless all of that file's chunks do.

        One wrong bit in a file's name can point at the same offset in another rank's file.
        """
        offsets_by_file: dict[str, list[int]] = {}
        for key in self.shapes:
            for address in self._addresses.get(key, {}).values():
                offsets_by_file.setdefault(address.file, []).append(address.offset)
        # In a safetensors file all chunks share one offset. ``open_chunks`` checks that each of
        # these files is one, or has a single chunk.
        self._chunks_at_one_offset = {
            name: len(offsets)
            for name, offsets in offsets_by_file.items()
            if len(set(offsets)) == 1
        }
        for offsets in offsets_by_file.values():
            distinct_count = len(set(offsets))
            if 1 < distinct_count < len(offsets):
                raise MalformedError(_SHARED_ADDRESS)

    def _compact_record(self, record: StandIn) -> None:
        """Replace the state of an unpickled DCP metadata object with just the fields that we use.

        This saves memory: the index of hundreds of ranks has a million such objects.
        """
        if record.name.endswith(".MetadataIndex"):
            state = _attributes(record)
            offsets = whole_numbers(_unwrap_size(state["offset"])) if state.get("offset") else ()
            record.state = _ChunkName(interned(_require_text(state.get("fqn"))), interned(offsets))
        elif record.name.endswith("._StorageInfo"):
            state = _attributes(record)
            if state.get("transform_descriptors"):
                raise CkptflowError(
                    f"{self._folder} has compressed chunks, which are not supported."
                )
            offset, length = whole_numbers([state.get("offset"), state.get("length")])
            file = interned(_require_text(state.get("relative_path")))
            record.state = Address(file, interned(offset), interned(length))
        elif record.name.endswith(".TensorStorageMetadata"):
            state = _attributes(record)
            signatures = _chunk_signatures(state) if self._is_remote else {}
            record.state = {"size": state.get("size"), "signatures": signatures}

    def _add_address(self, name: object, storage_info: object) -> None:
        """Record one entry of DCP's ``storage_data``: a MetadataIndex and its _StorageInfo."""
        chunk, address = getattr(name, "state", None), getattr(storage_info, "state", None)
        if not (isinstance(chunk, _ChunkName) and isinstance(address, Address)):
            raise MalformedError("a chunk has no name or no place")
        self._addresses.setdefault(chunk.key, {})[chunk.corner] = address

    def __contains__(self, key: str) -> bool:
        """Return whether ``value`` can read this key: its entry has no chunk offsets."""
        return () in self._addresses.get(key, {})

    def path_of(self, key: str) -> KeyPath:
        """Return the keys of the nested dicts under which an entry was saved."""
        return self.paths.get(key, (key,))

    def value(self, key: str) -> Any:
        """Read an entry that is not a tensor."""
        address = self._addresses[key][()]  # only a tensor's chunks have offsets
        return self._read_entries(address.file, [(address, None)])[0]

    def list_files(self) -> list[str]:
        """Return the names of the chunk files that the index refers to."""
        return sorted(
            {
                address.file
                for by_corner in self._addresses.values()
                for address in by_corner.values()
            }
        )

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        """Return each wanted tensor, joined from its chunks."""
        chunks = self.open_chunks(wanted)
        with damage_reported(self._path, "checkpoint index"):
            return {
                key: tile(key, its_chunks, self.shapes[key]) for key, its_chunks in chunks.items()
            }

    def open_chunks(self, wanted: Callable[[str], bool]) -> dict[str, Chunks]:
        """Return the chunks of each tensor whose key ``wanted`` accepts, with their offsets.

        Only headers are read. The chunks need not cover the whole tensor.
        """
        chunks: dict[str, Chunks] = {key: [] for key in filter(wanted, self.shapes)}
        by_file: dict[str, list[tuple[str, Shape, Address]]] = {}
        for key in chunks:
            for offsets, address in self._addresses.get(key, {}).items():
                by_file.setdefault(address.file, []).append((key, offsets, address))

        def open_file(name: str) -> list[Any]:
            """Return the wanted chunks of one file, which holds safetensors or torch zips."""
            entries = by_file[name]
            if chunk_count := self._chunks_at_one_offset.get(name):
                path = self._chunk_file_path(name)
                _, _, first_address = entries[0]
                if safetensors_chunks.starts_at(path, first_address.offset):
                    expected = [(key, offsets) for key, offsets, _ in entries]
                    return safetensors_chunks.read_indexed_chunks(
                        path, first_address.offset, expected
                    )
                if chunk_count > 1:
                    raise MalformedError(_SHARED_ADDRESS)
            addresses = [
                (address, self._signatures[key].get(offsets)) for key, offsets, address in entries
            ]
            return self._read_entries(name, addresses)

        map_files = partial(map_on_threads, workers=REQUESTS_AT_ONCE) if self._is_remote else map
        with damage_reported(self._path, "checkpoint index"):
            for listed, opened in zip(by_file.values(), map_files(open_file, by_file), strict=True):
                for (key, offsets, _), chunk in zip(listed, opened, strict=True):
                    ndim = len(self.shapes[key])
                    if (
                        not isinstance(chunk, Stored)
                        or not len(chunk.shape) == len(offsets) == ndim
                    ):
                        raise MalformedError(f"a chunk of {key} is no tensor of {ndim} dimensions")
                    chunks[key].append((offsets, chunk))
        return chunks

    def _chunk_file_path(self, name: str) -> Place:
        if Place(name).name != name or "\0" in name:
            raise CkptflowError(f"{self._path} points outside its folder, at {name!r}.")
        path = self._folder / name
        reject_placeholder(path)
        return path

    def _read_entries(self, name: str, addresses: list[tuple[Address, object]]) -> list[Any]:
        """Return the value at each address in the chunk file ``name``.

        Each address comes with its chunk's signature (dtype and shape), or None.
        """
        path = self._chunk_file_path(name)
        with damage_reported(path, "chunk file"):
            if max(address.offset + address.length for address, _ in addresses) > path.size():
                raise MalformedError("it is shorter than the index says")
            if self._is_remote:
                ranges = [(each.offset, each.length, signature) for each, signature in addresses]
                return alike_chunks.read_remote(path, ranges)
            return self._local_chunks.read(path, [(at.offset, at.length) for at, _ in addresses])


def _chunk_signatures(entry: dict[Any, Any]) -> dict[Shape, object]:
    """Map each chunk's offsets to its (dtype, shape), given a TensorStorageMetadata's fields.

    Return an empty dict if the fields are not as torch writes them.
    """
    signatures: dict[Shape, object] = {}
    match entry:
        case {"properties": StandIn(state=(StandIn(name=dtype), *_)), "chunks": list(chunks)}:
            for chunk in chunks:
                attributes = _attributes(chunk)
                offsets = whole_numbers(_unwrap_size(attributes.get("offsets")))
                sizes = whole_numbers(_unwrap_size(attributes.get("sizes")))
                signatures[interned(offsets)] = interned((dtype, sizes))
    return signatures


def _parse_key_path(key: object, path: object) -> KeyPath:
    """Validate an entry of DCP's ``planner_data``: the nested dict keys behind a flat key.

    Return those keys, or () unless they give ``key`` when joined with dots.
    """
    if not isinstance(path, tuple) or len(path) > limits.NESTING:
        return ()
    names = tuple(str(name) for name in path if isinstance(name, str | int))
    return names if ".".join(names) == key else ()


def _require_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise MalformedError("a table or a set of attributes is missing")
    return value


def _attributes(value: object) -> dict[Any, Any]:
    return _require_dict(value.state if isinstance(value, StandIn) else None)


def _unwrap_size(size: object) -> object:
    """Return the tuple inside a pickled ``torch.Size``, or None if it is something else."""
    return size.args[0] if isinstance(size, StandIn) and size.args else None


def _require_text(value: object) -> str:
    if not isinstance(value, str):
        raise MalformedError("a name is not text")
    return value
