"""An output in a bucket: staged and verified under a hidden prefix, then copied into place."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial

import msgspec
from msgspec import Struct

from ckptflow.base.errors import CkptflowError, is_final
from ckptflow.base.threads import map_on_threads
from ckptflow.storage import lease
from ckptflow.storage.base import Stamp
from ckptflow.storage.lease import Lease, LeaseRecord
from ckptflow.storage.remote import REQUESTS_AT_ONCE, RemoteStorage
from ckptflow.storage.s3 import uploads
from ckptflow.storage.s3.client import PreconditionError, call

WORK_FOLDER = ".ckptflow"
FRAGMENTS_SUFFIX = ".fragments"  # after the name of a staging folder
_LEASE, _JOURNAL = "lease", "publishing.json"
_ORIGIN_KEY = "ckptflow"  # in an object's metadata; tells our own writes from other runs'


def object_stamp(size: int, etag: str) -> Stamp:
    """Return an object's identity: its size and ETag, with no modification or change time."""
    return Stamp(size, 0, 0, etag.strip('"'))


class _LeaseObject:
    """Stores a lease as one object, whose ETag is the version."""

    def __init__(self, path: str) -> None:
        self._path = path

    def read(self) -> LeaseRecord | None:
        """Return the lease's ETag and its age by the server's clock, or None if it is absent."""
        with suppress(PreconditionError):
            reply = call("head_object", self._path)
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            # Both times are in whole seconds, so subtract one to never overstate the age.
            age = (now - reply["LastModified"]).total_seconds() - 1
            return LeaseRecord(reply["ETag"], age)
        return None

    def compare_and_swap(self, old: str | None) -> str | None:
        """Rewrite the lease if its ETag is ``old``, and return the new ETag; else return None.

        ``old=None`` expects that there is no lease object.
        """
        token = secrets.token_hex(16)
        condition = {"IfMatch": old} if old else {"IfNoneMatch": "*"}
        body = {"Body": token.encode(), "Metadata": {_ORIGIN_KEY: token}}
        with suppress(PreconditionError):
            return str(call("put_object", self._path, **body, **condition)["ETag"])
        # Our write may have succeeded but lost its reply, so that boto3's retry was refused.
        with suppress(PreconditionError):
            reply = call("head_object", self._path)
            if _read_origin(reply) == token:
                return str(reply["ETag"])
        return None

    def clear(self, version: str) -> None:
        """Delete the lease object if it is still at this version."""
        # Check by a conditional write, which more stores support than a conditional delete.
        if self.compare_and_swap(version):
            call("delete_object", self._path)


def _read_origin(reply: dict[str, dict[str, str]]) -> str | None:
    """Return the tag in an object's metadata that says which run wrote it, if any."""
    return {key.lower(): value for key, value in reply["Metadata"].items()}.get(_ORIGIN_KEY)


class _Journal(Struct):
    """All that another run needs to finish publishing."""

    staging: str  # the name of the staging folder
    new: dict[str, Stamp]
    old: dict[str, Stamp]
    markers: list[str]
    others_uploads: list[str]  # ids of uploads that were open before, and must not be aborted


