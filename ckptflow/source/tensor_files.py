"""Detects files of tensors by their headers, and files of training state by their names."""

import re
from typing import NamedTuple

from ckptflow.base.errors import CkptflowError, is_retryable
from ckptflow.containers import WEIGHT_SUFFIXES, read_tree
from ckptflow.containers.base import SAFETENSORS_MARK
from ckptflow.containers.state_dict import flatten
from ckptflow.storage import Place

# What Trainer, accelerate, DeepSpeed, verl, Megatron-LM, Bridge and NeMo save to resume from.
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|optim|scheduler|rng_state|random_states|scaler|sampler|data"
    r"|dl_state_dict|distrib_optim|(latest_)?train_state|train_dataloader\w*|\w*optim_states"
    r"|(optim|extra_state)_world_size_\d+_rank_\d+)([-_](rank)?\d+)*\.(pt|pth|bin|pkl)"
)
_STATE_FOLDER = re.compile(r"optim(izer)?(_\d+)?")
_TORCH_PICKLE_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_OTHER_SIGNATURES = (b"GGUF", b"\x89HDF", b"\x93NUMPY")
# These formats have no signature, or are zips like torch's.
_OTHER_SUFFIXES = (".onnx", ".onnx_data", ".msgpack", ".ot", ".tflite", ".npz", ".distcp", ".nemo")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")  # which are not opened
_LFS_POINTER = b"version https://git-lfs"


class Contents(NamedTuple):
    """The tensors in a file. ``sizes`` is None where they cannot be listed."""

    sizes: dict[str, int] | None  # the number of elements, by key
    other_format: bool = False  # an export for another runtime, one rank's shard, or an archive


def is_training_state(name: str) -> bool:
    """Return whether a file, or a folder above it, is named as optimizer, RNG or data state."""
    *folders, file = name.split("/")
    return bool(_TRAINING_STATE.fullmatch(file)) or any(map(_STATE_FOLDER.fullmatch, folders))


def read_contents(path: Place) -> Contents | None:
    """List the tensors in a file from its header. Return None if it holds no tensors.

    ``Contents(None)`` means that the file may hold tensors, but they cannot be listed.
    """
    if not path.is_file():
        return None
    try:
        with path.open() as file:
            header = file.read(256)
    except PermissionError:
        return Contents(None) if path.suffix in WEIGHT_SUFFIXES else None
    if header.startswith(_OTHER_SIGNATURES) or path.name.endswith(_OTHER_SUFFIXES):
        return Contents(None, other_format=True)
    is_torch_pickle = _TORCH_PICKLE_MAGIC in header[:32]
    is_pickle = header.startswith(b"\x80") and not is_torch_pickle  # pickle's PROTO opcode
    is_placeholder = path.suffix in WEIGHT_SUFFIXES and (
        not header or header.startswith(_LFS_POINTER)
    )
    if is_placeholder or path.name.endswith(_ARCHIVES) or (is_pickle and b"numpy" in header):
        return Contents(None, other_format=True)
    if is_pickle and b"_rebuild_" in header:  # tensors that pickle.dump wrote
        return Contents(None)
    is_torch = is_torch_pickle or (header.startswith(b"PK") and _is_torch_zip(path, header))
    is_mindspore = path.suffix == ".ckpt" and header.startswith(b"\x0a")  # a protobuf field tag
    if not (is_torch or is_mindspore or header[4:9] == SAFETENSORS_MARK):
        return None
    try:
        tensors = flatten({"": read_tree(path)}, path)
    except CkptflowError as error:
        if is_retryable(error):
            raise
        return Contents(None)  # damaged or sharded, so only its name can give it a role
    sizes = {key.removeprefix("."): tensor.size for key, tensor in tensors.items()}
    return Contents(sizes) if sizes else None


def _is_torch_zip(path: Place, header: bytes) -> bool:
    """Return whether a zip file is torch's, by its suffix or its first member's name.

    That name is in the header. A TorchScript archive begins with its data folder.
    """
    return path.suffix in WEIGHT_SUFFIXES or b"/data" in header
