"""Multipart uploads: numbered parts, from any process and in any order."""

import itertools
from collections.abc import Iterable, Iterator
from mmap import mmap
from typing import Any, NamedTuple

from ckptflow.storage.remote import PIECE_BYTES, requests
from ckptflow.storage.s3.client import Reply, call, pages, prefix_of, split

SMALLEST_PART = 5 << 20
_MOST_PARTS = 10_000
_COPIED_PART = 256 << 20


def part_size(file_size: int) -> int:
    """All parts but the last are equal, as R2 wants them."""
    return max(SMALLEST_PART, -(-file_size // _MOST_PARTS))


class Upload(NamedTuple):
    path: str
    id: str

    def send(self, part: int, data: bytearray | mmap) -> str:
        """Parts count from 0 here, and from 1 in the store. Returns its ETag."""
        reply = call("upload_part", self.path, UploadId=self.id, PartNumber=part + 1, Body=data)
        return str(reply["ETag"])

    def _listed(self) -> Iterator[Reply]:
        listed = pages("list_parts", self.path, Key=split(self.path)[1], UploadId=self.id)
        return (part for page in listed for part in page.get("Parts", []))

    def parts(self) -> set[tuple[int, str]]:
        return {(part["PartNumber"] - 1, part["ETag"]) for part in self._listed()}

    def nbytes(self) -> int:
        return sum(part["Size"] for part in self._listed())

    def complete(self, etags: Iterable[str], **conditions: Any) -> None:
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        arguments = {"UploadId": self.id, "MultipartUpload": {"Parts": parts}} | conditions
        call("complete_multipart_upload", self.path, **arguments)

    def abort(self) -> None:
        call("abort_multipart_upload", self.path, UploadId=self.id)


def begin(path: str, **arguments: Any) -> Upload:
    return Upload(path, call("create_multipart_upload", path, **arguments)["UploadId"])


def open_under(folder: str) -> list[Upload]:
    prefix = prefix_of(folder)
    listed = pages("list_multipart_uploads", folder, Prefix=prefix)
    return [
        Upload(f"{folder}/{upload['Key'].removeprefix(prefix)}", upload["UploadId"])
        for page in listed
        for upload in page.get("Uploads", [])
        if upload["Key"].startswith(prefix)
    ]


def put(path: str, pieces: Iterable[bytes]) -> None:
    parts = _regrouped(pieces)
    if len(first := next(parts)) < PIECE_BYTES:
        call("put_object", path, Body=first)
        return
    upload = begin(path)
    filled = filter(None, itertools.chain([first], parts))
    upload.complete(upload.send(number, part) for number, part in enumerate(filled))


def _regrouped(pieces: Iterable[bytes]) -> Iterator[bytearray]:
    held = bytearray()
    for piece in pieces:
        held += piece
        while len(held) >= PIECE_BYTES:
            yield held[:PIECE_BYTES]
            del held[:PIECE_BYTES]
    yield held


def copy(source: str, version: str, size: int, path: str, metadata: dict[str, str]) -> None:
    """Inside the store. It fails if anything is at ``path``."""
    bucket, key = split(source)
    upload, step = begin(path, Metadata=metadata), max(_COPIED_PART, part_size(size))

    def copy_part(start: int) -> str:
        reply = call(
            "upload_part_copy",
            path,
            UploadId=upload.id,
            PartNumber=start // step + 1,
            CopySource={"Bucket": bucket, "Key": key},
            CopySourceIfMatch=f'"{version}"',
            CopySourceRange=f"bytes={start}-{min(start + step, size) - 1}",
        )
        return str(reply["CopyPartResult"]["ETag"])

    upload.complete(requests.map(copy_part, range(0, size, step)), IfNoneMatch="*")
