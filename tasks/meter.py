"""The tick that tasks are given: it tells of progress, and stops them when the run must end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ckptflow.base.errors import StoppedError
from ckptflow.base.runner import Tick

stop = threading.Event()
interrupted = threading.Event()  # by a signal
history_is_lost = threading.Event()  # the server has stopped answering
_listeners: list[Tick] = []


def tick(nbytes: int) -> None:
    if stop.is_set():
        raise StoppedError("The run was stopped. The same command goes on from here.")
    for listener in _listeners:
        listener(nbytes)


@contextmanager
def heard_by(listener: Tick) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.clear()


@contextmanager
def if_recorded() -> Iterator[None]:
    """For a call to Prefect's server, whose failure must not end the work."""
    import httpx
    from prefect.exceptions import PrefectException

    try:
        yield
    except (httpx.TransportError, OSError):
        history_is_lost.set()
    except (httpx.HTTPError, PrefectException):  # the run may have been deleted
        pass
