"""Paths as people type and read them."""

import os
from pathlib import Path

from ckptflow.base.errors import CkptflowError


def user_path(text: str) -> Path:
    """``Path.expanduser`` would raise on a name such as ``~draft``, even written ``./~draft``."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def local_path(text: str, key: str) -> Path:
    path = user_path(text)
    if not text or not path.exists():
        raise CkptflowError(f"{path.absolute()} does not exist. Check {key}.")
    # A file's own link stays: in a Hub cache, its name and its neighbours are on the link's side.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def short_path(path: str | Path) -> str:
    here = Path.cwd()
    return str(Path(path).relative_to(here) if Path(path).is_relative_to(here) else path)
