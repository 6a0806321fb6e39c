"""Tensors out of flat runs of elements, which ZeRO cuts with no regard for rows."""

import math
from collections import deque
from collections.abc import Iterable

from ckptflow.containers.base import MalformedError
from ckptflow.tensors.recipes import Shape, Stored, Tensor, Zeros, concat, narrow, reshape, resized


class Flat:
    """Vectors end to end, from which elements are taken in order."""

    def __init__(self, vectors: Iterable[Stored]) -> None:
        self._vectors = deque(vector for vector in vectors if vector.size)
        self.left = sum(vector.size for vector in self._vectors)

    @property
    def unbroken(self) -> int:
        """How many elements come before the next cut."""
        return self._vectors[0].size

    def take(self, count: int) -> list[Stored]:
        if count > self.left:
            raise MalformedError("it has fewer values than its parameters need")
        self.left -= count
        taken = []
        while count:
            vector = self._vectors.popleft()
            if vector.size > count:
                self._vectors.appendleft(_between(vector, count, vector.size))
                vector = _between(vector, 0, count)
            taken.append(vector)
            count -= vector.size
        return taken


def _between(vector: Stored, start: int, stop: int) -> Stored:
    part = narrow(vector, 0, start, stop)
    assert isinstance(part, Stored)
    return part


def shaped(vectors: list[Stored], shape: Shape, axis: int = 0) -> Tensor:
    """The vectors' elements as one tensor. Axes before ``axis`` have the length 1.

    Whole rows are one view of a file. A row that a cut runs through is joined along the next axis.
    """
    if not vectors:
        return Zeros("float32", shape)
    if len(vectors) == 1:
        return reshape(vectors[0], shape)
    flat, row, parts = Flat(vectors), math.prod(shape[axis + 1 :]), []
    while flat.left:
        count = max(flat.unbroken // row, 1)
        parts.append(shaped(flat.take(count * row), resized(shape, axis, count), axis + 1))
    return concat(parts, axis)
