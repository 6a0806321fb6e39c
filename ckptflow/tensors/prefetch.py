"""Prefetches the byte ranges of remote files that the next blocks need, merging nearby ones."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from ckptflow.storage import Place, Stamp
from ckptflow.storage.place import remote_storage
from ckptflow.storage.remote import PIECE_BYTES, RemoteFile, file_changed_error, request_pool
from ckptflow.tensors.computing import list_operands
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.quantizing import find_operand
from ckptflow.tensors.recipes import (
    Alternate,
    Cast,
    Computed,
    Concat,
    Encoded,
    Extent,
    Mean,
    MeanRows,
    Rotary,
    Shifted,
    Stack,
    Stored,
    Tensor,
)

T = TypeVar("T")
Step = tuple[T, tuple[Tensor, ...]]  # the caller's label, and blocks that are read together
ROUND_BYTES = 16 << 20  # one round is read while the next is fetched
_MAX_STEP_BYTES = 40 << 20  # a block of a transposed matrix spans all of that matrix
BUFFER_BYTES = 2 * ROUND_BYTES + (8 << 20)  # what a reader holds, with a block that is being cut
_MAX_RANGES = 512
_MAX_MERGED_GAP = 128 << 10  # fetching a smaller gap is cheaper than another request


class _Range(NamedTuple):
    path: str
    version: str
    start: int
    stop: int


def headers_to_confirm(tensor: Stored, start: int, stop: int) -> list[Extent]:
    """Return the zip headers next to this byte range that were predicted and not yet read.

    Reading every header of a remote file would cost a request each, so they are checked when the
    data beside them is fetched. The offsets returned count from the start of the file.
    """
    member = tensor.checksummed
    if not (tensor.remote and member):
        return []
    is_at_start = start == member.offset
    is_at_end = stop == member.offset + member.length
    return [
        Extent(member.offset + header.offset, header.length, header.crc)
        for header in tensor.remote.predicted
        # A negative offset means that the header comes before the member's data.
        if (is_at_start if header.offset < 0 else is_at_end)
    ]


def remote_ranges(block: Tensor) -> Iterator[_Range]:
    """Yield the byte ranges of remote files that reading a block needs."""
    match block:
        case Stored() if block.remote and block.size:
            start, stop = block.offset, block.offset + block.span * ITEM_SIZE[block.dtype]
            headers = headers_to_confirm(block, start, stop)
            # Move both ends past the headers that interrupt the data before them.
            start += sum(size for position, size in block.gaps if position <= start)
            stop += sum(size for position, size in block.gaps if position < stop)
            start = min([start, *(header.offset for header in headers)])
            stop = max([stop, *(header.offset + header.length for header in headers)])
            yield _Range(block.path, block.remote.version, start, stop)
        case Concat() | Alternate() | Stack() | Mean():
            for part in block.parts:
                yield from remote_ranges(part)
        case Computed():
            for operand in list_operands(block):
                yield from remote_ranges(operand)
        case Encoded():
            operand, _ = find_operand(block)
            yield from remote_ranges(operand)
        case Rotary() | Cast() | Shifted() | MeanRows():
            yield from remote_ranges(block.base)


def _merge_ranges(ranges: Iterable[_Range]) -> list[_Range]:
    """Sort the ranges, and merge those of one file that overlap or are close."""
    merged: list[_Range] = []
    for current in sorted(ranges):
        last = merged[-1] if merged else None
        if last and last.path == current.path and current.start <= last.stop + _MAX_MERGED_GAP:
            merged[-1] = last._replace(stop=max(last.stop, current.stop))
        else:
            merged.append(current)
    return merged


def _total_bytes(ranges: list[_Range]) -> int:
    return sum(each.stop - each.start for each in ranges)


def _group_into_rounds(steps: Iterable[Step[T]]) -> Iterator[tuple[list[Step[T]], list[_Range]]]:
    """Group consecutive steps into rounds that fetch about ``ROUND_BYTES`` each.

    A step is a label and the blocks that it reads. Yield each round's steps and byte ranges.
    """
    round_steps: list[Step[T]] = []
    round_ranges: list[_Range] = []
    at_most = 0  # bytes of the round. Merging is left until that may be too many, as it is slow.
    for step in steps:
        _, blocks = step
        step_ranges = _merge_ranges(each for block in blocks for each in remote_ranges(block))
        if _total_bytes(step_ranges) > _MAX_STEP_BYTES:
            step_ranges = []  # too large to prefetch, so it is read on demand
        at_most += _total_bytes(step_ranges) + 2 * _MAX_MERGED_GAP * len(step_ranges)
        if at_most > ROUND_BYTES:
            round_ranges = _merge_ranges(round_ranges)
            at_most = _total_bytes(_merge_ranges(round_ranges + step_ranges))
            is_full = at_most > max(ROUND_BYTES, _total_bytes(round_ranges))
            if round_steps and (is_full or len(round_ranges) > _MAX_RANGES):
                yield round_steps, round_ranges
                round_steps, round_ranges, at_most = [], [], _total_bytes(step_ranges)
        round_steps.append(step)
        round_ranges += step_ranges
    yield round_steps, _merge_ranges(round_ranges)


class _Round:
    """The requests for one group of ranges, each split into pieces of similar size."""

    def __init__(self, ranges: list[_Range]) -> None:
        self._pieces: dict[str, list[tuple[int, int, Future[memoryview]]]] = defaultdict(list)
        for path, version, first, end in ranges:
            # Both divisions round up.
            piece_count = -(-(end - first) // PIECE_BYTES)
            piece_bytes = -(-(end - first) // piece_count)
            for start in range(first, end, piece_bytes):
                stop = min(start + piece_bytes, end)
                future = request_pool.submit(remote_storage(path).fetch, path, version, start, stop)
                self._pieces[path].append((start, stop, future))

    def data_at(self, path: str, offset: int) -> memoryview | None:
        """Wait for the piece that contains the offset, if any, and return its bytes from there."""
        pieces = self._pieces.get(path, [])
        index = bisect.bisect_right(pieces, offset, key=lambda piece: piece[0]) - 1
        if index < 0:
            return None
        start, stop, future = pieces[index]
        return future.result()[offset - start :] if offset < stop else None

    def drop(self) -> None:
        """Cancel the requests that have not started, and let go of the fetched data."""
        while self._pieces:
            _, pieces = self._pieces.popitem()
            for _start, _stop, future in pieces:
                future.cancel()


class Prefetcher:
    """Reads remote files for one thread, from prefetched data where there is any."""

    def __init__(self) -> None:
        self._rounds: list[_Round] = []
        self._fallback_file: tuple[tuple[str, Stamp], RemoteFile] | None = None

    def prefetch(self, steps: Iterable[Step[T]]) -> Iterator[Step[T]]:
        """Yield the same steps, while the bytes of the next round are being fetched."""
        active: list[_Round] = []
        ready_steps: list[Step[T]] = []
        try:
            for next_steps, ranges in _group_into_rounds(steps):
                active.append(_Round(ranges))
                self._rounds.append(active[-1])
                yield from ready_steps
                if len(active) == 2:
                    self._drop(active.pop(0))
                ready_steps = next_steps
            yield from ready_steps
        finally:
            for fetched_round in active:
                self._drop(fetched_round)

    def _drop(self, fetched_round: _Round) -> None:
        fetched_round.drop()
        self._rounds.remove(fetched_round)

    def read_into(self, path: str, version: str, memory: memoryview, offset: int) -> int:
        """Read up to ``len(memory)`` bytes of a remote file, and return how many were read.

        Bytes that were not prefetched are read directly, if the file still has this ``version``.
        """
        for fetched_round in self._rounds:
            if data := fetched_round.data_at(path, offset):
                bytes_read = min(len(data), len(memory))
                memory[:bytes_read] = data[:bytes_read]
                return bytes_read
        if Place(path).stamp().version != version:  # a worker's listing may be of an earlier run
            remote_storage(path).forget()
        stamp = Place(path).stamp()
        if stamp.version != version:
            raise file_changed_error(path)
        if not self._fallback_file or self._fallback_file[0] != (path, stamp):
            self._fallback_file = (path, stamp), remote_storage(path).open(path)
        _, file = self._fallback_file
        return file.read_into(memory, offset)
