"""What a storage must do: list, stat and read ranges; and stage, write and publish."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from msgspec import Struct

Kind = Literal["file", "folder", "a link to nothing", "not a plain file", "forbidden", "missing"]


class Stamp(Struct, frozen=True, omit_defaults=True):
    """A file's identity. The change time catches edits that restore the modification time."""

    size: int
    mtime_ns: int
    ctime_ns: int
    version: str = ""  # in place of the times, for a remote file: its ETag or its commit


class File(Protocol):
    def read_into(self, memory: memoryview, offset: int) -> int:
        """Read at the offset, and return the number of bytes read: 0 at the end of the file."""

    def write_at(self, data: bytes | memoryview, offset: int) -> None: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Destination(Protocol):
    """An output folder, which no consumer can load until it is complete."""

    def require_usable(self) -> None:
        """Raise if no output can be written at this path."""

    def free_bytes(self) -> int | None:
        """Return the free space, or None if there is no limit."""

    def is_half_published(self) -> bool:
        """Return whether a run was killed while publishing. Taking the lock repairs that."""

    def unfinished_bytes(self) -> int | None:
        """Return the size of earlier runs' unfinished work, or None while a run has the lock."""

    def discard(self) -> None:
        """Remove the unfinished work of earlier runs. A published output is never touched."""

    def locked(self) -> AbstractContextManager[None]:
        """Lock the output against other writers. The methods below need this lock."""

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """Return a staging folder for the output, reusing an unfinished one of that ``name``.

        ``sizes`` gives each file's size by its relative path. The files named in ``blank`` are
        created now, so that their bytes can be written in any order.
        """

    def publish(self, staging: str, old: list[str], markers: Sequence[str]) -> dict[str, Stamp]:
        """Replace the ``old`` files with the staged ones, and return the stamps that changed.

        If that takes several steps, the files named in ``markers`` are deleted first and written
        last, in the order given.
        """

    def replace_file(self, name: str, data: bytes) -> None:
        """Replace one file of the published output atomically."""


class Storage(Protocol):
    def kind(self, path: str) -> Kind: ...

    def stamp(self, path: str) -> Stamp: ...

    def forget(self) -> None:
        """Drop any cached listings. Until this is called, a storage may answer from them."""

    def names(self, folder: str) -> list[str]:
        """Return the names of the files and folders directly inside the folder."""

    def walk(self, folder: str) -> Iterator[str]:
        """Yield the relative path of every file and link under the folder, at any depth."""

    def resolve(self, path: str) -> str:
        """Return the canonical form of a path, with all links followed."""

    def open(self, path: str, writing: bool = False) -> File: ...

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        """Write a whole file, durably."""

    def destination(self, path: str) -> Destination: ...

    def unfinished_under(self, folder: str) -> list[str]:
        """Return the outputs under the folder, at any depth, that have unfinished work."""
