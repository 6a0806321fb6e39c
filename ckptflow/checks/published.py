"""Checks on a folder that we published: is it intact, is it this conversion, may it be replaced."""

from typing import NamedTuple

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, some
from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.threads import on_threads
from ckptflow.checks import exact
from ckptflow.checks.fingerprint import canonical, combine, digest_all, fingerprint
from ckptflow.compat import outputs as earlier_outputs
from ckptflow.layouts.checkpoint import MANIFEST, SIDECAR, SUMS, Model
from ckptflow.output.manifest import (
    FileRecord,
    Manifest,
    checksum,
    read_manifest,
)
from ckptflow.output.outline import Outline
from ckptflow.storage import Place
from ckptflow.storage.files import read_text


class Audit(NamedTuple):
    intact: dict[str, FileRecord]  # with today's stamps
    missing: list[str]
    changed: list[str]
    foreign: list[str]


def audit(folder: Place, manifest: Manifest, trust_stamps: bool, tick: Tick = no_tick) -> Audit:
    present = [name for name in folder.listing() if name != MANIFEST]
    ours = [name for name in present if name in manifest.files and (folder / name).is_file()]

    def current(name: str) -> FileRecord | None:
        recorded, now = manifest.files[name], (folder / name).stamp()
        if trust_stamps and now == recorded.stamp:
            return recorded
        if now.size != recorded.stamp.size:
            return None
        fresh = checksum(folder / name, tick)
        return fresh if fresh.sha256 == recorded.sha256 else None

    records = dict(zip(ours, on_threads(current, ours), strict=True))
    return Audit(
        intact={name: record for name, record in records.items() if record},
        missing=[name for name in manifest.files if name not in records],
        changed=[name for name, record in records.items() if not record],
        foreign=[name for name in present if name not in records],
    )


def verify_folder(folder: Place, tick: Tick = no_tick) -> tuple[Manifest, list[str]]:
    """The manifest, and every way in which the folder is not as it says."""
    if not (folder / MANIFEST).is_file():
        raise CkptflowError(
            f"{folder} has no {MANIFEST}, so it is no output of ckptflow. "
            "To check it against another checkpoint, use diff."
        )
    manifest = read_manifest(folder)
    found = audit(folder, manifest, trust_stamps=False, tick=tick)
    problems = [f"{name} is missing" for name in found.missing]
    problems += [f"{name} does not match its checksum" for name in found.changed]
    problems += [f"{name} was not written by this conversion" for name in found.foreign]
    if problems:
        return manifest, problems
    model = exact.read_output(folder)[1]
    tensors, expectations = canonical(model), exact.replica_expectations(model, folder)
    digests = digest_all([*tensors.values(), *exact.compared_in(expectations)], tick)
    problems += exact.list_unmet(expectations, digests)
    recorded = manifest.verification.output_fingerprint
    if recorded and recorded != (actual := combine(tensors, digests)):
        problems.append(f"the fingerprint is {actual}; the manifest says {recorded}")
    return manifest, problems


def require_only_ours(folder: Place) -> Manifest | None:
    """Refuse a folder that may never be replaced; return the manifest if it has one."""
    names = folder.listing()
    manifest = read_manifest(folder) if MANIFEST in names else None
    listed = {MANIFEST, *manifest.files} if manifest else set()
    if not manifest and {SUMS, SIDECAR} <= set(names):  # ours, with the manifest deleted
        listed = {
            SUMS,
            *(line.partition("  ")[2] for line in read_text(folder / SUMS).splitlines()),
        }
    if foreign := [name for name in names if name not in listed]:
        raise CkptflowError(
            f"{folder} holds files that ckptflow did not write ({some(foreign)}), so it is never "
            "replaced. Choose another output.path."
        )
    return manifest


def require_replaceable(folder: Place, new: dict[str, FileRecord], overwrite: bool) -> None:
    """The last look before publishing: a long run gives others time to write there."""
    if require_only_ours(folder) is None and not overwrite:
        # With no manifest to say what it was, only the very same files may take its place.
        unlike = [
            name
            for name in folder.listing()
            if name not in new or checksum(folder / name).sha256 != new[name].sha256
        ]
        if unlike:
            raise _refuse_other(folder, unlike)


def _refuse_other(folder: Place, differences: list[str]) -> CkptflowError:
    return CkptflowError(
        f"{folder} holds a different conversion (it differs in {some(differences)}). "
        "Set output.overwrite=true to replace it, or choose another output.path."
    )


def same_conversion_in(folder: Place, outline: Outline, overwrite: bool) -> Manifest | None:
    """Refuse what can be refused without reading weights; return a manifest with our settings."""
    manifest = read_manifest(folder) if (folder / MANIFEST).is_file() else None
    differences, lacks = (
        earlier_outputs.compare(folder, manifest, outline) if manifest else ([], [])
    )
    if manifest and not differences and not (lacks and overwrite):
        return manifest
    require_only_ours(folder)
    if differences and not overwrite:
        raise _refuse_other(folder, differences)
    return None


def up_to_date(
    folder: Place, outline: Outline, model: Model, overwrite: bool, tick: Tick = no_tick
) -> Manifest | None:
    """The manifest with fresh stamps if the folder is this conversion; None if it must be made."""
    manifest = same_conversion_in(folder, outline, overwrite)
    if manifest is None:
        return None
    # A source that was moved, copied or touched may still be the same, which only its bytes show.
    recorded = manifest.verification.source_fingerprint
    same = manifest.source.files == model.description.files or (
        recorded is not None and recorded == fingerprint(model, tick)
    )
    found = audit(folder, manifest, trust_stamps=True, tick=tick) if same else None
    if found and not found.missing and not found.changed:
        source = replace(
            manifest.source, path=model.description.path, files=model.description.files
        )
        return replace(manifest, source=source, files=found.intact)
    require_only_ours(folder)
    if not overwrite and not found:
        raise _refuse_other(folder, ["the source's weights"])
    if not overwrite and found and found.changed:
        raise CkptflowError(
            f"In {folder}, {some(found.changed)} changed after it was written. "
            "Set output.overwrite=true to convert it again."
        )
    return None
