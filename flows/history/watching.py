"""Notices when a run is cancelled, paused or deleted, and when its server dies."""

import contextvars
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from prefect import State, get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from tasks import meter

_SECONDS_BETWEEN_LOOKS = 2


class Watch:
    def __init__(self) -> None:
        self.asked = ""  # "cancelled", "paused" or "deleted"
        self.state: State[Any] | None = None

    def look(self, run_id: UUID) -> None:
        with meter.if_recorded(), get_client(sync_client=True) as client:
            try:
                self.state = state = client.read_flow_run(run_id).state
            except ObjectNotFound:
                self.asked = "deleted"
            else:
                if state and state.is_paused():
                    self.asked = "paused"
                elif state and (state.is_cancelling() or state.is_cancelled()):
                    self.asked = "cancelled"
        if self.asked:
            meter.stop.set()


@contextmanager
def watched() -> Iterator[Watch]:
    """Tasks stop at their next block once the flow's run is asked to."""
    watch, ended, run_id = Watch(), threading.Event(), UUID(str(flow_run.id))

    def keep_looking() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            if meter.history_is_lost.is_set():
                return
            watch.look(run_id)

    threading.Thread(
        target=contextvars.copy_context().run, args=[keep_looking], daemon=True
    ).start()
    try:
        yield watch
    finally:
        ended.set()
