"""Dividing work, and doing it on threads where Prefect is not in charge."""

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


def batches(things: list[T], size_of: Callable[[T], int], batch_bytes: int) -> list[list[T]]:
    """Runs of neighbours, each of about ``batch_bytes``."""
    limit = max(batch_bytes, sum(map(size_of, things)) // _MOST_BATCHES)
    result: list[list[T]] = []
    filled = limit
    for thing in things:
        if filled >= limit:
            result.append([])
            filled = 0
        result[-1].append(thing)
        filled += size_of(thing)
    return result


def on_threads(function: Callable[[T], R], things: Iterable[T]) -> list[R]:
    pool = ThreadPoolExecutor(cores())
    try:
        return list(pool.map(function, things))
    finally:
        pool.shutdown(cancel_futures=True)
