"""Checks a published output folder: whether it is intact, up to date, or may be replaced."""

from typing import NamedTuple

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.threads import map_on_threads
from ckptflow.checks import exact
from ckptflow.checks.fingerprint import canonical, combine, digest_all, fingerprint
from ckptflow.compat import outputs as earlier_outputs
from ckptflow.layouts.checkpoint import MANIFEST, SIDECAR, SUMS, Model
from ckptflow.output.manifest import (
    FileRecord,
    Manifest,
    checksum,
    plugin_versions,
    read_manifest,
)
from ckptflow.output.outline import SourceAndOutput
from ckptflow.output.settings import Request
from ckptflow.source.tensor_files import read_contents
from ckptflow.storage import Place
from ckptflow.storage.files import read_text
from ckptflow.tokenizers.extra_files import is_tokenizer_file

_READ_BY_LOADERS = ("config.json", "adapter_config.json", "quantize_config.json", "params.json")


class FileAudit(NamedTuple):
    intact: dict[str, FileRecord]  # with their current stamps (size and times)
    missing: list[str]
    changed: list[str]
    foreign: list[str]  # files that the manifest does not list


def audit_files(
    folder: Place, manifest: Manifest, trust_stamps: bool, tick: Tick = no_tick
) -> FileAudit:
    """Compare a folder's files with its manifest.

    With ``trust_stamps``, a file whose size and times are unchanged is not hashed again.
    """
    present = [name for name in folder.listing() if name != MANIFEST]
    listed = [name for name in present if name in manifest.files and (folder / name).is_file()]

    def record_if_intact(name: str) -> FileRecord | None:
        recorded, stamp = manifest.files[name], (folder / name).stamp()
        if trust_stamps and stamp == recorded.stamp:
            return recorded
        if stamp.size != recorded.stamp.size:
            return None
        fresh = checksum(folder / name, recorded.algorithm, tick)
        return fresh if fresh.hexdigest == recorded.hexdigest else None

    records = dict(zip(listed, map_on_threads(record_if_intact, listed), strict=True))
    return FileAudit(
        intact={name: record for name, record in records.items() if record},
        missing=[name for name in manifest.files if name not in records],
        changed=[name for name, record in records.items() if not record],
        foreign=[name for name in present if name not in records],
    )


def verify_folder(
    folder: Place, tick: Tick = no_tick, allow_extra: bool = False
) -> tuple[Manifest, list[str]]:
    """Return the folder's manifest, and a list of the ways in which the folder differs from it.

    With ``allow_extra``, a file that was added counts only if a loader may take it for the model's.
    """
    if not (folder / MANIFEST).is_file():
        raise CkptflowError(
            f"{folder} has no {MANIFEST}, so it is no output of ckptflow. "
            "To check it against another checkpoint, use diff."
        )
    manifest = read_manifest(folder)
    audit = audit_files(folder, manifest, trust_stamps=False, tick=tick)
    problems = [f"{name} is missing" for name in audit.missing]
    problems += [f"{name} does not match its checksum" for name in audit.changed]
    for name in audit.foreign:
        if not allow_extra:
            problems.append(f"{name} was not written by this conversion")
        elif read_contents(folder / name):
            problems.append(f"{name} was added, and holds tensors")
        elif _changes_loading(name):
            problems.append(f"{name} was added, and loaders read it")
    if problems:
        return manifest, problems
    _, model = exact.read_output(folder)
    tensors, expectations = canonical(model), exact.replica_expectations(model, folder)
    digests = digest_all([*tensors.values(), *exact.compared_in(expectations)], tick)
    problems += exact.list_unmet(expectations, digests)
    recorded = manifest.verification.output_fingerprint
    if recorded:
        actual = combine(tensors, digests)
        if actual != recorded:
            problems.append(f"the fingerprint is {actual}; the manifest says {recorded}")
    return manifest, problems


def _changes_loading(name: str) -> bool:
    """Return whether a file is a config, a tokenizer's, or an index of weights."""
    is_config = name.endswith(".index.json") or name in _READ_BY_LOADERS
    return "/" not in name and (is_config or is_tokenizer_file(name))


