"""The order of a conversion. A runner carries out each step: on plain threads, or as a task."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from ckptflow import publishing, steps
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner, WorkItem
from ckptflow.base.text import shell_word
from ckptflow.base.threads import split_into_batches
from ckptflow.checks import divergence, loading, logits, published, read_back
from ckptflow.checks.early_hashing import PartialHashes
from ckptflow.checks.fingerprint import batch_for_digests, canonical, pair_with_digests
from ckptflow.checks.source import SourceCheck
from ckptflow.compat import outputs as earlier_outputs
from ckptflow.compat import revisions, source_keys
from ckptflow.families import Unsupported
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import OUTPUT
from ckptflow.layouts.checkpoint import MANIFEST, Description, Model
from ckptflow.load import load_with_architecture
from ckptflow.output import manifest as manifests
from ckptflow.output import slabs
from ckptflow.output.manifest import FileRecord, Manifest, NonFinite, Verification
from ckptflow.output.plan import Plan
from ckptflow.output.settings import Request
from ckptflow.output.slabs import Receipt
from ckptflow.saving import Saving
from ckptflow.source import hub
from ckptflow.source.average import list_inputs
from ckptflow.source.locate import Locator
from ckptflow.source.settings import Source
from ckptflow.source.transform import transformed
from ckptflow.storage import Place, user_place
from ckptflow.storage.files import require_unchanged, stamps
from ckptflow.storage.place import require_utf8
from ckptflow.tensors.digest import Digests

ITERATION = "{iteration}"


class Outcome(NamedTuple):
    path: Place
    manifest: Manifest
    up_to_date: bool


def convert(
    request: Request,
    runner: Runner,
    before_writing: Callable[[Plan], None] = lambda _: None,
    before_publishing: Callable[[], None] = lambda: None,
) -> Outcome:
    """Convert, verify and publish, unless the output is up to date."""
    request = adapt_source_to_target(request)
    if hub.is_remote(request.source, request.locator):
        fetched = runner.call(steps.fetch, request.source, request.locator)
        request = replace(request, source=fetched)
    model = read(request.source, request.locator, runner)
    with _apply_transform(request, runner, model) as model:
        conversion = Conversion(request, runner, model)
        with conversion.destination.locked():
            if manifest := conversion.confirm_up_to_date():
                return Outcome(conversion.folder, manifest, True)
            before_writing(conversion.plan)
            return Outcome(conversion.folder, conversion.execute(before_publishing), False)


def read(source: Source, locator: Locator | None = None, runner: Runner | None = None) -> Model:
    """Return the source's logical tensors. Only headers and configs are read."""
    runner, locator = runner or Runner(), locator or Locator()
    models = [
        runner.call(steps.rename, runner.call(steps.load, each, locator))
        for each in list_inputs(source, locator)
    ]
    return runner.call(steps.average, models, source) if source.average else models[0]


@contextmanager
def _apply_transform(request: Request, runner: Runner, model: Model) -> Iterator[Model]:
    """Yield the model after the user's function, if there is one."""
    if not request.transform:
        yield model
        return
    folder = Conversion(request, runner, model).folder  # planning raises any error first
    with ExitStack() as stack:
        with runner.progress(
            "transform", sum(each.nbytes for each in model.tensors.values())
        ) as tick:
            model = stack.enter_context(transformed(model, request.transform, folder, tick))
        yield model


def adapt_source_to_target(request: Request) -> Request:
    """Set the fields of the source that depend on the target, or on an output that is there."""
    source = replace(
        request.source,
        target_dtype=request.target.dtype,
        quantize=request.target.options.quantize,
        resharding=LAYOUTS[request.target.layout].group == "hf" and not request.computes_weights,
        keep_source_keys=source_keys.output_has_source_keys(request),
    )
    return replace(request, source=source)


def require_verifiable(request: Request, source: Description) -> None:
    """Refuse a ``verify`` level that cannot check this conversion, before anything is written."""
    if request.verify == "load":
        loading.require_loadable(request.target.layout)
    if request.verify == "logits":
        if isinstance(source.arch, Unsupported):  # it may only be re-sharded with its own keys
            *_, last_input = list_inputs(request.source, request.locator)
            source = load_with_architecture(last_input, request.locator).description
        logits.require_runnable(source)


