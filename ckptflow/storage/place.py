"""A path in any storage, with the part of ``pathlib``'s interface that every storage can have."""

import fnmatch
import io
import os
import re
from pathlib import Path, PurePosixPath
from typing import Self

from ckptflow.base.errors import CkptflowError
from ckptflow.storage.base import File, Stamp, Storage
from ckptflow.storage.hub import HubFiles
from ckptflow.storage.local import LocalDisk
from ckptflow.storage.remote import RemoteStorage
from ckptflow.storage.s3 import Buckets

STORAGES: dict[str, Storage] = {"s3": Buckets(), "hf": HubFiles()}  # by scheme
_LOCAL = LocalDisk()
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<keys>[^/:]*:.*@)?")


def storage_of(path: str) -> Storage:
    return STORAGES.get(path.partition("://")[0], _LOCAL) if "://" in path else _LOCAL


def remote_storage(path: str) -> RemoteStorage:
    storage = storage_of(path)
    assert isinstance(storage, RemoteStorage)
    return storage


class Place(PurePosixPath):
    def __str__(self) -> str:
        text = super().__str__()
        scheme, is_url, rest = text.partition(":/")  # pathlib keeps only one of the slashes
        return f"{scheme}://{rest}" if is_url and scheme in STORAGES else text

    @property
    def storage(self) -> Storage:
        return storage_of(str(self))

    @property
    def is_local(self) -> bool:
        return self.storage is _LOCAL

    @property
    def is_remote(self) -> bool:
        return isinstance(self.storage, RemoteStorage)

    @property
    def parent(self) -> Self:
        """Above a bucket there would be other people's."""
        return self if len(self.parts) == 2 and not self.is_local else super().parent

    @property
    def parents(self) -> tuple[Self, ...]:
        return tuple(super().parents)[: None if self.is_local else -2]

    def kind(self) -> str:
        return self.storage.kind(str(self))

    def exists(self) -> bool:
        """A link to nothing counts, so that it is named as such when it is read."""
        return self.kind() not in ("missing", "forbidden")

    def is_file(self) -> bool:
        return self.kind() == "file"

    def is_dir(self) -> bool:
        return self.kind() == "folder"

    def stamp(self) -> Stamp:
        return self.storage.stamp(str(self))

    def size(self) -> int:
        return self.stamp().size

    def resolve(self) -> Self:
        return type(self)(self.storage.resolve(str(self)))

    def iterdir(self) -> list[Self]:
        return [self / name for name in sorted(self.storage.names(str(self)))]

    def glob(self, pattern: str) -> list[Self]:
        first, nested, rest = pattern.partition("/")
        names = fnmatch.filter(self.storage.names(str(self)), first) if self.is_dir() else []
        matches = [self / name for name in sorted(names)]
        return [inner for each in matches for inner in each.glob(rest)] if nested else matches

    def listing(self) -> list[str]:
        return sorted(self.storage.walk(str(self)))

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Sequential(self.storage.open(str(self)), self.size()))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read(self.size())


class _Sequential(io.RawIOBase):
    """A file that is read by ranges, for parsers that want to seek and read."""

    def __init__(self, file: File, size: int) -> None:
        self._file, self._size, self._at = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, memory: memoryview) -> int:  # type: ignore[override]
        done = self._file.read_into(memory, self._at)
        self._at += done
        return done

    def close(self) -> None:
        if not self.closed:
            self._file.close()
        super().close()


def user_place(text: str) -> Place:
    """``Path.expanduser`` would raise on a name such as ``~draft``, even written ``./~draft``."""
    if (url := _URL.match(text)) and url["keys"]:
        raise CkptflowError("A path may not hold credentials. Set them as for the AWS tools.")
    if url and url["scheme"] not in STORAGES:
        raise CkptflowError(
            f"{url['scheme']}:// is not supported. For a store that speaks S3, write "
            "s3://BUCKET/PREFIX and set AWS_ENDPOINT_URL."
        )
    return require_utf8(Place(os.path.expanduser(text)))  # noqa: PTH111


def require_utf8(path: Place) -> Place:
    """A manifest and the history hold text."""
    if re.search("[\ud800-\udfff]", str(path)):
        shown = os.fsencode(str(path)).decode(errors="backslashreplace")
        raise CkptflowError(f"The name of {shown} is not UTF-8. Rename it.")
    return path


def existing_place(text: str, key: str) -> Place:
    path = user_place(text)
    path.storage.forget()
    if path.kind() == "forbidden":
        path.iterdir()  # which says why
    if not text or path.kind() in ("missing", "a link to nothing"):
        raise CkptflowError(f"{path.parent.resolve() / path.name} does not exist. Check {key}.")
    if not path.is_local:
        return path
    # A file's own link stays: in a Hub cache, its name and its neighbours are on the link's side.
    return require_utf8(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def short_path(path: str | os.PathLike[str]) -> str:
    place, here = Place(path), Path.cwd()
    return str(place.relative_to(here) if place.is_relative_to(here) else place)
