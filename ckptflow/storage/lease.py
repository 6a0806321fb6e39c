"""A lock for storages that have none: a claim that its holder renews, and that others outwait."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

from ckptflow.base.errors import BusyError, CkptflowError, TransientError

SECONDS_TO_EXPIRE = 30.0
_RENEWALS = 10  # in that time


class Claim(NamedTuple):
    version: str
    age: float = 0  # seconds, by the storage's own clock


class Slot(Protocol):
    def read(self) -> Claim | None: ...

    def swap(self, old: str | None) -> str | None:
        """The new version, if the slot still held the old one. Of two that race, one gets None."""

    def clear(self, version: str) -> None: ...


def another_writer(output: object) -> BusyError:
    return BusyError(
        f"Another run is writing {output}. Wait for it, or choose another output.path."
    )


class Lease:
    """No two hosts' clocks are compared: a claim is dead once it has not changed for a while."""

    def __init__(self, slot: Slot, output: str) -> None:
        self._slot, self._output = slot, output
        self._version: str | None = None
        self._renewing, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        self._version = self._slot.swap(None) or self._slot.swap(self._outwait())
        if not self._version:
            raise another_writer(self._output)
        threading.Thread(target=self._keep, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with self._renewing, suppress(CkptflowError, OSError):  # then it expires
            version, self._version = self._version, None
            if version:
                self._slot.clear(version)

    def _outwait(self) -> str | None:
        """The version of a dead claim; None if its holder gave it up."""
        first = claim = self._slot.read()
        deadline = time.monotonic() + SECONDS_TO_EXPIRE - (first.age if first else 0)
        while first and claim and time.monotonic() < deadline:
            time.sleep(SECONDS_TO_EXPIRE / _RENEWALS / 3)
            if (claim := self._slot.read()) and claim.version != first.version:
                raise another_writer(self._output)
        return claim.version if claim else None

    def _keep(self) -> None:
        while not self._ended.wait(SECONDS_TO_EXPIRE / _RENEWALS):
            with suppress(CkptflowError, OSError):  # the next one may get through
                self.renew()

    def renew(self) -> None:
        """Call it before anything is published or deleted: this run may have been asleep."""
        with self._renewing:
            self._version = self._version and self._slot.swap(self._version)
            if not self._version:
                raise TransientError(
                    f"This run was silent for so long that another took over {self._output}."
                )
