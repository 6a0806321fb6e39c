"""The Prefect flows. They are kept apart from the commands, which must start without Prefect."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import State, flow, get_client
from prefect.exceptions import Abort, Pause
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError, StoppedError
from ckptflow.base.text import printable
from ckptflow.base.units import count, show_size
from ckptflow.output.plan import Plan
from ckptflow.report import words
from flows.cli import batches, config, globs, labels, results, running, terminal
from flows.cli.job import job_of
from flows.cli.results import Result
from flows.history import access, runs, servers
from flows.history.watching import RunWatcher, watch_run
from tasks import artifacts, logs, meter
from tasks.runner import PrefectRunner, make_task_runner

_MAX_PARAMETER_BYTES = 400_000  # Prefect's limit is 512 KiB
# A flow passes its results to its caller through these, since the server may be gone.
_current_job: ContextVar[Result] = ContextVar("job")
_current_batch: ContextVar[tuple[batches.Batch, list[Result]] | None] = ContextVar(
    "batch", default=None
)


def _get_callers_result(config: dict[str, Any]) -> Result:
    """Return the result that the caller of the flow set, or a new one.

    The flow must not name the ContextVar itself: Dask pickles the flow's function with every global
    that it names, and a ContextVar cannot be pickled.
    """
    return _current_job.get(Result(config))


def _sanitise_label(label: str) -> str:
    """Replace the characters that Prefect bans in names and tags, or would format as a template."""
    return re.sub(r"[^\w.=+: -]", "_", label.replace("/", ":"))[-100:]


def _run_name(result: Result) -> str:
    source = labels.source(result.config, result.match)
    iteration = result.outcome.manifest.source.iteration if result.outcome else None
    if iteration is not None and source == labels.training_run(result.config):
        source += f" at {iteration}"
    return f"{_sanitise_label(source)} to {_sanitise_label(labels.target(result.config))}"


def _set_name_and_tags(result: Result) -> None:
    """Name and tag the flow run. Tasks get no tags: each would ask the server before it starts."""
    tags = {
        "model": labels.model(result.config, result.locator),
        "target": labels.target(result.config),
    }
    tags |= {"run": labels.training_run(result.config), "verdict": result.verdict or ""}
    with meter.ignore_server_errors(), get_client(sync_client=True) as client:
        if not meter.history_is_lost.is_set():
            tag_list = [f"{key}:{_sanitise_label(value)}" for key, value in tags.items() if value]
            client.update_flow_run(UUID(str(flow_run.id)), name=_run_name(result), tags=tag_list)


def _report_plan(plan: Plan) -> None:
    files = f"{show_size(plan.nbytes)} in {count(len(plan.sizes), 'file')}"
    layout = words.layout_text(plan.output.layout, plan.output.options)
    logs.write(f"Read {words.source_text(plan.source, str)}: {plan.source.arch.summary()}")
    logs.write(f"Plan: {layout}; {files}, from {count(len(plan.slabs), 'slab')}")
    artifacts.record_plan(plan)


@flow(name="convert", persist_result=False)
def convert(config: dict[str, Any]) -> State[Any]:
    """Convert one checkpoint, verify it, and publish it."""
    result, started = _get_callers_result(config), Counter[str]()
    if servers.outlives_command.is_set():
        result.link = f"{access.ui_url()}/runs/flow-run/{flow_run.id}"
    with runs.track_run(started), watch_run() as watcher:
        try:
            _set_name_and_tags(result)
            if not result.error:
                _execute(result, started)
        except (CkptflowError, OSError) as error:
            result.error = _explain_stop(error, watcher)
        except Exception as error:
            result.error = error
            raise
    return _final_state(result)


def _execute(result: Result, started: Counter[str]) -> None:
    """Run a job inside the flow, and store its outcome or plan in ``result``.

    ``started`` counts the task runs that it starts, by task name.
    """
    job = job_of(result.config, result.locator)
    logs.write(f"Converting {job.request.source.path} to {job.request.output}")
    if job.dry_run:
        result.record_plan(conversion.dry_run(job.request))
        logs.write_lines(result.plan or [])
        artifacts.record_summary(result.plan or [], "The plan. Nothing was written.")
        return
    runner = PrefectRunner(job.runner, terminal.Progress, terminal.print_note, started)
    result.outcome = outcome = conversion.convert(job.request, runner, _report_plan)
    if outcome.up_to_date:
        verified = ["verify"] if result.verdict == "verified" else []
        runner.show_as_cached("save", "checksum", *verified)
    logs.write_lines(words.summary(*outcome, str))
    artifacts.record_result(*outcome)
    _set_name_and_tags(result)


def _explain_stop(error: BaseException, watcher: RunWatcher) -> BaseException:
    """Replace a StoppedError by one that says the run was stopped in Prefect, if it was."""
    if not (watcher.stop_reason and isinstance(error, StoppedError)):
        return error
    return StoppedError(
        f"The run was {watcher.stop_reason} in Prefect. The same command goes on from here."
    )


def _final_state(result: Result) -> State[Any]:
    """Return the Prefect state with which a job's flow run ends, and log any error."""
    if result.outcome:
        name = str(result.verdict).capitalize()
        verdict = words.verdict(result.outcome.manifest)
        if result.outcome.up_to_date:
            name = "Up to date" if result.verdict == "verified" else "Up to date, unverified"
        return Completed(name=name, message=printable(verdict))
    if not result.error:
        return Completed(name="Dry run", message="Nothing was written.")
    message = terminal.format_error(result.error)
    logs.write(message, logging.ERROR)
    if isinstance(result.error, StoppedError):
        return Cancelled(message=message)
    return Failed(message=message)


