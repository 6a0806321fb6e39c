"""Joins the chunks of a tensor that different ranks saved."""

import itertools

from ckptflow.containers.base import MalformedError
from ckptflow.tensors.recipes import Shape, Stored, Tensor, Zeros, concat

Chunks = list[tuple[Shape, Stored]]  # each with its offsets in the whole tensor


def tile(key: str, chunks: Chunks, shape: Shape, axis: int = 0) -> Tensor:
    """Join a grid of chunks, axis by axis, and require that it covers the shape exactly."""
    if chunks and 0 in shape and not any(chunk.size for _, chunk in chunks):
        return Zeros(chunks[0][1].dtype, shape)
    if axis == len(shape):
        if len(chunks) != 1:
            raise MalformedError(f"the chunks of {key} do not fit together")
        return chunks[0][1]
    parts: list[Tensor] = []
    end = 0
    non_empty = [(corner, chunk) for corner, chunk in chunks if chunk.size]
    ordered = sorted(non_empty, key=lambda chunk: chunk[0][axis])
    for start, group in itertools.groupby(ordered, key=lambda chunk: chunk[0][axis]):
        part = tile(key, list(group), shape, axis + 1)
        first = parts[0] if parts else part
        if start != end or (part.dtype, part.shape[:axis]) != (first.dtype, first.shape[:axis]):
            raise MalformedError(f"the chunks of {key} do not fit together")
        parts.append(part)
        end += part.shape[axis]
    if not parts or end != shape[axis]:
        raise MalformedError(f"the chunks of {key} do not cover it")
    return concat(parts, axis)
