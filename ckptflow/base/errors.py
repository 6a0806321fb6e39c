"""The errors that users see, and the rule for which faults are worth another try."""

import errno
from collections.abc import Iterable

BULLET = "\n  - "  # the only line break in a message; any other comes from a file
_LASTING = {
    errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG, errno.EINVAL, errno.EISDIR, errno.ELOOP,
    errno.ENAMETOOLONG, errno.ENOENT, errno.ENOSPC, errno.ENOTDIR, errno.EPERM, errno.EROFS,
}  # fmt: skip


class CkptflowError(Exception):
    """Bad input or a refusal. The message is complete; no traceback is needed."""


class UnsupportedError(CkptflowError):
    """A sound model with a feature that no family describes."""


class ImpossibleSettingsError(CkptflowError):
    """Settings that contradict each other, or are above the limits."""


class OtherBaseError(CkptflowError):
    """A base model that the source was not trained from."""


class VerificationError(CkptflowError):
    """The output is not the model that it was made from."""


class TransientError(CkptflowError):
    """A fault outside the input, such as a Hub time-out."""


class BusyError(CkptflowError):
    """Another run holds the output."""


class StoppedError(CkptflowError):
    """The run was cancelled or paused, or another of its tasks failed."""


def is_retryable(error: BaseException) -> bool:
    """Whether trying again may help."""
    if isinstance(error, OSError):
        return error.errno not in _LASTING
    return isinstance(error, TransientError)


def is_final(error: CkptflowError) -> bool:
    """Whether running again would get no further, so that unfinished work is of no use."""
    return not isinstance(error, TransientError | StoppedError)


def bullets(lines: Iterable[str], most: int = 8) -> str:
    """An indented list, cut short so that 19,000 problems still make a readable message."""
    items = list(lines)
    shown = [*items[:most], f"... and {len(items) - most} more"] if len(items) > most else items
    return "".join(BULLET + line.replace("\n", "\\n") for line in shown)


def some(names: Iterable[str], most: int = 4) -> str:
    """A few names on one line."""
    items = list(names)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def one_of(key: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise CkptflowError(f"{key}={value} is not one of: {', '.join(choices)}.")
