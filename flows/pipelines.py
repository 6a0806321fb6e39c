"""The Prefect flows. They live apart from the commands, which must answer without Prefect."""

import hashlib
import re
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from prefect import State, flow, tags
from prefect.states import Completed, Failed

from ckptflow import conversion, report
from ckptflow.checks import published
from ckptflow.checks.exact import Comparison
from ckptflow.checks.fingerprint import in_batches
from ckptflow.conversion import Outcome
from ckptflow.files import require_unchanged, stamp
from ckptflow.layouts import LAYOUTS
from ckptflow.model import Checkpoint, Model
from ckptflow.output.manifest import FileRecord, Verification
from ckptflow.output.plan import Plan, slab_bytes
from ckptflow.output.slabs import Receipt, slab_holds, waves
from ckptflow.parallel import batches as in_runs
from ckptflow.paths import short_path
from ckptflow.request import Request, Source
from ckptflow.source import hub
from ckptflow.source.locate import locate
from flows.support import batches, runs, terminal
from flows.support.job import job_of
from flows.support.steps import Call, Steps, task_runner
from tasks import artifacts, meter
from tasks.base import Packed, pack
from tasks.check_source import check_source
from tasks.checksum import checksum
from tasks.fetch import fetch
from tasks.load import load
from tasks.permute_heads import permute_heads
from tasks.recorded import recorded
from tasks.rename import rename
from tasks.save import save, seal
from tasks.split_tp import split_tp
from tasks.verify import digest, reopen, verify


