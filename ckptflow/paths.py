"""Paths as people type and read them."""

import os
from pathlib import Path


def user_path(text: str) -> Path:
    """``Path.expanduser`` would raise on a name such as ``~draft``, even written ``./~draft``."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def short_path(path: str | Path) -> str:
    here = Path.cwd()
    return str(Path(path).relative_to(here) if Path(path).is_relative_to(here) else path)
