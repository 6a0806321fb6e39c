"""The runner that makes each step a Prefect task."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

from prefect import Task
from prefect.exceptions import CancelledRun
from prefect.futures import as_completed, wait
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from ckptflow.base.errors import StoppedError
from ckptflow.base.runner import Progress, Runner, WorkItem
from ckptflow.base.threads import cores
from conf.schema import RunnerConfig
from tasks import logs, meter
from tasks.artifacts import ProgressArtifact
from tasks.catalog import Call, recorded, task_of
from tasks.cluster import Cluster

A = TypeVarTuple("A")
T = TypeVar("T")


def make_task_runner(settings: dict[str, Any]) -> TaskRunner[Any]:
    runner = RunnerConfig(**settings)
    if runner.kind == "threads":
        return ThreadPoolTaskRunner(max_workers=runner.workers or cores())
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


def _get_result(ask: Callable[[], Any]) -> str:
    """Return a task's result, or raise StoppedError if the task ended as Cancelled."""
    with suppress(CancelledRun):
        if isinstance(returned := ask(), str):
            return returned
    raise StoppedError(meter.STOPPED)


def _take_over(job: WorkItem) -> WorkItem:
    """Withdraw a job from the threads that began before Prefect, unless they have reached it."""
    return job._replace(begun=None) if job.begun and job.begun.cancel() else job


class PrefectRunner(Runner):
    def __init__(
        self, progress: Progress, note: Callable[[str], None], started: Counter[str]
    ) -> None:
        def tell(message: str) -> None:
            note(message)
            logs.write(message)

        super().__init__(None, progress, tell)
        self.tick = meter.tick
        self._cluster: Cluster | None = None
        self.started = started  # the number of task runs, by task name
        self._retry_delays: list[float] = []
        self._upstream: list[Any] = []  # what the next tasks depend on in the UI's graph

    def configure(self, settings: RunnerConfig) -> None:
        """Apply the ``runner.*`` keys. A failure hook runs even if those are wrong."""
        self.workers, self.across_hosts = settings.workers or cores(), settings.kind == "dask"
        if self.across_hosts:
            self._cluster = Cluster(settings.worker_timeout, self.note)
        self._retry_delays = [
            settings.retry_delay * 2**attempt for attempt in range(settings.retries)
        ]

    def require_access(self, files: dict[str, Any], folder: str) -> None:
        if self._cluster:
            self._cluster.require_access(files, folder)

    def _configure_task(
        self, task: Task[Any, Any], run_name: str, **options: Any
    ) -> Task[Any, Any]:
        """Return the task with a run name and our retry settings, and count it as started."""
        self.started[options.get("name", task.name)] += 1
        options |= {
            "retries": len(self._retry_delays),
            "retry_delay_seconds": self._retry_delays or 0,
        }
        return task.with_options(task_run_name=run_name, **options)

    def call(self, step: Callable[[*A], T], *arguments: *A) -> T:
        """Run one step as a Prefect task, and return its result."""
        call = Call(step, arguments)
        return cast(T, call.result(self._run_task(call)))

    def adopt(
        self, step: Callable[..., Any], arguments: tuple[Any, ...], done: Future[Any]
    ) -> None:
        """Run the task of a step that was done before Prefect was ready, with that result."""
        call = Call(step, arguments, begun=done)
        self._run_task(call)
        call.release()

    def _run_task(self, call: Call) -> str:
        meter.tick(0)  # raises if the run was asked to stop
        task = self._configure_task(task_of(call.step), call.step.__name__)
        returned = _get_result(partial(task, call, wait_for=self._upstream))
        self._upstream = [returned]
        return returned

    def show_as_cached(self, *names: str) -> None:
        """Add a Cached task run to the history for each of these steps that did not run."""
        for name in names:
            if not self.started[name]:
                self._configure_task(recorded, name, name=name)(wait_for=self._upstream)

    def map(
        self, label: str, jobs: list[WorkItem], waves: list[list[int]] | None = None
    ) -> list[Any]:
        """Run the jobs as parallel Prefect tasks, and return their results in the jobs' order.

        Each of the ``waves`` lists indices of jobs, and starts when the wave before it has ended.
        """
        total = sum(job.nbytes for job in jobs) or 1
        reused_bytes = 0
        jobs = [_take_over(job) for job in jobs]
        if begun_bytes := sum(job.nbytes for job in jobs if job.begun):
            self.note(f"{label}: {begun_bytes / total:.0%} was begun while Prefect was starting")
        results, task_results = {}, []
        with (
            self.progress(label, total) as tick,
            ProgressArtifact(label, total) as artifact,
            meter.reporting_to(tick, artifact.advance),
            self._cluster.watching() if self._cluster else nullcontext(),
        ):
            for wave in waves or [list(range(len(jobs)))]:
                for number, result, text, cached in self._run_jobs(jobs, wave):
                    job, results[number] = jobs[number], result
                    task_results.append(text)
                    if cached:
                        reused_bytes += job.nbytes
                    if cached or job.begun or self.across_hosts:  # so it was not ticked here
                        tick(job.nbytes)
                        artifact.advance(job.nbytes, reused=cached or bool(job.begun))
                    meter.tick(0)  # Dask's workers cannot see the stop flag, so check it here
        self.report_reuse(label, reused_bytes, total)
        self._upstream = list(filter(None, task_results)) or self._upstream
        return [results[number] for number in range(len(jobs))]

    def _run_jobs(
        self, jobs: list[WorkItem], numbers: list[int]
    ) -> Iterator[tuple[int, Any, str, bool]]:
        """Run the numbered jobs as tasks.

        As each ends, yield its number, its result, what its task returned, and whether that was
        cached.
        """
        running: dict[Any, tuple[int, Call]] = {}
        try:
            for number in numbers:
                job = jobs[number]
                name = f"{job.step.__name__}-{number + 1}"
                if job.earlier_result:
                    task = self._configure_task(recorded, name, name=job.step.__name__)
                    task("An earlier run did this.", wait_for=self._upstream)
                    yield number, job.earlier_result, "", True
                    continue
                call = Call(job.step, (*job.arguments, meter.tick), job.read, job.begun)
                task = self._configure_task(task_of(job.step, not self.across_hosts), name)
                future: Any = task.submit(call, wait_for=self._upstream)
                running[future] = number, call
                if self._cluster:
                    self._cluster.submitted.append(future.wrapped_future)
            for future in as_completed(list(running)):
                number, call = running.pop(future)
                text = _get_result(future.result)
                job, result = jobs[number], call.result(text)
                if job.on_result and not (job.begun and job.begun.exception() is None):
                    job.on_result(result)  # unless the thread that began it has called this
                yield number, result, text, future.state.name == "Cached"
        except BaseException as error:
            # No task may still be writing once the destination's lock is given up.
            meter.stop.set()
            for future, (_, call) in list(running.items()):
                if future.wrapped_future.cancel():  # it had not begun
                    self.started[call.step.__name__] -= 1
                    del running[future]
            wait(list(running), timeout=None if isinstance(error, Exception) else 0.2)
            raise
