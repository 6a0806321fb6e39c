"""Fetches the ranges of remote files that the next blocks need, joined and ahead of time."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from ckptflow.storage import Place, Stamp
from ckptflow.storage.place import remote_storage
from ckptflow.storage.remote import PIECE_BYTES, RemoteFile, replaced, requests
from ckptflow.tensors.computing import operands
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.recipes import (
    Alternate,
    Cast,
    Computed,
    Concat,
    Extent,
    MeanRows,
    Rotary,
    Shifted,
    Stack,
    Stored,
    Tensor,
)

T = TypeVar("T")
Step = tuple[T, tuple[Tensor, ...]]  # blocks that are read together, and what the caller calls them
ROUND_BYTES = 16 << 20  # one round is read while the next is fetched
_LARGEST_STEP = 40 << 20  # a block of a transposed matrix spans all of that matrix
_WORTH_A_REQUEST = 128 << 10


class _Range(NamedTuple):
    path: str
    version: str
    start: int
    stop: int


def to_confirm(tensor: Stored, start: int, stop: int) -> list[Extent]:
    """The predicted headers that lie before or after these bytes, at their places in the file."""
    member = tensor.checksummed
    if not (tensor.remote and member):
        return []
    return [
        Extent(member.offset + each.offset, each.length, each.crc)
        for each in tensor.remote.predicted
        if (start == member.offset if each.offset < 0 else stop == member.offset + member.length)
    ]


def _ranges(block: Tensor) -> Iterator[_Range]:
    match block:
        case Stored() if block.remote and block.size:
            start, stop = block.offset, block.offset + block.span * ITEM_SIZE[block.dtype]
            headers = to_confirm(block, start, stop)
            start += sum(size for at, size in block.gaps if at <= start)
            stop += sum(size for at, size in block.gaps if at < stop)
            start = min([start, *(each.offset for each in headers)])
            stop = max([stop, *(each.offset + each.length for each in headers)])
            yield _Range(block.path, block.remote.version, start, stop)
        case Concat() | Alternate() | Stack():
            for part in block.parts:
                yield from _ranges(part)
        case Computed():
            for operand in operands(block):
                yield from _ranges(operand)
        case Rotary() | Cast() | Shifted() | MeanRows():
            yield from _ranges(block.base)


def _joined(ranges: Iterable[_Range]) -> list[_Range]:
    joined: list[_Range] = []
    for each in sorted(ranges):
        last = joined[-1] if joined else None
        if last and last.path == each.path and each.start <= last.stop + _WORTH_A_REQUEST:
            joined[-1] = last._replace(stop=max(last.stop, each.stop))
        else:
            joined.append(each)
    return joined


def _size(ranges: list[_Range]) -> int:
    return sum(each.stop - each.start for each in ranges)


def _rounds(steps: Iterable[Step[T]]) -> Iterator[tuple[list[Step[T]], list[_Range]]]:
    held: list[Step[T]] = []
    needed: list[_Range] = []
    for step in steps:
        own = _joined(each for block in step[1] for each in _ranges(block))
        if _size(own) > _LARGEST_STEP:
            own = []
        together = _joined(needed + own)
        if held and _size(together) > max(ROUND_BYTES, _size(needed)):
            yield held, needed
            held, together = [], own
        held.append(step)
        needed = together
    yield held, needed


class _Round:
    def __init__(self, ranges: list[_Range]) -> None:
        self._pieces: dict[str, list[tuple[int, int, Future[memoryview]]]] = defaultdict(list)
        for path, version, first, end in ranges:
            count = -(-(end - first) // PIECE_BYTES)
            length = -(-(end - first) // count)
            for start in range(first, end, length):
                stop = min(start + length, end)
                future = requests.submit(remote_storage(path).fetch, path, version, start, stop)
                self._pieces[path].append((start, stop, future))

    def data_at(self, path: str, offset: int) -> memoryview | None:
        pieces = self._pieces.get(path, [])
        if index := bisect.bisect_right(pieces, offset, key=lambda piece: piece[0]):
            start, stop, future = pieces[index - 1]
            if offset < stop:
                return future.result()[offset - start :]
        return None

    def drop(self) -> None:
        while self._pieces:
            for *_, future in self._pieces.popitem()[1]:
                future.cancel()


class Prefetcher:
    """For one thread."""

    def __init__(self) -> None:
        self._rounds: list[_Round] = []
        self._unannounced: tuple[tuple[str, Stamp], RemoteFile] | None = None

    def in_turn(self, steps: Iterable[Step[T]]) -> Iterator[Step[T]]:
        """The same steps, each once its bytes have been asked for."""
        own: list[_Round] = []
        waiting: list[Step[T]] = []
        try:
            for following, ranges in _rounds(steps):
                own.append(_Round(ranges))
                self._rounds.append(own[-1])
                yield from waiting
                if len(own) == 2:
                    self._drop(own.pop(0))
                waiting = following
            yield from waiting
        finally:
            for each in own:
                self._drop(each)

    def _drop(self, one: _Round) -> None:
        one.drop()
        self._rounds.remove(one)

    def read_into(self, path: str, version: str, memory: memoryview, offset: int) -> int:
        for each in self._rounds:
            if data := each.data_at(path, offset):
                done = min(len(data), len(memory))
                memory[:done] = data[:done]
                return done
        if Place(path).stamp().version != version:  # a worker's listing may be of an earlier run
            remote_storage(path).forget()
        if (stamp := Place(path).stamp()).version != version:
            raise replaced(path)
        if not self._unannounced or self._unannounced[0] != (path, stamp):
            self._unannounced = (path, stamp), remote_storage(path).open(path)
        return self._unannounced[1].read_into(memory, offset)
