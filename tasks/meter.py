"""The tick that tasks are given: it tells of progress, and stops them when the run must end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ckptflow.base.runner import Tick

stop = threading.Event()
_listeners: list[Tick] = []


class StoppedError(Exception):
    """The run was stopped, or another of its tasks failed."""


def tick(nbytes: int) -> None:
    if stop.is_set():
        raise StoppedError("The run was stopped.")
    for listener in _listeners:
        listener(nbytes)


@contextmanager
def heard_by(listener: Tick) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.clear()
