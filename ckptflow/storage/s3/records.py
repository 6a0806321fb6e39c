"""The record of a staging folder's multipart uploads, since not every store can list them.

The names are stored before any upload begins, so that a kill or a lost reply leaks none.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec

from ckptflow.base.errors import TransientError
from ckptflow.base.threads import map_on_threads
from ckptflow.storage.remote import REQUESTS_AT_ONCE, RemoteStorage
from ckptflow.storage.s3 import uploads
from ckptflow.storage.s3.uploads import Upload
from ckptflow.storage.staging import RECORDS, records_folder

T = TypeVar("T")
_NAMES, _IDS = "upload-names.json", "upload-ids.json"


def _read(storage: RemoteStorage, path: str, content_type: type[T]) -> T | None:
    folder, _, name = path.rpartition("/")
    if stamp := storage.listing(folder).get(name):
        with suppress(msgspec.DecodeError):
            data = storage.fetch(path, stamp.version, 0, stamp.size)
            return msgspec.json.decode(data, type=content_type)
    return None


def begin_uploads(
    storage: RemoteStorage, staging: str, files: list[str], others: Iterable[str]
) -> None:
    """Give each file an upload, unless an earlier run's is open or complete, and record them.

    ``others`` are the files that will be uploaded in parts later.
    """
    records = records_folder(staging)
    earlier_ids = _read(storage, f"{records}/{_IDS}", dict[str, str]) or {}
    complete = set(storage.walk(staging))
    if _read(storage, f"{records}/{_NAMES}", list[str]) is None:
        storage.put(f"{records}/{_NAMES}", [msgspec.json.encode([*files, *others])])

    def begin_unless_open(file: str) -> str:
        path = f"{staging}/{file}"
        is_open = file in earlier_ids and Upload(path, earlier_ids[file]).is_open()
        return earlier_ids[file] if is_open else uploads.begin(path).id

    unfinished = [file for file in files if file not in complete]
    begun = map_on_threads(begin_unless_open, unfinished, REQUESTS_AT_ONCE)
    ids = earlier_ids | dict(zip(unfinished, begun, strict=True))
    if ids != earlier_ids:
        storage.put(f"{records}/{_IDS}", [msgspec.json.encode(ids)])


def read_upload_ids(storage: RemoteStorage, staging: str) -> dict[str, str | None]:
    """Return the id of each staged file's upload, or None for a file that is complete."""
    storage.forget()
    ids = _read(storage, f"{records_folder(staging)}/{_IDS}", dict[str, str])
    complete = dict.fromkeys(storage.walk(staging))
    if ids is None and not complete:
        raise TransientError(f"The uploads to {staging} were aborted. Run the same command.")
    return {**(ids or {}), **complete}


def list_open_uploads(storage: RemoteStorage, work: str, but: str = "") -> list[Upload]:
    """Return the open uploads of every staging folder in a work folder, except that of ``but``."""
    paths = [
        f"{work}/{name}/{file}"
        for name in storage.names(f"{work}/{RECORDS}")
        if f"{work}/{name}" != but
        for file in _read(storage, f"{work}/{RECORDS}/{name}/{_NAMES}", list[str]) or []
    ]
    unrecorded = uploads.list_under(work)  # an earlier release's
    found = dict.fromkeys([*uploads.list_to(paths), *unrecorded])
    return [upload for upload in found if not (but and upload.path.startswith(f"{but}/"))]
