"""Dividing work, and doing it on threads."""

import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 32  # each has a few megabytes of buffers and up to 16 open files
_MAX_BATCHES = 512  # Prefect's server spends some 45 ms on each task


def cores() -> int:
    """Return the default number of threads: one for each usable core, up to a limit."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MAX_THREADS)


def split_into_batches(
    items: list[T], size_of: Callable[[T], int], batch_bytes: int, max_batches: int = _MAX_BATCHES
) -> list[list[T]]:
    """Split the items, in order, into batches of similar size, of about ``batch_bytes`` each.

    If one batch is not enough, the number of batches is rounded up to an even number.
    """
    sizes = list(map(size_of, items))
    total = max(sum(sizes), 1)
    batch_count = 1
    if total > batch_bytes:
        pair_count = -(-total // (2 * batch_bytes))  # rounded up
        batch_count = min(2 * pair_count, max_batches)
    batches: dict[int, list[T]] = {}
    for item, size, end in zip(items, sizes, itertools.accumulate(sizes), strict=True):
        # Cut the total size into equal ranges. An item goes to the range that holds its middle.
        midpoint = end - size // 2
        index = min(midpoint * batch_count // total, batch_count - 1)
        batches.setdefault(index, []).append(item)
    return list(batches.values())


def balance_groups(items: list[T], size_of: Callable[[T], int], group_count: int) -> list[list[T]]:
    """Divide the items into at most ``group_count`` groups of similar total size.

    The largest remaining item always goes to the smallest group.
    """
    groups: list[list[T]] = [[] for _ in range(group_count)]
    totals = [0] * group_count
    for item in sorted(items, key=size_of, reverse=True):
        smallest = totals.index(min(totals))
        groups[smallest].append(item)
        totals[smallest] += size_of(item)
    return [group for group in groups if group]


def map_on_threads(function: Callable[[T], R], items: Iterable[T], workers: int = 0) -> list[R]:
    """Map the function over the items on a thread pool. ``workers=0`` uses all cores."""
    if workers == 1:
        return list(map(function, items))
    pool = ThreadPoolExecutor(workers or cores())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
