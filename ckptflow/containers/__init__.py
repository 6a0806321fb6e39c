"""File formats, with no knowledge of models: each indexes a file, and lays out a new one."""

from collections.abc import Callable
from typing import Any

from ckptflow.base.errors import CkptflowError
from ckptflow.containers import (
    distributed_writing,
    gguf,
    mindspore,
    safetensors,
    torch_file,
    torch_writing,
)
from ckptflow.containers.base import SAFETENSORS_MARK, FileSpec, Frame, reject_other_formats
from ckptflow.storage import Place
from ckptflow.storage.files import reject_placeholder

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")

_FRAMES: dict[str, Callable[[FileSpec], Frame]] = {
    "safetensors": safetensors.frame,
    "torch": torch_writing.frame,
    "distcp": distributed_writing.frame,
    "mindspore": mindspore.frame,
    "gguf": gguf.frame,
}


def frame(file: FileSpec) -> Frame:
    """Yield a file's pieces in order: header bytes, and a ``Hole`` where tensor data goes.

    A tensor's CRC is a ``Crc`` piece, which is zero until the tensor has been written.
    """
    return _FRAMES[file.container](file)


def container_of(path: Place) -> str:
    """Identify a file's format by its content, since ``.bin`` and ``.ckpt`` are ambiguous."""
    head = reject_placeholder(path)
    if head[4:9] == SAFETENSORS_MARK:
        return "safetensors"
    reject_other_formats(path, head)
    if head.startswith((b"PK", b"\x80")):  # a zip, or the pickle of torch's pre-zip format
        return "torch"
    if path.suffix == ".safetensors":
        return "safetensors"
    if head.startswith(b"\x0a") and path.suffix == ".ckpt":  # the tag of protobuf field 1
        return "mindspore"
    raise CkptflowError(
        f"{path} is not a safetensors, torch or MindSpore file: it begins with {head[:12]!r}. "
        "If it is compressed or encrypted, unpack it; otherwise download it again."
    )


def read_tree(path: Place) -> Any:
    """Return a weight file's nested contents, as ``torch.load`` would, reading only headers.

    Each tensor is a ``Stored``, which says where in the file its bytes are.
    """
    readers = {"safetensors": safetensors, "torch": torch_file, "mindspore": mindspore}
    return readers[container_of(path)].read(path)
