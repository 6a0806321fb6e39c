"""Convert model checkpoints between layouts. The names here are the whole public API."""

from ckptflow.api import convert, diff, open_checkpoint, verify
from ckptflow.base.errors import CkptflowError
from ckptflow.base.version import __version__

__all__ = ["CkptflowError", "__version__", "convert", "diff", "open_checkpoint", "verify"]
