"""Dividing work, and doing it on threads."""

import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 32  # each has a few megabytes of buffers and up to 16 open files
_MOST_BATCHES = 512  # Prefect's server spends some 45 ms on each task


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_THREADS)


def even_runs(things: list[T], size_of: Callable[[T], int], batch_bytes: int) -> list[list[T]]:
    """Runs of neighbours of about ``batch_bytes``, even in size and in number."""
    sizes = list(map(size_of, things))
    total = max(sum(sizes), 1)
    count = 1 if total <= batch_bytes else min(2 * -(-total // (2 * batch_bytes)), _MOST_BATCHES)
    runs: dict[int, list[T]] = {}
    for thing, size, end in zip(things, sizes, itertools.accumulate(sizes), strict=True):
        runs.setdefault(min((end - size // 2) * count // total, count - 1), []).append(thing)
    return list(runs.values())


def dealt(things: list[T], size_of: Callable[[T], int], lanes: int) -> list[list[T]]:
    """At most ``lanes`` heaps of about one size: the largest thing left goes to the lowest."""
    heaps: list[list[T]] = [[] for _ in range(lanes)]
    heights = [0] * lanes
    for thing in sorted(things, key=size_of, reverse=True):
        lowest = heights.index(min(heights))
        heaps[lowest].append(thing)
        heights[lowest] += size_of(thing)
    return [heap for heap in heaps if heap]


def far_apart(things: list[T], lanes: int) -> list[T]:
    """An order in which those that run together come from distant parts of the list.

    Neighbouring slabs often share a file, and the kernel lets one thread at a time write to it.
    """
    stride = -(-len(things) // lanes)
    return [thing for start in range(stride) for thing in things[start::stride]]


def on_threads(function: Callable[[T], R], things: Iterable[T], workers: int = 0) -> list[R]:
    if workers == 1:
        return list(map(function, things))
    pool = ThreadPoolExecutor(workers or cores())
    try:
        return list(pool.map(function, things))
    finally:
        pool.shutdown(cancel_futures=True)
