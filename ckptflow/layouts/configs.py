"""Reading other people's configs: every key is mapped, harmless, fixed, or named as unknown."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ckptflow.base.errors import CkptflowError
from ckptflow.families.base import Architecture, Settings
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.storage import Place

T = TypeVar("T")

# An unknown key with one of these in its name may bear on the forward pass.
_FORWARD_WORDS = {
    "act", "activation", "alibi", "attention", "attn", "embedding", "expert", "experts", "glu",
    "layer", "layernorm", "logit", "logits", "moe", "mup", "norm", "qk", "qkv", "residual", "rope",
    "rotary", "router", "softmax", "window",
}  # fmt: skip
_KIND_NAMES = {dict: "a mapping", list: "a list", int: "a whole number", str: "text"}


def pick_settings(config: Mapping[str, Any], keys: Mapping[str, str]) -> Settings:
    """The facts in a config, given each fact's key there."""
    return {setting: config[key] for setting, key in keys.items() if config.get(key) is not None}


def as_config(arch: Architecture, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(arch, setting) for setting, key in keys.items()}


def get_typed(config: Mapping[str, Any], key: str, kind: type[T], where: Place | str) -> T:
    """A key's value; if it is absent or switched off, the empty value of its kind."""
    value = config.get(key)
    if not is_enabled(value):
        return kind()
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if kind is list and isinstance(value, tuple):
        value = list(value)
    if type(value) is not kind:
        raise CkptflowError(
            f"{where} has {format_setting(key, value)}; expected {_KIND_NAMES[kind]}."
        )
    return value


def is_enabled(value: object) -> bool:
    return value not in (None, False, "", [], (), {})


def format_setting(key: object, value: object) -> str:
    """``key=value``, short whatever a file holds."""
    scalars = str | int | float | None
    listed = value if isinstance(value, list | tuple) else [value]
    if len(listed) > 16 or not all(isinstance(each, scalars) for each in listed):
        value = "..."
    return f"{key!s:.80}={value!s:.60}"


def unknown_settings(
    config: Mapping[Any, Any], known: Collection[str], where: str, prefix: str = ""
) -> list[UnknownSetting]:
    return [
        UnknownSetting(
            format_setting(prefix + key, value), where, _may_change_outputs(prefix + key)
        )
        for key, value in config.items()
        if isinstance(key, str) and key not in known and is_enabled(value)
    ]


def _may_change_outputs(key: str) -> bool:
    return not _FORWARD_WORDS.isdisjoint(key.lower().replace(".", "_").split("_"))
