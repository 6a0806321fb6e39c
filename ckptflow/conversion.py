"""The order of a conversion. A runner carries out each step: on plain threads, or as a task."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptflow import steps
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner, WorkItem
from ckptflow.base.text import printable, shell_word
from ckptflow.base.threads import spread_apart
from ckptflow.checks import loading, logits, published, read_back
from ckptflow.checks.fingerprint import digest_groups, matched
from ckptflow.checks.source import drift_warnings
from ckptflow.compat import outputs as earlier_outputs
from ckptflow.families import Unsupported
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import OUTPUT
from ckptflow.layouts.checkpoint import MANIFEST, SUMS, Description, Model
from ckptflow.layouts.megatron.folders import TRACKER
from ckptflow.output import manifest as manifests
from ckptflow.output import slabs
from ckptflow.output.manifest import FileRecord, Manifest, SourceRecord, Verification
from ckptflow.output.plan import Plan
from ckptflow.output.settings import Request
from ckptflow.source import hub
from ckptflow.source.load import load_with_architecture
from ckptflow.source.settings import Source
from ckptflow.source.sidecar import read_sidecar
from ckptflow.storage import Place, user_place
from ckptflow.storage.files import require_unchanged, stamps, write_small
from ckptflow.storage.place import require_utf8
from ckptflow.tensors.digest import Digests

ITERATION = "{iteration}"
# Without these, no consumer takes a folder for a checkpoint.
_MARKERS = (".metadata", "metadata.json", "params.json", "config.json", TRACKER, MANIFEST)


class Outcome(NamedTuple):
    path: Place
    manifest: Manifest
    up_to_date: bool


def convert(
    request: Request, runner: Runner, before_writing: Callable[[Plan], None] = lambda _: None
) -> Outcome:
    request = adapt_source_to_target(request)
    if hub.is_remote(request.source):
        request = replace(request, source=runner.call(steps.fetch, request.source))
    conversion = Conversion(request, runner, read(request.source, runner))
    with conversion.destination.locked():
        if manifest := conversion.confirm():
            return Outcome(conversion.folder, manifest, True)
        before_writing(conversion.plan)
        return Outcome(conversion.folder, conversion.execute(), False)


def read(source: Source, runner: Runner | None = None) -> Model:
    runner = runner or Runner()
    return runner.call(steps.rename, runner.call(steps.load, source))


def adapt_source_to_target(request: Request) -> Request:
    """The request, with its source told what the target allows and what an earlier run did."""
    source = replace(
        request.source,
        target_dtype=request.target.dtype,
        resharding=LAYOUTS[request.target.layout].group == "hf",
        keep_source_keys=_was_written_opaque(request),
    )
    return replace(request, source=source)


def _was_written_opaque(request: Request) -> bool:
    """A model that was re-sharded as opaque stays so, even if its family has been added since."""
    output, source = user_place(request.output), request.source
    output.storage.forget()
    if source.settings or source.override or source.skip or not (output / MANIFEST).is_file():
        return False
    if request.overwrite:  # then it may hold any other model
        try:
            earlier_source = manifests.read_manifest(output).source
        except CkptflowError:
            return False
        if Place(earlier_source.path).resolve() != user_place(source.path).resolve():
            return False
    record = read_sidecar(output)
    return (record.family, record.layout) == (Unsupported.category, request.target.layout)


def output_folder(request: Request, source: Description) -> Place:
    """Where the output goes, once nothing that headers show speaks against it."""
    if request.verify == "load":
        loading.require_loadable(request.target.layout)
    if request.verify == "logits":
        known = (
            load_with_architecture(request.source) if isinstance(source.arch, Unsupported) else None
        )
        logits.require_runnable(known.description if known else source)
    folder = require_utf8(user_place(_with_iteration(request.output, source)).resolve())
    own = Place(source.path)
    extra_files = (file.path for file in source.attachments.extra_files.values() if file.path)
    in_use = [own, *map(Place, source.files), *map(Place, extra_files)]
    holds_source = any(
        p.is_relative_to(folder) or p.resolve().is_relative_to(folder) for p in in_use
    )
    if folder.is_relative_to(base := Place(source.computed.base or own)):
        own = base
    if source.files and (holds_source or folder.is_relative_to(own)):
        raise CkptflowError(
            f"{folder} overlaps the source {own}, which is never written to. "
            "Choose another output.path."
        )
    folder.storage.destination(str(folder)).require_usable()
    return folder


def _with_iteration(output: str, source: Description) -> str:
    if ITERATION in output and source.iteration is None:
        raise CkptflowError(
            f"output.path has {ITERATION}, but {source.path} is no numbered step of a run."
        )
    return output.replace(ITERATION, str(source.iteration))


def dry_run(request: Request) -> "Conversion":
    """The plan alone. It writes nothing, and downloads no weights."""
    source = hub.fetch(replace(adapt_source_to_target(request).source, stream=True))
    return Conversion(replace(request, source=source), Runner(), read(source))


class Conversion:
    """One model on its way to one folder. Making it plans, and moves no byte."""

    def __init__(self, request: Request, runner: Runner, model: Model) -> None:
        self.request, self.runner, self.model = request, runner, model
        order = LAYOUTS[request.target.layout].rotary_order(model.description.arch)
        ordered = runner.call(steps.permute_heads, model, order)
        self.plan = runner.call(steps.split_tp, ordered, request.target, request.slab_bytes)
        self.folder = output_folder(request, model.description)
        self.destination = self.folder.storage.destination(str(self.folder))
        self.launch_flags = [
            flag.replace(OUTPUT, shell_word(str(self.folder))) for flag in self.plan.launch_flags
        ]

    def confirm(self) -> Manifest | None:
        """The manifest, if the folder already is this conversion and passes what is now asked."""
        request, runner, plan = self.request, self.runner, self.plan
        manifest = published.up_to_date(
            self.folder, plan, self.model, request.overwrite, runner.tick
        )
        if manifest is None:
            return None
        drift = max(manifest.source.replica_drift.values(), default=0)
        if request.source.checklist or drift > request.source.replica_tolerance:
            runner.call(steps.check_source, self.model, request.source, runner.tick)
        if not (before := manifest.verification).covers(request.verify):
            self._forget_the_bytes()
            after = self._check(str(self.folder), [], {})[1]
            manifest = replace(manifest, verification=after.including(before))
        return self._refresh(replace(manifest, launch_flags=self.launch_flags))

    def _refresh(self, manifest: Manifest) -> Manifest:
        """Record new stamps, a new verdict, or the new place of a folder that was moved."""
        told = replace(manifest, **self._scope_of_verdict())
        # What we know today of an earlier release's output is told, and not written into it.
        kept = told if manifest.revision >= manifests.REVISION else manifest
        stored = manifests.read_manifest(self.folder)
        if kept is manifest and stored.launch_flags[:1] == manifest.launch_flags[:1]:  # not moved
            kept = replace(manifest, launch_flags=stored.launch_flags)
        if kept != stored:
            self.destination.replace_file(MANIFEST, manifests.manifest_bytes(kept))
        if lacks := earlier_outputs.compare(self.folder, manifest, self.plan)[1]:
            return replace(told, warnings=[*told.warnings, earlier_outputs.advice(lacks)])
        return told

    def execute(self) -> Manifest:
        drift = self.runner.call(
            steps.check_source, self.model, self.request.source, self.runner.tick
        )
        staging = self.runner.call(steps.stage, self.destination, self.plan)
        digests, warnings = self._write(staging)
        self._forget_the_bytes()
        files, verification = self._check(staging, list(self.plan.sizes), digests)
        manifest = self._manifest(verification, drift, warnings)
        return self._publish(Place(staging), manifest, files)

    def _write(self, staging: str) -> tuple[Digests, list[str]]:
        """The digests of the source's tensors as they were read, and warnings."""
        plan, runner = self.plan, self.runner
        jobs = slabs.jobs_of(plan, staging, steps.save, runner.tick)
        if runner.across_hosts and self.folder.is_local:
            order = slabs.waves(plan.slabs)
        else:
            order = [spread_apart(list(range(len(jobs))), runner.workers)]
        receipts = runner.map("save", jobs, order)
        require_unchanged(plan.source.files)
        runner.call(steps.seal, plan, self.model, receipts, staging, runner.tick)
        warnings = []
        if underflows := sum(receipt.underflows for receipt in receipts):
            cast = "Rounding" if plan.dtype == "keep" else f"The cast to {plan.dtype}"
            warnings.append(f"{cast} turned {underflows:,} tiny values into zero.")
        return slabs.source_digests(plan.slabs, receipts), warnings

    def _forget_the_bytes(self) -> None:
        """For hundreds of ranks, each byte's place takes the memory that verifying needs."""
        self.plan = replace(self.plan, weights=[], slabs=[])

    def _check(
        self, folder: str, to_sum: list[str], known: Digests
    ) -> tuple[dict[str, FileRecord], Verification]:
        """Checksums and digests run side by side: a file's SHA-256 can use only one core."""
        request, runner, plan = self.request, self.runner, self.plan
        comparison, unknown = None, []
        if request.verify != "none":
            comparison = runner.call(steps.reopen, folder, self.model, plan.output, plan.dtype)
            unknown = [t for t in dict.fromkeys(comparison.tensors()) if t not in known]
        Place(folder).kind()  # one listing for all the stamps
        read = stamps(Place(folder, name) for name in plan.sizes) | plan.source.files
        sizes = {name: plan.sizes[name] for name in to_sum}
        lanes = None if runner.across_hosts else runner.workers
        shares, others = read_back.shares(folder, sizes, unknown, lanes, request.slab_bytes // 4)
        groups = digest_groups(others, 2 * request.slab_bytes)
        jobs = [WorkItem(steps.checksum, (folder, share), share.nbytes, read) for share in shares]
        jobs += [WorkItem(steps.digest, (g,), sum(t.nbytes for t in g), read) for g in groups]
        results = runner.map("verify" if comparison else "checksum", jobs)
        sums, digests = results[: len(shares)], results[len(shares) :]
        files = {name: file for each in sums for name, file in each.files.items()}
        if comparison is None:
            return files, Verification("none", "unverified")
        known = known | matched(groups, digests)
        known |= matched([share.tensors for share in shares], [each.digests for each in sums])
        return files, runner.call(steps.verify, request, folder, comparison, known, runner.tick)

    def _manifest(
        self, verification: Verification, drift: dict[str, float], warnings: list[str]
    ) -> Manifest:
        source, output = self.plan.source, self.plan.output
        return Manifest(
            revision=manifests.REVISION,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions=manifests.versions(),
            config=self.request.config,
            source=SourceRecord(
                source.path,
                source.layout,
                self.request.source.hub,
                source.files,
                drift,
                source.iteration,
            ),
            working_folder=printable(str(Place().resolve())),
            settings=manifests.settings_of(self.plan),
            model=output.arch.summary(),
            random_weights=output.attachments.random_weights,
            verification=verification,
            config_changes=self.plan.config_changes,
            launch_flags=self.launch_flags,
            left_out=self.plan.left_out,
            not_copied=source.attachments.not_copied,
            notes=output.notes,
            warnings=output.warnings + drift_warnings(drift) + warnings,
            files={},
            **self._scope_of_verdict(),
        )

    def _scope_of_verdict(self) -> dict[str, Any]:
        """Return the manifest's fields that say what was read, assumed and left unchecked."""
        source = self.plan.source
        return {
            "computed": source.computed,
            "assumptions": self.plan.output.assumptions,
            "overrides": self.request.source.override,
            "completeness_unchecked": source.completeness_unchecked,
            "not_read": source.not_read,
            "file_roles": source.file_roles,
            "setting_origins": source.origins,
        }

    def _publish(
        self, staging: Place, manifest: Manifest, files: dict[str, FileRecord]
    ) -> Manifest:
        require_unchanged(self.plan.source.files)
        for name, file in self.plan.output.attachments.extra_files.items():
            if file.sha256 and file.sha256 != files[name].sha256:
                raise CkptflowError(f"{file.path} changed while it was being read. Run again.")
        write_small(staging / SUMS, manifests.sums_bytes(files))
        manifest = replace(manifest, files=files | {SUMS: manifests.checksum(staging / SUMS)})
        write_small(staging / MANIFEST, manifests.manifest_bytes(manifest))
        self.folder.storage.forget()
        old = self.folder.listing()
        published.require_replaceable(self.folder, manifest.files, self.request.overwrite)
        if new := self.destination.publish(str(staging), old, _MARKERS):
            files = {name: replace(file, stamp=new[name]) for name, file in manifest.files.items()}
            manifest = replace(manifest, files=files)
            self.destination.replace_file(MANIFEST, manifests.manifest_bytes(manifest))
        return manifest
