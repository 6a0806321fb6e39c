"""Running jobs, with or without the history."""

from collections.abc import Callable, Iterable

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError, TransientError, can_pass
from ckptflow.base.runner import Runner
from ckptflow.checks import published
from ckptflow.checks.earlier import ADVICE
from ckptflow.output.outline import outline_of
from ckptflow.output.settings import Request
from ckptflow.source import hub
from flows.cli import terminal
from flows.cli.job import job_of
from flows.cli.results import Result
from flows.history import recording


def without_history(result: Result) -> None:
    if result.error:
        return
    try:
        job = job_of(result.config)
        if job.dry_run:
            result.planned(conversion.dry_run(job.request))
        else:
            runner = Runner(job.runner.workers, terminal.Progress)
            result.outcome = conversion.convert(job.request, runner)
    except (CkptflowError, OSError) as error:
        result.error = error


def _rehearse(request: Request) -> None:
    """Meet the mistakes that headers can show before waiting for a server. It plans nothing."""
    try:
        if hub.is_remote(request.source):
            return
        source = conversion.read(conversion.for_its_target(request).source).description
        outline = outline_of(source, request.target)
        folder = conversion.output_folder(request, source)
        if not folder.storage.destination(str(folder)).is_half_published():
            published.same_conversion_in(folder, outline, request.overwrite)
    except (OSError, TransientError) as error:
        if not can_pass(error):  # the flow tries again where that may help
            raise


def convert_each(results: list[Result]) -> None:
    """A mistake is shown at once, and recorded afterwards."""
    recorded = [r for r in results if r.config["history"] and not r.config["dry_run"]]
    for result in results:
        if result not in recorded:
            result.restart()
            without_history(result)
            result.ended().show()
            continue
        try:
            _rehearse(job_of(result.config).request)
        except (CkptflowError, OSError) as error:
            result.error = error
            result.ended().show()
    if recorded:
        _with_history(recorded)


def _with_history(results: list[Result]) -> None:
    sound = [result for result in results if not result.error]
    try:
        with recording.recorded_runs([result.config for result in results]) as log:
            from flows.history.pipelines import run_job

            for result in results:
                if len(results) > 1:
                    result.restart()
                result.log = log
                run_job(result)
                if result in sound:
                    result.ended().show()
    except (CkptflowError, OSError) as error:
        if sound:
            raise
        terminal.warn(f"This failure is not in the history. {terminal.message_of(error)}")


def run_batch(jobs: Iterable[Result], run: Callable[[Result], None], done: list[Result]) -> None:
    """Go on past failures. ``done`` has the jobs so far, even if the batch is stopped."""
    for result in jobs:
        if not result.waiting:
            run(result)
        done.append(result.ended())
        outcome = result.outcome
        is_news = not outcome or not outcome.up_to_date
        if is_news or (outcome and any(w.startswith(ADVICE) for w in outcome.manifest.warnings)):
            result.show()
