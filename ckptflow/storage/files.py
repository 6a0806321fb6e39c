"""Small files, and the stamps by which a change to any file is noticed."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, some

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Stamp(Struct, frozen=True):
    """A file's identity. The change time catches edits that restore the modification time."""

    size: int
    mtime_ns: int
    ctime_ns: int


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamps(paths: Iterable[Path]) -> dict[str, Stamp]:
    return {str(path): stamp(path) for path in paths}


def require_unchanged(before: dict[str, Stamp]) -> None:
    moved = [p for p, old in before.items() if not Path(p).exists() or stamp(Path(p)) != old]
    if moved:
        raise CkptflowError(
            f"The source changed while it was being read: {some(moved)}. "
            "Wait until nothing writes to it, then run again."
        )


def reject_placeholder(path: Path) -> bytes:
    """Refuse what failed downloads leave under a file's name; return the first bytes."""
    if not path.is_file():
        link = path.is_symlink() and not path.exists()
        state = "a link to nothing" if link else "not a plain file" if path.exists() else "missing"
        raise CkptflowError(f"{path} is {state}. Download or copy it again.")
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except PermissionError:
        raise CkptflowError(f"{path} may not be read. Check its owner and mode.") from None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise CkptflowError(f"{path} is empty. Download or copy it again.")
    if len(head) == 256 and not any(head):
        raise CkptflowError(
            f"{path} begins with zeros, as an unfinished download does. Download it again."
        )
    if text.startswith(b"version https://git-lfs"):
        raise CkptflowError(f"{path} is a git-lfs pointer, not the file. Run `git lfs pull` there.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise CkptflowError(
            f"{path} is an HTML or XML page, as a refused or expired download leaves. "
            "Download it again."
        )
    return head


def read_text(path: Path) -> str:
    """A config file's text, whichever byte order mark an editor gave it."""
    reject_placeholder(path)
    limits.enforce(f"The size of {path}", path.stat().st_size, limits.CONFIG_BYTES)
    raw = path.read_bytes()
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise CkptflowError(f"{path} is not UTF-8 text ({error.reason}). Save it so.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path)
        value = json.loads(text)
        if _SURROGATE.search(text):  # JSON can spell a lone one, which nothing can print or store
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise CkptflowError(
            f"{path} is not valid JSON ({error}). Mend it or download it again."
        ) from None
    if not isinstance(value, dict):
        raise CkptflowError(f"{path} should hold a JSON object, but holds {type(value).__name__}.")
    check_nesting(value, str(path))
    return value


def optional_json(path: Path) -> dict[str, Any] | None:
    """For a file that may be absent, or someone else's under the same name."""
    try:
        return read_json(path)
    except CkptflowError:
        return None


def read_yaml(path: Path) -> Any:
    import yaml  # few sources have any

    try:
        text = read_text(path)
        value = yaml.safe_load(text)
        check_nesting(value, str(path))
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).encode()
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise CkptflowError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return value


def check_nesting(value: object, where: str) -> None:
    """Bound the depth and breadth of a tree before anything walks it recursively."""
    level, seen = [value], 0
    for _ in range(limits.NESTING):
        branches = [
            v.values() if isinstance(v, dict) else v
            for v in level
            if isinstance(v, dict | list | tuple)
        ]
        if not branches:
            return
        seen += sum(map(len, branches))
        limits.enforce(f"The number of values in {where}", seen, 8 * limits.TENSORS)
        level = [child for branch in branches for child in branch]
    raise CkptflowError(f"{where} is nested deeper than the limit of {limits.NESTING} levels.")


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes, scratch: Path) -> None:
    scratch.write_bytes(data)
    sync(scratch)
    scratch.replace(path)
