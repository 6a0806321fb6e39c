"""One writer at a time on a file system: by flock, or where that is missing, by a lease."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptflow.storage import lease
from ckptflow.storage.lease import Claim, Lease, another_writer

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


def lock_if_possible(descriptor: int, how: int = fcntl.LOCK_EX) -> bool:
    """False on a file system with no flock, such as Lustre under ``noflock``."""
    try:
        fcntl.flock(descriptor, how)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


@contextmanager
def held(folder: Path, output: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if the lock was lost. The folder goes once it is empty."""
    lock = folder / "lock"
    descriptor = _locked(lock, output)
    try:
        if descriptor is None:
            with Lease(_NumberedFiles(folder), str(output)) as claim:
                yield claim.renew
        else:
            yield lambda: None  # a flock lasts as long as the process, however that ends
    finally:
        lock.unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
        if descriptor is not None:
            os.close(descriptor)


def is_held(folder: Path) -> bool:
    with suppress(FileNotFoundError):
        leases = [path.stat().st_mtime for path in folder.glob("lease-*")]
        if time.time() - max(leases, default=0) < lease.SECONDS_TO_EXPIRE:
            return True
        with (folder / "lock").open() as lock:
            try:
                lock_if_possible(lock.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def _locked(lock: Path, output: Path) -> int | None:
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # the last holder was just clearing up
            continue
        try:
            possible = lock_if_possible(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise another_writer(output) from None
        with suppress(FileNotFoundError):
            if possible and os.path.samestat(os.fstat(descriptor), lock.stat()):
                return descriptor
        os.close(descriptor)
        if not possible:
            return None


class _NumberedFiles:
    """The claim is the highest of lease-0, lease-1 and so on. Only one run can create each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _numbers(self) -> list[int]:
        endings = (path.name.removeprefix("lease-") for path in self._folder.glob("lease-*"))
        return sorted(int(ending) for ending in endings if ending.isdecimal())

    def read(self) -> Claim | None:
        return Claim(str(numbers[-1])) if (numbers := self._numbers()) else None

    def swap(self, old: str | None) -> str | None:
        if self.read() != (Claim(old) if old else None):
            return None
        new = str(int(old) + 1 if old else 0)
        self._folder.mkdir(exist_ok=True)
        try:
            (self._folder / f"lease-{new}").touch(exist_ok=False)
        except FileExistsError:
            return None
        if self.read() != Claim(new):  # the winner had already gone on from that number
            self.clear(new)
            return None
        for earlier in self._numbers()[:-1]:
            self.clear(str(earlier))
        return new

    def clear(self, version: str) -> None:
        (self._folder / f"lease-{version}").unlink(missing_ok=True)
