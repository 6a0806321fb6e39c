"""Bounds on what a file may claim. Each is far above any real model; see docs/verification.md."""

from ckptflow.base.errors import CkptflowError

HEADER_BYTES = 256 << 20
CONFIG_BYTES = 64 << 20
TENSORS = 500_000
NESTING = 32
PICKLE_NESTING = 1024
PICKLE_STEPS = 1 << 26  # pickle instructions; torch needs about 30 for each tensor
EXPANDED_BYTES = 1 << 30
DIMENSIONS = 16
ELEMENTS = 1 << 40
AXIS = 1 << 22
REPEATS = 4096
RANKS = 1 << 16
AVERAGED = 1000  # checkpoints
EXTRA_FILES = 1000  # in one subfolder


def enforce(what: str, value: int, limit: int) -> None:
    """Raise if the value is above the limit. ``what`` is the subject of the message."""
    if value > limit:
        raise CkptflowError(f"{what} is {value:,}, above the limit of {limit:,}.")
