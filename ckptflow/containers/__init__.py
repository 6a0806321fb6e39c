"""File formats, with no knowledge of models: each indexes a file, and lays out a new one."""

from collections.abc import Callable, Sequence
from typing import Any

from ckptflow.base.errors import CkptflowError
from ckptflow.containers import distributed, gguf, mindspore, safetensors, torch_file
from ckptflow.containers.base import SAFETENSORS_MARK, FileSpec, Frame, reject_other_formats
from ckptflow.storage import Place
from ckptflow.storage.files import reject_placeholder

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")

_FRAMES: dict[str, Callable[[FileSpec, Sequence[int]], Frame]] = {
    "safetensors": safetensors.frame,
    "torch": torch_file.frame,
    "distcp": distributed.frame,
    "mindspore": mindspore.frame,
    "gguf": gguf.frame,
}


def frame(file: FileSpec, crcs: Sequence[int] | None = None) -> Frame:
    """Return a file's bytes, with holes for its tensors.

    Without the items' CRCs, all lengths are right, but some header bytes are not.
    """
    return _FRAMES[file.container](file, crcs or [0] * len(file.items))


def container_of(path: Place) -> str:
    """Identify a file's format by its content, since ``.bin`` and ``.ckpt`` are ambiguous."""
    head = reject_placeholder(path)
    if head[4:9] == SAFETENSORS_MARK:
        return "safetensors"
    reject_other_formats(path, head)
    if head.startswith((b"PK", b"\x80")):
        return "torch"
    if path.suffix == ".safetensors":
        return "safetensors"
    if head.startswith(b"\x0a") and path.suffix == ".ckpt":
        return "mindspore"
    raise CkptflowError(
        f"{path} is not a safetensors, torch or MindSpore file: it begins with {head[:12]!r}. "
        "If it is compressed or encrypted, unpack it; otherwise download it again."
    )


def read_tree(path: Place) -> Any:
    """Return a file's contents, with ``Stored`` recipes for tensors. Only headers are read."""
    readers = {"safetensors": safetensors, "torch": torch_file, "mindspore": mindspore}
    return readers[container_of(path)].read(path)
