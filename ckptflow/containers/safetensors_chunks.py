"""Safetensors that hold one rank's chunks of larger tensors, as torch's DCP writers save them.

In a .distcp file, the entries that are not tensors come first. One safetensors file with all the
chunks follows them, and the index gives its start as the offset of every chunk.
"""

import msgspec

from ckptflow.base.errors import CkptflowError
from ckptflow.containers import safetensors
from ckptflow.containers.base import MalformedError, damage_reported, whole_numbers
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Shape, Stored

_OFFSETS = "DCP_SHARDING_INFO"


class _Sharding(msgspec.Struct):
    saved_offsets: list[int]


def starts_at(path: Place, start: int) -> bool:
    """Return whether safetensors begin at this offset, where torch by default puts a zip."""
    with damage_reported(path, "chunk file"), path.open() as file:
        file.seek(min(start, path.size()))
        head = file.read(9)
    # In safetensors, a JSON object follows an 8-byte length.
    return head[8:] == b"{" and not head.startswith(b"PK\3\4")


def read_chunks(path: Place, start: int = 0) -> dict[str, tuple[Shape, Stored]]:
    """Return each key's chunk, with its offsets in the whole tensor."""
    tensors, metadata = safetensors.read_with_metadata(path, start)
    with damage_reported(path, "safetensors shard"):
        text = metadata.get(_OFFSETS) if isinstance(metadata, dict) else None
        try:
            offsets = msgspec.json.decode(str(text), type=dict[str, _Sharding])
        except (msgspec.DecodeError, RecursionError):
            raise MalformedError(f"it has no valid {_OFFSETS}") from None
        if offsets.keys() != tensors.keys():
            raise MalformedError(f"its {_OFFSETS} is not of its tensors")
        return {key: (whole_numbers(offsets[key].saved_offsets), tensors[key]) for key in tensors}


def read_indexed_chunks(path: Place, start: int, wanted: list[tuple[str, Shape]]) -> list[Stored]:
    """Return the chunks that an index puts in this file, given each one's key and offsets."""
    chunks = read_chunks(path, start)
    tensors = []
    for key, offsets in wanted:
        saved_offsets, tensor = chunks.get(key, (None, None))
        if tensor is None or saved_offsets != offsets:
            raise CkptflowError(
                f"{path} lacks the chunk of {key} at {list(offsets)}, which the index puts there. "
                "Either it is another rank's file, or the rank had several chunks of that tensor, "
                "of which safetensors keeps one. Copy the rank's own file, or save the checkpoint "
                "with the default serialization_format."
            )
        tensors.append(tensor)
    return tensors