class Conversion:
    """One run of the flow. Making it plans; ``finish`` moves the bytes."""

    def __init__(self, request: Request, steps: Steps) -> None:
        self.steps, self.source = steps, pack(request.source)
        if hub.is_remote(request.source):
            self.source = steps.one(fetch)(self.source)
        self.request = request = replace(request, source=self.source.open(Source))
        location = pack(steps.with_retries(lambda: locate(request.source)))
        self.checkpoint: Packed[Checkpoint] = steps.one(load)(location, self.source)
        self.model = steps.one(rename)(self.checkpoint)
        ordered = steps.one(permute_heads)(self.model, LAYOUTS[request.target.layout].rotary)
        self.packed_plan = steps.one(split_tp)(ordered, pack(request.target), request.slab_bytes)
        self.plan = self.packed_plan.open(Plan)

    def finish(self) -> Outcome:
        request, plan, steps = self.request, self.plan, self.steps
        destination = conversion.destination_for(plan, request)
        with destination.locked(), steps.stopping_on_error():
            model, folder = self.model.open(Model), destination.path
            if manifest := published.up_to_date(folder, plan, model, request.overwrite, meter.tick):
                again = conversion.needs_stronger_check(manifest, request)
                for name in ("save", "checksum", *(() if again else ("verify",))):
                    steps.one(recorded, name)(wait_for=[self.packed_plan])
                if again:
                    manifest = replace(manifest, verification=self.check(str(folder), [])[1])
                return Outcome(folder, conversion.refresh(destination, plan, manifest), True)
            artifacts.describe_plan(plan)
            drift = steps.one(check_source)(self.model, self.source).open(dict[str, float])
            staging = steps.with_retries(lambda: destination.stage(plan))
            receipts = self.save(str(staging))
            require_unchanged(plan.source.files)
            sealed = steps.one(seal)(self.packed_plan, receipts, str(staging))
            files, verification = self.check(sealed, list(plan.sizes))
            opened = [receipt.open(Receipt) for receipt in receipts]
            manifest = conversion.publish(
                request, plan, destination, staging, files, verification, opened, drift
            )
            return Outcome(folder, manifest, False)

    def save(self, staging: str) -> list[Packed[Receipt]]:
        slabs = self.plan.slabs

        def call(number: int) -> Call:
            def still_on_disk(receipt: Packed[Receipt]) -> bool:
                return slab_holds(slabs[number], staging, receipt.open(Receipt), meter.tick)

            size = slab_bytes(slabs[number])
            arguments = (pack(slabs[number]), staging)
            return Call(save, number, arguments, size, self.packed_plan, still_on_disk)

        groups = waves(slabs) if self.steps.across_hosts else [list(range(len(slabs)))]
        receipts = self.steps.many("save", [[call(n) for n in group] for group in groups])
        return [receipts["save", number] for number in range(len(slabs))]

    def check(self, folder: str, to_sum: list[str]) -> tuple[dict[str, FileRecord], Verification]:
        """Checksums and digests run side by side: a file's SHA-256 can use only one core."""
        request, plan = self.request, self.plan
        stamps = {name: stamp(Path(folder, name)) for name in plan.sizes}
        largest_first = sorted(to_sum, key=lambda name: -stamps[name].size)
        groups = in_runs(largest_first, lambda name: stamps[name].size, request.slab_bytes // 4)
        calls = [
            Call(
                checksum,
                n,
                (folder, pack({f: stamps[f] for f in group})),
                sum(stamps[f].size for f in group),
            )
            for n, group in enumerate(groups)
        ]
        comparison = None
        if request.verify != "none":
            comparison = self.steps.one(reopen)(folder, self.model, self.packed_plan)
            state = hashlib.sha256(pack([stamps, plan.source.files]).json.encode()).hexdigest()
            work = in_batches(comparison.open(Comparison).tensors(), 2 * request.slab_bytes)
            calls += [
                Call(digest, n, (pack(batch), state), sum(t.nbytes for t in batch), comparison)
                for n, batch in enumerate(work)
            ]
        results = self.steps.many("verify" if comparison else "checksum", [calls])
        sums, digests = (
            [r for (task, _), r in results.items() if task == n] for n in ("checksum", "digest")
        )
        if request.verify == "logits":
            terminal.note("logits: running source and output forward")
        verdict = self.steps.one(verify)(
            folder, request.verify, comparison, digests, self.checkpoint, plan.dtype, wait_for=sums
        )
        files = {n: r for group in sums for n, r in group.open(dict[str, FileRecord]).items()}
        return dict(sorted(files.items())), verdict.open(Verification)


@flow(name="convert", persist_result=False)
def convert(config: dict[str, Any]) -> Outcome:
    """Convert one checkpoint, verify it, and publish it."""
    job = job_of(config)
    with runs.tracked():
        outcome = Conversion(job.request, Steps(job.runner)).finish()
        artifacts.describe_result(*outcome)
    return outcome


def run_job(config: dict[str, Any]) -> Outcome | BaseException:
    """Run the flow, named and tagged by model and target. A failure is returned, not raised."""
    # Prefect formats a run's name as a template, and bans some characters in names and tags.
    name, target = (re.sub(r"[^\w.=+ -]", "_", label)[:100] for label in batches.labels(config))
    configured = convert.with_options(
        flow_run_name=f"{name} to {target}",
        task_runner=task_runner(config["runner"]),
    )
    with tags(f"model:{name}", f"target:{target}"):
        return configured(config, return_state=True).result(raise_on_failure=False)


@flow(name="batch", flow_run_name="batch {name}", persist_result=False)
def convert_batch(name: str, jobs: list[dict[str, Any]]) -> State[Any]:
    """Run each job as a subflow, and go on past failures."""
    rows, failures = [], 0
    with runs.tracked():
        for config, result_text in batches.expand(jobs):
            started, output = time.monotonic(), ""
            if not result_text:
                result = run_job(config)
                if isinstance(result, BaseException):
                    terminal.fail(result)
                    failures, result_text = (
                        failures + 1,
                        "FAILED: " + str(result).partition("\n")[0],
                    )
                else:
                    output, verdict = (
                        short_path(result.path),
                        result.manifest.verification.verdict,
                    )
                    result_text = "up to date" if result.up_to_date else verdict
                    if not result.up_to_date:
                        terminal.show(report.summary(*result))
            rows.append(
                [
                    *batches.labels(config),
                    result_text,
                    f"{time.monotonic() - started:.1f} s",
                    output,
                ]
            )
        header = ["Source", "Target", "Result", "Time", "Output"]
        terminal.show_table(header, rows)
        artifacts.describe_batch(header, rows)
    message = f"{failures} of {len(rows)} jobs failed."
    return Failed(message=message) if failures else Completed(message=message)
