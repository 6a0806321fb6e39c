"""Stores a lease as one object, whose ETag is the version."""

import secrets
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from ckptflow.storage.lease import LeaseRecord
from ckptflow.storage.s3.client import PreconditionError, Reply, call, head

ORIGIN_KEY = "ckptflow"  # in an object's metadata; tells our own writes from other runs'
_SECONDS_BETWEEN_WRITES = 1.1  # R2 takes one write a second to a key


def read_origin(reply: Reply) -> str | None:
    """Return the tag in an object's metadata that says which run wrote it, if any."""
    origin: str | None = {key.lower(): value for key, value in reply["Metadata"].items()}.get(
        ORIGIN_KEY
    )
    return origin


class LeaseObject:
    def __init__(self, path: str) -> None:
        self._path, self._holder, self._written_at = path, secrets.token_hex(16), 0.0

    def read(self) -> LeaseRecord | None:
        """Return the lease's ETag and its age by the server's clock, or None if it is absent."""
        if not (reply := head(self._path)):
            return None
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
        # Both times are in whole seconds, so subtract one to never overstate the age.
        return LeaseRecord(reply["ETag"], (now - reply["LastModified"]).total_seconds() - 1)

    def compare_and_swap(self, old: str | None) -> str | None:
        """Rewrite the lease if its ETag is ``old``, and return the new ETag; else return None.

        ``old=None`` expects that there is no lease object.
        """
        if old and 0 <= time.time() - self._written_at < _SECONDS_BETWEEN_WRITES:
            return self._read_own_version()  # it is as fresh as a write would make it
        started_at = time.time()
        with suppress(PreconditionError):
            version = self._write({"IfMatch": old} if old else {"IfNoneMatch": "*"})
            self._written_at = min(time.time(), started_at + _SECONDS_BETWEEN_WRITES)
            return version
        # An earlier write of ours may have succeeded, and lost its reply.
        return self._read_own_version()

    def _write(self, condition: dict[str, str]) -> str:
        body, metadata = secrets.token_hex(16).encode(), {ORIGIN_KEY: self._holder}
        return str(
            call("put_object", self._path, Body=body, Metadata=metadata, **condition)["ETag"]
        )

    def _read_own_version(self) -> str | None:
        reply = head(self._path)
        return reply["ETag"] if reply and read_origin(reply) == self._holder else None

    def is_guarded(self) -> bool:
        """Return whether the store refuses to create the lease again, once this run has it."""
        with suppress(PreconditionError):
            self._write({"IfNoneMatch": "*"})
            return False
        return True

    def clear(self, version: str) -> None:
        """Delete the lease object if it is still this run's."""
        # Check by a conditional write, which more stores support than a conditional delete.
        if self.compare_and_swap(version):
            call("delete_object", self._path)
            self._written_at = 0.0
