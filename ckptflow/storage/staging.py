"""How jobs fill the files of a staging folder, in any order and on any host."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ckptflow.base.runner import Tick

RECORDS = "records"


class Range(Protocol):
    """Bytes that one job writes. They are a part of an item, which may have a CRC in the file."""

    @property
    def file(self) -> str: ...
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def item(self) -> int: ...
    @property
    def after(self) -> int:
        """The number of the item's bytes that follow these."""


class Header(NamedTuple):
    """Bytes of a file that are no weights."""

    offset: int
    data: bytes
    crc_of: tuple[int, int] | None = None  # the item whose CRC they are, and its length


Headers = Mapping[str, Callable[[], Iterable[Header]]]  # by file


class Writer(Protocol):
    """One job's writes."""

    @property
    def buffer_bytes(self) -> int:
        """The most memory that it holds."""

    def write(self, file: str, data: memoryview, offset: int) -> None: ...

    def written(self, written: Range, crc: int) -> None:
        """Take note that a whole range has been written, and of its CRC."""

    def finish(self, tick: Tick) -> str:
        """Make all that was written durable, and return what ``Staging`` must know of that."""

    def close(self) -> None: ...


class Staging(Protocol):
    def plan_jobs(
        self, sizes: dict[str, int], headers: Headers, jobs: Sequence[Iterable[Range]]
    ) -> list[Any]:
        """Return what each job's writer needs to know, given the ranges that each writes."""

    def open_writer(self, job_plan: Any) -> Writer: ...

    def still_has(self, written: Iterable[tuple[Range, int]], finished: str, tick: Tick) -> bool:
        """Return whether all is there that an earlier run's job wrote: ranges with these CRCs."""

    def complete(
        self, sizes: dict[str, int], headers: Headers, finished: list[str], tick: Tick
    ) -> None:
        """Add the headers once every job has finished, which makes the files whole."""


def records_folder(staging: str) -> str:
    """Return where notes on a staging folder are kept. They go when it does."""
    work, _, name = staging.rpartition("/")
    return f"{work}/{RECORDS}/{name}"
