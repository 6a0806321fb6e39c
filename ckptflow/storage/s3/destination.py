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
    return Stamp(size, 0, 0, etag.strip('"'))


class _LeaseObject:
    """Stores a lease as one object, whose ETag is the version."""

    def __init__(self, path: str) -> None:
        self._path = path

    def read(self) -> LeaseRecord | None:
        with suppress(PreconditionError):
            reply = call("head_object", self._path)
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            age = (now - reply["LastModified"]).total_seconds() - 1
            return LeaseRecord(reply["ETag"], age)
        return None

    def compare_and_swap(self, old: str | None) -> str | None:
        token = secrets.token_hex(16)
        condition = {"IfMatch": old} if old else {"IfNoneMatch": "*"}
        body = {"Body": token.encode(), "Metadata": {_ORIGIN_KEY: token}}
        with suppress(PreconditionError):
            return str(call("put_object", self._path, **body, **condition)["ETag"])
        with suppress(PreconditionError):  # it may have worked, lost its reply, and been repeated
            reply = call("head_object", self._path)
            if _read_origin(reply) == token:
                return str(reply["ETag"])
        return None

    def clear(self, version: str) -> None:
        if self.compare_and_swap(version):  # fewer stores have a conditional delete
            call("delete_object", self._path)


def _read_origin(reply: dict[str, dict[str, str]]) -> str | None:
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
        return _JOURNAL in self._storage.listing(self._work)

    def unfinished_bytes(self) -> int | None:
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
            except CkptflowError as error:
                if self._staged and is_final(error):
                    with suppress(CkptflowError):
                        self._clear_work_folder()
                raise
            self._clear_work_folder()

    def _clear_work_folder(self, keep: str = "") -> None:
        """Delete all but the lease and the staging folder ``keep``. Only ckptflow writes there."""
        self._lease.renew()
        self._storage.forget()
        if self.is_half_published():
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
        """Return the staging folder, and begin an upload for each blank file.

        A file that an earlier run began or completed is left as it is.
        """
        prefix = f"{self._work}/staging-{name}-"
        upload_paths = [upload.path for upload in uploads.list_unfinished(self._work)]
        paths = upload_paths + [
            f"{self._work}/{entry}" for entry in self._storage.names(self._work)
        ]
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
        self._abort_copies(journal)  # a request whose reply was lost has begun an upload twice
        self._delete([f"{self._work}/{_JOURNAL}"])
        return self._stamps(self.path, journal.new.keys() & self._storage.walk(self.path))

    def _abort_copies(self, journal: _Journal) -> None:
        for upload in uploads.list_unfinished(self.path):
            name = upload.path.removeprefix(f"{self.path}/")
            if name in journal.new and upload.id not in journal.others_uploads:
                upload.abort()

    def _is_copied(self, name: str, journal: _Journal) -> bool:
        with suppress(PreconditionError):
            reply = call("head_object", f"{self.path}/{name}")
            has_full_size: bool = reply["ContentLength"] == journal.new[name].size
            return has_full_size and _read_origin(reply) == journal.staging
        return False

    def _copy_into_place(self, journal: _Journal, name: str) -> None:
        staged, path = f"{self._work}/{journal.staging}/{name}", f"{self.path}/{name}"
        stamp, metadata = journal.new[name], {_ORIGIN_KEY: journal.staging}
        with suppress(PreconditionError):  # a request that is repeated can meet its own result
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
    """Group the names: first all that are not markers, then one group for each marker."""

    def rank(name: str) -> int:
        file_name = name.rpartition("/")[2]
        return markers.index(file_name) if file_name in markers else -1

    return [list(group) for _, group in itertools.groupby(sorted(names, key=rank), rank)]
