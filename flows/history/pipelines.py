"""The Prefect flows. They live apart from the commands, which must answer without Prefect."""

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
from flows.history.watching import Watch, watched
from tasks import artifacts, logs, meter
from tasks.runner import PrefectRunner, task_runner

_MOST_PARAMETER_BYTES = 400_000  # Prefect's limit is 512 KiB
# What a flow shares with its caller, which must not depend on a server that may be gone.
_job: ContextVar[Result] = ContextVar("job")
_batch: ContextVar[tuple[batches.Batch, list[Result]] | None] = ContextVar("batch", default=None)


def _callers_result(config: dict[str, Any]) -> Result:
    """Dask pickles the flow's function with all that it names, and no ContextVar can be."""
    return _job.get(Result(config))


def _safe(label: str) -> str:
    """Prefect formats a run's name as a template, and bans some characters in names and tags."""
    return re.sub(r"[^\w.=+: -]", "_", label.replace("/", ":"))[-100:]


def _name(result: Result) -> str:
    source = labels.source(result.config, result.match)
    iteration = result.outcome.manifest.source.iteration if result.outcome else None
    if iteration is not None and source == labels.training_run(result.config):
        source += f" at {iteration}"
    return f"{_safe(source)} to {_safe(labels.target(result.config))}"


def _label(result: Result) -> None:
    """Set on the run alone: a task with tags would ask the server before it starts."""
    tags = {"model": labels.model(result.config), "target": labels.target(result.config)}
    tags |= {"run": labels.training_run(result.config), "verdict": result.verdict or ""}
    with meter.if_recorded(), get_client(sync_client=True) as client:
        if not meter.history_is_lost.is_set():
            listed = [f"{key}:{_safe(value)}" for key, value in tags.items() if value]
            client.update_flow_run(UUID(str(flow_run.id)), name=_name(result), tags=listed)


def _describe_plan(plan: Plan) -> None:
    files = f"{show_size(plan.nbytes)} in {count(len(plan.sizes), 'file')}"
    layout = words.layout_text(plan.output.layout, plan.output.options)
    logs.tell(f"Read {words.source_text(plan.source, str)}: {plan.source.arch.summary()}")
    logs.tell(f"Plan: {layout}; {files}, from {count(len(plan.slabs), 'slab')}")
    artifacts.describe_plan(plan)


@flow(name="convert", persist_result=False)
def convert(config: dict[str, Any]) -> State[Any]:
    """Convert one checkpoint, verify it, and publish it."""
    result, started = _callers_result(config), Counter[str]()
    if servers.keeps_running.is_set():
        result.link = f"{access.ui_url()}/runs/flow-run/{flow_run.id}"
    with runs.tracked(started), watched() as watch:
        try:
            _label(result)
            if not result.error:
                _execute(result, started)
        except (CkptflowError, OSError) as error:
            result.error = _as_asked(error, watch)
        except Exception as error:
            result.error = error
            raise
    return _final_state(result)


def _execute(result: Result, started: Counter[str]) -> None:
    job = job_of(result.config)
    logs.tell(f"Converting {job.request.source.path} to {job.request.output}")
    if job.dry_run:
        result.planned(conversion.dry_run(job.request))
        logs.tell_lines(result.plan or [])
        artifacts.describe_lines(result.plan or [], "The plan. Nothing was written.")
        return
    runner = PrefectRunner(job.runner, terminal.Progress, terminal.note, started)
    result.outcome = outcome = conversion.convert(job.request, runner, _describe_plan)
    if outcome.up_to_date:
        verified = ["verify"] if result.verdict == "verified" else []
        runner.show_as_cached("save", "checksum", *verified)
    logs.tell_lines(words.summary(*outcome, str))
    artifacts.describe_result(*outcome)
    _label(result)


def _as_asked(error: BaseException, watch: Watch) -> BaseException:
    if not (watch.asked and isinstance(error, StoppedError)):
        return error
    return StoppedError(
        f"The run was {watch.asked} in Prefect. The same command goes on from here."
    )


