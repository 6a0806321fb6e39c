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

_PAGE = 200
_SECONDS_WITHOUT_NEWS = 30
_FORGET_AFTER_SECONDS = 30 * 86400
_KILLED = "Its process ended before it did. The same command goes on from where it stopped."
_started: dict[str, Counter[str]] = {}  # the task runs of each flow run


def _marker_folder() -> Path:
    folder = state_folder() / "running"
    folder.mkdir(exist_ok=True)
    return folder


@contextmanager
def tracked(started: Counter[str]) -> Iterator[None]:
    """Hold a lock on a file named after this flow run. An unlocked file means a dead process."""
    _started[str(flow_run.id)] = started
    path = _marker_folder() / str(flow_run.id)
    unseen = path.with_suffix(".new")
    with unseen.open("w") as marker:
        lock_if_possible(marker.fileno())
        unseen.rename(path)
        try:
            yield
        except Pause:
            if flow_run.parent_flow_run_id:  # its batch was paused, and will start it anew
                _close(path.name, Cancelled(message="Its batch was paused."))
            path.unlink()
            raise
        except Exception:
            path.unlink()
            raise
        path.unlink()  # after a signal it stays, since tasks may be left unfinished


def _task_runs(client: SyncPrefectClient, run_id: str) -> list[TaskRun]:
    only = FlowRunFilter(id=FlowRunFilterId(any_=[UUID(run_id)]))
    found: list[TaskRun] = []
    while True:
        page = client.read_task_runs(flow_run_filter=only, limit=_PAGE, offset=len(found))
        found += page
        if len(page) < _PAGE:
            return found


def _ended(run: TaskRun) -> bool:
    return run.state is not None and run.state.is_final()


def wait_until_recorded() -> None:
    """Task states travel as events, and a server that is stopped drops those it has not stored."""
    with get_client(sync_client=True) as client:
        for run_id, started in _started.items():
            best, deadline = -1, 0.0
            client.read_flow_run(UUID(run_id))  # which raises if it was deleted
            while (ended := sum(map(_ended, _task_runs(client, run_id)))) < started.total():
                if ended > best:
                    best, deadline = ended, time.monotonic() + _SECONDS_WITHOUT_NEWS
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)


def close_abandoned() -> None:
    for path in _marker_folder().glob("*-????????????"):
        with suppress(BlockingIOError, FileNotFoundError), path.open("r+") as marker:
            if not lock_if_possible(marker.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB):
                return  # nothing tells a dead run from a live one
            closed_before, age = marker.read(), time.time() - path.stat().st_mtime
            if not _close(path.name, Crashed(message=_KILLED)):
                if age > _FORGET_AFTER_SECONDS:
                    path.unlink()
            elif not closed_before:  # the server may not have stored all of its task runs yet
                marker.write("closed")
            elif age > _SECONDS_WITHOUT_NEWS:
                path.unlink()


def _close(run_id: str, last: State[Any]) -> bool:
    """False if this server does not know the run; it may be another's."""
    with get_client(sync_client=True) as client:
        try:
            state = client.read_flow_run(UUID(run_id)).state
        except ObjectNotFound:
            return False
        for run in _task_runs(client, run_id):
            if not _ended(run):
                client.set_task_run_state(run.id, last.fresh_copy(), force=True)
        if state and state.is_cancelling():
            last = Cancelled()
        if state is None or not state.is_final():
            client.set_flow_run_state(UUID(run_id), last.fresh_copy(), force=True)
    return True
