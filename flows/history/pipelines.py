"""The Prefect flows. They live apart from the commands, which must answer without Prefect."""

import re
import time
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from prefect import State, flow, tags
from prefect.states import Completed, Failed

from ckptflow import conversion
from ckptflow.base.threads import even_runs, far_apart
from ckptflow.checks import published
from ckptflow.checks.earlier import ADVICE
from ckptflow.checks.exact import Comparison
from ckptflow.checks.fingerprint import digest_groups
from ckptflow.conversion import Outcome
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint, Model
from ckptflow.output.destination import Destination
from ckptflow.output.manifest import FileRecord, Verification
from ckptflow.output.plan import Plan, slab_bytes
from ckptflow.output.settings import Request
from ckptflow.output.slabs import Receipt, source_digests, waves
from ckptflow.report import words
from ckptflow.source import hub
from ckptflow.source.locate import locate
from ckptflow.source.settings import Source
from ckptflow.storage.files import Stamp, require_unchanged, stamp
from ckptflow.storage.paths import short_path
from ckptflow.tensors.digest import SourceDigests
from flows.cli import batches, terminal
from flows.cli.job import job_of
from flows.history import runs
from tasks import artifacts, meter
from tasks.base import Packed, pack
from tasks.check_source import check_source
from tasks.checksum import checksum
from tasks.fetch import fetch
from tasks.load import load
from tasks.permute_heads import permute_heads
from tasks.recorded import recorded
from tasks.rename import rename
from tasks.runner import Call, Steps, task_runner
from tasks.save import save, seal, still_on_disk
from tasks.split_tp import split_tp
from tasks.verify import digest, reopen, verify


