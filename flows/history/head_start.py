"""Begins to save a large conversion while Prefect is imported and its server is reached.

The flow then takes over. What was done becomes its tasks, and it does the rest as usual, so
nothing is verified or published outside the flow.
"""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner
from ckptflow.checks import published
from ckptflow.conversion import Conversion, Outcome
from ckptflow.layouts.checkpoint import Model
from ckptflow.output.plan import Plan
from ckptflow.storage import Place
from flows.cli.job import Job
from tasks import meter

if TYPE_CHECKING:
    from tasks.runner import PrefectRunner

A = TypeVarTuple("A")
T = TypeVar("T")

MIN_SOURCE_BYTES = 256 << 20  # less is saved in a moment, and its tasks may as well be cached
# An import holds the GIL. By default, a thread that wants it back after a write waits 5 ms.
_SWITCH_SECONDS = 1e-4


class RecordingRunner(Runner):
    """Runs steps at once, and keeps each with its arguments and its result."""

    def __init__(self, workers: int | None) -> None:
        super().__init__(workers)
        self.done: list[tuple[Callable[..., Any], tuple[Any, ...], Future[Any]]] = []

    def call(self, step: Callable[[*A], T], *arguments: *A) -> T:
        result = Future[T]()
        result.set_result(step(*arguments))
        self.done.append((step, arguments, result))
        return result.result()


def is_worthwhile(job: Job, model: Model, folder: Place) -> bool:
    """Return whether a job is large, on this host's disks, and has no earlier work to check."""
    files = model.description.files
    return (
        job.runner.kind == "threads"
        and sum(stamp.size for stamp in files.values()) >= MIN_SOURCE_BYTES
        and all(place.is_local for place in (folder, *map(Place, files)))
        and folder.storage.destination(str(folder)).unfinished_bytes() == 0
    )


class HeadStart(ExitStack):
    """A conversion that is being saved in the background. It has the output's lock until closed."""

    def __init__(self, job: Job, runner: RecordingRunner, model: Model) -> None:
        super().__init__()
        self._recorded, self._conversion = runner.done, Conversion(job.request, runner, model)
        conversion = self._conversion
        with ExitStack() as stack:
            stack.enter_context(conversion.destination.locked())
            if published.find_matching_manifest(conversion.folder, conversion.plan, job.request):
                raise CkptflowError(f"Another run has just written {conversion.folder}.")
            self._saving = stack.enter_context(conversion.stage())
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            self._saving.begin(max(runner.workers - 1, 1), meter.tick)  # one core is importing
            self.push(stack.pop_all())

    def finish(
        self,
        runner: "PrefectRunner",
        before_writing: Callable[[Plan], None],
        before_publishing: Callable[[], None],
    ) -> Outcome:
        """Go on inside the flow, as ``conversion.convert`` would."""
        conversion = self._conversion
        with self:
            while self._recorded:
                runner.adopt(*self._recorded.pop(0))
            conversion.runner = runner
            before_writing(conversion.plan)
            manifest = conversion.execute(before_publishing, self._saving)
        return Outcome(conversion.folder, manifest, False)
