"""Calls boto3 and translates its errors. A server's text can quote a key, so it is never shown."""

import base64
import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ckptflow.base.errors import CkptflowError, TransientError
from ckptflow.storage.remote import REQUESTS_AT_ONCE

SCHEME = "s3://"
Reply = dict[str, Any]
_ATTEMPTS = 6
_BAD_CREDENTIAL_CODES = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
)
_TRANSIENT_CODES = ("BadDigest", "ConditionalRequestConflict", "IncompleteBody", "RequestTimeout")
_client_lock = threading.Lock()


class ForbiddenError(CkptflowError):
    """The credentials are valid, but do not permit this request."""


class PreconditionError(CkptflowError):
    """The object is not there, or the request's condition on it does not hold."""


def _client() -> Any:
    """Return the shared client, which is created again whenever an AWS_ variable changes."""
    settings = tuple((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    with _client_lock:
        return _create_client(settings)


@lru_cache(maxsize=1)
def _create_client(_settings: object) -> Any:
    """Create a boto3 client. ``_settings`` is only the key of the cache."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    session = boto3.Session()
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,  # for a public bucket
        max_pool_connections=4 * REQUESTS_AT_ONCE,
        retries=None if "AWS_MAX_ATTEMPTS" in os.environ else {"total_max_attempts": _ATTEMPTS},
        connect_timeout=20,
        # Other stores refuse boto3's own checksums. Each body that we send has its MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    return session.client("s3", config=config)


def split_url(path: str) -> tuple[str, str]:
    bucket, _, key = path.removeprefix(SCHEME).partition("/")
    return bucket, key


def call(operation: str, path: str, **arguments: Any) -> Reply:
    """Make a request on one object. ``operation`` names a method of boto3's client."""
    bucket, key = split_url(path)
    if body := arguments.get("Body"):
        digest = hashlib.md5(body, usedforsecurity=False).digest()
        arguments["ContentMD5"] = base64.b64encode(digest).decode()
    with _translate_errors(path):
        reply: Reply = getattr(_client(), operation)(Bucket=bucket, Key=key, **arguments)
    return reply


def paginate(operation: str, path: str, **arguments: Any) -> Iterator[Reply]:
    """Yield the pages of a listing operation on the path's bucket."""
    bucket, _ = split_url(path)
    with _translate_errors(path):
        yield from _client().get_paginator(operation).paginate(Bucket=bucket, **arguments)


def key_prefix(folder: str) -> str:
    _, key = split_url(folder)
    return f"{key}/" if key else ""


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        from botocore import exceptions
    except ImportError:
        raise CkptflowError(
            f"{SCHEME} needs the s3 extra: pip install '.[s3]' in a checkout."
        ) from None
    try:
        yield
    except exceptions.ClientError as error:
        # The code is text from the server, so only a short, plain form of it is shown.
        code = re.sub(r"\W", "", str(error.response.get("Error", {}).get("Code")))[:40]
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        raise _error_for_reply(path, status, code) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise TransientError(
            f"The store of {path} does not answer ({type(error).__name__}). Check the network and "
            "AWS_ENDPOINT_URL, then run the same command."
        ) from None
    except exceptions.ParamValidationError:
        raise CkptflowError(f"{path} is no address. Write {SCHEME}BUCKET/PREFIX.") from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise CkptflowError(
            f"boto3's settings do not lead to {path} ({type(error).__name__}). Check AWS_PROFILE, "
            "AWS_ENDPOINT_URL and the credentials."
        ) from None


def _error_for_reply(path: str, status: int, code: str) -> CkptflowError:
    if code == "NoSuchBucket":
        bucket, _ = split_url(path)
        return CkptflowError(
            f"There is no bucket {SCHEME}{bucket}. Check its name, and AWS_ENDPOINT_URL."
        )
    if code in _BAD_CREDENTIAL_CODES:
        return CkptflowError(
            f"The store of {path} refuses these credentials ({code}). Check AWS_PROFILE, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if status in (401, 403):
        return ForbiddenError(
            f"The store denies access to {path} ({code}). Check that credentials are set, and what "
            "they may do there."
        )
    if code == "NoSuchUpload":
        return TransientError(f"The upload of {path} was aborted. Run the same command.")
    if code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501):
        return TransientError(
            f"The store is busy or failing for {path} ({code}). Run the same command later."
        )
    error = PreconditionError if status in (404, 412, 416) else CkptflowError
    return error(f"The store refuses a request for {path} (HTTP {status}, {code}).")
