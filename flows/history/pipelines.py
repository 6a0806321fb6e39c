"""The Prefect flow of a batch. Stored deployments name this module."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from prefect import State, flow
from prefect.exceptions import Pause
from prefect.states import Cancelled, Completed, Failed

from ckptflow.base.errors import CkptflowError, StoppedError
from flows.cli import batches, config, globs, results, running, terminal
from flows.cli.results import Result
from flows.history import runs, served
from flows.history.converting_flow import run_job
from flows.history.watching import RunWatcher, is_served, watch_run
from tasks import artifacts, logs, meter

_MAX_PARAMETER_BYTES = 400_000  # Prefect's limit is 512 KiB
# The flow passes its results to its caller through this, since the server may be gone.
_current_batch: ContextVar[tuple[batches.Batch, list[Result]] | None] = ContextVar(
    "batch", default=None
)


def batch_parameters(batch: batches.Batch) -> dict[str, Any]:
    """Return the batch flow's parameters.

    If the jobs are too large for Prefect they are left out, and the flow reads the batch file
    itself.
    """
    fits = len(json.dumps(batch.raw_jobs, default=str)) < _MAX_PARAMETER_BYTES
    jobs = batch.raw_jobs if fits else None
    return {"name": batch.name, "jobs": jobs, "overrides": batch.overrides}


@flow(name="batch", flow_run_name="batch {name}", persist_result=False)
def convert_batch(
    name: str, jobs: list[dict[str, Any]] | None = None, overrides: list[str] | None = None
) -> State[Any]:
    """Run each job as a subflow, and go on past failures.

    Args:
        name: The batch's name.
        jobs: Mappings of convert's keys, as in a batch file. With none, that file is read.
        overrides: KEY=VALUE for every job, such as dry_run=true.
    """
    batch, done = _current_batch.get() or (None, [])
    if batch is None:
        is_served.set()
    with runs.track_run(Counter()), watch_run() as watcher:
        try:
            resolved = batch.jobs if batch else served.resolve_jobs(name, jobs, overrides or [])
        except (CkptflowError, OSError) as error:
            message = terminal.format_error(error)
            logs.write(message, logging.ERROR)
            return Failed(message=message)
        running.run_batch(_expand_until_stopped(watcher, resolved), _run_batch_job, done)
        artifacts.record_batch([result.table_row(whole_path=True) for result in done])
        if watcher.stop_reason == "paused":
            raise Pause(state=watcher.state)
    summary = results.summarise_statuses(done)
    for failure in (result for result in done if result.error):
        _log_result(failure)  # at the end, where they are not lost among hundreds of jobs
    logs.write(summary)
    if watcher.stop_reason:
        return Cancelled(message=summary)
    if any(result.status == "failed" for result in done):
        return Failed(message=summary)
    return Completed(name=summary, message=summary)


def _expand_until_stopped(watcher: RunWatcher, jobs: list[config.Resolved]) -> Iterator[Result]:
    for result in globs.expand(jobs):
        if watcher.stop_reason:
            return
        yield result


def _run_batch_job(result: Result) -> None:
    run_job(result)
    if not result.error:
        _log_result(result)


def _log_result(result: Result) -> None:
    source, target, text, *_ = result.table_row()
    logs.write(f"{source} to {target}: {text}", logging.ERROR if result.error else logging.INFO)


def run_batch(batch: batches.Batch, done: list[Result]) -> None:
    """Run a batch as a flow, and append the result of each job to ``done``."""
    token = _current_batch.set((batch, done))
    try:
        with meter.ignore_server_errors():
            state = convert_batch(**batch_parameters(batch), return_state=True)
            if state.is_cancelled() and not any(result.error for result in done):
                raise StoppedError("The batch was cancelled in Prefect.")
            if state.is_failed() and not any(result.error for result in done):
                state.result()  # raises the flow's own error
    finally:
        _current_batch.reset(token)
    if not done:  # the server was lost before the flow began
        running.run_batch(globs.expand(batch.jobs), running.without_history, done)
