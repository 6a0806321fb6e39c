"""The end of a conversion: its manifest, its list of checksums, and the move into place."""

from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.base.text import printable
from ckptflow.checks import published
from ckptflow.checks.source import drift_warnings
from ckptflow.compat import revisions
from ckptflow.layouts.checkpoint import MANIFEST, SUMS
from ckptflow.layouts.megatron.folders import TRACKER
from ckptflow.output import manifest as manifests
from ckptflow.output.manifest import Manifest, SourceRecord, Verification
from ckptflow.output.plan import Plan
from ckptflow.output.settings import Request
from ckptflow.storage import Place
from ckptflow.storage.base import Destination
from ckptflow.storage.files import hash_of, require_unchanged, write_small

# Consumers recognise a checkpoint by these files, so they are published last.
_MARKERS = (".metadata", "metadata.json", "params.json", "config.json", TRACKER, MANIFEST)


def build_manifest(
    request: Request,
    plan: Plan,
    verification: Verification,
    drift: dict[str, float],
    warnings: list[str],
) -> Manifest:
    """Return a new output's manifest, without its files and launch flags."""
    source, output = plan.source, plan.output
    return Manifest(
        revision=manifests.REVISION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=manifests.versions(),
        plugins=manifests.plugin_versions(output.arch),
        config=request.config,
        source=SourceRecord(
            source.path, source.layout, request.source.hub, source.files, drift, source.iteration
        ),
        working_folder=printable(str(Place().resolve())),
        settings=manifests.settings_of(plan),
        model=revisions.in_released_words(output.arch.summary()),
        model_summary=output.arch.summary(),
        random_weights=output.attachments.random_weights,
        verification=verification,
        quantisation_rule=plan.quantisation_rule,
        config_changes=plan.config_changes,
        launch_flags=[],
        left_out=plan.left_out,
        not_copied=source.attachments.not_copied,
        notes=output.notes,
        warnings=output.warnings + drift_warnings(drift) + warnings,
        files={},
        **scope_of_verdict(request, plan),
    )


def scope_of_verdict(request: Request, plan: Plan) -> dict[str, Any]:
    """Return the manifest's fields that say what was read, assumed and left unchecked."""
    return {
        "computed": plan.source.computed,
        "assumptions": plan.output.assumptions,
        "overrides": request.source.override,
        "completeness_unchecked": plan.source.completeness_unchecked,
        "not_read": plan.source.not_read,
        "file_roles": plan.source.file_roles,
        "setting_origins": plan.source.origins,
    }


def publish(
    request: Request,
    plan: Plan,
    staging: Place,
    folder: Place,
    destination: Destination,
    manifest: Manifest,
) -> Manifest:
    """Write the list of checksums and the manifest, and move the staged files into place."""
    sums = SUMS[request.checksum]
    require_unchanged(plan.source.files)
    for name, file in plan.output.attachments.extra_files.items():
        # The plan knows a copied file by its SHA-256, whatever output.checksum is.
        if file.sha256 and file.sha256 != (manifest.files[name].sha256 or hash_of(staging / name)):
            raise CkptflowError(f"{file.path} changed while it was being read. Run again.")
    write_small(staging / sums, manifests.sums_bytes(manifest.files))
    sums_record = manifests.checksum(staging / sums, request.checksum)
    manifest = replace(manifest, files=manifest.files | {sums: sums_record})
    write_small(staging / MANIFEST, manifests.manifest_bytes(manifest))
    folder.storage.forget()
    old_files = folder.listing()
    published.require_replaceable(folder, manifest.files, request.overwrite)
    if new_stamps := destination.publish(str(staging), old_files, _MARKERS):
        # In a bucket, publishing copies the files, which gives them new stamps.
        files = {
            name: replace(file, stamp=new_stamps[name]) for name, file in manifest.files.items()
        }
        manifest = replace(manifest, files=files)
        destination.replace_file(MANIFEST, manifests.manifest_bytes(manifest))
    return manifest
