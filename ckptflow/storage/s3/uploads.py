"""Multipart uploads: numbered parts, from any process and in any order."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from mmap import mmap
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.base.threads import map_on_threads
from ckptflow.storage.remote import PIECE_BYTES, REQUESTS_AT_ONCE, request_pool
from ckptflow.storage.s3.client import (
    SCHEME,
    PreconditionError,
    Reply,
    UploadGoneError,
    call,
    head,
    is_directory_bucket,
    key_prefix,
    paginate,
    split_url,
)

SMALLEST_PART = 5 << 20
LARGEST_OBJECT = 5 << 40
_MAX_PARTS = 10_000
_COPY_PART_BYTES = 256 << 20


def part_size(file_size: int) -> int:
    """Return the size of every part of a file but the last. Cloudflare R2 needs them equal."""
    return max(SMALLEST_PART, -(-file_size // _MAX_PARTS))


class Upload(NamedTuple):
    path: str
    id: str

    def send(self, part: int, data: bytearray | mmap) -> str:
        """Upload a part and return its ETag. Parts count from 0 here, and from 1 in the store."""
        reply = call("upload_part", self.path, UploadId=self.id, PartNumber=part + 1, Body=data)
        return str(reply["ETag"])

    def _list_parts(self) -> Iterator[Reply]:
        _, key = split_url(self.path)
        pages = paginate("list_parts", self.path, Key=key, UploadId=self.id)
        return (part for page in pages for part in page.get("Parts", []))

    def parts(self) -> set[tuple[int, str]]:
        """Return the number and ETag of each part that the store has."""
        return {(part["PartNumber"] - 1, part["ETag"]) for part in self._list_parts()}

    def is_open(self) -> bool:
        with suppress(UploadGoneError):
            call("list_parts", self.path, UploadId=self.id, MaxParts=1)
            return True
        return False

    def nbytes(self) -> int:
        return sum(part["Size"] for part in self._list_parts())

    def complete(self, etags: Iterable[str], **conditions: Any) -> None:
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        arguments = {"UploadId": self.id, "MultipartUpload": {"Parts": parts}} | conditions
        try:
            call("complete_multipart_upload", self.path, **arguments)
        except UploadGoneError:
            if not head(self.path):  # else a first try succeeded, and its reply was lost
                raise

    def abort(self) -> None:
        with suppress(UploadGoneError):
            call("abort_multipart_upload", self.path, UploadId=self.id)


def begin(path: str, **arguments: Any) -> Upload:
    return Upload(path, call("create_multipart_upload", path, **arguments)["UploadId"])


def list_under(folder: str) -> list[Upload]:
    """Return the open uploads under a folder. MinIO lists none this way."""
    return list(_list_open(folder, key_prefix(folder)))


def list_to(paths: Iterable[str]) -> list[Upload]:
    """Return the open uploads to these objects, which every store can list."""

    def list_one(path: str) -> list[Upload]:
        # A directory bucket takes only a prefix that ends in a slash.
        folder, _, _ = path.rpartition("/")
        prefix = key_prefix(folder) if is_directory_bucket(path) else split_url(path)[1]
        return [upload for upload in _list_open(path, prefix) if upload.path == path]

    return [each for found in map_on_threads(list_one, paths, REQUESTS_AT_ONCE) for each in found]


def _list_open(path: str, prefix: str) -> Iterator[Upload]:
    bucket, _ = split_url(path)
    for page in paginate("list_multipart_uploads", path, Prefix=prefix):
        for upload in page.get("Uploads", []):
            if upload["Key"].startswith(prefix):
                yield Upload(f"{SCHEME}{bucket}/{upload['Key']}", upload["UploadId"])


def abort_all(open_uploads: Iterable[Upload]) -> None:
    map_on_threads(Upload.abort, set(open_uploads), REQUESTS_AT_ONCE)


def put(path: str, pieces: Iterable[bytes]) -> None:
    """Write an object: in one request if it is small, else as a multipart upload."""
    parts = _regroup_into_parts(pieces)
    first = next(parts)
    if len(first) < PIECE_BYTES:
        call("put_object", path, Body=first)
        return
    upload = begin(path)
    non_empty = (part for part in itertools.chain([first], parts) if part)
    try:
        upload.complete(upload.send(number, part) for number, part in enumerate(non_empty))
    finally:
        with suppress(CkptflowError):
            abort_all(list_to([path]))  # this one after a fault, and any whose reply was lost


def _regroup_into_parts(pieces: Iterable[bytes]) -> Iterator[bytearray]:
    """Yield the bytes in parts of ``PIECE_BYTES``, and then the rest, which may be empty."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        while len(pending) >= PIECE_BYTES:
            yield pending[:PIECE_BYTES]
            del pending[:PIECE_BYTES]
    yield pending


def copy(source: str, version: str, size: int, path: str, metadata: dict[str, str]) -> None:
    """Copy an object inside the store. This fails if anything is already at ``path``."""
    bucket, key = split_url(source)
    upload = begin(path, Metadata=metadata)
    part_bytes = max(_COPY_PART_BYTES, part_size(size))

    def copy_part(start: int) -> str:
        byte_range = f"bytes={start}-{min(start + part_bytes, size) - 1}"
        reply = call(
            "upload_part_copy",
            path,
            UploadId=upload.id,
            PartNumber=start // part_bytes + 1,
            CopySource={"Bucket": bucket, "Key": key},
            **({"CopySourceRange": byte_range} if size > part_bytes else {}),
        )
        return str(reply["CopyPartResult"]["ETag"])

    etags = list(request_pool.map(copy_part, range(0, size, part_bytes)))
    # R2 has no CopySourceIfMatch, so check afterwards that it was this version that was copied.
    if call("head_object", source)["ETag"].strip('"') != version:
        raise PreconditionError(f"{source} changed while it was being copied.")
    upload.complete(etags, IfNoneMatch="*")
