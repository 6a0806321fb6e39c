"""Counts the bytes that this process's tasks have moved, and tells those tasks when to stop.

Prefect cannot interrupt a thread, so long tasks call ``tick`` after every block.
"""

import threading

stop = threading.Event()
_lock = threading.Lock()
_total = 0


class StoppedError(Exception):
    """Not a fault of this task: another failed, or the user interrupted the run."""


def tick(nbytes: int) -> None:
    global _total
    if stop.is_set():
        raise StoppedError("Stopped with the rest of the run.")
    with _lock:
        _total += nbytes


def total() -> int:
    return _total
