"""The steps of a conversion that both front ends share, and the whole of it on plain threads."""

import shlex
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.base.threads import on_threads
from ckptflow.checks import earlier, exact, logits, published
from ckptflow.checks.crcs import check_crcs
from ckptflow.checks.fingerprint import digest_all
from ckptflow.checks.source import check_source, drift_warnings
from ckptflow.families import Opaque
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import MANIFEST, SUMS, Checkpoint, Model
from ckptflow.layouts.megatron.arguments import OUTPUT
from ckptflow.output import manifest as manifests
from ckptflow.output.destination import Destination
from ckptflow.output.manifest import FileRecord, Manifest, SourceRecord, Verification
from ckptflow.output.plan import Plan, split
from ckptflow.output.settings import LEVELS, Request
from ckptflow.output.slabs import Receipt, seal, source_digests, write_slab, write_small
from ckptflow.source import hub
from ckptflow.source.load import load
from ckptflow.source.locate import locate
from ckptflow.source.rename import in_rotary_order, rename
from ckptflow.source.settings import Source
from ckptflow.source.sidecar import read_sidecar
from ckptflow.storage.files import require_unchanged
from ckptflow.storage.paths import user_path
from ckptflow.tensors.digest import SourceDigests
from ckptflow.tensors.stream import Tick, no_tick

UNVERIFIED = Verification("none", "unverified")


class Outcome(NamedTuple):
    path: Path
    manifest: Manifest
    up_to_date: bool


def with_folder(flags: list[str], folder: Path) -> list[str]:
    return [flag.replace(OUTPUT, shlex.quote(str(folder))) for flag in flags]


def read(source: Source) -> tuple[Checkpoint, Model]:
    checkpoint = load(locate(source), source)
    return checkpoint, rename(checkpoint)


def as_converted_before(request: Request) -> Request:
    """A model that was re-sharded as opaque stays so, even if its family has been added since."""
    output = user_path(request.output)
    if request.overwrite or request.source.facts or not (output / MANIFEST).is_file():
        return request
    record = read_sidecar(output)
    if (record.family, record.layout) != (Opaque.family(), request.target.layout):
        return request
    return replace(request, source=replace(request.source, opaque=True))


def plan_for(model: Model, request: Request) -> Plan:
    ordered = in_rotary_order(model, LAYOUTS[request.target.layout].rotary)
    return split(ordered, request.target, request.slab_bytes)


def destination_for(plan: Plan, request: Request) -> Destination:
    if request.verify == "logits":
        logits.require_runnable(plan.source)
    destination = Destination(request.output)
    destination.require_usable(plan.source)
    return destination


def needs_stronger_check(manifest: Manifest, request: Request) -> bool:
    return LEVELS.index(request.verify) > LEVELS.index(manifest.verification.level)


def needs_source_check(manifest: Manifest, source: Source) -> bool:
    """Whether this run asks more of the source than an output that is up to date has shown."""
    drift = max(manifest.source.replica_drift.values(), default=0)
    return source.checklist or drift > source.replica_tolerance


def with_logits(
    verification: Verification, source: Checkpoint, folder: Path, dtype: str, tick: Tick = no_tick
) -> Verification:
    figures = logits.check_logits(source, exact.reopen(folder)[0], dtype, tick)
    return replace(verification, level="logits", logits=figures)


def publish(
    request: Request,
    plan: Plan,
    destination: Destination,
    staging: Path,
    files: dict[str, FileRecord],
    verification: Verification,
    receipts: list[Receipt],
    drift: dict[str, float],
) -> Manifest:
    require_unchanged(plan.source.files)
    for name, file in plan.description.attachments.side_files.items():
        if file.sha256 and file.sha256 != files[name].sha256:
            raise CkptflowError(f"{file.path} changed while it was being read. Run again.")
    write_small(staging / SUMS, manifests.sums_bytes(files))
    warnings = plan.description.warnings + drift_warnings(drift)
    if underflows := sum(receipt.underflows for receipt in receipts):
        warnings.append(f"The cast to {plan.dtype} turned {underflows:,} tiny values into zero.")
    source = plan.source
    manifest = Manifest(
        revision=manifests.REVISION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=manifests.versions(),
        config=request.config,
        source=SourceRecord(source.path, source.layout, request.source.hub, source.files, drift),
        settings=manifests.settings_of(plan),
        model=plan.description.arch.summary(),
        random_weights=plan.description.attachments.random_weights,
        verification=verification,
        assumptions=plan.description.assumptions,
        fact_origins=source.origins,
        launch_flags=with_folder(plan.launch_flags, destination.path),
        left_out=plan.left_out,
        left_behind=source.attachments.left_behind,
        notes=plan.description.notes,
        warnings=warnings,
        files=files | {SUMS: manifests.checksum(staging / SUMS)},
    )
    write_small(staging / MANIFEST, manifests.manifest_bytes(manifest))
    published.require_replaceable(destination.path, manifest.files, request.overwrite)
    destination.publish(staging)
    return manifest


def refresh(destination: Destination, plan: Plan, manifest: Manifest) -> Manifest:
    """Record new stamps, a new verdict, or the new place of a folder that was moved."""
    manifest = replace(manifest, launch_flags=with_folder(plan.launch_flags, destination.path))
    current = replace(
        manifest, assumptions=plan.description.assumptions, fact_origins=plan.source.origins
    )
    if manifest.revision >= manifests.REVISION:
        manifest = current
    if manifest != manifests.read_manifest(destination.path):
        destination.rewrite_manifest(manifest)
    # What we know today of an earlier release's output is told, and not written into it.
    if lacks := earlier.compare(destination.path, manifest, plan)[1]:
        current = replace(current, warnings=[*current.warnings, earlier.advice(lacks)])
    return current


def run(request: Request) -> Outcome:
    request = as_converted_before(replace(request, source=hub.fetch(request.source)))
    checkpoint, model = read(request.source)
    plan = plan_for(model, request)

    def verify(folder: Path, known: SourceDigests) -> Verification:
        if request.verify == "none":
            return UNVERIFIED
        comparison = exact.compare(
            model, plan.description, plan.dtype, exact.reopen(folder)[1], known
        )
        verification = comparison.conclude(digest_all(comparison.tensors()))
        if request.verify == "logits":
            return with_logits(verification, checkpoint, folder, plan.dtype)
        return verification

    destination = destination_for(plan, request)
    with destination.locked():
        if manifest := published.up_to_date(destination.path, plan, model, request.overwrite):
            if needs_source_check(manifest, request.source):
                check_source(model, request.source)
            if needs_stronger_check(manifest, request):
                manifest = replace(manifest, verification=verify(destination.path, []))
            return Outcome(destination.path, refresh(destination, plan, manifest), True)
        drift = check_source(model, request.source)
        staging = destination.stage(plan)
        receipts, files = write(plan, staging)
        require_unchanged(plan.source.files)
        check_crcs(model, receipts)
        verification = verify(staging, source_digests(plan.slabs, receipts))
        manifest = publish(
            request, plan, destination, staging, files, verification, receipts, drift
        )
        return Outcome(destination.path, manifest, False)


def write(
    plan: Plan, staging: Path, tick: Tick = no_tick
) -> tuple[list[Receipt], dict[str, FileRecord]]:
    receipts = on_threads(partial(write_slab, folder=str(staging), tick=tick), plan.slabs)
    seal(plan, receipts, staging)
    records = on_threads(lambda name: manifests.checksum(staging / name, tick), plan.sizes)
    return receipts, dict(zip(plan.sizes, records, strict=True))
