"""Refuses checkpoints whose tensor names or shapes show that they are no plain, whole model."""

import re

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.layouts.checkpoint import StoredTensors

_ADAPTER = re.compile(r"(^|[._])lora_[AaBb]($|[._])|\.adapter\.linear_(in|out)\.")
_QUANTISED = re.compile(r"\.(qweight|qzeros|weight_scale(_inv)?|weight_packed|SCB|absmax|_amax)$")
_FLAT = re.compile(r"(^|\.)_?flat_param(_\d+)?$")


def refuse_special_tensors(stored: StoredTensors, path: str) -> None:
    """Refuse LoRA tensors, quantised weights and FSDP's flat parameters."""
    keys_and_dtypes = (
        (key, tensor.dtype) for tensors in stored.values() for key, tensor in tensors.items()
    )
    for key, dtype in dict.fromkeys(keys_and_dtypes):  # hundreds of ranks may have the same
        if _ADAPTER.search(key):
            what, remedy = "a LoRA adapter that peft did not save", "Merge it with its trainer"
        elif _QUANTISED.search(key) or dtype.startswith("float8"):
            what = "quantised weights"
            remedy = "source.dequantize needs a config.json with a quantization_config"
        elif _FLAT.search(key):
            what, remedy = "FSDP's flat parameters", "Save a full state dict"
        else:
            continue
        raise CkptflowError(f"{path} holds {what} ({key}), which is not supported. {remedy}.")


def refuse_placeholders(stored: StoredTensors, path: str, from_deepspeed: bool) -> None:
    """Refuse the shape (0,), which ZeRO-3 and FSDP save for a parameter that was not gathered.

    Any empty tensor counts in a DeepSpeed file, or where all are empty. Elsewhere only an empty
    ``weight`` does.
    """
    for tensors in stored.values():
        empty = [key for key, tensor in tensors.items() if tensor.shape == (0,)]
        if not from_deepspeed and len(empty) < len(tensors):
            empty = [key for key in empty if key.endswith("weight")]
        if empty:
            raise CkptflowError(
                f"{path} holds empty placeholders for {join_first_few(empty, 2)}, as ZeRO-3 and "
                "FSDP save parameters that were not gathered. The weights are in the ranks' "
                "shards: set source.path to their folder, such as global_step500."
            )
