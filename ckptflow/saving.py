"""The saving of a plan's slabs into its staging folder, with the hashing that follows it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

from ckptflow import steps
from ckptflow.base.errors import StoppedError
from ckptflow.base.runner import Runner, Tick, WorkItem
from ckptflow.checks import early_hashing
from ckptflow.checks.early_hashing import EarlyHashing, PartialHashes
from ckptflow.output import slabs
from ckptflow.output.copies import Slab
from ckptflow.output.plan import Plan
from ckptflow.output.slabs import Receipt
from ckptflow.storage import Place


class Saving:
    """Use it in a ``with`` block, after which none of its threads touches the folder."""

    def __init__(self, plan: Plan, staging: str, checksum: str, runner: Runner) -> None:
        self.staging = staging
        runner.require_access(plan.source.files, staging)
        self._jobs = slabs.jobs_of(plan, staging, steps.save, runner.tick)
        self._waves = [slabs.in_file_order(plan)]
        self._hashing: EarlyHashing | None = None
        self._early_threads: ThreadPoolExecutor | None = None
        self._closed = threading.Event()
        is_local, is_saved = Place(staging).is_local, all(job.earlier_result for job in self._jobs)
        if is_local and runner.across_hosts:
            # Two hosts must not write to the same page of a file at the same time.
            self._waves = slabs.waves(plan.slabs)
        elif is_local and not is_saved and early_hashing.is_worthwhile(plan):
            self._hashing = EarlyHashing(plan, staging, checksum)
            self._jobs = [
                self._hash_after(job, slab, self._hashing)
                for job, slab in zip(self._jobs, plan.slabs, strict=True)
            ]

    @staticmethod
    def _hash_after(job: WorkItem, slab: Slab, hashing: EarlyHashing) -> WorkItem:
        if job.earlier_result:
            hashing.add_slab(slab, job.earlier_result)
        return job._replace(on_result=partial(hashing.add_slab, slab))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._early_threads:
            self._early_threads.shutdown(cancel_futures=True)
        if self._hashing:
            self._hashing.abort()
        self._jobs = []

    def begin(self, workers: int, tick: Tick) -> None:
        """Start saving in the background. The runner that ``finish`` is given takes over."""

        def tick_until_closed(_: int) -> None:
            if self._closed.is_set():
                raise StoppedError("The run has ended.")
            tick(0)

        self._early_threads = ThreadPoolExecutor(workers)
        (order,) = self._waves
        for index in order:
            job = self._jobs[index]
            begun = self._early_threads.submit(job.run, tick_until_closed)
            self._jobs[index] = job._replace(begun=begun)

    def finish(self, runner: Runner) -> tuple[list[Receipt], PartialHashes]:
        """Save every slab. Return their receipts, and each file's hash as far as it got."""
        receipts = runner.map("save", self._jobs, self._waves)
        return receipts, self._hashing.finish() if self._hashing else PartialHashes()
