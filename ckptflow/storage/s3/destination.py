"""An output in a bucket: staged and verified under a hidden prefix, then copied into place."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
from msgspec import Struct

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, is_final
from ckptflow.base.threads import map_on_threads
from ckptflow.storage import lease
from ckptflow.storage.base import Stamp
from ckptflow.storage.lease import Lease
from ckptflow.storage.remote import PIECE_BYTES, REQUESTS_AT_ONCE, RemoteStorage
from ckptflow.storage.s3 import records, uploads
from ckptflow.storage.s3.client import PreconditionError, UnsupportedRequestError, call, head
from ckptflow.storage.s3.lease_object import ORIGIN_KEY, LeaseObject, read_origin
from ckptflow.storage.s3.parts import FRAGMENTS_SUFFIX
from ckptflow.storage.staging import RECORDS, records_folder

WORK_FOLDER = ".ckptflow"
_LEASE, _JOURNAL = "lease", "publishing.json"
_PROBE = "probe"


def object_stamp(size: int, etag: str) -> Stamp:
    """Return an object's identity: its size and ETag, with no modification or change time."""
    return Stamp(size, 0, 0, etag.strip('"'))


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
        self._lease_store = LeaseObject(f"{self._work}/{_LEASE}")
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
        sent = (upload.nbytes() for upload in records.list_open_uploads(self._storage, self._work))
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
            if not self._lease_store.is_guarded():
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
        kept = [f"{self._work}/{_LEASE}"]
        if keep:
            kept += [f"{keep}/", f"{keep}{FRAGMENTS_SUFFIX}/", f"{records_folder(keep)}/"]
        uploads.abort_all(records.list_open_uploads(self._storage, self._work, but=keep))
        if _PROBE in self._storage.names(self._work):
            uploads.abort_all(uploads.list_to([f"{self._work}/{_PROBE}-copy"]))
        paths = (f"{self._work}/{name}" for name in self._storage.walk(self._work))
        self._delete([path for path in paths if not path.startswith(tuple(kept))])

    def _delete(self, paths: list[str]) -> None:
        map_on_threads(partial(call, "delete_object"), paths, REQUESTS_AT_ONCE)
        self._storage.forget()

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """Return a staging folder for the output, reusing an unfinished one of that ``name``.

        A multipart upload is begun for each file in ``blank``, unless an earlier run began or
        completed it.
        """
        largest = max(sizes, key=lambda file: sizes[file])
        limits.enforce(f"The size of {self.path}/{largest}", sizes[largest], uploads.LARGEST_OBJECT)
        self._storage.forget()
        prefix, earlier = f"staging-{name}-", self._storage.names(f"{self._work}/{RECORDS}")
        unfinished = next((each for each in earlier if each.startswith(prefix)), None)
        folder = f"{self._work}/{unfinished or prefix + secrets.token_hex(4)}"
        self._clear_work_folder(keep=folder)
        self._staged = True
        self._probe_copying()
        files = list(blank)
        others = (file for file in sizes.keys() - files if sizes[file] >= PIECE_BYTES)
        records.begin_uploads(self._storage, folder, files, others)
        return folder

    def _probe_copying(self) -> None:
        """Try, on a tiny object, all that publishing will ask of the store and the credentials."""
        path = f"{self._work}/{_PROBE}"
        version = call("put_object", path, Body=b"probe")["ETag"].strip('"')
        try:
            with suppress(PreconditionError):  # a retried request whose first try succeeded
                uploads.copy(path, version, len(b"probe"), f"{path}-copy", {})
        except UnsupportedRequestError as error:
            raise CkptflowError(
                f"The store of {self.path} cannot copy an object in parts, which publishing needs. "
                f"Convert to a disk, and upload the result. {error}"
            ) from None

    def publish(self, staging: str, old: list[str], markers: Sequence[str]) -> dict[str, Stamp]:
        """Replace the ``old`` files with the staged ones, and return the new files' stamps.

        A journal is written first, so that another run can finish the work. ``markers`` are the
        files that make the output loadable: they are deleted first and written last.
        """
        new = self._stamps(staging, self._storage.walk(staging))
        journal = _Journal(
            staging=staging.rpartition("/")[2],
            old=self._stamps(self.path, old),
            new=new,
            markers=list(markers),
            others_uploads=[upload.id for upload in self._list_copies(new)],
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
        # A killed run may have left uploads open, as may a request that was retried.
        self._abort_copies(journal)
        self._delete([f"{self._work}/{_JOURNAL}"])
        return self._stamps(self.path, journal.new.keys() & self._storage.walk(self.path))

    def _abort_copies(self, journal: _Journal) -> None:
        """Abort the open uploads to the files being published, except other writers' uploads."""
        copies = self._list_copies(journal.new)
        uploads.abort_all(upload for upload in copies if upload.id not in journal.others_uploads)

    def _list_copies(self, new: dict[str, Stamp]) -> list[uploads.Upload]:
        """Return the open uploads to those of the output's files that are copied in parts."""
        large = (name for name, stamp in new.items() if stamp.size > uploads.SMALLEST_PART)
        return uploads.list_to(f"{self.path}/{name}" for name in large)

    def _is_copied(self, name: str, journal: _Journal) -> bool:
        """Return whether the output's object ``name`` is a whole copy from this staging folder."""
        reply = head(f"{self.path}/{name}")
        if not reply or reply["ContentLength"] != journal.new[name].size:
            return False
        return read_origin(reply) == journal.staging

    def _copy_into_place(self, journal: _Journal, name: str) -> None:
        """Copy one staged file to the output, never overwriting an object that is there."""
        staged, path = f"{self._work}/{journal.staging}/{name}", f"{self.path}/{name}"
        stamp, metadata = journal.new[name], {ORIGIN_KEY: journal.staging}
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
