"""What a storage must do: list, stat and read ranges; and stage, write and publish."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from msgspec import Struct

Kind = Literal["file", "folder", "a link to nothing", "not a plain file", "missing"]


class Stamp(Struct, frozen=True):
    """A file's identity. The change time catches edits that restore the modification time."""

    size: int
    mtime_ns: int
    ctime_ns: int


class File(Protocol):
    def read_into(self, memory: memoryview, offset: int) -> int:
        """How many bytes came; 0 at the end."""

    def write_at(self, data: bytes | memoryview, offset: int) -> None: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Destination(Protocol):
    """An output folder, which is always either absent or whole."""

    def require_usable(self) -> None: ...

    def free_bytes(self) -> int: ...

    def locked(self) -> AbstractContextManager[None]:
        """One writer at a time. The methods below need it."""

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """A folder to write these files in: an unfinished one of that name, or a new one.

        The ``blank`` files are there at their full size.
        """

    def publish(self, staging: str) -> None: ...

    def replace_file(self, name: str, data: bytes) -> None: ...


class Storage(Protocol):
    def kind(self, path: str) -> Kind: ...

    def stamp(self, path: str) -> Stamp: ...

    def names(self, folder: str) -> list[str]: ...

    def walk(self, folder: str) -> Iterator[str]:
        """Every file and link at any depth, by its path from the folder."""

    def resolve(self, path: str) -> str:
        """The one name of what a path leads to."""

    def open(self, path: str, writing: bool = False) -> File: ...

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        """Write a whole file, durably."""

    def destination(self, path: str) -> Destination: ...
