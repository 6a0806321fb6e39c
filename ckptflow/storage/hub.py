"""``hf://org/name@commit/file``: the Hub's files, read by ranges, and its errors in our words."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ckptflow.base.errors import CkptflowError, TransientError
from ckptflow.storage.base import Destination, Kind, Stamp
from ckptflow.storage.remote import (
    BrokenReplyError,
    Listing,
    RemoteStorage,
    by_folder,
    require_range,
)

if TYPE_CHECKING:
    import httpx

SCHEME = "hf://"
_PINNED = re.compile(r"(?P<top>hf://(?P<repo>[^@]+)@(?P<commit>[0-9a-f]{40}))(/(?P<name>.*))?")
_XETS_STATUS = re.compile(r"(?:HTTP|[Ss]tatus)\D{0,30}\b([45]\d\d)\b")
_XETS_WORDS = re.compile(r"CAS |Xet|[Rr]eqwest|Data processing error|Task error")


@cache
def _listings(top: str, repo: str, commit: str) -> dict[str, Listing]:
    from huggingface_hub import list_repo_tree

    with hub_errors(top):
        files = [
            f for f in list_repo_tree(repo, revision=commit, recursive=True) if hasattr(f, "size")
        ]
    return by_folder(top, ((file.path, Stamp(file.size, 0, 0, commit)) for file in files))


@cache
def _client() -> "httpx.Client":
    """The Hub's own client has no time-out, and is of another library in each of its versions."""
    import httpx

    return httpx.Client(timeout=60, follow_redirects=True)


class HubFiles(RemoteStorage):
    def __init__(self) -> None:
        self._signed: dict[str, str] = {}  # the Hub counts its own requests, but not these

    def listing(self, folder: str) -> Listing:
        match = _PINNED.fullmatch(folder)
        return _listings(*match.group("top", "repo", "commit")).get(folder, {}) if match else {}

    def forget(self) -> None:
        """A commit never changes."""

    def kind(self, path: str) -> Kind:
        folder, _, name = path.rpartition("/")
        if self.listing(path):
            return "folder"
        return "file" if name in self.listing(folder) else "missing"

    def fetch_once(self, path: str, version: str, start: int, stop: int) -> Iterator[bytes]:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        match = _PINNED.fullmatch(path)
        assert match
        own_url = hf_hub_url(match["repo"], match["name"], revision=match["commit"])
        signed = self._signed.get(path)
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers |= {} if signed else build_hf_headers()  # httpx drops the token at another host
        with (
            hub_errors(path, passing=BrokenReplyError),
            _client().stream("GET", signed or own_url, headers=headers) as reply,
        ):
            if signed and reply.status_code in (401, 403):
                self._signed.pop(path, None)
                raise BrokenReplyError(f"The address that the Hub gave for {path} has expired.")
            reply.raise_for_status()
            if urlsplit(str(reply.url)).netloc != urlsplit(own_url).netloc:
                self._signed[path] = str(reply.url)
            if (start, stop) != (0, self.stamp(path).size):
                require_range(path, reply.headers.get("Content-Range"), start)
            yield from reply.iter_bytes()

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        self.destination(path)

    def destination(self, path: str) -> Destination:
        raise CkptflowError(
            "The Hub cannot be an output. Convert to a folder, then `hf upload` it."
        )


@contextmanager
def hub_errors(address: str, passing: type[TransientError] = TransientError) -> Iterator[None]:
    """The client's own messages are left out: they can quote signed URLs."""
    from huggingface_hub import constants, errors

    try:
        yield
    except CkptflowError:
        raise
    except Exception as error:
        chain = [error, error.__cause__ or error]
        replies = (getattr(each, "response", None) for each in chain)
        status = next((reply.status_code for reply in replies if reply is not None), None)
        network = any(type(each).__module__.startswith(("http", "requests")) for each in chain)
        if isinstance(error, RuntimeError | ConnectionError) and not status:  # Xet has only words
            said = _XETS_STATUS.search(str(error))
            status = int(said[1]) if said else None
            network |= isinstance(error, ConnectionError) or bool(_XETS_WORDS.search(str(error)))
            if "No space left" in str(error):
                raise CkptflowError(
                    f"The cache is too full for {address}. Free some space, or set HF_HUB_CACHE."
                ) from None
        if (status and (status in (408, 429) or status >= 500)) or (network and not status):
            raise passing(
                f"The Hub did not answer for {address} ({status or type(chain[1]).__name__}). "
                "Try again later, or set HF_HUB_OFFLINE=1 to use what is cached."
            ) from None
        if status or isinstance(error, errors.HFValidationError | errors.LocalEntryNotFoundError):
            unasked = "offline" if constants.HF_HUB_OFFLINE else "bad name"
            why = f"HTTP {status}" if status else unasked
            raise CkptflowError(
                f"{address} is not available ({why}). Check the name and the revision; for a gated "
                "or private model, accept its terms and run `hf auth login`."
            ) from None
        raise