class Conversion:
    """One run of the flow. Making it plans; ``finish`` moves the bytes."""

    def __init__(self, request: Request, steps: Steps) -> None:
        request = conversion.as_converted_before(request)
        self.steps, self.source = steps, pack(request.source)
        if hub.is_remote(request.source):
            self.source = steps.one(fetch)(self.source)
        self.request = request = replace(request, source=self.source.open(Source))
        location = pack(steps.with_retries(lambda: locate(request.source)))
        self.checkpoint: Packed[Checkpoint] = steps.one(load)(location, self.source)
        self.model = steps.one(rename)(self.checkpoint)
        ordered = steps.one(permute_heads)(self.model, LAYOUTS[request.target.layout].rotary)
        self.packed_plan = steps.one(split_tp)(ordered, pack(request.target), request.slab_bytes)
        # Only ``save`` needs each byte's place, which for hundreds of ranks is a lot to keep.
        self.plan = replace(self.packed_plan.open(Plan), weights=[], slabs=[])

    def finish(self) -> Outcome:
        request, plan, steps = self.request, self.plan, self.steps
        destination = conversion.destination_for(plan, request)
        folder = destination.path
        with destination.locked(), steps.stopping_on_error():
            manifest = published.up_to_date(
                folder, plan, self.model.open(Model), request.overwrite, meter.tick
            )
            if manifest:
                if conversion.needs_source_check(manifest, request.source):
                    steps.one(check_source)(self.model, self.source)
                again = conversion.needs_stronger_check(manifest, request)
                for name in ("save", "checksum", *(() if again else ("verify",))):
                    steps.one(recorded, name)(wait_for=[self.packed_plan])
                if again:
                    manifest = replace(
                        manifest, verification=self.check(str(folder), [], pack([]))[1]
                    )
                return Outcome(folder, conversion.refresh(destination, plan, manifest), True)
            drift = steps.one(check_source)(self.model, self.source).open(dict[str, float])
            staging, receipts, known = self.save(destination)
            require_unchanged(plan.source.files)
            sealed = steps.one(seal)(self.packed_plan, self.model, receipts, str(staging))
            files, verification = self.check(sealed, list(plan.sizes), known)
            opened = [receipt.open(Receipt) for receipt in receipts]
            manifest = conversion.publish(
                request, plan, destination, staging, files, verification, opened, drift
            )
            return Outcome(folder, manifest, False)

    def save(
        self, destination: Destination
    ) -> tuple[Path, list[Packed[Receipt]], Packed[SourceDigests]]:
        plan, steps = self.packed_plan.open(Plan), self.steps
        artifacts.describe_plan(plan)
        staging = steps.with_retries(lambda: destination.stage(plan))

        def call(number: int) -> Call:
            slab = pack(plan.slabs[number])
            size, trust = slab_bytes(plan.slabs[number]), partial(still_on_disk, slab, str(staging))
            return Call(save, number, (slab, str(staging)), size, self.packed_plan, trust)

        groups = [far_apart(list(range(len(plan.slabs))), steps.threads)]
        if steps.across_hosts:
            groups = waves(plan.slabs)
        receipts = steps.many("save", [list(map(call, group)) for group in groups])["save"]
        known = source_digests(plan.slabs, [receipt.open(Receipt) for receipt in receipts])
        return staging, receipts, pack(known)

    def check(
        self, folder: str, to_sum: list[str], known: Packed[SourceDigests]
    ) -> tuple[dict[str, FileRecord], Verification]:
        """Checksums and digests run side by side: a file's SHA-256 can use only one core."""
        request, plan, steps = self.request, self.plan, self.steps
        stamps = {name: stamp(Path(folder, name)) for name in plan.sizes}
        calls = self.checksum_calls(folder, {name: stamps[name] for name in to_sum})
        comparison = None
        if request.verify != "none":
            comparison = steps.one(reopen)(
                folder, self.model, pack(plan.description), plan.dtype, known
            )
            calls += self.digest_calls(comparison, pack([stamps, plan.source.files]))
        results = steps.many("verify" if comparison else "checksum", [calls])
        if request.verify == "logits":
            terminal.note("logits: running source and output forward")
        sums, digests = results["checksum"], results["digest"]
        verdict = steps.one(verify)(
            folder, request.verify, comparison, digests, self.checkpoint, plan.dtype, wait_for=sums
        )
        files = {n: r for group in sums for n, r in group.open(dict[str, FileRecord]).items()}
        return files, verdict.open(Verification)

    def checksum_calls(self, folder: str, stamps: dict[str, Stamp]) -> list[Call]:
        largest_first = sorted(stamps.items(), key=lambda file: -file[1].size)
        groups = even_runs(largest_first, lambda file: file[1].size, self.request.slab_bytes // 4)
        return [
            Call(checksum, number, (folder, pack(dict(group))), sum(s.size for _, s in group))
            for number, group in enumerate(groups)
        ]

    def digest_calls(self, comparison: Packed[Comparison], stamps: Packed[Any]) -> list[Call]:
        work = digest_groups(comparison.open(Comparison).tensors(), 2 * self.request.slab_bytes)
        return [
            Call(digest, number, (pack(batch), stamps), sum(t.nbytes for t in batch), comparison)
            for number, batch in enumerate(work)
        ]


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
        flow_run_name=f"{name} to {target}", task_runner=task_runner(config["runner"])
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
                    failures += 1
                    result_text = "FAILED: " + str(result).partition("\n")[0]
                else:
                    output, verdict = short_path(result.path), result.manifest.verification.verdict
                    result_text = "up to date" if result.up_to_date else verdict
                    outdated = any(w.startswith(ADVICE) for w in result.manifest.warnings)
                    if not result.up_to_date or outdated:
                        terminal.show(words.summary(*result))
            elapsed = f"{time.monotonic() - started:.1f} s"
            rows.append([*batches.labels(config), result_text, elapsed, output])
        header = ["Source", "Target", "Result", "Time", "Output"]
        terminal.show_table(header, rows)
        artifacts.describe_batch(header, rows)
    message = f"{failures} of {len(rows)} jobs failed."
    return Failed(message=message) if failures else Completed(message=message)
