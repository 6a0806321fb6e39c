"""Runs conversions, and records them in Prefect unless history=false."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError, TransientError, is_retryable
from ckptflow.checks import published
from ckptflow.output.outline import describe_conversion
from ckptflow.source import hub
from flows.cli import labels, live_steps, terminal
from flows.cli.job import Job, job_of
from flows.cli.results import Result
from flows.cli.running import without_history
from flows.history import head_start, recording
from flows.history.head_start import HeadStart, RecordingRunner


def _check_before_recording(result: Result, may_begin: bool) -> HeadStart | None:
    """Raise any error that the source's headers reveal, before a Prefect server is started.

    With ``may_begin``, also begin to save a large output.
    """
    try:
        job = job_of(result.config, result.locator)
        with live_steps.watching(result, job.request.source) as require_finished:
            require_finished()
            if not hub.is_remote(job.request.source, job.request.locator):
                return _check_headers(job, may_begin)
    except (OSError, TransientError) as error:
        if not is_retryable(error):  # the flow tries again where that may help
            raise
    return None


def _check_headers(job: Job, may_begin: bool) -> HeadStart | None:
    request = conversion.adapt_source_to_target(job.request)
    runner = RecordingRunner(job.runner.workers)
    model = conversion.read(request.source, request.locator, runner)
    described = describe_conversion(model.description, request.target)
    conversion.require_verifiable(request, model.description)
    folder = conversion.output_folder(request, model.description)
    if folder.storage.destination(str(folder)).is_half_published():
        return None
    may_be_up_to_date = published.find_matching_manifest(folder, described, request)
    if may_begin and not may_be_up_to_date and head_start.is_worthwhile(job, model, folder):
        with suppress(CkptflowError, OSError):  # the flow takes the same steps, and reports it
            return HeadStart(job._replace(request=request), runner, model)
    return None


def convert_each(results: list[Result]) -> None:
    """Run each job. A user's mistake is shown at once, and recorded in the history afterwards."""
    to_record = [each for each in results if each.config["history"] and not each.config["dry_run"]]
    begun = None
    for result in results:
        if result not in to_record:
            result.restart()
            without_history(result)
            result.ended().show()
            continue
        try:
            begun = _check_before_recording(result, may_begin=len(results) == 1)
        except (CkptflowError, OSError) as error:
            result.error = error
            result.ended().show()
    if to_record:
        _with_history(to_record, begun)


def _with_history(results: list[Result], begun: HeadStart | None) -> None:
    """Run each job as a flow. One that has failed already is only recorded."""
    not_failed = [result for result in results if not result.error]
    try:
        with begun or nullcontext(), _record(results) as log:
            from flows.history.converting_flow import run_job

            for result in results:
                if len(results) > 1:
                    result.restart()
                result.log = log
                run_job(result, begun)
                if result in not_failed:
                    result.ended().show()
    except (CkptflowError, OSError) as error:
        if not_failed:
            raise
        terminal.warn(f"This failure is not in the history. {terminal.format_error(error)}")
        for result in results:
            without_history(result)  # for its hook


def _record(results: list[Result]) -> AbstractContextManager[Path]:
    log_name = labels.model_or_folder(results[0].config, results[0].locator)
    return recording.recorded_runs([result.config for result in results], log_name)
