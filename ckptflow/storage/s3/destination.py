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
from ckptflow.base.threads import on_threads
from ckptflow.storage import lease
from ckptflow.storage.base import Stamp
from ckptflow.storage.lease import Claim, Lease
from ckptflow.storage.remote import REQUESTS_AT_ONCE, RemoteStorage
from ckptflow.storage.s3 import uploads
from ckptflow.storage.s3.client import NotAsExpectedError, call

WORK = ".ckptflow"
FRAGMENTS = ".fragments"  # after the name of a staging folder
_LEASE, _JOURNAL = "lease", "publishing.json"
_MADE_FROM = "ckptflow"  # a key in an object's metadata


def stamp_of(size: int, etag: str) -> Stamp:
    return Stamp(size, 0, 0, etag.strip('"'))


class _LeaseObject:
    def __init__(self, path: str) -> None:
        self._path = path

    def read(self) -> Claim | None:
        with suppress(NotAsExpectedError):
            reply = call("head_object", self._path)
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            return Claim(reply["ETag"], (now - reply["LastModified"]).total_seconds() - 1)
        return None

    def swap(self, old: str | None) -> str | None:
        mark, condition = secrets.token_hex(16), {"IfMatch": old} if old else {"IfNoneMatch": "*"}
        body = {"Body": mark.encode(), "Metadata": {_MADE_FROM: mark}}
        with suppress(NotAsExpectedError):
            return str(call("put_object", self._path, **body, **condition)["ETag"])
        with suppress(NotAsExpectedError):  # it may have worked, lost its reply, and been repeated
            if _made_from(reply := call("head_object", self._path)) == mark:
                return str(reply["ETag"])
        return None

    def clear(self, version: str) -> None:
        if self.swap(version):  # fewer stores have a conditional delete
            call("delete_object", self._path)


def _made_from(reply: dict[str, dict[str, str]]) -> str | None:
    return {key.lower(): value for key, value in reply["Metadata"].items()}.get(_MADE_FROM)


class _Journal(Struct):
    """All that another run needs to finish publishing."""

    staging: str  # its name
    new: dict[str, Stamp]
    old: dict[str, Stamp]
    markers: list[str]
    others_uploads: list[str]


