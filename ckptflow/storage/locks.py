"""One writer at a time on a file system: by flock, or where that is missing, by a lease."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckptflow.storage import lease
from ckptflow.storage.lease import Lease, LeaseRecord, busy_error

_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


def lock_if_possible(descriptor: int, how: int = fcntl.LOCK_EX) -> bool:
    """Call flock. Return False if the file system has none, such as Lustre under ``noflock``."""
    try:
        fcntl.flock(descriptor, how)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
        return False
    return True


@contextmanager
def hold_lock(folder: Path, output: Path) -> Iterator[Callable[[], None]]:
    """Lock the work folder of an output, and yield a function that raises if the lock was lost.

    On leaving, the folder is removed if it is empty.
    """
    lock = folder / "lock"
    with ExitStack() as open_files:  # closing the file gives up its flock
        has_flock = _acquire_flock(lock, output, open_files)
        try:
            if has_flock:
                yield lambda: None  # a flock lasts as long as the process, however that ends
            else:
                with Lease(_LeaseFiles(folder), str(output)) as held_lease:
                    yield held_lease.renew
        finally:
            lock.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def is_locked(folder: Path) -> bool:
    """Return whether a run has locked this work folder, by an unexpired lease or by flock."""
    with suppress(FileNotFoundError):
        renewal_times = [path.stat().st_mtime for path in folder.glob("lease-*")]
        if time.time() - max(renewal_times, default=0) < lease.SECONDS_TO_EXPIRE:
            return True
        with (folder / "lock").open() as lock:
            try:
                lock_if_possible(lock.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def _acquire_flock(lock: Path, output: Path, open_files: ExitStack) -> bool:
    """Lock the file until ``open_files`` is closed. Return False if there is no flock here."""
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # the previous holder has just removed the folder
            continue
        open_files.callback(os.close, descriptor)
        try:
            has_flock = lock_if_possible(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy_error(output) from None
        # The previous holder deletes the file on leaving. If ours is no longer the file at this
        # path, locking it excludes nobody, so try again.
        with suppress(FileNotFoundError):
            if has_flock and os.path.samestat(os.fstat(descriptor), lock.stat()):
                return True
        open_files.close()
        if not has_flock:
            return False


class _LeaseFiles:
    """Stores a lease as the highest of lease-0, lease-1 and so on. Only one run can create each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _list_numbers(self) -> list[int]:
        suffixes = (path.name.removeprefix("lease-") for path in self._folder.glob("lease-*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def read(self) -> LeaseRecord | None:
        numbers = self._list_numbers()
        return LeaseRecord(str(numbers[-1])) if numbers else None

    def compare_and_swap(self, old: str | None) -> str | None:
        """Create the next lease file and return its number, if the highest so far is ``old``.

        ``old=None`` expects no lease file. Return None if another run got there first.
        """
        expected = LeaseRecord(old) if old else None
        if self.read() != expected:
            return None
        new = str(int(old) + 1 if old else 0)
        self._folder.mkdir(exist_ok=True)
        try:
            (self._folder / f"lease-{new}").touch(exist_ok=False)
        except FileExistsError:
            return None
        if self.read() != LeaseRecord(new):  # another run has already passed that number
            self.clear(new)
            return None
        for earlier in self._list_numbers()[:-1]:
            self.clear(str(earlier))
        return new

    def clear(self, version: str) -> None:
        (self._folder / f"lease-{version}").unlink(missing_ok=True)
