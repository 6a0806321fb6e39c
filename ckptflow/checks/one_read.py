"""Hashes files in a bucket and digests their tensors from the same bytes, fetched once.

A file's hash needs its bytes in the file's order, and a tensor's digest in the tensor's. So the
files are fetched in order, the tensors are read in about that order too, and each piece is held
until its last reader has had it. Whatever was not held is fetched again, so the order affects only
the number of bytes.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from ckptflow.base.runner import Tick
from ckptflow.base.threads import cores
from ckptflow.storage import Stamp, budget
from ckptflow.storage.place import remote_storage
from ckptflow.storage.remote import file_changed_error, request_pool
from ckptflow.tensors.blocking import blocks
from ckptflow.tensors.digest import Digest
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.prefetch import Prefetcher, remote_ranges
from ckptflow.tensors.recipes import Stored, Tensor, stored_in
from ckptflow.tensors.stream import Reader

_AHEAD_BYTES, _HELD_BYTES = 32 << 20, 64 << 20
_NEVER = 1 << 62  # a step after the last
_PieceName = tuple[str, int]  # a file's path, and the number of one of its pieces


def group_files(paths: Iterable[str], tensors: Iterable[Tensor]) -> list[list[str]]:
    """Group the files that share a tensor, as the ranks of a TP group do."""
    group_of = {path: [path] for path in paths}
    for tensor in tensors:
        first, *others = [leaf.path for leaf in stored_in(tensor) if leaf.path in group_of] or [""]
        for other in others:
            if group_of[other] is not group_of[first]:
                group_of[first] += group_of[other]
                group_of |= dict.fromkeys(group_of[other], group_of[first])
    return list({id(group): group for group in group_of.values()}.values())


def hash_and_digest(
    stamps: dict[str, Stamp], hashes: dict[str, Any], tensors: list[Tensor], tick: Tick
) -> list[str]:
    """Update each file's hash with all of its bytes, and return the tensors' digests."""
    clusters, digests = _cluster(tensors, stamps), list(map(Digest, tensors))
    widest = max((len({leaf.path for leaf in stored_in(each)}) for each in tensors), default=1)
    piece_bytes = min(max(_HELD_BYTES // 2 // widest, 1 << 20), 4 << 20)
    order, last_use = _plan_fetching(_list_blocks(clusters, tensors), stamps, piece_bytes)
    with budget.reserved(_AHEAD_BYTES + _HELD_BYTES, tick), ExitStack() as stack:
        # A file keeps to one thread, which hashes its pieces in order.
        threads = [
            stack.enter_context(ThreadPoolExecutor(1)) for _ in range(min(cores(), len(stamps)))
        ]
        thread_of = dict(zip(stamps, itertools.cycle(threads)))

        def start_hashing(path: str, data: memoryview) -> Future[None]:
            tick(len(data))
            return thread_of[path].submit(hashes[path].update, data)

        pieces = _Pieces(stamps, piece_bytes, order, last_use, start_hashing)
        stack.callback(pieces.cancel)
        reader = stack.enter_context(Reader(prefetcher=pieces))
        for step, (index, block) in enumerate(_list_blocks(clusters, tensors)):
            pieces.begin_step(step)
            digests[index].update(reader.borrow(block, "digest"))
            tick(block.nbytes)
        pieces.finish()
    return [digest.text() for digest in digests]


def _cluster(tensors: list[Tensor], stamps: dict[str, Stamp]) -> list[list[int]]:
    """Group the indices of tensors that lie among each other, as fused q, k and v do.

    The groups are in the order of their places in the files.
    """
    spans = []
    for index, tensor in enumerate(tensors):
        leaves = [leaf for leaf in stored_in(tensor) if leaf.path in stamps]
        in_first_file = [leaf for leaf in leaves if leaf.path == leaves[0].path]
        spans.append((leaves[0].path, leaves[0].offset, _end_of(in_first_file), index))
    clusters: list[tuple[float, list[int]]] = []
    last_path, last_stop = "", 0
    for path, start, stop, index in sorted(spans):
        if path != last_path or start >= last_stop:
            clusters.append((start / stamps[path].size, []))
            last_stop = 0
        clusters[-1][1].append(index)
        last_path, last_stop = path, max(last_stop, stop)
    return [indices for _, indices in sorted(clusters)]


def _end_of(leaves: list[Stored]) -> int:
    """Return where a tensor ends in a file, leaving out a part that is far off, such as scales."""
    ends = [leaf.offset + leaf.span * ITEM_SIZE[leaf.dtype] for leaf in leaves]
    reach = ends[0] + 64 * sum(leaf.nbytes for leaf in leaves[1:])
    return max(end for end in ends if end <= reach)


def _list_blocks(clusters: list[list[int]], tensors: list[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield each block with its tensor's index. The tensors of a cluster advance together."""

    def with_progress(index: int) -> Iterator[tuple[float, int, Tensor]]:
        done = 0
        for (block,) in blocks(tensors[index]):
            yield done / tensors[index].nbytes, index, block
            done += block.nbytes

    for cluster in clusters:
        for _, index, block in heapq.merge(*map(with_progress, cluster)):
            yield index, block


