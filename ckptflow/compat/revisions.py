"""What earlier revisions of an output wrote otherwise. ``outputs.py`` has what each lacked."""

import re

from msgspec.structs import replace

from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.output.manifest import REVISION, Manifest, read_manifest
from ckptflow.storage import Place


def _read_revision(folder: Place) -> int:
    """Return the revision that wrote an output. One that is still staged has no manifest yet."""
    return read_manifest(folder).revision if (folder / MANIFEST).is_file() else REVISION


def needs_whole_sidecar(folder: Place) -> bool:
    """Return whether the output is from 0.1.0, and so needs every setting in its ckptflow.json.

    0.1.0 left some settings out of the layout's own config, such as Mistral's context length.
    """
    return _read_revision(folder) == 1


def is_padded_with_zeros(folder: Place) -> bool:
    """Return whether the output's vocabulary is padded with zeros, and not with the mean row."""
    return _read_revision(folder) < 3


def in_released_words(summary: str) -> str:
    """Return a model's summary in the words of the manifest's ``model``, which scripts may read."""
    summary = re.sub(r"(\d+) heads, (\d+) KV heads", r"\1/\2 heads", summary)
    summary = summary.replace("hidden size", "width").replace("vision encoder", "vision tower")
    return summary.replace("unsupported architecture", "no known family")


def keep_launch_flags(updated: Manifest, stored: Manifest) -> Manifest:
    """Return ``updated`` with the stored manifest's launch flags, unless the folder was moved."""
    was_moved = stored.launch_flags[:1] != updated.launch_flags[:1]  # the first one is --load
    return updated if was_moved else replace(updated, launch_flags=stored.launch_flags)
