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
        """How many bytes came; 0 at the end."""

    def write_at(self, data: bytes | memoryview, offset: int) -> None: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Destination(Protocol):
    """An output folder, which no consumer can load unless it is whole."""

    def require_usable(self) -> None: ...

    def free_bytes(self) -> int | None:
        """None if there is no limit."""

    def is_half_published(self) -> bool:
        """Whether a run was killed as it published. Taking the lock mends that."""

    def unfinished_bytes(self) -> int | None:
        """The size of what earlier runs left. None while a run holds it."""

    def discard(self) -> None:
        """Remove that. A published output is never touched."""

    def locked(self) -> AbstractContextManager[None]:
        """One writer at a time. The methods below need it."""

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """A folder to write these files in: an unfinished one of that name, or a new one.

        The ``blank`` files can then be written in any order.
        """

    def publish(self, staging: str, old: list[str], markers: Sequence[str]) -> dict[str, Stamp]:
        """Put the staged files in the place of the ``old`` ones. Returns the stamps that changed.

        Where that takes several steps, files named as ``markers`` go first and come last, in order.
        """

    def replace_file(self, name: str, data: bytes) -> None: ...


class Storage(Protocol):
    def kind(self, path: str) -> Kind: ...

    def stamp(self, path: str) -> Stamp: ...

    def forget(self) -> None:
        """A storage may answer from its last listings until this is called."""

    def names(self, folder: str) -> list[str]: ...

    def walk(self, folder: str) -> Iterator[str]:
        """Every file and link at any depth, by its path from the folder."""

    def resolve(self, path: str) -> str:
        """The one name of what a path leads to."""

    def open(self, path: str, writing: bool = False) -> File: ...

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        """Write a whole file, durably."""

    def destination(self, path: str) -> Destination: ...

    def unfinished_under(self, folder: str) -> list[str]:
        """The outputs, at any depth, that have unfinished work."""
