"""Finds the keys of other programs' configs that ckptflow does not know."""

from collections.abc import Collection, Mapping
from typing import Any

from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.model.config import format_setting, is_enabled

# An unknown key with one of these in its name may affect the forward pass.
_FORWARD_WORDS = {
    "act", "activation", "alibi", "attention", "attn", "embedding", "expert", "experts", "glu",
    "layer", "layernorm", "logit", "logits", "moe", "mup", "norm", "qk", "qkv", "residual", "rope",
    "rotary", "router", "softmax", "window",
}  # fmt: skip


def unknown_settings(
    config: Mapping[Any, Any], known: Collection[str], where: str, prefix: str = ""
) -> list[UnknownSetting]:
    """Return the config's keys that are not in ``known`` and not None, false, 0 or empty.

    ``where`` names the config in messages, and ``prefix`` is the path to a nested config.
    """
    return [
        UnknownSetting(
            format_setting(prefix + key, value), where, _may_change_outputs(prefix + key)
        )
        for key, value in config.items()
        if isinstance(key, str) and key not in known and is_enabled(value)
    ]


def _may_change_outputs(key: str) -> bool:
    return not _FORWARD_WORDS.isdisjoint(key.lower().replace(".", "_").split("_"))
