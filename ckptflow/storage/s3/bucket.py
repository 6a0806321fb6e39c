"""A bucket's keys as folders and files."""

from collections.abc import Iterable, Iterator

from ckptflow.storage.base import Destination, Kind, Stamp
from ckptflow.storage.remote import (
    CHUNK_BYTES,
    BrokenReplyError,
    Listing,
    RemoteStorage,
    file_changed_error,
    group_by_folder,
    require_range,
)
from ckptflow.storage.s3 import uploads
from ckptflow.storage.s3.client import (
    ForbiddenError,
    PreconditionError,
    Reply,
    call,
    head,
    key_prefix,
    paginate,
    split_url,
)
from ckptflow.storage.s3.destination import WORK_FOLDER, BucketDestination, object_stamp
from ckptflow.storage.s3.staging import BucketStaging
from ckptflow.storage.staging import Staging


def _page_entries(page: Reply, prefix: str) -> Iterator[tuple[str, Stamp | None]]:
    """Yield each name in a page of an S3 listing, with its stamp, or None for a folder."""
    for entry in page.get("Contents", []):
        yield entry["Key"].removeprefix(prefix), object_stamp(entry["Size"], entry["ETag"])
    for entry in page.get("CommonPrefixes", []):
        yield entry["Prefix"].removeprefix(prefix), None


def _is_known_missing(listings: dict[str, Listing], folder: str) -> bool:
    """Return whether the nearest cached listing above a folder shows that it does not exist."""
    while key_prefix(folder):  # empty at the top of the bucket
        folder, _, name = folder.rpartition("/")
        if folder in listings:
            return name not in listings[folder]
    return False


class Buckets(RemoteStorage):
    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._head_stamps: dict[str, Stamp | None] = {}

    def forget(self) -> None:
        self._listings, self._head_stamps = {}, {}

    def listing(self, folder: str) -> Listing:
        """Return the folder's entries, without ckptflow's own hidden work folder."""
        # If ``forget`` is called during the request, the reply must go into the discarded cache.
        cache = self._listings
        if folder not in cache:
            if _is_known_missing(cache, folder):
                return {}
            cache.update(self._fetch_listings(folder))
        return {name: stamp for name, stamp in cache[folder].items() if name != WORK_FOLDER}

    def _fetch_listings(self, folder: str) -> dict[str, Listing]:
        """Return the listings of the folder and all its subfolders, if one request gives them.

        For a larger tree, return the listing of the folder alone.
        """
        prefix = key_prefix(folder)
        first_page = next(paginate("list_objects_v2", folder, Prefix=prefix))
        if not first_page.get("IsTruncated"):
            return group_by_folder(folder, _page_entries(first_page, prefix))
        pages = paginate("list_objects_v2", folder, Prefix=prefix, Delimiter="/")
        return group_by_folder(
            folder, (entry for page in pages for entry in _page_entries(page, prefix))
        )

    def kind(self, path: str) -> Kind:
        """Return "file", "folder", "missing" or "forbidden", from cached listings if possible."""
        folder, _, name = path.rpartition("/")
        _bucket, key = split_url(path)
        if not key:
            self.listing(path)  # raises if there is no such bucket
            return "folder"
        siblings = self._listings.get(folder)
        if siblings is not None:
            if name not in siblings:
                return "missing"
            return "file" if siblings[name] else "folder"  # only a file has a stamp
        if _is_known_missing(self._listings, folder):
            return "missing"
        # Credentials may be for one prefix alone, so the folder above is not listed.
        try:
            if self.listing(path):
                return "folder"
        except ForbiddenError:
            return "forbidden"
        return "file" if self._head_stamp(path) else "missing"

    def _head_stamp(self, path: str) -> Stamp | None:
        """Return an object's stamp from a HEAD request, without listing its folder."""
        cache = self._head_stamps
        if path not in cache:
            reply = head(path)
            cache[path] = object_stamp(reply["ContentLength"], reply["ETag"]) if reply else None
        return cache[path]

    def stamp(self, path: str) -> Stamp:
        folder, _, name = path.rpartition("/")
        siblings = self._listings.get(folder)
        stamp = self._head_stamp(path) if siblings is None else siblings.get(name)
        if stamp is None:
            raise file_changed_error(path)
        return stamp

    def fetch_once(self, path: str, version: str, start: int, stop: int) -> Iterator[bytes]:
        try:
            arguments = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": f'"{version}"'}
            reply = call("get_object", path, **arguments)
        except PreconditionError:
            raise file_changed_error(path) from None
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        try:
            if object_stamp(0, reply["ETag"]).version != version:  # not every store heeds IfMatch
                raise file_changed_error(path)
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

    def staging(self, folder: str) -> Staging:
        return BucketStaging(self, folder)

    def unfinished_under(self, folder: str) -> list[str]:
        """Return the outputs under the folder whose work folder has objects or open uploads."""
        prefix = key_prefix(folder)
        pages = paginate("list_objects_v2", folder, Prefix=prefix)
        keys = (name for page in pages for name, _ in _page_entries(page, prefix))
        paths = [f"{folder}/{key}" for key in keys if not key.endswith("/")]
        paths += [upload.path for upload in uploads.list_under(folder)]
        work_segment = f"/{WORK_FOLDER}/"
        return sorted({path.partition(work_segment)[0] for path in paths if work_segment in path})
