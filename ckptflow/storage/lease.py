"""A lock for storages that have none: a lease that expires unless its holder keeps renewing it."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

from ckptflow.base.errors import BusyError, CkptflowError, TransientError

SECONDS_TO_EXPIRE = 30.0
_RENEWALS = 10  # within SECONDS_TO_EXPIRE


class LeaseRecord(NamedTuple):
    """The stored state of a lease. Its version changes with every renewal."""

    version: str
    age: float = 0  # seconds, by the storage's own clock


class LeaseStore(Protocol):
    """Where the record of a lease is kept."""

    def read(self) -> LeaseRecord | None: ...

    def compare_and_swap(self, old: str | None) -> str | None:
        """Store and return a new version if the current one is ``old``; otherwise return None.

        ``old=None`` expects no record. Of two callers that race, one gets None.
        """

    def clear(self, version: str) -> None: ...


def busy_error(output: object) -> BusyError:
    return BusyError(
        f"Another run is writing {output}. Wait for it, or choose another output.path."
    )


class Lease:
    """A lease expires once its record stops changing, so no two hosts' clocks are compared."""

    def __init__(self, store: LeaseStore, output: str) -> None:
        self._store, self._output = store, output
        self._version: str | None = None
        self._renewal_lock, self._released = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        """Take the lease, waiting for an abandoned one to expire, and keep renewing it."""
        self._version = self._store.compare_and_swap(None)  # succeeds if nobody has the lease
        if not self._version:
            self._version = self._store.compare_and_swap(self._wait_for_expiry())
        if not self._version:
            raise busy_error(self._output)
        threading.Thread(target=self._renew_until_released, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with self._renewal_lock, suppress(CkptflowError, OSError):  # on failure, it expires anyway
            version, self._version = self._version, None
            if version:
                self._store.clear(version)

    def _wait_for_expiry(self) -> str | None:
        """Wait for another run's lease to expire, and return its version.

        Return None if its holder releases it, and raise if its holder renews it.
        """
        first = self._store.read()
        if first is None:
            return None
        deadline = time.monotonic() + SECONDS_TO_EXPIRE - first.age
        while time.monotonic() < deadline:
            time.sleep(SECONDS_TO_EXPIRE / _RENEWALS / 3)  # three polls for each renewal
            current = self._store.read()
            if current is None:
                return None
            if current.version != first.version:
                raise busy_error(self._output)
        return first.version

    def _renew_until_released(self) -> None:
        while not self._released.wait(SECONDS_TO_EXPIRE / _RENEWALS):
            with suppress(CkptflowError, OSError):  # the next renewal may succeed
                self.renew()

    def renew(self) -> None:
        """Renew the lease, or raise if another run has taken it over.

        Call this before publishing or deleting anything, since this run may have been suspended.
        """
        with self._renewal_lock:
            if self._version:
                self._version = self._store.compare_and_swap(self._version)
            if not self._version:
                raise TransientError(
                    f"This run was silent for so long that another took over {self._output}."
                )