def _plan_fetching(
    steps: Iterable[tuple[int, Tensor]], stamps: dict[str, Stamp], piece_bytes: int
) -> tuple[list[tuple[int, _PieceName]], dict[_PieceName, int]]:
    """Return the pieces in the order to fetch them, and the last step that needs each.

    Each piece comes with the step before which it must have arrived.
    """
    order: list[tuple[int, _PieceName]] = []
    last_use: dict[_PieceName, int] = {}
    fetched = dict.fromkeys(stamps, 0)  # the number of pieces
    for step, (_, block) in enumerate(steps):
        ranges = (each for each in remote_ranges(block) if each.path in stamps)
        for position, (path, _, start, stop) in enumerate(ranges):
            first, end = start // piece_bytes, (stop - 1) // piece_bytes + 1
            if position and (first - fetched[path]) * piece_bytes > _HELD_BYTES:
                continue  # all before it would have to be held
            order += ((step, (path, number)) for number in range(fetched[path], end))
            fetched[path] = max(fetched[path], end)
            last_use |= {(path, number): step for number in range(first, end)}
    # The files take turns with what is left, so that they are hashed side by side.
    rests = (
        [(path, number) for number in range(fetched[path], -(-stamp.size // piece_bytes))]
        for path, stamp in stamps.items()
    )
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*rests))
    return order + [(_NEVER, name) for name in in_turns if name], last_use


class _Pieces(Prefetcher):
    """Fetches the pieces in their order, has each hashed, and serves reads from those it holds."""

    def __init__(
        self,
        stamps: dict[str, Stamp],
        piece_bytes: int,
        order: list[tuple[int, _PieceName]],
        last_use: dict[_PieceName, int],
        start_hashing: Callable[[str, memoryview], Future[None]],
    ) -> None:
        super().__init__()
        self._stamps, self._piece_bytes, self._last_use = stamps, piece_bytes, last_use
        self._order, self._start_hashing = iter(order), start_hashing
        self._requested: deque[tuple[int, _PieceName, Future[memoryview]]] = deque()
        self._hashing: deque[Future[None]] = deque()
        self._held: dict[_PieceName, memoryview] = {}

    def begin_step(self, step: int) -> None:
        """Drop the pieces that no step needs any more, and take in those that this one needs."""
        self._held = {
            name: data for name, data in self._held.items() if self._last_use[name] >= step
        }
        self._request_ahead()
        while self._requested and self._requested[0][0] <= step:
            _, name, future = self._requested.popleft()
            data = future.result()
            self._request_ahead()
            self._hashing.append(self._start_hashing(name[0], data))
            if len(self._hashing) > 2:
                self._hashing.popleft().result()
            if self._last_use.get(name, -1) >= step:
                self._held[name] = data
            if len(self._held) * self._piece_bytes > _HELD_BYTES:
                del self._held[max(self._held, key=lambda each: self._last_use[each])]

    def _request_ahead(self) -> None:
        room = _AHEAD_BYTES // self._piece_bytes - len(self._requested)
        for step, (path, number) in itertools.islice(self._order, room):
            stamp, start = self._stamps[path], number * self._piece_bytes
            stop = min(start + self._piece_bytes, stamp.size)
            future = request_pool.submit(
                remote_storage(path).fetch, path, stamp.version, start, stop
            )
            self._requested.append((step, (path, number), future))

    def read_into(self, path: str, version: str, memory: memoryview, offset: int) -> int:
        number, start = divmod(offset, self._piece_bytes)
        if (path, number) not in self._held:
            return super().read_into(path, version, memory, offset)
        if version != self._stamps[path].version:
            raise file_changed_error(path)
        data = self._held[path, number][start : start + len(memory)]
        memory[: len(data)] = data
        return len(data)

    def finish(self) -> None:
        """Hash the rest of every file."""
        self.begin_step(_NEVER)
        while self._hashing:
            self._hashing.popleft().result()

    def cancel(self) -> None:
        for _, _, future in self._requested:
            future.cancel()