def output_folder(request: Request, source: Description) -> Place:
    """Return the output's folder, or raise an error if it overlaps the source or is unusable."""
    folder = require_utf8(user_place(_with_iteration(request.output, source)).resolve())
    source_path = Place(source.path)
    extra_files = (file.path for file in source.attachments.extra_files.values() if file.path)
    read_paths = [source_path, *map(Place, source.files), *map(Place, extra_files)]
    contains_source = any(
        path.is_relative_to(folder) or path.resolve().is_relative_to(folder) for path in read_paths
    )
    computed = source.computed
    for also_read in (computed.base, computed.from_base_path, *computed.averaged):
        if also_read and folder.is_relative_to(Place(also_read)):
            source_path = Place(also_read)
    if source.files and (contains_source or folder.is_relative_to(source_path)):
        raise CkptflowError(
            f"{folder} overlaps the source {source_path}, which is never written to. "
            "Choose another output.path."
        )
    folder.storage.destination(str(folder)).require_usable()
    return folder


def _with_iteration(output: str, source: Description) -> str:
    """Return the output path with the source's training iteration in place of {iteration}."""
    if ITERATION in output and source.iteration is None:
        raise CkptflowError(
            f"output.path has {ITERATION}, but {source.path} is no numbered step of a run."
        )
    return output.replace(ITERATION, str(source.iteration))


def dry_run(request: Request) -> "Conversion":
    """Plan a conversion. This writes nothing, and downloads no weights."""
    source = replace(adapt_source_to_target(request).source, stream=True)
    source = hub.fetch(source, request.locator)
    return Conversion(replace(request, source=source), Runner(), read(source, request.locator))


