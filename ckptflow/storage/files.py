"""Reading, hashing and writing whole files, in any storage."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from blake3 import blake3

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, IncompleteError, join_first_few, suppress_bad_input
from ckptflow.base.runner import Tick, no_tick
from ckptflow.storage.base import File, Stamp
from ckptflow.storage.place import Place, storage_of

BLOCK_BYTES = 2 << 20  # fits a CPU's cache, yet the Python work for each block is small beside it
_MAX_OPEN_FILES = 8  # per thread, so that hundreds of ranks fit under the limit of 1,024
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def stamps(paths: Iterable[Place]) -> dict[str, Stamp]:
    """Return the size and times (or remote version) of each file, to detect later changes."""
    return {str(path): path.stamp() for path in paths}


def require_unchanged(before: dict[str, Stamp]) -> None:
    """Raise if any file is gone, or differs in size, times or version from ``before``."""
    for storage in set(map(storage_of, before)):
        storage.forget()  # drop cached listings
    for folder in sorted({Place(path).parent for path in before}):
        folder.cache_listing()
    changed = [
        path
        for path, old_stamp in before.items()
        if not Place(path).is_file() or Place(path).stamp() != old_stamp
    ]
    if changed:
        raise CkptflowError(
            f"The source changed while it was being read: {join_first_few(changed)}. "
            "Wait until nothing writes to it, then run again."
        )


def reject_placeholder(path: Place) -> bytes:
    """Raise if the file is what a failed download leaves. Otherwise return its first bytes."""
    if not path.is_file():
        raise IncompleteError(f"{path} is {path.kind()}. Download or copy it again.")
    try:
        with path.open() as file:
            head = file.read(256)
    except PermissionError:
        raise CkptflowError(f"{path} may not be read. Check its owner and mode.") from None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()  # without a UTF-8 byte order mark
    if not head:
        raise IncompleteError(f"{path} is empty. Download or copy it again.")
    if len(head) == 256 and not any(head):
        raise IncompleteError(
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


def read_text(path: Place) -> str:
    """Return a config file's text, whichever byte order mark an editor gave it."""
    reject_placeholder(path)
    limits.enforce(f"The size of {path}", path.size(), limits.CONFIG_BYTES)
    raw = path.read_bytes()
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise CkptflowError(f"{path} is not UTF-8 text ({error.reason}). Save it so.") from None


def read_json(path: Place) -> dict[str, Any]:
    """Return the JSON object in a file, within the limits on size and nesting."""
    try:
        text = read_text(path)
        value = json.loads(text)
        if _SURROGATE.search(text):  # a lone surrogate is valid JSON, but cannot be encoded
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise IncompleteError(
            f"{path} is not valid JSON ({error}). Mend it or download it again."
        ) from None
    if not isinstance(value, dict):
        raise CkptflowError(f"{path} should hold a JSON object, but holds {type(value).__name__}.")
    check_nesting(value, str(path))
    return value


def optional_json(path: Place) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if it is absent or is some other kind of file."""
    with suppress_bad_input():
        return read_json(path)
    return None


def read_yaml(path: Place, loader: Any = None) -> Any:
    """Return the value in a YAML file. ``loader`` must be a subclass of ``yaml.SafeLoader``."""
    import yaml  # imported late, because few sources have YAML files

    try:
        text = read_text(path)
        value = yaml.load(text, loader or yaml.SafeLoader)
        check_nesting(value, str(path))
        if _SURROGATE.search(text):  # encoding raises on a lone surrogate, which YAML accepts
            json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).encode()
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(
            error, yaml.MarkedYAMLError
        ):  # do not quote the line, which may hold a secret
            for mark in filter(None, (error.context_mark, error.problem_mark)):
                mark.buffer = None
        raise CkptflowError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return value


def check_nesting(value: object, where: str) -> None:
    """Bound the depth and breadth of a tree before anything walks it recursively."""
    level, value_count = [value], 0
    for _ in range(limits.NESTING):
        branches = [
            node.values() if isinstance(node, dict) else node
            for node in level
            if isinstance(node, dict | list | tuple)
        ]
        if not branches:
            return
        value_count += sum(map(len, branches))
        limits.enforce(f"The number of values in {where}", value_count, 8 * limits.TENSORS)
        level = [child for branch in branches for child in branch]
    raise CkptflowError(f"{where} is nested deeper than the limit of {limits.NESTING} levels.")


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def pieces_of(path: Place) -> Iterator[bytes]:
    """Yield the contents of a file, one block at a time."""
    with path.open() as file:
        while piece := file.read(BLOCK_BYTES):
            yield piece


def new_hash(algorithm: str, on_all_cores: bool = True) -> Any:
    """Return a hash object of hashlib's, or of BLAKE3, which can use several cores."""
    if algorithm == "blake3":
        return blake3(max_threads=blake3.AUTO if on_all_cores else 1)
    return hashlib.new(algorithm, usedforsecurity=False)


def hash_of(path: Place, algorithm: str = "sha256", tick: Tick = no_tick) -> str:
    digest = new_hash(algorithm)
    stream_range(digest.update, path, 0, path.size(), tick)
    return str(digest.hexdigest())


def stream_range(
    update: Callable[[memoryview], None], path: Place, start: int, stop: int, tick: Tick
) -> None:
    """Pass the bytes from ``start`` to ``stop`` of a file to a hash's ``update``, in blocks."""
    memory = memoryview(bytearray(min(BLOCK_BYTES, stop - start)))
    with path.open() as file:
        file.seek(start)
        while length := file.readinto(memory[: stop - start]):
            update(memory[:length])
            tick(length)
            start += length


def write_small(path: Place, data: bytes) -> None:
    """Write a file unless it already has this content, so that its stamp stays the same."""
    if not path.is_file() or path.read_bytes() != data:
        path.storage.put(str(path), [data])


class OpenFiles:
    """A cache of the few files that one thread opened most recently."""

    def __init__(self, writing: bool = False) -> None:
        self._writing = writing
        self._files: dict[str, File] = {}

    def __getitem__(self, path: str) -> File:
        if path not in self._files:
            if len(self._files) == _MAX_OPEN_FILES:
                oldest = next(iter(self._files))
                self._files.pop(oldest).close()
            self._files[path] = storage_of(path).open(path, self._writing)
        return self._files[path]

    def close(self) -> None:
        while self._files:
            _, file = self._files.popitem()
            file.close()