def list_added_files(folder: Place, manifest: Manifest) -> list[str]:
    return [name for name in folder.listing() if name != MANIFEST and name not in manifest.files]


def require_no_foreign_files(folder: Place) -> Manifest | None:
    """Refuse a folder with files that ckptflow did not write. Return its manifest, if any."""
    names = folder.listing()
    manifest = read_manifest(folder) if MANIFEST in names else None
    listed = {MANIFEST, *manifest.files} if manifest else set()
    sums = next((name for name in SUMS.values() if name in names), None)
    if not manifest and sums and SIDECAR in names:  # ours, with the manifest deleted
        listed = {sums}
        for line in read_text(folder / sums).splitlines():
            _hexdigest, _, file_name = line.partition("  ")
            listed.add(file_name)
    if foreign := [name for name in names if name not in listed]:
        raise CkptflowError(
            f"{folder} holds files that ckptflow did not write ({join_first_few(foreign)}), so it "
            "is never replaced. Choose another output.path."
        )
    return manifest


def require_replaceable(folder: Place, new: dict[str, FileRecord], overwrite: bool) -> None:
    """Refuse to publish over a folder that may not be replaced by the files in ``new``.

    This is checked again just before publishing, since a long run gives others time to write there.
    """
    if require_no_foreign_files(folder) is None and not overwrite:
        # With no manifest to say what it was, only identical files may replace it.
        differing = [
            name
            for name in folder.listing()
            if name not in new or not new[name].matches(folder / name)
        ]
        if differing:
            raise _different_conversion_error(folder, differing)


def _different_conversion_error(folder: Place, differences: list[str]) -> CkptflowError:
    return CkptflowError(
        f"{folder} holds a different conversion (it differs in {join_first_few(differences)}). "
        "Set output.overwrite=true to replace it, or choose another output.path."
    )


def find_matching_manifest(
    folder: Place, conversion: SourceAndOutput, request: Request
) -> Manifest | None:
    """Return the folder's manifest if it has the same settings, or None if it must be written.

    This reads no weights. It refuses a folder that holds anything else and may not be replaced.
    """
    manifest = read_manifest(folder) if (folder / MANIFEST).is_file() else None
    differences: list[str] = []
    if manifest:
        # ``improvements`` are what an output of an earlier release lacks.
        differences, improvements = earlier_outputs.compare(folder, manifest, conversion)
        if manifest.checksum != request.checksum:
            differences = [*differences, "output.checksum"]
        is_outdated = improvements or manifest.plugins != plugin_versions(conversion.output.arch)
        if not differences and not (is_outdated and request.overwrite):
            return manifest
    require_no_foreign_files(folder)
    if differences and not request.overwrite:
        raise _different_conversion_error(folder, differences)
    return None


def up_to_date(
    folder: Place, conversion: SourceAndOutput, model: Model, request: Request, tick: Tick = no_tick
) -> Manifest | None:
    """Return the manifest, with fresh stamps, if the folder already holds this conversion.

    Return None if the output must be written.
    """
    manifest = find_matching_manifest(folder, conversion, request)
    if manifest is None:
        return None
    # A source that was moved, copied or touched may still be the same, which only its bytes show.
    recorded = manifest.verification.source_fingerprint
    # Equal files say nothing of what a user's function made of them.
    has_transform = any(
        each.computed.transformed is not None for each in (manifest, model.description)
    )
    if has_transform and request.overwrite:
        require_no_foreign_files(folder)
        return None
    same_files = manifest.source.files == model.description.files and not has_transform
    same_source = same_files or (recorded is not None and recorded == fingerprint(model, tick))
    audit = audit_files(folder, manifest, trust_stamps=True, tick=tick) if same_source else None
    if audit and not (audit.missing or audit.changed or has_transform):
        source = replace(
            manifest.source, path=model.description.path, files=model.description.files
        )
        return replace(manifest, source=source, files=audit.intact)
    require_no_foreign_files(folder)
    if not request.overwrite and not audit:
        raise _different_conversion_error(folder, ["the source's weights"])
    if not request.overwrite and audit and audit.changed:
        raise CkptflowError(
            f"In {folder}, {join_first_few(audit.changed)} changed after it was written. "
            "Set output.overwrite=true to convert it again."
        )
    return None