class Conversion:
    """The conversion of one model into one folder. Creating it makes the plan, and no more."""

    def __init__(self, request: Request, runner: Runner, model: Model) -> None:
        self.request, self.runner, self.model = request, runner, model
        order = LAYOUTS[request.target.layout].rotary_order(model.description.arch)
        ordered = runner.call(steps.permute_heads, model, order)
        self.plan = runner.call(steps.split_tp, ordered, request.target, request.slab_bytes)
        require_verifiable(request, model.description)
        self.folder = output_folder(request, model.description)
        self.destination = self.folder.storage.destination(str(self.folder))
        self.launch_flags = [
            flag.replace(OUTPUT, shell_word(str(self.folder))) for flag in self.plan.launch_flags
        ]

    def confirm_up_to_date(self) -> Manifest | None:
        """Return the manifest if the folder already has this conversion, or else None.

        If the request asks for checks that the manifest does not record, run those first.
        """
        request, runner, plan = self.request, self.runner, self.plan
        manifest = published.up_to_date(self.folder, plan, self.model, request, runner.tick)
        if manifest is None:
            return None
        drift = max(manifest.source.replica_drift.values(), default=0)
        if request.source.checklist or drift > request.source.replica_tolerance:
            runner.call(steps.check_source, self.model, request.source, runner.tick)
        if manifest.non_finite is None and request.source.on_nan == "fail":
            found = divergence.scan(canonical(self.model), runner.tick)
            manifest = replace(manifest, non_finite=found)
        divergence.enforce(manifest.non_finite or {}, request.source.on_nan)
        verification, plugins = manifest.verification, manifests.plugin_versions(plan.output.arch)
        if manifest.plugins != plugins:  # another version may map the tensors differently
            verification = Verification("none", "unverified")
        if not verification.covers(request.verify):
            self._free_write_plan()
            runner.require_access(plan.source.files, str(self.folder))
            _, new_verification = self._check(str(self.folder), [], {}, PartialHashes())
            verification = new_verification.including(verification)
        manifest = replace(
            manifest, verification=verification, plugins=plugins, launch_flags=self.launch_flags
        )
        return self._update_manifest(manifest)

    def _update_manifest(self, manifest: Manifest) -> Manifest:
        """Rewrite an up-to-date output's manifest if it changed, and return the one to report.

        What can change is the files' sizes and times, the verdict, and a moved folder's launch
        flags.
        """
        stored = manifests.read_manifest(self.folder)
        reported = to_store = replace(
            manifest, **publishing.scope_of_verdict(self.request, self.plan)
        )
        if manifest.revision < manifests.REVISION:  # its manifest stays as its release wrote it
            to_store = revisions.keep_launch_flags(manifest, stored)
        if to_store != stored:
            self.destination.replace_file(MANIFEST, manifests.manifest_bytes(to_store))
        _, missing_improvements = earlier_outputs.compare(self.folder, manifest, self.plan)
        if missing_improvements:
            advice = earlier_outputs.advice(missing_improvements)
            return replace(reported, warnings=[*reported.warnings, advice])
        return reported

    def stage(self) -> Saving:
        """Make room for the output, and return the saving of its slabs, which has not begun."""
        staging = self.runner.call(steps.stage, self.destination, self.plan)
        return Saving(self.plan, staging, self.request.checksum, self.runner)

    def execute(
        self, before_publishing: Callable[[], None] = lambda: None, begun: Saving | None = None
    ) -> Manifest:
        """Write the output into a staging folder, verify it there, and publish it."""
        checked = self.runner.call(
            steps.check_source, self.model, self.request.source, self.runner.tick
        )
        with begun or self.stage() as saving:
            receipts, hashes = saving.finish(self.runner)
        staging = saving.staging
        digests, non_finite, warnings = self._seal(staging, checked, receipts)
        del receipts
        self._free_write_plan()
        files, verification = self._check(staging, list(self.plan.sizes), digests, hashes)
        manifest = replace(
            publishing.build_manifest(
                self.request, self.plan, verification, checked.drift, warnings
            ),
            launch_flags=self.launch_flags,
            non_finite=non_finite,
            files=files,
        )
        before_publishing()
        return publishing.publish(
            self.request, self.plan, Place(staging), self.folder, self.destination, manifest
        )

    def _seal(
        self, staging: str, checked: SourceCheck, receipts: list[Receipt]
    ) -> tuple[Digests, NonFinite, list[str]]:
        """Complete every file. Return the digests of what was read, its NaNs, and warnings."""
        plan, runner = self.plan, self.runner
        require_unchanged(plan.source.files)
        # Check the source's CRCs, and write the headers and small files.
        runner.call(steps.seal, plan, self.model, checked, receipts, staging, runner.tick)
        non_finite = divergence.from_receipts(self.model, plan.slabs, receipts, runner.tick)
        divergence.enforce(non_finite, self.request.source.on_nan)
        warnings = divergence.describe(non_finite)
        if underflows := sum(receipt.underflows for receipt in receipts):
            cast = "Rounding" if plan.dtype == "keep" else f"The cast to {plan.dtype}"
            warnings.append(f"{cast} turned {underflows:,} tiny values into zero.")
        return slabs.source_digests(plan.slabs, receipts), non_finite, warnings

    def _free_write_plan(self) -> None:
        """Drop every tensor's file offsets. With hundreds of ranks, verifying needs that memory."""
        self.plan = replace(self.plan, weights=[], slabs=[])

    def _check(
        self, folder: str, to_checksum: list[str], digests_so_far: Digests, hashes: PartialHashes
    ) -> tuple[dict[str, FileRecord], Verification]:
        """Checksum the files in ``to_checksum``, and verify the output at the requested level.

        ``digests_so_far`` and ``hashes`` have what was computed while saving. The other digests
        are computed beside the checksums, since a file's SHA-256 can use only one core.
        """
        request, runner, plan = self.request, self.runner, self.plan
        comparison, to_digest = None, []
        if request.verify != "none":
            comparison = runner.call(steps.reopen, folder, self.model, plan.output, plan.dtype)
            to_digest = [
                tensor
                for tensor in dict.fromkeys(comparison.tensors())
                if tensor not in digests_so_far
            ]
        Place(folder).cache_listing()
        input_stamps = stamps(Place(folder, name) for name in plan.sizes) | plan.source.files
        sizes = {name: plan.sizes[name] for name in to_checksum}
        parallel_jobs = None if runner.across_hosts else runner.workers
        file_groups, other_tensors = read_back.divide_among_jobs(
            folder, sizes, to_digest, parallel_jobs, request.slab_bytes // 4
        )
        batches = batch_for_digests(other_tensors, 2 * request.slab_bytes)
        jobs = [
            WorkItem(
                steps.checksum,
                (folder, file_group, request.checksum, hashes.take),
                file_group.nbytes,
                input_stamps,
            )
            for file_group in file_groups
        ]
        jobs += [
            WorkItem(steps.digest, (batch,), sum(tensor.nbytes for tensor in batch), input_stamps)
            for batch in batches
        ]
        lossy = comparison.lossy if comparison else []
        for batch in split_into_batches(lossy, lambda each: each.source.nbytes, request.slab_bytes):
            nbytes = sum(each.source.nbytes for each in batch)
            jobs.append(WorkItem(steps.decode, (batch,), nbytes, input_stamps))
        results = iter(runner.map("verify" if comparison else "checksum", jobs))
        checksums, batch_digests = (
            [next(results) for _ in file_groups],
            [next(results) for _ in batches],
        )
        losses = [loss for batch_losses in results for loss in batch_losses]
        files = {name: file for each in checksums for name, file in each.files.items()}
        if comparison is None:
            return files, Verification("none", "unverified")
        digests = pair_with_digests(
            [*batches, *(file_group.tensors for file_group in file_groups)],
            [*batch_digests, *(each.digests for each in checksums)],
        )
        digests |= digests_so_far
        return files, runner.call(
            steps.verify, request, folder, comparison, digests, losses, runner.tick
        )
