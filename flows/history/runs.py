"""Keeps the history whole: waits for task runs to be recorded, and closes runs that were killed."""

import fcntl
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import State, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import TaskRun
from prefect.exceptions import ObjectNotFound, Pause
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

from ckptflow.storage.locks import lock_if_possible
from flows.history.servers import state_folder

_PAGE_SIZE = 200
_RECORDING_TIMEOUT_SECONDS = 30
_FORGET_AFTER_SECONDS = 30 * 86400
_KILLED_MESSAGE = "Its process ended before it did. The same command goes on from where it stopped."
_started_tasks: dict[str, Counter[str]] = {}  # by flow run, the task runs that it started


def _marker_folder() -> Path:
    folder = state_folder() / "running"
    folder.mkdir(exist_ok=True)
    return folder


@contextmanager
def track_run(started: Counter[str]) -> Iterator[None]:
    """Lock a marker file named after this flow run, so that an unlocked one shows a dead run.

    ``started`` counts the run's task runs, for ``wait_until_recorded``.
    """
    _started_tasks[str(flow_run.id)] = started
    path = _marker_folder() / str(flow_run.id)
    temporary_path = path.with_suffix(".new")
    with temporary_path.open("w") as marker:
        lock_if_possible(marker.fileno())
        temporary_path.rename(path)
        try:
            yield
        except Pause:
            if flow_run.parent_flow_run_id:  # its batch was paused, and will start it anew
                _close_run(path.name, Cancelled(message="Its batch was paused."))
            path.unlink()
            raise
        except Exception:
            path.unlink()
            raise
        path.unlink()  # after a signal it stays, since tasks may be left unfinished


def _read_task_runs(client: SyncPrefectClient, run_id: str) -> list[TaskRun]:
    run_filter = FlowRunFilter(id=FlowRunFilterId(any_=[UUID(run_id)]))
    found: list[TaskRun] = []
    while True:
        page = client.read_task_runs(
            flow_run_filter=run_filter, limit=_PAGE_SIZE, offset=len(found)
        )
        found += page
        if len(page) < _PAGE_SIZE:
            return found


def _has_ended(run: TaskRun) -> bool:
    return run.state is not None and run.state.is_final()


def wait_until_recorded() -> None:
    """Wait until the server has stored the final state of every task run.

    Task states are sent as events, and a server that is stopped drops those that it has not stored.
    """
    with get_client(sync_client=True) as client:
        for run_id, started in _started_tasks.items():
            most_ended, deadline = -1, 0.0
            client.read_flow_run(UUID(run_id))  # this raises if the run was deleted
            while True:
                ended = sum(map(_has_ended, _read_task_runs(client, run_id)))
                if ended >= started.total():
                    break
                # The timeout starts again whenever the server makes progress.
                if ended > most_ended:
                    most_ended, deadline = ended, time.monotonic() + _RECORDING_TIMEOUT_SECONDS
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)


def close_abandoned() -> None:
    """Mark as Crashed the runs whose process died, which their unlocked marker files show."""
    # Markers are named by UUID. The pattern leaves out the ".new" files that track_run is locking.
    for path in _marker_folder().glob("*-????????????"):
        with suppress(BlockingIOError, FileNotFoundError), path.open("r+") as marker:
            if not lock_if_possible(marker.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB):
                return  # without locks, a dead run cannot be told from a live one
            was_closed_before = marker.read()
            age = time.time() - path.stat().st_mtime
            if not _close_run(path.name, Crashed(message=_KILLED_MESSAGE)):
                # This server does not know the run, so keep the marker for the server that does.
                if age > _FORGET_AFTER_SECONDS:
                    path.unlink()
            elif not was_closed_before:  # the server may not have stored all of its task runs yet
                marker.write("closed")
            elif age > _RECORDING_TIMEOUT_SECONDS:
                path.unlink()


def _close_run(run_id: str, final_state: State[Any]) -> bool:
    """Put a flow run and its unfinished task runs into a final state.

    Return False if this server does not know the run, which may be another server's.
    """
    with get_client(sync_client=True) as client:
        try:
            state = client.read_flow_run(UUID(run_id)).state
        except ObjectNotFound:
            return False
        for run in _read_task_runs(client, run_id):
            if not _has_ended(run):
                client.set_task_run_state(run.id, final_state.fresh_copy(), force=True)
        if state and state.is_cancelling():
            final_state = Cancelled()
        if state is None or not state.is_final():
            client.set_flow_run_state(UUID(run_id), final_state.fresh_copy(), force=True)
    return True
