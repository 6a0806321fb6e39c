"""Writes torch's distributed checkpoint: the files of chunks, and the pickled index."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ckptflow.containers import pickling, torch_writing
from ckptflow.containers.base import (
    FileSpec,
    Frame,
    Hole,
    Item,
    length_of,
)
from ckptflow.containers.distributed import Address
from ckptflow.containers.unpickling import StandIn
from ckptflow.tensors.recipes import Shape

_METADATA = "torch.distributed.checkpoint.metadata."


class Chunk(NamedTuple):
    """Where an item lies in the whole tensor of its key."""

    key: str
    whole_shape: Shape
    corner: Shape


def _chunk_frame(item: Item, index: int) -> Frame:
    """Yield the pieces of a torch zip of one chunk, which is item ``index`` of its file."""
    return torch_writing.archive(torch_writing.pickled_tensor(item, 0), [Hole(index, item.nbytes)])


def frame(file: FileSpec) -> Frame:
    """Yield the pieces of a .distcp file: a torch zip for each chunk, its data a ``Hole``."""
    for index, item in enumerate(file.items):
        yield from _chunk_frame(item, index)


def index_bytes(
    files: Iterable[tuple[FileSpec, Sequence[Chunk]]], values: dict[str, Address]
) -> bytes:
    """Return the pickled ``.metadata`` file of a distributed checkpoint.

    ``files`` pairs each chunk file with where each of its items lies in the whole tensor.
    ``values`` says where the entries that are not tensors are stored.
    """
    entries: dict[str, StandIn] = {}
    storage: dict[StandIn, StandIn] = {}
    zip_lengths: dict[tuple[str, Shape], int] = {}
    for file, chunks in files:
        file_offset = 0
        for item, chunk in zip(file.items, chunks, strict=True):
            if chunk.key not in entries:
                entries[chunk.key] = _tensor_entry(item.dtype, chunk.whole_shape)
            if (item.dtype, item.shape) not in zip_lengths:
                zip_lengths[item.dtype, item.shape] = sum(map(length_of, _chunk_frame(item, 0)))
            listed_chunks = entries[chunk.key].state["chunks"]
            chunk_offsets = _torch_size(chunk.corner)
            address = Address(file.name, file_offset, zip_lengths[item.dtype, item.shape])
            name = _metadata_object(
                "MetadataIndex", fqn=chunk.key, index=len(listed_chunks), offset=chunk_offsets
            )
            storage[name] = _storage_info(address)
            listed_chunks.append(
                _metadata_object(
                    "ChunkStorageMetadata", offsets=chunk_offsets, sizes=_torch_size(item.shape)
                )
            )
            file_offset += address.length
    for key, address in values.items():
        entries[key] = _metadata_object("BytesStorageMetadata")
        storage[_metadata_object("MetadataIndex", fqn=key, index=None)] = _storage_info(address)
    metadata = _metadata_object(
        "Metadata",
        state_dict_metadata=entries,
        planner_data=None,
        storage_data=storage,
        storage_meta=None,
        version="1.0.0",
    )
    return pickling.dumps(metadata)


def _metadata_object(name: str, **state: Any) -> StandIn:
    return pickling.instance(_METADATA + name, state)


def _torch_size(shape: Shape) -> StandIn:
    return StandIn("torch.Size", (shape,))


def _storage_info(address: Address) -> StandIn:
    state = {"relative_path": address.file, "offset": address.offset, "length": address.length}
    return pickling.instance("torch.distributed.checkpoint.filesystem._StorageInfo", state)


def _tensor_entry(dtype: str, shape: Shape) -> StandIn:
    """Return DCP's TensorStorageMetadata for a contiguous tensor, with no chunks yet."""
    strided = StandIn("torch.serialization._get_layout", ("torch.strided",))
    contiguous = StandIn(_METADATA + "_MEM_FORMAT_ENCODING", (0,))
    # dtype, layout, requires_grad, memory_format, pin_memory
    state = (StandIn(f"torch.{dtype}"), strided, False, contiguous, False)
    properties = pickling.instance(_METADATA + "TensorProperties", state)
    return _metadata_object(
        "TensorStorageMetadata", properties=properties, size=_torch_size(shape), chunks=[]
    )
