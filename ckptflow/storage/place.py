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
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<credentials>[^/:]*:.*@)?")


def storage_of(path: str) -> Storage:
    """Return the storage for a URL's scheme, or the local disk for any other path."""
    if "://" not in path:
        return _LOCAL
    scheme, _, _ = path.partition("://")
    return STORAGES.get(scheme, _LOCAL)


def remote_storage(path: str) -> RemoteStorage:
    storage = storage_of(path)
    assert isinstance(storage, RemoteStorage)
    return storage


class Place(PurePosixPath):
    """A local path, or an ``s3://`` or ``hf://`` URL."""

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
        """The parent folder. A bucket is its own parent: above it are other people's buckets."""
        is_bucket = len(self.parts) == 2 and not self.is_local  # the scheme and one name
        return self if is_bucket else super().parent

    @property
    def parents(self) -> tuple[Self, ...]:
        parents = tuple(super().parents)
        return parents if self.is_local else parents[:-2]  # without the scheme and "."

    def kind(self) -> str:
        return self.storage.kind(str(self))

    def cache_listing(self) -> None:
        """List a remote folder now, so that asking about its files needs no request for each."""
        self.kind()  # lists the folder as a side effect

    def exists(self) -> bool:
        """Return whether the path exists. A broken link counts, so that reading it reports it."""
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
        first_pattern, slash, rest_pattern = pattern.partition("/")
        names = (
            fnmatch.filter(self.storage.names(str(self)), first_pattern) if self.is_dir() else []
        )
        matches = [self / name for name in sorted(names)]
        if not slash:
            return matches
        return [path for folder in matches for path in folder.glob(rest_pattern)]

    def listing(self) -> list[str]:
        """Return the sorted relative paths of all files under this folder, at any depth."""
        return sorted(self.storage.walk(str(self)))

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_SeekableFile(self.storage.open(str(self)), self.size()))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read(self.size())


class _SeekableFile(io.RawIOBase):
    """Adapts a file that is read by byte ranges to parsers that want to seek and read."""

    def __init__(self, file: File, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = (0, self._position, self._size)  # of SEEK_SET, SEEK_CUR and SEEK_END
        self._position = offset + origins[whence]
        return self._position

    def readinto(self, memory: memoryview) -> int:  # type: ignore[override]
        bytes_read = self._file.read_into(memory, self._position)
        self._position += bytes_read
        return bytes_read

    def close(self) -> None:
        if not self.closed:
            self._file.close()
        super().close()


def require_valid_path(text: str) -> None:
    """Raise an error for a URL with credentials or an unknown scheme, or a name not in UTF-8."""
    url = _URL.match(text)
    if url and url["credentials"]:
        raise CkptflowError("A path may not hold credentials. Set them as for the AWS tools.")
    if url and url["scheme"] not in STORAGES:
        raise CkptflowError(
            f"{url['scheme']}:// is not supported. For a store that speaks S3, write "
            "s3://BUCKET/PREFIX and set AWS_ENDPOINT_URL."
        )
    require_utf8(Place(text))


def user_place(text: str) -> Place:
    """Parse a path or URL that the user gave, and expand a leading ``~``."""
    require_valid_path(text)
    # Path.expanduser would raise on a name such as ~draft, even when it is written ./~draft.
    return require_utf8(Place(os.path.expanduser(text)))  # noqa: PTH111


def require_utf8(path: Place) -> Place:
    """Return the path, or raise if it is not UTF-8: the manifest and the history store text."""
    # Python decodes a file name's invalid bytes as surrogates.
    if re.search("[\ud800-\udfff]", str(path)):
        shown = os.fsencode(str(path)).decode(errors="backslashreplace")
        raise CkptflowError(f"The name of {shown} is not UTF-8. Rename it.")
    return path


def existing_place(text: str, key: str) -> Place:
    """Parse and resolve the path that a config key gives, and raise if it does not exist."""
    path = user_place(text)
    path.storage.forget()  # drop cached listings
    if path.kind() == "forbidden":
        path.iterdir()  # raises the error that says why
    if not text or path.kind() in ("missing", "a link to nothing"):
        message = f"{path.parent.resolve() / path.name} does not exist. Check {key}."
        if _HUB_NAME.fullmatch(text) and not path.parent.is_dir():
            message += f" For a model on the Hub, write hf://{text}."
        raise CkptflowError(message)
    if not path.is_local:
        return path
    # A link to a file is not followed. In a Hub cache it leads to a blob that is named by its
    # hash, away from the config and the other shards.
    return require_utf8(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def short_path(path: str | os.PathLike[str]) -> str:
    """Return the path relative to the working directory if it is inside it, else unchanged."""
    place, here = Place(path), Path.cwd()
    return str(place.relative_to(here) if place.is_relative_to(here) else place)
