"""Runs conversions, and records them in Prefect unless history=false."""

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError, TransientError, is_retryable
from ckptflow.checks import published
from ckptflow.output.outline import describe_conversion
from ckptflow.output.settings import Request
from ckptflow.source import hub
from flows.cli import labels, live_steps, terminal
from flows.cli.job import job_of
from flows.cli.results import Result
from flows.cli.running import without_history
from flows.history import recording


def _check_before_recording(result: Result) -> None:
    """Raise any error that the source's headers reveal, before a Prefect server is started."""
    try:
        request = job_of(result.config, result.locator).request
        with live_steps.watching(result, request.source) as require_finished:
            require_finished()
            _check_headers(request)
    except (OSError, TransientError) as error:
        if not is_retryable(error):  # the flow tries again where that may help
            raise


def _check_headers(request: Request) -> None:
    if hub.is_remote(request.source, request.locator):
        return
    request = conversion.adapt_source_to_target(request)
    source = conversion.read(request.source, request.locator).description
    described = describe_conversion(source, request.target)
    conversion.require_verifiable(request, source)
    folder = conversion.output_folder(request, source)
    if not folder.storage.destination(str(folder)).is_half_published():
        published.find_matching_manifest(folder, described, request)


def convert_each(results: list[Result]) -> None:
    """Run each job. A user's mistake is shown at once, and recorded in the history afterwards."""
    to_record = [each for each in results if each.config["history"] and not each.config["dry_run"]]
    for result in results:
        if result not in to_record:
            result.restart()
            without_history(result)
            result.ended().show()
            continue
        try:
            _check_before_recording(result)
        except (CkptflowError, OSError) as error:
            result.error = error
            result.ended().show()
    if to_record:
        _with_history(to_record)


def _with_history(results: list[Result]) -> None:
    """Run each job as a flow. One that has failed already is only recorded."""
    not_failed = [result for result in results if not result.error]
    configs = [result.config for result in results]
    try:
        log_name = labels.model_or_folder(results[0].config, results[0].locator)
        with recording.recorded_runs(configs, log_name) as log:
            from flows.history.converting_flow import run_job

            for result in results:
                if len(results) > 1:
                    result.restart()
                result.log = log
                run_job(result)
                if result in not_failed:
                    result.ended().show()
    except (CkptflowError, OSError) as error:
        if not_failed:
            raise
        terminal.warn(f"This failure is not in the history. {terminal.format_error(error)}")
        for result in results:
            without_history(result)  # for its hook
