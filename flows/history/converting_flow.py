"""The Prefect flow of one job. The commands import it late, since they start without Prefect."""

import logging
import re
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID, uuid4

from prefect import Flow, State, flow, get_client
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError, StoppedError
from ckptflow.base.text import printable
from ckptflow.base.units import count, show_size
from ckptflow.output.plan import Plan
from ckptflow.report import words
from flows.cli import labels, live_steps, running, terminal
from flows.cli.hooks import run_hooks
from flows.cli.job import job_of
from flows.cli.results import Result
from flows.history import access, runs, servers
from flows.history.head_start import HeadStart
from flows.history.watching import RunWatcher, watch_run
from tasks import artifacts, logs, meter
from tasks.runner import PrefectRunner, make_task_runner

# A flow passes its result to its caller through this, since the server may be gone.
_current_job: ContextVar[Result] = ContextVar("job")
_head_start: ContextVar[HeadStart | None] = ContextVar("head_start", default=None)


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
        "model": labels.model_tag(result.config, result.locator),
        "target": labels.target(result.config),
    }
    tags |= {"run": labels.training_run(result.config), "verdict": result.verdict or ""}
    if result.outcome and result.outcome.manifest.non_finite:
        tags["warning"] = "nan"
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
    # Dask pickles a flow's function with every global that it names, and a ContextVar cannot be.
    return _convert(config)


def _convert(config: dict[str, Any]) -> State[Any]:
    result, started = _current_job.get(Result(config)), Counter[str]()
    if servers.outlives_command.is_set():
        result.link = f"{access.ui_url()}/runs/flow-run/{flow_run.id}"
    with runs.track_run(started), watch_run() as watcher:
        runner = PrefectRunner(terminal.Progress, terminal.print_note, started)
        try:
            _set_name_and_tags(result)
            if not result.has_ended:
                _execute(result, runner)
        except (CkptflowError, OSError) as error:
            result.error = _explain_stop(error, watcher)
        except Exception as error:
            result.error = error
            raise
        finally:
            if (
                result.error
                and not isinstance(result.error, StoppedError)
                and not watcher.stop_reason
            ):
                meter.stop.clear()  # a failed task sets it, to stop the others
            run_hooks(result, runner, logs.write)
    return _final_state(result)


def _execute(result: Result, runner: PrefectRunner) -> None:
    """Run a job inside the flow, and store its outcome or plan in ``result``."""
    job = job_of(result.config, result.locator)
    runner.configure(job.runner)
    logs.write(f"Converting {job.request.source.path} to {job.request.output}")
    with live_steps.watching(result, job.request.source) as require_finished:
        require_finished()
        if job.dry_run:
            result.record_plan(conversion.dry_run(job.request))
        elif begun := _head_start.get():
            result.outcome = begun.finish(runner, _report_plan, require_finished)
        else:
            result.outcome = conversion.convert(job.request, runner, _report_plan, require_finished)
    if result.plan:
        logs.write_lines(result.plan)
        artifacts.record_summary(result.plan, "The plan. Nothing was written.")
    if outcome := result.outcome:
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
    if result.outcome and not result.error:
        name = str(result.verdict).capitalize()
        verdict = words.verdict(result.outcome.manifest)
        if result.outcome.up_to_date:
            name = "Up to date" if result.verdict == "verified" else "Up to date, unverified"
        return Completed(name=name, message=printable(verdict))
    if result.status in ("waiting", "gone"):
        why = result.waiting or "deleted by its trainer"
        return Completed(name=result.status.capitalize(), message=f"The step is {why}.")
    if not result.error:
        return Completed(name="Dry run", message="Nothing was written.")
    message = terminal.format_error(result.error)
    logs.write(message, logging.ERROR)
    if isinstance(result.error, StoppedError):
        return Cancelled(message=message)
    return Failed(message=message)


def run_job(result: Result, begun: HeadStart | None = None) -> None:
    """Run a job as a flow, or without Prefect if the server is gone. Errors go into ``result``."""
    meter.stop.clear()
    job_token, head_start_token = _current_job.set(result), _head_start.set(begun)
    try:
        if not meter.history_is_lost.is_set():
            _call_convert_flow(result)
    finally:
        _current_job.reset(job_token)
        _head_start.reset(head_start_token)
        if begun:
            begun.close()  # if the flow did not take it over, what it saved is resumed below
    if not result.has_ended and not meter.history_is_lost.is_set():
        terminal.warn("The Prefect server did not take this run, so it is not in the history.")
    running.without_history(result)  # which does whatever the flow did not


def _call_convert_flow(result: Result) -> None:
    options: dict[str, Any] = {"flow_run_name": _run_name(result)}
    if not result.error:
        options["task_runner"] = make_task_runner(result.config["runner"])
    with meter.ignore_server_errors(), suppress(Abort):  # a run that was cancelled too late to stop
        job_flow = _new_convert_flow() if flow_run.id else convert
        job_flow.with_options(**options)(result.config, return_state=True)


def _new_convert_flow() -> Flow[..., State[Any]]:
    """Return the convert flow around a function of a new name, for one job of a batch.

    Prefect tells subflows apart by their function's name and their position. In a resumed batch,
    whose glob may have grown, a job would otherwise take over the record of an earlier one.
    """

    def job(config: dict[str, Any]) -> State[Any]:
        return _convert(config)

    job.__qualname__ = f"convert_{uuid4().hex}"
    return flow(name=convert.name, description=convert.description, persist_result=False)(job)
