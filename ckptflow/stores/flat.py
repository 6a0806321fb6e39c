"""Rebuilds tensors from flat buffers, which ZeRO partitions with no regard for rows."""

import math
from collections import deque
from collections.abc import Iterable

from ckptflow.containers.base import MalformedError
from ckptflow.tensors.operations import concat, narrow, reshape
from ckptflow.tensors.recipes import Shape, Stored, Tensor, Zeros, resized


class FlatBuffer:
    """A concatenation of vectors, from which elements are taken in order."""

    def __init__(self, vectors: Iterable[Stored]) -> None:
        self._vectors = deque(vector for vector in vectors if vector.size)
        self.remaining = sum(vector.size for vector in self._vectors)

    @property
    def contiguous_size(self) -> int:
        """The number of elements left in the current vector."""
        return self._vectors[0].size

    def take(self, count: int) -> list[Stored]:
        """Remove the next ``count`` elements, and return them as slices of the vectors."""
        if count > self.remaining:
            raise MalformedError("it has fewer values than its parameters need")
        self.remaining -= count
        taken = []
        while count:
            vector = self._vectors.popleft()
            if vector.size > count:
                self._vectors.appendleft(_slice_vector(vector, count, vector.size))
                vector = _slice_vector(vector, 0, count)
            taken.append(vector)
            count -= vector.size
        return taken


def _slice_vector(vector: Stored, start: int, stop: int) -> Stored:
    part = narrow(vector, 0, start, stop)
    assert isinstance(part, Stored)
    return part


def unflatten(vectors: list[Stored], shape: Shape, axis: int = 0) -> Tensor:
    """Concatenate 1-D tensors and reshape the result to ``shape``, without reading any data.

    This recurses over the axes; those before ``axis`` have the length 1. Whole rows within one
    vector become one view of its file. A row that spans two vectors is joined along the next axis.
    """
    if not vectors:
        return Zeros("float32", shape)
    if len(vectors) == 1:
        return reshape(vectors[0], shape)
    flat = FlatBuffer(vectors)
    row_size = math.prod(shape[axis + 1 :])
    parts = []
    while flat.remaining:
        rows = max(flat.contiguous_size // row_size, 1)
        parts.append(unflatten(flat.take(rows * row_size), resized(shape, axis, rows), axis + 1))
    return concat(parts, axis)
