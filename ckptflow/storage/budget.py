"""One limit for the buffers of all of a process's threads that work on buckets or the Hub."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.units import parse_size

VARIABLE = "CKPTFLOW_BUFFER_SIZE"
_DEFAULT_BYTES = 320 << 20
_LEAST_BYTES = 160 << 20  # what one job may need
_changed = threading.Condition()
_reserved: dict[int, int] = {}  # by thread


def total_bytes() -> int:
    text = os.environ.get(VARIABLE)
    return max(parse_size(text, VARIABLE), _LEAST_BYTES) if text else _DEFAULT_BYTES


def is_held() -> bool:
    return threading.get_ident() in _reserved


@contextmanager
def reserved(nbytes: int, tick: Tick = no_tick) -> Iterator[None]:
    """Wait until there is room for so many bytes. A thread's first reservation is its only one."""
    thread = threading.get_ident()
    if is_held() or not nbytes:
        yield
        return
    with _changed:
        while _reserved and sum(_reserved.values()) + nbytes > total_bytes():
            _changed.wait(0.2)
            tick(0)
        _reserved[thread] = nbytes
    try:
        yield
    finally:
        with _changed:
            del _reserved[thread]
            _changed.notify_all()
