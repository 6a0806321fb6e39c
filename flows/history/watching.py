"""Notices when a run is cancelled, paused or deleted, and when its server dies."""

import contextvars
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from prefect import State, get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from tasks import meter

_POLL_SECONDS = 2
is_served = threading.Event()  # this process is one run of a served batch
_active: list["RunWatcher"] = []


class RunWatcher:
    """Polls the state of a flow run, and stops its tasks if the run was asked to stop."""

    def __init__(self) -> None:
        self.stop_reason = ""  # "cancelled", "paused" or "deleted"
        self.state: State[Any] | None = None

    def poll(self, run_id: UUID) -> None:
        with meter.ignore_server_errors(), get_client(sync_client=True) as client:
            try:
                self.state = state = client.read_flow_run(run_id).state
            except ObjectNotFound:
                self.stop_reason = "deleted"
            else:
                if state and state.is_paused():
                    self.stop_reason = "paused"
                elif state and (state.is_cancelling() or state.is_cancelled()):
                    self.stop_reason = "cancelled"
        if self.stop_reason:
            meter.stop.set()


@contextmanager
def watch_run() -> Iterator[RunWatcher]:
    """Poll the current flow run on a thread. If it is stopped, tasks end at their next tick."""
    watcher = RunWatcher()
    ended = threading.Event()
    run_id = UUID(str(flow_run.id))

    def keep_polling() -> None:
        while not ended.wait(_POLL_SECONDS):
            if meter.history_is_lost.is_set():
                return
            watcher.poll(run_id)

    threading.Thread(
        target=contextvars.copy_context().run, args=[keep_polling], daemon=True
    ).start()
    _active.append(watcher)
    usual_handler = signal.signal(signal.SIGTERM, _stop_in_order) if is_served.is_set() else None
    try:
        yield watcher
    finally:
        ended.set()
        _active.remove(watcher)
        if usual_handler is not None:
            signal.signal(signal.SIGTERM, usual_handler)


def _stop_in_order(*_: object) -> None:
    """Prefect cancels a served run with SIGTERM. Its own handler leaves no time for a tally."""
    for watcher in _active:
        watcher.stop_reason = watcher.stop_reason or "cancelled"
    meter.stop.set()
