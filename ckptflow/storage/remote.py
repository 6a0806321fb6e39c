"""What buckets and the Hub share: each read is a request, for a range of one version of a file."""

import mmap
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from ckptflow.base.errors import AccessError, CkptflowError, TransientError
from ckptflow.storage.base import Destination, Kind, Stamp
from ckptflow.storage.staging import Staging

REQUESTS_AT_ONCE = 16
PIECE_BYTES = 8 << 20
CHUNK_BYTES = 256 << 10
_HEADER_BYTES = 64 << 10
_PIECES_AHEAD = 2
_RETRY_PAUSES = (0.2, 1, 4)  # seconds before each further try
interrupted = threading.Event()  # by a signal, so that no thread goes on waiting to retry
request_pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, "ckptflow-request")

Listing = dict[str, Stamp | None]  # what a folder holds, by name; None for a folder


class BrokenReplyError(TransientError):
    """A reply failed in a way that the HTTP client does not retry by itself."""

    wait_seconds = 0.0  # that the server asked for


def allocate_buffer(size: int) -> mmap.mmap:
    """Return an anonymous mmap: it takes memory only where written, and returns it when freed.

    malloc would keep what each of many threads has freed: 200 MB more at the peak.
    """
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def group_by_folder(top: str, files: Iterable[tuple[str, Stamp | None]]) -> dict[str, Listing]:
    """Turn a flat list of files into ``{folder: {name: stamp}}``, with None for a subfolder.

    The paths in ``files`` are relative to the folder ``top``. A path that ends in a slash is a
    folder: it is entered in its parent's listing, but gets no listing of its own.
    """
    listings: dict[str, Listing] = {top: {}}
    for path, stamp in files:
        *folders, name = path.split("/")
        # Keys such as "a//b" or "a/../b" are legal in a bucket, but no path can name them.
        if {"", ".", ".."}.intersection(folders) or name in (".", ".."):
            continue
        parent = top
        for folder in folders:
            listings.setdefault(parent, {})[folder] = None
            parent += f"/{folder}"
        if name:
            listings.setdefault(parent, {}).setdefault(name, stamp)
    return listings


def is_range(content_range: str | None, start: int) -> bool:
    return (content_range or "").startswith(f"bytes {start}-")


def require_range(path: str, content_range: str | None, start: int) -> None:
    """Raise unless a reply's Content-Range header shows the range that was requested."""
    if not is_range(content_range, start):
        raise AccessError(f"The server of {path} does not answer ranges. Download it first.")


def file_changed_error(path: str) -> CkptflowError:
    return CkptflowError(
        f"{path} changed while it was being read. Wait until nothing writes to it, then run again."
    )


class RemoteStorage(ABC):
    @abstractmethod
    def listing(self, folder: str) -> Listing:
        """Return the folder's entries, or none if there is no such folder."""

    @abstractmethod
    def kind(self, path: str) -> Kind: ...

    @abstractmethod
    def forget(self) -> None: ...

    @abstractmethod
    def fetch_once(self, path: str, version: str, start: int, stop: int) -> Iterator[bytes]:
        """Request a byte range once, and yield the body of the reply in chunks."""

    @abstractmethod
    def put(self, path: str, pieces: Iterable[bytes]) -> None: ...

    @abstractmethod
    def destination(self, path: str) -> Destination: ...

    def staging(self, folder: str) -> Staging:
        raise NotImplementedError

    def unfinished_under(self, folder: str) -> list[str]:
        return []

    def fetch(self, path: str, version: str, start: int, stop: int) -> memoryview:
        """Return a byte range, which must lie within the file. Broken replies are retried."""
        if start == stop:
            return memoryview(b"")
        pauses = iter(_RETRY_PAUSES)
        while True:
            try:
                buffer, received = allocate_buffer(stop - start), 0
                for chunk in self.fetch_once(path, version, start, stop):
                    received += len(chunk)
                    if received > len(buffer):
                        break
                    buffer.write(chunk)
                if received != len(buffer):
                    raise BrokenReplyError(f"The replies for {path} are cut short. Run again.")
                return memoryview(buffer)
            except BrokenReplyError as error:
                pause = next(pauses, None)
                if pause is None or interrupted.wait(max(pause, error.wait_seconds)):
                    raise

    def stamp(self, path: str) -> Stamp:
        folder, _, name = path.rpartition("/")
        if (stamp := self.listing(folder).get(name)) is None:
            raise file_changed_error(path)
        return stamp

    def names(self, folder: str) -> list[str]:
        return list(self.listing(folder))

    def walk(self, folder: str) -> Iterator[str]:
        """Yield the relative path of every file under the folder, at any depth."""
        for name, stamp in self.listing(folder).items():
            if stamp:  # a subfolder has None
                yield name
            else:
                yield from (f"{name}/{inner}" for inner in self.walk(f"{folder}/{name}"))

    def resolve(self, path: str) -> str:
        return path

    def open(self, path: str, writing: bool = False) -> "RemoteFile":
        assert not writing, "a remote file is written in parts"
        return RemoteFile(self, path, self.stamp(path))


