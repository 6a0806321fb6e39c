"""Calls boto3 and translates its errors. A server's text can quote a key, so it is never shown."""

import base64
import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from zlib_ng import zlib_ng

from ckptflow.base.errors import AccessError, CkptflowError, TransientError, one_of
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
_TRANSIENT_CODES = (
    "BadDigest", "ConditionalRequestConflict", "IncompleteBody", "KMSThrottlingException",
    "OperationAborted", "RequestTimeout", "RequestTimeTooSkewed", "SlowDown", "ThrottlingException",
)  # fmt: skip
_CREATE_OBJECTS = ("put_object", "create_multipart_upload")
ENCRYPTION, KMS_KEY = "CKPTFLOW_S3_ENCRYPTION", "CKPTFLOW_S3_KMS_KEY_ID"
REQUESTER_PAYS = "CKPTFLOW_S3_REQUESTER_PAYS"
VARIABLES = (ENCRYPTION, KMS_KEY, REQUESTER_PAYS)
_client_lock = threading.Lock()


class ForbiddenError(AccessError):
    """The credentials are valid, but do not permit this request."""


class UnsupportedRequestError(AccessError):
    """The store does not understand a request."""


class UploadGoneError(TransientError):
    """A multipart upload was aborted, or completed already."""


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


def is_directory_bucket(path: str) -> bool:
    """Return whether the bucket is one of S3 Express, which has rules of its own."""
    bucket, _ = split_url(path)
    return bucket.endswith("--x-s3")


def _arguments_from_environment(operation: str) -> dict[str, str]:
    """Return a request's arguments for server-side encryption and requester pays."""
    arguments = {}
    pays, key = os.environ.get(REQUESTER_PAYS) or "false", os.environ.get(KMS_KEY)
    one_of(REQUESTER_PAYS, pays.lower(), ("true", "false", "1", "0"))
    if pays.lower() in ("true", "1"):
        arguments["RequestPayer"] = "requester"
    if encryption := os.environ.get(ENCRYPTION) or (key and "aws:kms"):
        one_of(ENCRYPTION, encryption, ("aws:kms", "aws:kms:dsse", *([] if key else ["AES256"])))
        if operation in _CREATE_OBJECTS:
            arguments["ServerSideEncryption"] = encryption
            arguments |= {"SSEKMSKeyId": key} if key else {}
    return arguments


def call(operation: str, path: str, **arguments: Any) -> Reply:
    """Make a request on one object. ``operation`` names a method of boto3's client."""
    bucket, key = split_url(path)
    arguments |= _arguments_from_environment(operation)
    body = arguments.get("Body")
    if body and is_directory_bucket(path):  # which takes no MD5
        arguments["ChecksumCRC32"] = base64.b64encode(zlib_ng.crc32(body).to_bytes(4)).decode()
    elif body:
        digest = hashlib.md5(body, usedforsecurity=False).digest()
        arguments["ContentMD5"] = base64.b64encode(digest).decode()
    with _translate_errors(path):
        reply: Reply = getattr(_client(), operation)(Bucket=bucket, Key=key, **arguments)
    return reply


def head(path: str) -> Reply | None:
    """Return an object's headers, or None if it is absent.

    AWS answers 403 for an absent key, unless the credentials may list the whole bucket.
    """
    with suppress(PreconditionError, ForbiddenError):
        return call("head_object", path)
    return None


def paginate(operation: str, path: str, **arguments: Any) -> Iterator[Reply]:
    """Yield the pages of a listing operation on the path's bucket."""
    bucket, _ = split_url(path)
    arguments |= _arguments_from_environment(operation)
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
        names_kms = "kms" in f"{code} {error.response.get('Error', {}).get('Message')}".lower()
        raise _error_for_reply(path, status, code, names_kms) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise TransientError(
            f"The store of {path} does not answer ({type(error).__name__}). Check the network and "
            "AWS_ENDPOINT_URL, then run the same command."
        ) from None
    except exceptions.ParamValidationError:
        raise CkptflowError(f"{path} is no address. Write {SCHEME}BUCKET/PREFIX.") from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise AccessError(
            f"boto3's settings do not lead to {path} ({type(error).__name__}). Check AWS_PROFILE, "
            "AWS_ENDPOINT_URL and the credentials."
        ) from None


def _error_for_reply(path: str, status: int, code: str, names_kms: bool) -> CkptflowError:
    if code == "NoSuchBucket":
        bucket, _ = split_url(path)
        return CkptflowError(
            f"There is no bucket {SCHEME}{bucket}. Check its name, and AWS_ENDPOINT_URL."
        )
    if code == "NoSuchUpload":
        return UploadGoneError(f"The upload of {path} was aborted. Run the same command.")
    if code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501):
        hint = " If that lasts, set this machine's clock." if code == "RequestTimeTooSkewed" else ""
        return TransientError(
            f"The store is busy or failing for {path} ({code}). Run the same command later.{hint}"
        )
    if code in _BAD_CREDENTIAL_CODES:
        return AccessError(
            f"The store of {path} refuses these credentials ({code}). Check AWS_PROFILE, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if code == "InvalidObjectState":
        return AccessError(f"{path} is archived. Restore it (aws s3api restore-object) first.")
    if names_kms:
        return AccessError(
            f"The store cannot use the KMS key for {path} ({code}). The credentials need "
            f"kms:Decrypt to read, and kms:GenerateDataKey too to write. {KMS_KEY} chooses the key."
        )
    if status in (401, 403):
        return ForbiddenError(
            f"The store denies access to {path} ({code}). Check that credentials are set, and what "
            f"they may do there. Some buckets demand {ENCRYPTION} or {REQUESTER_PAYS}=true."
        )
    error = PreconditionError if status in (404, 412, 416) else UnsupportedRequestError
    return error(f"The store refuses a request for {path} (HTTP {status}, {code}).")