class BucketDestination:
    def __init__(self, storage: RemoteStorage, path: str) -> None:
        self._storage, self.path, self._work = storage, path, f"{path}/{WORK}"
        self._slot = _LeaseObject(f"{self._work}/{_LEASE}")
        self._lease = Lease(self._slot, path)
        self._staged = False

    def require_usable(self) -> None:
        self._storage.forget()
        self._storage.listing(self.path)  # which says if the bucket or the credentials are wrong
        if self._storage.kind(self.path) == "file":
            raise CkptflowError(f"{self.path} is an object. Set output.path to a prefix.")

    def free_bytes(self) -> None:
        return None

    def is_half_published(self) -> bool:
        return _JOURNAL in self._storage.listing(self._work)

    def unfinished_bytes(self) -> int | None:
        if (claim := self._slot.read()) and claim.age < lease.SECONDS_TO_EXPIRE:
            return None
        objects = self._stamps(self._work, self._storage.walk(self._work)).values()
        sent = (upload.nbytes() for upload in uploads.open_under(self._work))
        return sum(stamp.size for stamp in objects) + sum(sent)

    def discard(self) -> None:
        with self.locked():  # which clears up as it ends
            pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lease:
            if self._slot.swap(None):
                call("delete_object", f"{self._work}/{_LEASE}")
                raise CkptflowError(
                    f"The store of {self.path} ignores conditions on writes, so it cannot keep two "
                    "runs apart. Convert to a disk, and upload the result."
                )
            self._storage.forget()
            if self.is_half_published():
                self._finish(self._journal())
            try:
                yield
            except CkptflowError as error:
                if self._staged and is_final(error):
                    with suppress(CkptflowError):
                        self._clear()
                raise
            self._clear()

    def _clear(self, but: str = "") -> None:
        """Everything under the hidden prefix is ours."""
        self._lease.renew()
        self._storage.forget()
        if self.is_half_published():
            return
        kept = (f"{but}/", f"{but}{FRAGMENTS}/", f"{self._work}/{_LEASE}")
        stale = [each for each in uploads.open_under(self._work) if not each.path.startswith(kept)]
        on_threads(uploads.Upload.abort, stale, REQUESTS_AT_ONCE)
        paths = (f"{self._work}/{name}" for name in self._storage.walk(self._work))
        self._delete([path for path in paths if not path.startswith(kept)])

    def _delete(self, paths: list[str]) -> None:
        on_threads(partial(call, "delete_object"), paths, REQUESTS_AT_ONCE)
        self._storage.forget()

    def stage(self, name: str, sizes: dict[str, int], blank: Iterable[str]) -> str:
        """Each blank file is then an open upload, or an object that an earlier run completed."""
        prefix, opened = f"{self._work}/staging-{name}-", uploads.open_under(self._work)
        paths = [each.path for each in opened]
        paths += [f"{self._work}/{each}" for each in self._storage.names(self._work)]
        earlier = (path.removeprefix(prefix)[:8] for path in paths if path.startswith(prefix))
        folder = prefix + next(earlier, secrets.token_hex(4))
        self._clear(but=folder)
        self._staged = True
        begun = {each.path for each in opened}
        begun.update(f"{folder}/{file}" for file in self._storage.walk(folder))
        missing = [path for file in blank if (path := f"{folder}/{file}") not in begun]
        on_threads(uploads.begin, missing, REQUESTS_AT_ONCE)
        return folder

    def publish(self, staging: str, old: list[str], markers: Sequence[str]) -> dict[str, Stamp]:
        journal = _Journal(
            staging=staging.rpartition("/")[2],
            old=self._stamps(self.path, old),
            new=self._stamps(staging, self._storage.walk(staging)),
            markers=list(markers),
            others_uploads=[each.id for each in uploads.open_under(self.path)],
        )
        self._lease.renew()
        self._storage.put(f"{self._work}/{_JOURNAL}", [msgspec.json.encode(journal)])
        return self._finish(journal)

    def _stamps(self, folder: str, names: Iterable[str]) -> dict[str, Stamp]:
        return {name: self._storage.stamp(f"{folder}/{name}") for name in names}

    def _journal(self) -> _Journal:
        path = f"{self._work}/{_JOURNAL}"
        size, version = (stamp := self._storage.stamp(path)).size, stamp.version
        try:
            return msgspec.json.decode(self._storage.fetch(path, version, 0, size), type=_Journal)
        except msgspec.DecodeError:
            raise CkptflowError(f"{path} is damaged. Delete {self.path}, and run again.") from None

    def _finish(self, journal: _Journal) -> dict[str, Stamp]:
        """It may be cut off anywhere, and be called again."""
        self._abort_copies(journal)
        present = self._stamps(self.path, self._storage.walk(self.path))
        done = {name for name in journal.new.keys() & present if self._is_copied(name, journal)}
        old = [n for n, stamp in journal.old.items() if present.get(n) == stamp and n not in done]
        for names in reversed(_markers_last(old, journal.markers)):
            self._lease.renew()
            self._delete([f"{self.path}/{name}" for name in names])
        for names in _markers_last(journal.new.keys() - done, journal.markers):
            self._lease.renew()
            try:
                on_threads(partial(self._copy, journal), names, REQUESTS_AT_ONCE)
            except CkptflowError:
                with suppress(CkptflowError):
                    self._abort_copies(journal)
                raise
        self._abort_copies(journal)  # a request whose reply was lost has begun an upload twice
        self._delete([f"{self._work}/{_JOURNAL}"])
        return self._stamps(self.path, journal.new.keys() & self._storage.walk(self.path))

    def _abort_copies(self, journal: _Journal) -> None:
        for upload in uploads.open_under(self.path):
            name = upload.path.removeprefix(f"{self.path}/")
            if name in journal.new and upload.id not in journal.others_uploads:
                upload.abort()

    def _is_copied(self, name: str, journal: _Journal) -> bool:
        with suppress(NotAsExpectedError):
            reply = call("head_object", f"{self.path}/{name}")
            whole: bool = reply["ContentLength"] == journal.new[name].size
            return whole and _made_from(reply) == journal.staging
        return False

    def _copy(self, journal: _Journal, name: str) -> None:
        staged, path = f"{self._work}/{journal.staging}/{name}", f"{self.path}/{name}"
        stamp, metadata = journal.new[name], {_MADE_FROM: journal.staging}
        with suppress(NotAsExpectedError):  # a request that is repeated can meet its own result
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


def _markers_last(names: Iterable[str], markers: list[str]) -> list[list[str]]:
    """Groups of names: first all that are no markers, then those of each marker."""

    def rank(name: str) -> int:
        last = name.rpartition("/")[2]
        return markers.index(last) if last in markers else -1

    return [list(group) for _, group in itertools.groupby(sorted(names, key=rank), rank)]
