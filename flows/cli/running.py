"""Runs one job without Prefect, or the jobs of a batch in turn."""

from collections.abc import Callable, Iterable

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner
from ckptflow.compat.outputs import ADVICE
from flows.cli import live_steps, terminal
from flows.cli.hooks import run_hooks
from flows.cli.job import job_of
from flows.cli.results import Result


def without_history(result: Result) -> None:
    """Run one job without Prefect, and store its outcome, plan or error in ``result``."""
    try:
        if not result.has_ended:
            _execute(result)
    except (CkptflowError, OSError) as error:
        result.error = error
    run_hooks(result, Runner(), terminal.print_note)


def _execute(result: Result) -> None:
    job = job_of(result.config, result.locator)
    with live_steps.watching(result, job.request.source) as require_finished:
        require_finished()
        if job.dry_run:
            result.record_plan(conversion.dry_run(job.request))
        else:
            runner = Runner(job.runner.workers, terminal.Progress, terminal.print_note)
            result.outcome = conversion.convert(
                job.request, runner, before_publishing=require_finished
            )


def run_batch(jobs: Iterable[Result], run: Callable[[Result], None], done: list[Result]) -> None:
    """Run the jobs in turn, going on past failures.

    Each is appended to ``done``, so the caller has the results so far even if the batch is stopped.
    """
    for result in jobs:
        if not result.waiting:
            run(result)
        done.append(result.ended())
        if _is_worth_showing(result):
            result.show()


def _is_worth_showing(result: Result) -> bool:
    """Return False for an up-to-date output, unless converting it again would improve it."""
    if result.error or not result.outcome or not result.outcome.up_to_date:
        return True
    return any(warning.startswith(ADVICE) for warning in result.outcome.manifest.warnings)
