"""The errors that users see, and the rule for which faults are worth another try."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

BULLET = "\n  - "  # the only line break in a message; any other comes from a file
_PERMANENT_ERRNOS = {
    errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG, errno.EINVAL, errno.EISDIR, errno.ELOOP,
    errno.ENAMETOOLONG, errno.ENOENT, errno.ENOSPC, errno.ENOTDIR, errno.EPERM, errno.EROFS,
}  # fmt: skip


class CkptflowError(Exception):
    """Bad input or a refusal. The message is complete; no traceback is needed."""

    kind: ClassVar[str] = "input"
    retryable: ClassVar[bool] = False  # whether the same call may succeed later


class IncompleteError(CkptflowError):
    """Files that are missing or cut short, as they also are while they are being written."""


class UnsupportedError(CkptflowError):
    """A valid model with a feature that no model family supports."""


class MissingPluginError(CkptflowError):
    """An output that was written with a plugin that is not loaded."""


class ImpossibleSettingsError(CkptflowError):
    """Settings that contradict each other, or are above the limits."""


class OtherBaseError(CkptflowError):
    """A base model that the source was not trained from."""


class VerificationError(CkptflowError):
    """The output is not the model that it was made from."""

    kind = "verification"


class TransientError(CkptflowError):
    """A fault outside the input, such as a Hub time-out."""

    kind, retryable = "transient", True


class AccessError(CkptflowError):
    """A store or a worker cannot get at some files, which says nothing of what they hold."""


class BusyError(CkptflowError):
    """Another run has locked the output."""

    kind, retryable = "busy", True


class StoppedError(CkptflowError):
    """The run was cancelled or paused, or another of its tasks failed."""

    kind, retryable = "stopped", True


class NotReadyError(CkptflowError):
    """A training step that its trainer is still writing, or has deleted."""

    kind, retryable = "waiting", True


class HookError(CkptflowError):
    """The user's command failed, after the output was published."""

    kind, retryable = "hook", True


def is_retryable(error: BaseException) -> bool:
    """Return whether trying the failed step again, in the same run, may help."""
    if isinstance(error, OSError):
        return error.errno not in _PERMANENT_ERRNOS
    return isinstance(error, TransientError)


def is_final(error: CkptflowError | OSError) -> bool:
    """Return whether a new run would fail in the same way, so that unfinished work is useless."""
    if isinstance(error, OSError):
        return isinstance(error, FileNotFoundError)  # the source was deleted
    return not isinstance(error, TransientError | StoppedError | AccessError)


@contextmanager
def suppress_bad_input() -> Iterator[None]:
    """Go on past a file that cannot be understood, and never past a fault in reading it."""
    try:
        yield
    except CkptflowError as error:
        if is_retryable(error) or isinstance(error, StoppedError):
            raise


def bullets(lines: Iterable[str], most: int = 8) -> str:
    """Format an indented list, cut short so that 19,000 problems still make a readable message."""
    items = list(lines)
    if len(items) > most:
        items = [*items[:most], f"... and {len(items) - most} more"]
    return "".join(BULLET + line.replace("\n", "\\n") for line in items)


def join_first_few(names: Iterable[str], most: int = 4) -> str:
    """Join the first few names with commas, and say how many more there are."""
    items = list(names)
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def one_of(key: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise unless the value of the config key is one of the choices."""
    if value not in choices:
        raise CkptflowError(f"{key}={value} is not one of: {', '.join(choices)}.")
