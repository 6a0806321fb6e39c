"""Reads ``hf://org/name@commit/file`` from the Hub by byte ranges, and translates its errors."""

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
    group_by_folder,
    is_range,
    require_range,
)

if TYPE_CHECKING:
    import httpx

SCHEME = "hf://"
_PINNED_PATH = re.compile(r"(?P<top>hf://(?P<repo>[^@]+)@(?P<commit>[0-9a-f]{40}))(/(?P<name>.*))?")
_LONGEST_WAIT_SECONDS = 310  # the Hub counts requests in windows of five minutes
_XET_STATUS = re.compile(r"(?:HTTP|[Ss]tatus)\D{0,30}\b([45]\d\d)\b")
_XET_ERROR_TEXT = re.compile(r"CAS |Xet|[Rr]eqwest|Data processing error|Task error")


@cache
def _list_repository(top: str, repo: str, commit: str) -> dict[str, Listing]:
    """Return the listing of every folder in one commit of a repository."""
    from huggingface_hub import list_repo_tree

    with hub_errors(top):
        entries = list_repo_tree(repo, revision=commit, recursive=True)
        files = [entry for entry in entries if hasattr(entry, "size")]
    return group_by_folder(top, ((file.path, Stamp(file.size, 0, 0, commit)) for file in files))


@cache
def _http_client() -> "httpx.Client":
    """Return an HTTP client of our own.

    The Hub's client has no time-out, and each version of it uses a different HTTP library.
    """
    import httpx

    return httpx.Client(timeout=60, follow_redirects=True)


class HubFiles(RemoteStorage):
    def __init__(self) -> None:
        # The Hub rate-limits requests to itself, but not those to the URLs that it redirects to.
        self._signed_urls: dict[str, str] = {}
        self._reused_urls: set[str] = set()  # that served a second range
        self._may_reuse = True

    def listing(self, folder: str) -> Listing:
        match = _PINNED_PATH.fullmatch(folder)
        if not match:
            return {}
        return _list_repository(match["top"], match["repo"], match["commit"]).get(folder, {})

    def forget(self) -> None:
        """Keep the cached listings, since a commit never changes."""

    def kind(self, path: str) -> Kind:
        folder, _, name = path.rpartition("/")
        if self.listing(path):
            return "folder"
        return "file" if name in self.listing(folder) else "missing"

    def fetch_once(self, path: str, version: str, start: int, stop: int) -> Iterator[bytes]:
        """Request a byte range of a Hub file once, and yield the reply's body in chunks.

        The signed URL that the Hub redirects to is reused until it expires, unless such URLs turn
        out to be bound to one range. The path names a commit, so ``version`` is unused.
        """
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        match = _PINNED_PATH.fullmatch(path)
        assert match
        hub_url = hf_hub_url(match["repo"], match["name"], revision=match["commit"])
        signed_url = self._signed_urls.get(path) if self._may_reuse else None
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if not signed_url:
            headers |= build_hf_headers()  # httpx drops the token on a redirect to another host
        with (
            hub_errors(path, transient_error=BrokenReplyError),
            _http_client().stream("GET", signed_url or hub_url, headers=headers) as reply,
        ):
            has_other_range = reply.is_success and not is_range(
                reply.headers.get("Content-Range"), start
            )
            if signed_url and (reply.status_code in (400, 401, 403, 416) or has_other_range):
                self._signed_urls.pop(path, None)
                if signed_url not in self._reused_urls:
                    self._may_reuse = False
                yield from self.fetch_once(path, version, start, stop)
                return
            if reply.status_code == 429:
                raise _rate_limit_error(path, reply.headers)
            reply.raise_for_status()
            if signed_url:
                self._reused_urls.add(signed_url)
            elif urlsplit(str(reply.url)).netloc != urlsplit(hub_url).netloc:
                self._signed_urls[path] = str(reply.url)
            # A reply with the whole file need not have a Content-Range.
            if (start, stop) != (0, self.stamp(path).size):
                require_range(path, reply.headers.get("Content-Range"), start)
            yield from reply.iter_bytes()

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        self.destination(path)  # always raises

    def destination(self, path: str) -> Destination:
        raise CkptflowError(
            "The Hub cannot be an output. Convert to a folder, then `hf upload` it."
        )


def _rate_limit_error(path: str, headers: "httpx.Headers") -> BrokenReplyError:
    """Return the error for a 429, with the wait that it asks for."""
    error = BrokenReplyError(f"The Hub did not answer for {path} (429). Try again later.")
    wait = re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", ""))
    if wait := wait or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", "")):
        error.wait_seconds = min(int(wait[1]), _LONGEST_WAIT_SECONDS)
    return error


@contextmanager
def hub_errors(
    address: str, transient_error: type[TransientError] = TransientError
) -> Iterator[None]:
    """Turn the Hub client's errors about ``address`` into messages for the user.

    Those worth a retry are raised as ``transient_error``. The original text is left out, since it
    can quote signed URLs.
    """
    from huggingface_hub import constants, errors

    try:
        yield
    except CkptflowError:
        raise
    except Exception as error:
        underlying = error.__cause__ or error
        chain = [error, underlying]
        replies = (getattr(cause, "response", None) for cause in chain)
        status = next((reply.status_code for reply in replies if reply is not None), None)
        is_network_error = any(
            type(cause).__module__.startswith(("http", "requests")) for cause in chain
        )
        # Xet, the Hub's download backend, reports the status and the cause only as text.
        if isinstance(error, RuntimeError | ConnectionError) and not status:
            status_match = _XET_STATUS.search(str(error))
            status = int(status_match[1]) if status_match else None
            if isinstance(error, ConnectionError) or _XET_ERROR_TEXT.search(str(error)):
                is_network_error = True
            if "No space left" in str(error):
                raise CkptflowError(
                    f"The cache is too full for {address}. Free some space, or set HF_HUB_CACHE."
                ) from None
        is_transient = (status in (408, 429) or status >= 500) if status else is_network_error
        if is_transient:
            raise transient_error(
                f"The Hub did not answer for {address} ({status or type(underlying).__name__}). "
                "Try again later, or set HF_HUB_OFFLINE=1 to use what is cached."
            ) from None
        if status or isinstance(error, errors.HFValidationError | errors.LocalEntryNotFoundError):
            if status:
                reason = f"HTTP {status}"
            else:
                reason = "offline" if constants.HF_HUB_OFFLINE else "bad name"
            raise CkptflowError(
                f"{address} is not available ({reason}). Check the name and the revision; for a "
                "gated or private model, accept its terms and run `hf auth login`."
            ) from None
        raise