class BucketDestination:
    def __init__(self, storage: RemoteStorage, path: str) -> None:
        self._storage, self.path, self._work = storage, path, f"{path}/{WORK_FOLDER}"
        self._lease_store = _LeaseObject(f"{self._work}/{_LEASE}")
        self._lease = Lease(self._lease_store, path)
        self._staged = False

    def require_usable(self) -> None:
        self._storage.forget()
        self._storage.listing(self.path)  # raises if the bucket or the credentials are wrong
        if self._storage.kind(self.path) == "file":
            raise CkptflowError(f"{self.path} is an object. Set output.path to a prefix.")

    def free_bytes(self) -> None:
        return None

    def is_half_published(self) -> bool:
        """Return whether publishing began and did not end, which leaves its journal behind."""
        return _JOURNAL in self._storage.listing(self._work)

    def unfinished_bytes(self) -> int | None:
        """Return the size of staged objects and uploaded parts; None while a run has the lock."""
        record = self._lease_store.read()
        if record and record.age < lease.SECONDS_TO_EXPIRE:
            return None
        objects = self._stamps(self._work, self._storage.walk(self._work)).values()
        sent = (upload.nbytes() for upload in uploads.list_unfinished(self._work))
        return sum(stamp.size for stamp in objects) + sum(sent)

    def discard(self) -> None:
        with self.locked():  # leaving the lock clears the work folder
            pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the output with a lease, and finish any publishing that a killed run began.

        The work folder is cleared on success, and after an error that a new run would only repeat.
        """
        with self._lease:
            if self._lease_store.compare_and_swap(None):  # must fail, since our lease exists
                call("delete_object", f"{self._work}/{_LEASE}")
                raise CkptflowError(
                    f"The store of {self.path} ignores conditions on writes, so it cannot keep two "
                    "runs apart. Convert to a disk, and upload the result."
                )
            self._storage.forget()
            if self.is_half_published():
                self._finish_publishing(self._read_journal())
            try:
                yield
            except (CkptflowError, OSError) as error:
                if self._staged and is_final(error):
                    with suppress(CkptflowError):
                        self._clear_work_folder()
                raise
            self._clear_work_folder()

    def _clear_work_folder(self, keep: str = "") -> None:
        """Delete all but the lease and the staging folder ``keep``. Only ckptflow writes there."""
        self._lease.renew()
        self._storage.forget()
        if self.is_half_published():  # the next run needs the journal and the staged files
            return
        kept = (f"{keep}/", f"{keep}{FRAGMENTS_SUFFIX}/", f"{self._work}/{_LEASE}")
        stale = [
            upload
            for upload in uploads.list_unfinished(self._work)
            if not upload.path.startswith(kept)
        ]
        map_on_threads(uploads.Upload.abort, stale, REQUESTS_AT_ONCE)
        paths = (f"{self._work}/{name}" for name in self._storage.walk(self._work))
        self._delete([path for path in paths if not path.startswith(kept)])

    def _delete(self, paths: list[str]) -> None:
        map_on_threads(partial(call, "delete_object"), paths, REQUESTS_AT_ONCE)
        self._storage.forget()

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """Return a staging folder for the output, reusing an unfinished one of that ``name``.

        A multipart upload is begun for each file in ``blank``, unless an earlier run began or
        completed it. A bucket needs no space reserved, so ``sizes`` is unused.
        """
        prefix = f"{self._work}/staging-{name}-"
        upload_paths = [upload.path for upload in uploads.list_unfinished(self._work)]
        paths = upload_paths + [
            f"{self._work}/{entry}" for entry in self._storage.names(self._work)
        ]
        # The prefix is followed by a random id of 8 hexadecimal digits.
        earlier_ids = (path.removeprefix(prefix)[:8] for path in paths if path.startswith(prefix))
        folder = prefix + next(earlier_ids, secrets.token_hex(4))
        self._clear_work_folder(keep=folder)
        self._staged = True
        begun = set(upload_paths)
        begun.update(f"{folder}/{file}" for file in self._storage.walk(folder))
        blank_paths = [f"{folder}/{file}" for file in blank]
        missing = [path for path in blank_paths if path not in begun]
        map_on_threads(uploads.begin, missing, REQUESTS_AT_ONCE)
        return folder

    def publish(self, staging: str, old: list[str], markers: Sequence[str]) -> dict[str, Stamp]:
        """Replace the ``old`` files with the staged ones, and return the new files' stamps.

        A journal is written first, so that another run can finish the work. ``markers`` are the
        files that make the output loadable: they are deleted first and written last.
        """
        journal = _Journal(
            staging=staging.rpartition("/")[2],
            old=self._stamps(self.path, old),
            new=self._stamps(staging, self._storage.walk(staging)),
            markers=list(markers),
            others_uploads=[upload.id for upload in uploads.list_unfinished(self.path)],
        )
        self._lease.renew()
        self._storage.put(f"{self._work}/{_JOURNAL}", [msgspec.json.encode(journal)])
        return self._finish_publishing(journal)

    def _stamps(self, folder: str, names: Iterable[str]) -> dict[str, Stamp]:
        return {name: self._storage.stamp(f"{folder}/{name}") for name in names}

    def _read_journal(self) -> _Journal:
        path = f"{self._work}/{_JOURNAL}"
        stamp = self._storage.stamp(path)
        data = self._storage.fetch(path, stamp.version, 0, stamp.size)
        try:
            return msgspec.json.decode(data, type=_Journal)
        except msgspec.DecodeError:
            raise CkptflowError(f"{path} is damaged. Delete {self.path}, and run again.") from None

    def _finish_publishing(self, journal: _Journal) -> dict[str, Stamp]:
        """Delete the old files, copy the staged ones into place, and return their stamps.

        This may be interrupted anywhere and called again.
        """
        self._abort_copies(journal)
        present = self._stamps(self.path, self._storage.walk(self.path))
        copied = {name for name in journal.new.keys() & present if self._is_copied(name, journal)}
        to_delete = [
            name
            for name, stamp in journal.old.items()
            if present.get(name) == stamp and name not in copied
        ]
        for names in reversed(_group_markers_last(to_delete, journal.markers)):
            self._lease.renew()
            self._delete([f"{self.path}/{name}" for name in names])
        for names in _group_markers_last(journal.new.keys() - copied, journal.markers):
            self._lease.renew()
            try:
                map_on_threads(partial(self._copy_into_place, journal), names, REQUESTS_AT_ONCE)
            except CkptflowError:
                with suppress(CkptflowError):
                    self._abort_copies(journal)
                raise
        # If a reply was lost, the retried request began a second upload, which is still open.
        self._abort_copies(journal)
        self._delete([f"{self._work}/{_JOURNAL}"])
        return self._stamps(self.path, journal.new.keys() & self._storage.walk(self.path))

    def _abort_copies(self, journal: _Journal) -> None:
        """Abort the open uploads to the files being published, except other writers' uploads."""
        for upload in uploads.list_unfinished(self.path):
            name = upload.path.removeprefix(f"{self.path}/")
            if name in journal.new and upload.id not in journal.others_uploads:
                upload.abort()

    def _is_copied(self, name: str, journal: _Journal) -> bool:
        """Return whether the output's object ``name`` is a whole copy from this staging folder."""
        with suppress(PreconditionError):
            reply = call("head_object", f"{self.path}/{name}")
            has_full_size: bool = reply["ContentLength"] == journal.new[name].size
            return has_full_size and _read_origin(reply) == journal.staging
        return False

    def _copy_into_place(self, journal: _Journal, name: str) -> None:
        """Copy one staged file to the output, never overwriting an object that is there."""
        staged, path = f"{self._work}/{journal.staging}/{name}", f"{self.path}/{name}"
        stamp, metadata = journal.new[name], {_ORIGIN_KEY: journal.staging}
        # A retried request is refused if its first try succeeded, so check the result instead.
        with suppress(PreconditionError):
            if stamp.size > uploads.SMALLEST_PART:
                uploads.copy(staged, stamp.version, stamp.size, path, metadata)
            else:
                data = bytes(self._storage.fetch(staged, stamp.version, 0, stamp.size))
                call("put_object", path, Body=data, Metadata=metadata, IfNoneMatch="*")
        if not self._is_copied(name, journal):
            raise CkptflowError(
                f"{path} could not be published: something else was written there, or its staged "
                "copy is gone. Remove that object and run again, or choose another output.path."
            )

    def replace_file(self, name: str, data: bytes) -> None:
        self._storage.put(f"{self.path}/{name}", [data])


def _group_markers_last(names: Iterable[str], markers: list[str]) -> list[list[str]]:
    """Split file paths into batches: first all ordinary files, then one batch for each marker.

    ``markers`` names the files that make an output loadable, in the order to write them.
    """

    def marker_index(name: str) -> int:
        file_name = name.rpartition("/")[2]
        return markers.index(file_name) if file_name in markers else -1

    ordered = sorted(names, key=marker_index)
    return [list(group) for _, group in itertools.groupby(ordered, marker_index)]
