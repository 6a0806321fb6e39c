"""Joins the chunks of a tensor that different ranks saved."""

import itertools

from ckptflow.containers.base import MalformedError
from ckptflow.tensors.operations import concat
from ckptflow.tensors.recipes import Shape, Stored, Tensor, Zeros

Chunks = list[tuple[Shape, Stored]]  # each with its offsets in the whole tensor


def tile(key: str, chunks: Chunks, shape: Shape, axis: int = 0) -> Tensor:
    """Concatenate a grid of chunks into one tensor. Raise unless they cover ``shape`` exactly.

    Each chunk comes with its offsets in the whole tensor, and ``key`` names the tensor in errors.
    This recurses over the axes: the given chunks have the same offsets before ``axis``.
    """
    if chunks and 0 in shape and not any(chunk.size for _, chunk in chunks):
        _, empty_chunk = chunks[0]
        return Zeros(empty_chunk.dtype, shape)
    if axis == len(shape):
        if len(chunks) != 1:
            raise MalformedError(f"the chunks of {key} do not fit together")
        _, only_chunk = chunks[0]
        return only_chunk

    def start_on_axis(located_chunk: tuple[Shape, Stored]) -> int:
        offsets, _ = located_chunk
        return offsets[axis]

    parts: list[Tensor] = []
    end = 0
    non_empty = [(offsets, chunk) for offsets, chunk in chunks if chunk.size]
    ordered = sorted(non_empty, key=start_on_axis)
    for start, group in itertools.groupby(ordered, key=start_on_axis):
        part = tile(key, list(group), shape, axis + 1)
        first = parts[0] if parts else part
        if start != end or (part.dtype, part.shape[:axis]) != (first.dtype, first.shape[:axis]):
            raise MalformedError(f"the chunks of {key} do not fit together")
        parts.append(part)
        end += part.shape[axis]
    if not parts or end != shape[axis]:
        raise MalformedError(f"the chunks of {key} do not cover it")
    return concat(parts, axis)
