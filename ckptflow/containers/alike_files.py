"""Saves parsing each of hundreds of rank files, where they have the same pickle byte for byte."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptflow import containers
from ckptflow.containers import torch_file
from ckptflow.containers.base import damage_reported
from ckptflow.containers.zip_reading import Archive
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Extent, Remote, Stored


class _Parsed(NamedTuple):
    pickle: bytes
    value: Any
    tensors: list[Stored]  # all that are in ``value``
    members: dict[str, Extent]  # the storages that the pickle names


class AlikeFiles:
    """Reads files as ``containers.read_tree`` does, remembering the last pickle that it parsed."""

    def __init__(self) -> None:
        self._last: _Parsed | None = None

    def read_tree(self, path: Place) -> Any:
        if containers.container_of(path) != "torch":
            return containers.read_tree(path)
        with damage_reported(path, "torch file"), path.open() as file:
            if file.read(2) != b"PK":
                return torch_file.read(path)
            archive = torch_file.open_zip(file, path, 0, path.size())
            pickle = archive.read("data.pkl")
            last = self._last
            if last and last.pickle == pickle and (value := _with_storages_of(archive, path, last)):
                return value
            self._last = _parse(pickle, archive, path)
            return self._last.value


def _parse(pickle: bytes, archive: Archive, path: Place) -> _Parsed:
    tensors: list[Stored] = []
    members: dict[str, Extent] = {}

    def locate(name: str) -> tuple[Extent, Remote | None]:
        members[name], remote = archive.locate(name)
        return members[name], remote

    value = torch_file.read_pickle(pickle, path, locate, tensors.append)
    return _Parsed(pickle, value, tensors, members)


def _with_storages_of(archive: Archive, path: Place, parsed: _Parsed) -> Any:
    """Return a copy of the parsed value whose tensors lie in this zip, or None if in doubt."""
    located = {old: archive.locate(name) for name, old in parsed.members.items()}
    if len(located) != len(parsed.members):
        return None
    moved: dict[int, Any] = {}  # by the identity of the tensor that it replaces
    for tensor in parsed.tensors:
        if (old := tensor.checksummed) is None:  # with no CRC, nothing says which storage it views
            return None
        new, remote = located[old]
        if new.length != old.length or not new.crc:
            return None
        offset = tensor.offset - old.offset + new.offset
        moved[id(tensor)] = replace(
            tensor, path=str(path), offset=offset, checksummed=new, remote=remote
        )
    with suppress(RecursionError):  # the pickle's own parser takes any depth
        return copy.deepcopy(parsed.value, moved)
    return None