def run_job(result: Result) -> None:
    """Run a job as a flow, or without Prefect if the server is gone. Errors go into ``result``."""
    meter.stop.clear()
    token = _current_job.set(result)
    try:
        if not meter.history_is_lost.is_set():
            _call_convert_flow(result)
    finally:
        _current_job.reset(token)
    if result.status == "waiting":  # the flow did not begin
        if not meter.history_is_lost.is_set():
            terminal.warn("The Prefect server did not take this run, so it is not in the history.")
        running.without_history(result)


def _call_convert_flow(result: Result) -> None:
    options: dict[str, Any] = {"flow_run_name": _run_name(result)}
    if not result.error:
        options["task_runner"] = make_task_runner(result.config["runner"])
    with meter.ignore_server_errors(), suppress(Abort):  # a run that was cancelled too late to stop
        convert.with_options(**options)(result.config, return_state=True)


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
    with runs.track_run(Counter()), watch_run() as watcher:
        try:
            resolved = batch.jobs if batch else _resolve_jobs(name, jobs, overrides or [])
        except (CkptflowError, OSError) as error:
            message = terminal.format_error(error)
            logs.write(message, logging.ERROR)
            return Failed(message=message)
        running.run_batch(_expand_until_stopped(watcher, resolved), _run_batch_job, done)
        artifacts.record_batch([result.table_row(whole_path=True) for result in done])
        if watcher.stop_reason == "paused":
            raise Pause(state=watcher.state)
    summary = results.summarise_statuses(done)
    logs.write(summary)
    if watcher.stop_reason:
        return Cancelled(message=summary)
    if any(result.status == "failed" for result in done):
        return Failed(message=summary)
    return Completed(name=summary, message=summary)


def _resolve_jobs(
    name: str, jobs: batches.RawJobs | None, overrides: list[str]
) -> list[config.Resolved]:
    folder = os.environ.get(config.FOLDER)
    config_dir = Path(folder) if folder else None
    if jobs is None:
        return batches.read_batch([f"batch={name}", *overrides], config_dir).jobs
    return batches.resolve(jobs, overrides, config_dir, f"The batch {name}")


def _expand_until_stopped(watcher: RunWatcher, jobs: list[config.Resolved]) -> Iterator[Result]:
    for result in globs.expand(jobs):
        if watcher.stop_reason:
            return
        yield result


def _run_batch_job(result: Result) -> None:
    run_job(result)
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
