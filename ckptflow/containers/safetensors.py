"""The safetensors container: a JSON header, then the tensors end to end."""

import json
from typing import Any

import msgspec

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import (
    FileSpec,
    Frame,
    Hole,
    MalformedError,
    checked_shape,
    damage_reported,
    whole_numbers,
)
from ckptflow.storage import Place
from ckptflow.tensors.dtypes import DTYPES, ITEM_SIZE
from ckptflow.tensors.recipes import Remote, Stored, dense_strides, remote_of

_DTYPE_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}


class _Entry(msgspec.Struct):
    dtype: str
    shape: Any
    data_offsets: tuple[int, int]


def read(path: Place) -> dict[str, Stored]:
    tensors, _metadata = read_with_metadata(path)
    return tensors


def read_with_metadata(path: Place, start: int = 0) -> tuple[dict[str, Stored], Any]:
    """Return each tensor's place in the file, and the header's ``__metadata__``.

    The safetensors data must fill the file from the offset ``start`` to its end.
    """
    size = path.size()
    with damage_reported(path, "safetensors file"), path.open() as file:
        file.seek(start)
        length = int.from_bytes(file.read(8), "little")
        data_start = start + 8 + length
        if data_start > size:
            raise MalformedError(f"its header claims {length:,} bytes, and the file has {size:,}")
        limits.enforce(f"The header size of {path}", length, limits.HEADER_BYTES)
        header, metadata = _parse_header(file.read(length))
        limits.enforce(f"The number of tensors in {path}", len(header), limits.TENSORS)
        remote = remote_of(path)
        tensors = {
            key: _parse_entry(path, remote, data_start, key, entry) for key, entry in header.items()
        }
        end = data_start
        for tensor in sorted(tensors.values(), key=lambda t: (t.offset, t.nbytes)):
            if tensor.offset != end:
                raise MalformedError("its tensors overlap or leave gaps")
            end += tensor.nbytes
        if end != size:
            raise MalformedError(f"its header describes {end:,} bytes, and the file has {size:,}")
        return tensors, metadata


def _parse_header(raw: bytes) -> tuple[dict[str, _Entry], Any]:
    try:
        header = json.loads(raw.decode(), object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"its header is not JSON: {error}") from None
    metadata = header.pop("__metadata__", None) if isinstance(header, dict) else None
    return msgspec.convert(header, dict[str, _Entry]), metadata


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise MalformedError("its header has a name twice")
    return mapping


def _parse_entry(
    path: Place, remote: Remote | None, data_start: int, key: str, entry: _Entry
) -> Stored:
    key.encode()  # raises on a lone surrogate, which is valid JSON but cannot be stored
    if entry.dtype not in _DTYPE_NAMES:
        raise CkptflowError(
            f"{path}: {key} has the dtype {entry.dtype}, which is not supported. "
            "If the weights are quantised, convert the unquantised model."
        )
    shape = checked_shape(entry.shape)
    start, stop = whole_numbers(entry.data_offsets)
    dtype = _DTYPE_NAMES[entry.dtype]
    tensor = Stored(
        dtype, shape, str(path), data_start + start, dense_strides(shape), remote=remote
    )
    if tensor.nbytes != stop - start:
        raise MalformedError(f"{key} has {stop - start} bytes for the shape {shape}")
    return tensor


def frame(file: FileSpec) -> Frame:
    """Yield the pieces of a safetensors file: the header, then a ``Hole`` for each tensor."""
    # Widest elements first, so that every tensor is aligned although there can be no gaps.
    order = sorted(range(len(file.items)), key=lambda i: -ITEM_SIZE[file.items[i].dtype])
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for item in (file.items[index] for index in order):
        header[item.key[0]] = {
            "dtype": DTYPES[item.dtype].safetensors,
            "shape": item.shape,
            "data_offsets": (start, start + item.nbytes),
        }
        start += item.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # so that the data begins at a multiple of 64
    yield len(text).to_bytes(8, "little") + text
    for index in order:
        yield Hole(index, file.items[index].nbytes)
