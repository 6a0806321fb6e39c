"""What a conversion's steps are run by. This one uses plain threads; tasks/ has Prefect's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from ckptflow.base.threads import cores, on_threads

A = TypeVarTuple("A")
T = TypeVar("T")

# Told of each stretch of bytes done. It may raise to stop the work.
Tick = Callable[[int], None]
# Given a label and a number of bytes, shows how far they are.
Progress = Callable[[str, int], AbstractContextManager[Tick]]


def no_tick(_: int) -> None:
    pass


class WorkItem(NamedTuple):
    """One of many calls that may run side by side."""

    step: Callable[..., Any]
    arguments: tuple[Any, ...]  # all but the last, which is a tick
    nbytes: int
    read: Any = None  # the stamps of the files that it reads; a result is stale once they change
    still_holds: Callable[[Any], bool] | None = None  # asked of a result from an earlier run


class Runner:
    across_hosts = False

    def __init__(self, workers: int | None = None, progress: Progress | None = None) -> None:
        self.workers = workers or cores()
        self.progress = progress or (lambda *_: nullcontext(no_tick))
        self.tick: Tick = no_tick  # for long work outside ``map``

    def call(self, step: Callable[[*A], T], *arguments: *A) -> T:
        return step(*arguments)

    def map(
        self, label: str, jobs: list[WorkItem], waves: list[list[int]] | None = None
    ) -> list[Any]:
        """The jobs' results. ``waves`` number them; each begins when the one before has ended."""
        results: dict[int, Any] = {}
        with self.progress(label, sum(job.nbytes for job in jobs)) as tick:
            for wave in waves or [list(range(len(jobs)))]:
                done = on_threads(
                    lambda n: jobs[n].step(*jobs[n].arguments, tick), wave, self.workers
                )
                results |= dict(zip(wave, done, strict=True))
        return [results[number] for number in range(len(jobs))]