@lru_cache(maxsize=256)
def _fetch_header_piece(
    storage: RemoteStorage, path: str, version: str, start: int, stop: int
) -> memoryview:
    """Fetch a small range and cache it: a file is opened several times to identify and parse it."""
    return storage.fetch(path, version, start, stop)


class RemoteFile:
    """A remote file, for reads that were not prefetched.

    Scattered reads fetch small pieces. Sequential reads fetch ever larger ones, and read ahead.
    """

    def __init__(self, storage: RemoteStorage, path: str, stamp: Stamp) -> None:
        self._storage, self._path, self._stamp = storage, path, stamp
        self._start, self._data = 0, memoryview(b"")
        self._pending: deque[Future[memoryview]] = deque()

    def read_into(self, memory: memoryview, offset: int) -> int:
        """Copy bytes at ``offset`` into ``memory``, and return how many: at most one piece."""
        if offset >= self._stamp.size:
            return 0
        buffered_end = self._start + len(self._data)
        if (
            self._data and buffered_end <= offset < buffered_end + _HEADER_BYTES
        ):  # a sequential read
            self._advance(buffered_end, len(memory))
        elif not self._start <= offset < buffered_end:
            self._jump(offset)
        data = self._data[offset - self._start :][: len(memory)]
        memory[: len(data)] = data
        return len(data)

    def _fetch_arguments(self, start: int, length: int) -> tuple[str, str, int, int]:
        """Return the path, version, start and stop of a range, cut at the end of the file."""
        return self._path, self._stamp.version, start, min(start + length, self._stamp.size)

    def _jump(self, offset: int) -> None:
        """Cancel any read-ahead, and fetch the small piece that contains the offset."""
        self.close()
        start = offset - offset % _HEADER_BYTES
        self._data = _fetch_header_piece(
            self._storage, *self._fetch_arguments(start, _HEADER_BYTES)
        )
        self._start = start

    def _advance(self, start: int, wanted: int) -> None:
        """Buffer the next piece of a sequential read, which begins at ``start``.

        A piece is four times as long as the last, or ``wanted`` bytes if that is more, up to
        ``PIECE_BYTES``. Once pieces have that size, the following ones are requested ahead.
        """
        length = min(max(4 * len(self._data), wanted), PIECE_BYTES)
        if not self._pending:
            self._request(start, length)
        if len(self._data) == PIECE_BYTES:
            stop = min(start + (1 + _PIECES_AHEAD) * PIECE_BYTES, self._stamp.size)
            for later in range(start + len(self._pending) * PIECE_BYTES, stop, PIECE_BYTES):
                self._request(later, PIECE_BYTES)
        self._start, self._data = start, self._pending.popleft().result()

    def _request(self, start: int, length: int) -> None:
        self._pending.append(
            request_pool.submit(self._storage.fetch, *self._fetch_arguments(start, length))
        )

    def write_at(self, data: bytes | memoryview, offset: int) -> None:
        raise AssertionError("a remote file is written in parts")

    def sync(self) -> None:
        pass

    def close(self) -> None:
        while self._pending:
            self._pending.pop().cancel()
