"""Starts tasks for a flow: with its retries, side by side, and with progress."""

import logging
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from prefect import Task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from ckptflow.base.errors import can_pass
from ckptflow.base.threads import cores
from conf.schema import RunnerConfig
from flows.cli import terminal
from flows.history import runs
from tasks import meter

T = TypeVar("T")
_SECONDS_BETWEEN_UPDATES = 2


def task_runner(settings: dict[str, Any]) -> TaskRunner[Any]:
    runner = RunnerConfig(**settings)
    if runner.kind == "threads":
        return ThreadPoolTaskRunner(max_workers=_threads(runner))
    from prefect_dask.task_runners import DaskTaskRunner

    if runner.address:
        return DaskTaskRunner(address=runner.address)
    # Without a host, Dask looks for its own address by pointing a socket at a public one.
    cluster: dict[str, Any] = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "silence_logs": logging.CRITICAL,
    }
    cluster |= {"n_workers": runner.workers or cores(), "threads_per_worker": 1}
    cluster["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    return DaskTaskRunner(cluster_kwargs=cluster)


def _threads(runner: RunnerConfig) -> int:
    return runner.workers or cores()


class Call(NamedTuple):
    """One of many runs of a task."""

    task: Task[Any, Any]
    number: int
    arguments: tuple[Any, ...]
    nbytes: int
    after: Any = None  # a task's result, to draw an edge from
    trust: Callable[[Any], bool] | None = None  # whether a cached result still holds


class Steps:
    def __init__(self, runner: RunnerConfig) -> None:
        self.across_hosts = runner.kind == "dask"
        self._delays = [runner.retry_delay * 2**attempt for attempt in range(runner.retries)]
        self.threads = _threads(runner)
        self._running: dict[PrefectFuture[Any], Call] = {}
        meter.stop.clear()

    def one(self, task: Task[Any, T], name: str | None = None, **options: Any) -> Callable[..., T]:
        return self._configured(
            task, name=name or task.name, task_run_name=name or task.name, **options
        )

    def _configured(self, task: Task[Any, T], **options: Any) -> Task[Any, T]:
        runs.count_task()
        return task.with_options(
            retries=len(self._delays), retry_delay_seconds=self._delays or 0, **options
        )

    def with_retries(self, function: Callable[[], T]) -> T:
        """For the few looks at the disk that decide a task's cache key, and so come before it."""
        for delay in self._delays:
            try:
                return function()
            except OSError as error:
                if not can_pass(error):
                    raise
                time.sleep(delay)
        return function()

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        """No task of this process may still be writing once the destination's lock is given up."""
        try:
            yield
        except BaseException as error:
            meter.stop.set()
            for future in self._running:
                future.wait(timeout=None if isinstance(error, Exception) else 0.2)
            raise

    def many(self, label: str, waves: list[list[Call]]) -> defaultdict[str, list[Any]]:
        """Each task's results, in order of number. A wave begins when the one before has ended."""
        total = sum(call.nbytes for wave in waves for call in wave)
        results, finished, unticked, start = {}, 0, 0, meter.total()
        artifact = create_progress_artifact(0, f"{label}-progress", f"Progress of {label}")
        assert isinstance(artifact, UUID)
        updated = time.monotonic()
        with terminal.Progress(label, total) as progress:
            for event in (each for wave in waves for each in self._completions(wave)):
                if event:
                    call, result, cached = event
                    results[call.task.name, call.number] = result
                    finished, unticked = finished + call.nbytes, unticked + call.nbytes * cached
                done = max(finished, meter.total() - start + unticked)
                progress.update(done)
                if time.monotonic() - updated > _SECONDS_BETWEEN_UPDATES:
                    update_progress_artifact(artifact, min(100 * done / max(total, 1), 100))
                    updated = time.monotonic()
        update_progress_artifact(artifact, 100)
        if unticked:
            terminal.note(f"{label}: {unticked / total:.0%} was done by an earlier run")
        by_task = defaultdict(list)
        for name, number in sorted(results):
            by_task[name].append(results[name, number])
        return by_task

    def _capacity(self) -> int:
        if not self.across_hosts:
            return self.threads
        context: Any = FlowRunContext.get()
        return max(sum(context.task_runner.client.nthreads().values()), self.threads)

    def _completions(self, calls: list[Call]) -> Iterator[tuple[Call, Any, bool] | None]:
        """Each call with its result and whether it was cached; None now and then while waiting."""
        ended: queue.SimpleQueue[PrefectFuture[Any]] = queue.SimpleQueue()
        # Tasks are handed over only as there is room, so a failure leaves few to wait for.
        waiting, at_once = calls[::-1], 2 * self._capacity()

        def start(call: Call, **options: Any) -> None:
            name = f"{call.task.name}-{call.number + 1}"
            task = self._configured(call.task, task_run_name=name, **options)
            future = task.submit(*call.arguments, wait_for=[call.after] if call.after else None)
            self._running[future] = call
            future.add_done_callback(ended.put)

        while waiting or self._running:
            while waiting and len(self._running) < at_once:
                start(waiting.pop())
            future = None
            with suppress(queue.Empty):
                future = ended.get(timeout=0.25)
            if future is None:
                yield None
                continue
            call, result = self._running.pop(future), future.result()
            cached = future.state.name == "Cached"
            if cached and call.trust and not call.trust(result):
                start(call, refresh_cache=True)
            else:
                yield call, result, cached