def _final_state(result: Result) -> State[Any]:
    if result.outcome:
        name, verdict = str(result.verdict).capitalize(), words.verdict(result.outcome.manifest)
        if result.outcome.up_to_date:
            name = "Up to date" if result.verdict == "verified" else "Up to date, unverified"
        return Completed(name=name, message=printable(verdict))
    if not result.error:
        return Completed(name="Dry run", message="Nothing was written.")
    message = terminal.message_of(result.error)
    logs.tell(message, logging.ERROR)
    return (
        Cancelled(message=message)
        if isinstance(result.error, StoppedError)
        else Failed(message=message)
    )


def run_job(result: Result) -> None:
    """As a flow, for as long as there is a server. A failure is put in the result."""
    meter.stop.clear()
    token = _job.set(result)
    try:
        if not meter.history_is_lost.is_set():
            _call_the_flow(result)
    finally:
        _job.reset(token)
    if result.status == "waiting":  # the flow did not begin
        if not meter.history_is_lost.is_set():
            terminal.warn("The Prefect server did not take this run, so it is not in the history.")
        running.without_history(result)


def _call_the_flow(result: Result) -> None:
    options: dict[str, Any] = {"flow_run_name": _name(result)}
    if not result.error:
        options["task_runner"] = task_runner(result.config["runner"])
    with meter.if_recorded(), suppress(Abort):  # a run that was cancelled too late to stop
        convert.with_options(**options)(result.config, return_state=True)


def parameters_of(batch: batches.Batch) -> dict[str, Any]:
    fits = len(json.dumps(batch.written, default=str)) < _MOST_PARAMETER_BYTES
    jobs = batch.written if fits else None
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
    chosen, done = _batch.get() or (None, [])
    with runs.tracked(Counter()), watched() as watch:
        try:
            resolved = chosen.jobs if chosen else _resolved(name, jobs, overrides or [])
        except (CkptflowError, OSError) as error:
            logs.tell(message := terminal.message_of(error), logging.ERROR)
            return Failed(message=message)
        running.run_batch(_until_asked(watch, resolved), _run_in_a_batch, done)
        artifacts.describe_batch([result.row(whole_path=True) for result in done])
        if watch.asked == "paused":
            raise Pause(state=watch.state)
    logs.tell(tally := results.tally(done))
    if watch.asked:
        return Cancelled(message=tally)
    if any(result.status == "failed" for result in done):
        return Failed(message=tally)
    return Completed(name=tally, message=tally)


def _resolved(
    name: str, jobs: batches.Written | None, overrides: list[str]
) -> list[config.Resolved]:
    own = Path(folder) if (folder := os.environ.get(config.FOLDER)) else None
    if jobs is None:
        return batches.read_batch([f"batch={name}", *overrides], own).jobs
    return batches.resolve(jobs, overrides, own, f"The batch {name}")


def _until_asked(watch: Watch, jobs: list[config.Resolved]) -> Iterator[Result]:
    for result in globs.expand(jobs):
        if watch.asked:
            return
        yield result


def _run_in_a_batch(result: Result) -> None:
    run_job(result)
    source, target, text, *_ = result.row()
    logs.tell(f"{source} to {target}: {text}", logging.ERROR if result.error else logging.INFO)


def run_batch(chosen: batches.Batch, done: list[Result]) -> None:
    token = _batch.set((chosen, done))
    try:
        with meter.if_recorded():
            state = convert_batch(**parameters_of(chosen), return_state=True)
            if state.is_cancelled() and not any(result.error for result in done):
                raise StoppedError("The batch was cancelled in Prefect.")
            if state.is_failed() and not any(result.error for result in done):
                state.result()
    finally:
        _batch.reset(token)
    if not done:  # the server was lost before the flow began
        running.run_batch(globs.expand(chosen.jobs), running.without_history, done)
