"""The progress callback that tasks are given, which also stops them when the run must end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ckptflow.base.errors import StoppedError
from ckptflow.base.runner import Tick
from ckptflow.storage import remote

STOPPED = "The run was stopped. The same command goes on from here."
stop = threading.Event()  # makes every task raise at its next tick
interrupted = remote.interrupted  # by a signal
history_is_lost = threading.Event()  # the server has stopped answering
_listeners: list[Tick] = []


def tick(nbytes: int) -> None:
    """Report ``nbytes`` of progress, or raise if the run was asked to stop."""
    if stop.is_set():
        raise StoppedError(STOPPED)
    for listener in _listeners:
        listener(nbytes)


@contextmanager
def reporting_to(*listeners: Tick) -> Iterator[None]:
    """Pass every tick to the ``listeners`` while the block runs."""
    _listeners.extend(listeners)
    try:
        yield
    finally:
        _listeners.clear()


@contextmanager
def ignore_server_errors() -> Iterator[None]:
    """Suppress a failed call to the Prefect server, which must not end the conversion."""
    import httpx
    from prefect.exceptions import PrefectException

    try:
        yield
    except (httpx.TransportError, OSError):
        history_is_lost.set()
    except (httpx.HTTPError, PrefectException):  # the run may have been deleted
        pass
