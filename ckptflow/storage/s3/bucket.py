"""A bucket's keys as folders and files."""

from collections.abc import Iterable, Iterator

from ckptflow.storage.base import Destination, Kind, Stamp
from ckptflow.storage.remote import (
    CHUNK_BYTES,
    BrokenReplyError,
    Listing,
    RemoteStorage,
    by_folder,
    replaced,
    require_range,
)
from ckptflow.storage.s3 import uploads
from ckptflow.storage.s3.client import (
    ForbiddenError,
    NotAsExpectedError,
    Reply,
    call,
    pages,
    prefix_of,
    split,
)
from ckptflow.storage.s3.destination import WORK, BucketDestination, stamp_of


def _entries(page: Reply, prefix: str) -> Iterator[tuple[str, Stamp | None]]:
    for each in page.get("Contents", []):
        yield each["Key"].removeprefix(prefix), stamp_of(each["Size"], each["ETag"])
    for each in page.get("CommonPrefixes", []):
        yield each["Prefix"].removeprefix(prefix), None


def _is_known_to_lack(listings: dict[str, Listing], folder: str) -> bool:
    """Whether the nearest listing above a folder shows that there is none."""
    while split(folder)[1]:
        folder, _, name = folder.rpartition("/")
        if folder in listings:
            return name not in listings[folder]
    return False


class Buckets(RemoteStorage):
    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._lone_files: dict[str, Stamp | None] = {}

    def forget(self) -> None:
        self._listings, self._lone_files = {}, {}

    def listing(self, folder: str) -> Listing:
        """Our own unfinished work is left out."""
        known = self._listings  # what was asked before a ``forget`` must not be kept after it
        if folder not in known:
            if _is_known_to_lack(known, folder):
                return {}
            known.update(self._listed(folder))
        return {name: stamp for name, stamp in known[folder].items() if name != WORK}

    def _listed(self, folder: str) -> dict[str, Listing]:
        """One request lists a small tree whole. A large one is listed a folder at a time."""
        prefix = prefix_of(folder)
        first = next(pages("list_objects_v2", folder, Prefix=prefix))
        if not first.get("IsTruncated"):
            return by_folder(folder, _entries(first, prefix))
        listed = pages("list_objects_v2", folder, Prefix=prefix, Delimiter="/")
        return by_folder(folder, (entry for page in listed for entry in _entries(page, prefix)))

    def kind(self, path: str) -> Kind:
        folder, _, name = path.rpartition("/")
        if not split(path)[1]:
            self.listing(path)  # which says if there is no such bucket
            return "folder"
        if (beside := self._listings.get(folder)) is not None:
            return "missing" if name not in beside else "file" if beside[name] else "folder"
        if _is_known_to_lack(self._listings, folder):
            return "missing"
        # Credentials may be for one prefix alone, so the folder above is not listed.
        try:
            if self.listing(path):
                return "folder"
        except ForbiddenError:
            return "forbidden"
        return "file" if self._lone_file(path) else "missing"

    def _lone_file(self, path: str) -> Stamp | None:
        known = self._lone_files
        if path not in known:
            try:
                reply = call("head_object", path)
                known[path] = stamp_of(reply["ContentLength"], reply["ETag"])
            except (NotAsExpectedError, ForbiddenError):  # S3 may give either for an absent key
                known[path] = None
        return known[path]

    def stamp(self, path: str) -> Stamp:
        folder, _, name = path.rpartition("/")
        beside = self._listings.get(folder)
        if (stamp := self._lone_file(path) if beside is None else beside.get(name)) is None:
            raise replaced(path)
        return stamp

    def fetch_once(self, path: str, version: str, start: int, stop: int) -> Iterator[bytes]:
        try:
            wanted = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": f'"{version}"'}
            reply = call("get_object", path, **wanted)
        except NotAsExpectedError:
            raise replaced(path) from None
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        try:
            if stamp_of(0, reply["ETag"]).version != version:  # not every store heeds IfMatch
                raise replaced(path)
            require_range(path, reply.get("ContentRange"), start)
            yield from reply["Body"].iter_chunks(CHUNK_BYTES)
        except (BotoCoreError, HTTPError):
            raise BrokenReplyError(f"The replies for {path} are cut short. Run again.") from None
        finally:
            reply["Body"].close()

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        try:
            uploads.put(path, pieces)
        finally:
            self.forget()

    def destination(self, path: str) -> Destination:
        return BucketDestination(self, path)

    def unfinished_under(self, folder: str) -> list[str]:
        listed = pages("list_objects_v2", folder, Prefix=(prefix := prefix_of(folder)))
        keys = (name for page in listed for name, _ in _entries(page, prefix))
        paths = [f"{folder}/{key}" for key in keys if not key.endswith("/")]
        paths += [upload.path for upload in uploads.open_under(folder)]
        return sorted({p.partition(f"/{WORK}/")[0] for p in paths if f"/{WORK}/" in p})
