"""Staging in files that have their full size from the start, as on a disk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from zlib_ng import zlib_ng

from ckptflow.base.runner import Tick
from ckptflow.storage.files import BLOCK_BYTES, OpenFiles
from ckptflow.storage.place import Place, remote_storage, storage_of
from ckptflow.storage.staging import Header, Headers, Range, Staging


def staging_at(folder: str) -> Staging:
    """Return the way to fill a staging folder, in whichever storage it is."""
    return remote_storage(folder).staging(folder) if Place(folder).is_remote else InPlace(folder)


class _Writer:
    buffer_bytes = 0

    def __init__(self, folder: str) -> None:
        self._folder, self._files = folder, OpenFiles(writing=True)
        self._written: set[str] = set()

    def write(self, file: str, data: memoryview, offset: int) -> None:
        self._files[f"{self._folder}/{file}"].write_at(data, offset)

    def written(self, written: Range, crc: int) -> None:
        self._written.add(written.file)

    def finish(self, tick: Tick) -> str:
        # These files have their full size from the start, so only a sync shows them complete.
        for name in self._written:
            self._files[f"{self._folder}/{name}"].sync()
            tick(0)
        return ""

    def close(self) -> None:
        self._files.close()


class InPlace:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def plan_jobs(
        self, sizes: dict[str, int], headers: Headers, jobs: Sequence[Iterable[Range]]
    ) -> list[None]:
        return [None] * len(jobs)

    def open_writer(self, job_plan: None) -> _Writer:
        return _Writer(self._folder)

    def still_has(self, written: Iterable[tuple[Range, int]], finished: str, tick: Tick) -> bool:
        memory = memoryview(bytearray(BLOCK_BYTES))
        with closing(OpenFiles()) as files:
            for each, expected in written:
                file, crc = files[f"{self._folder}/{each.file}"], 0
                position, stop = each.offset, each.offset + each.length
                while length := file.read_into(memory[: stop - position], position):
                    crc, position = zlib_ng.crc32(memory[:length], crc), position + length
                    tick(0)
                if crc != expected or position != stop:
                    return False
        return True

    def complete(
        self, sizes: dict[str, int], headers: Headers, finished: list[str], tick: Tick
    ) -> None:
        """Write each file's headers around its weights, skipping bytes that are already right."""
        for name, list_headers in headers.items():
            path = f"{self._folder}/{name}"
            with closing(storage_of(path).open(path, writing=True)) as file:
                for offset, data in join_neighbours(list_headers()):
                    existing = bytearray(len(data))
                    file.read_into(memoryview(existing), offset)
                    if existing != data:
                        file.write_at(memoryview(data), offset)
            tick(0)


def join_neighbours(headers: Iterable[Header]) -> Iterator[tuple[int, bytearray]]:
    """Yield the offset and the bytes of each run of headers with no weights between them."""
    start, joined = 0, bytearray()
    for header in headers:
        if header.offset != start + len(joined):
            if joined:
                yield start, joined
            start, joined = header.offset, bytearray()
        joined += header.data
    if joined:
        yield start, joined
