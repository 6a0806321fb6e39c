"""The GGUF keys under an architecture's prefix that ckptflow knows.

Any other key is an unknown setting, even if it is false or 0: llama.cpp has a default of its own
for each key.
"""

from typing import Any

from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.model.config import format_setting
from ckptflow.storage import Place

Keys = dict[str, Any]
EXPERT_WIDTH, POOLING = "expert_feed_forward_length", "pooling_type"
# llama.cpp does not load a file in which one of these has another type.
_TYPES: dict[str, type] = {
    "attention.causal": bool,
    "attention.head_count": int,
    "attention.head_count_kv": int,
    "attention.key_length": int,
    "attention.layer_norm_rms_epsilon": float,
    "attention.value_length": int,
    "block_count": int,
    "context_length": int,
    "embedding_length": int,
    "expert_count": int,
    "expert_group_count": int,
    "expert_group_used_count": int,  # unused while there is one group
    "expert_used_count": int,
    "feed_forward_length": int,
    POOLING: int,
    "rope.dimension_count": int,
    "rope.freq_base": float,
    "rope.scale_linear": float,
    "rope.scaling.attn_factor": float,
    "rope.scaling.factor": float,
    "rope.scaling.finetuned": bool,  # only printed
    "rope.scaling.original_context_length": int,
    "rope.scaling.type": str,
    "vocab_size": int,
}
_TYPE_NAMES = {bool: "true or false", int: "one integer", float: "one float", str: "a string"}


def list_known_keys(architecture: str) -> dict[str, type]:
    """Return the type of each key that is read, or that is known to change nothing."""
    return _TYPES | ({EXPERT_WIDTH: int} if architecture == "qwen3moe" else {})


def select_keys(
    all_keys: Keys, architecture: str, path: Place
) -> tuple[Keys, list[UnknownSetting]]:
    """Return the known model keys without their prefix, and the others as unknown settings."""
    prefix, types = f"{architecture}.", list_known_keys(architecture)
    keys = {k.removeprefix(prefix): value for k, value in all_keys.items() if k.startswith(prefix)}
    known = {key: value for key, value in keys.items() if key in types}
    for key, value in known.items():
        if type(value) is not types[key]:
            setting = format_setting(prefix + key, value)
            raise CkptflowError(f"{path} has {setting}; expected {_TYPE_NAMES[types[key]]}.")
    _require_supported(known, prefix, path)
    unknown = (format_setting(key, value) for key, value in keys.items() if key not in known)
    return known, [UnknownSetting(text, path.name, may_change_outputs=True) for text in unknown]


def _require_supported(keys: Keys, prefix: str, path: Place) -> None:
    if not keys.get("attention.causal", True):
        raise CkptflowError(
            f"{path} has {prefix}attention.causal=false, so its tokens attend in both directions. "
            "Only causal models are read."
        )
    groups = keys.get("expert_group_count", 0)
    if groups and not (groups == 1 and keys.get("expert_count")):
        raise CkptflowError(
            f"{path} has {prefix}expert_group_count={groups}. Routing by groups of experts is not "
            "supported in this architecture."
        )
