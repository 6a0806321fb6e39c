"""Runs the steps of a conversion on plain threads. tasks/ has a subclass that uses Prefect."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from ckptflow.base.threads import cores, map_on_threads

A = TypeVarTuple("A")
T = TypeVar("T")

# A progress callback, given the number of bytes just processed. It may raise to stop the work.
Tick = Callable[[int], None]
# Opens a progress display, given its label and the total number of bytes.
Progress = Callable[[str, int], AbstractContextManager[Tick]]


def no_tick(_: int) -> None:
    pass


class WorkItem(NamedTuple):
    """One of many calls that may run in parallel."""

    step: Callable[..., Any]
    arguments: tuple[Any, ...]  # all but the last, which is a tick
    nbytes: int
    read: Any = None  # the stamps of the files that it reads; a result is stale once they change
    earlier_result: Any = None  # if an earlier run did this work, and it still counts
    begun: Future[Any] | None = None  # if a thread was given this work before the runner was ready
    on_result: Callable[[Any], None] | None = None  # called in this process, at once

    def run(self, tick: Tick) -> Any:
        result = self.step(*self.arguments, tick)
        if self.on_result:
            self.on_result(result)
        return result


class Runner:
    across_hosts = False

    def __init__(
        self,
        workers: int | None = None,
        progress: Progress | None = None,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.workers = workers or cores()
        self.progress = progress or (lambda *_: nullcontext(no_tick))
        self.note = note  # shows the user a line
        self.tick: Tick = no_tick  # for long work outside ``map``

    def call(self, step: Callable[[*A], T], *arguments: *A) -> T:
        return step(*arguments)

    def require_access(self, files: dict[str, Any], folder: str) -> None:
        """Raise unless every worker sees the files with these stamps, and the staging folder."""

    def report_reuse(self, label: str, reused_bytes: int, total: int) -> None:
        if reused_bytes:
            self.note(f"{label}: {reused_bytes / total:.0%} was done by an earlier run")

    def map(
        self, label: str, jobs: list[WorkItem], waves: list[list[int]] | None = None
    ) -> list[Any]:
        """Run the jobs in parallel, and return their results in the order of the jobs.

        Each of the ``waves`` lists indices of jobs, and starts when the wave before it has ended.
        ``label`` titles the progress display, whose callback is each job's last argument.
        """
        results = {n: job.earlier_result for n, job in enumerate(jobs) if job.earlier_result}
        total, reused_bytes = sum(job.nbytes for job in jobs), sum(jobs[n].nbytes for n in results)
        with self.progress(label, total) as tick:
            if reused_bytes:
                tick(reused_bytes)
            for wave in waves or [list(range(len(jobs)))]:
                to_do = [index for index in wave if index not in results]
                wave_results = map_on_threads(
                    lambda index: jobs[index].run(tick), to_do, self.workers
                )
                results |= dict(zip(to_do, wave_results, strict=True))
        self.report_reuse(label, reused_bytes, total)
        return [results[index] for index in range(len(jobs))]
