"""Runs one job without Prefect, or the jobs of a batch in turn."""

from collections.abc import Callable, Iterable

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner
from ckptflow.compat.outputs import ADVICE
from flows.cli import terminal
from flows.cli.job import job_of
from flows.cli.results import Result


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
