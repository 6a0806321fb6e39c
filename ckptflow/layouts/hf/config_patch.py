"""Writes an output's config.json as a patch of the source's, and lists what differs."""

import json
from collections.abc import Iterator

from ckptflow.families import Decoder
from ckptflow.layouts.hf import decoder_config, rope
from ckptflow.layouts.hf.rope import Config
from ckptflow.model.rope import SCALING_SETTINGS

_ROPE_SETTINGS = (
    "rope_type",
    "rope_theta",
    "window_rope_theta",
    "rotary_fraction",
    "rope_head_dim",
    *SCALING_SETTINGS,
)
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "original_max_position_embeddings")
_OUTSIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_CLASS_SETTINGS = ("model_type", "num_labels", "scores_tokens")
_EXPERT_COUNTS = ("num_experts", "num_local_experts")  # transformers takes either for the other


def patch_decoder(source: Config, written: Config, arch: Decoder) -> Config:
    """Return the ``source`` config, updated with the keys ``written`` for ``arch``.

    Where the class or the RoPE is unchanged, the source's own keys for it are kept.
    """
    if not source:
        return written
    settings = arch.neutral_settings() | Decoder.normalize_settings(
        decoder_config.read(source).settings
    )

    def unchanged(names: tuple[str, ...]) -> bool:
        return all(settings[name] == arch.settings[name] for name in names)

    patched = source | written
    if unchanged(_CLASS_SETTINGS):  # Ministral 8B, for one, has Mistral's class
        patched |= {key: source[key] for key in ("model_type", "architectures") if source.get(key)}
    if source.get("hidden_act") == "swish":
        patched["hidden_act"] = "swish"
    if arch.num_experts:
        patched |= {key: arch.num_experts for key in _EXPERT_COUNTS if key in source}
    if unchanged(_ROPE_SETTINGS) and arch.family.has_own_rope:
        others = {key: value for key, value in patched.items() if key not in _ROPE_KEYS}
        return others | {key: source[key] for key in _ROPE_KEYS if key in source}
    if unchanged(_ROPE_SETTINGS):
        return patched | _rope_with_source_keys(source, written)
    stale = [key for key in _ROPE_KEYS if key not in written]
    return {key: value for key, value in patched.items() if key not in stale}


def _rope_with_source_keys(source: Config, written: Config) -> Config:
    """Return the ``written`` RoPE dicts, updated with those of the ``source`` config.

    transformers ignores ``rope_parameters`` where there is a ``rope_scaling``, so a newly written
    ``rope_scaling`` also gets the keys of the source's ``rope_parameters``.
    """
    kept = {}
    for key in ("rope_parameters", "rope_scaling"):
        if source.get(key):
            kept[key] = (written.get(key) or {}) | source[key]
    if written.get("rope_scaling") and not source.get("rope_scaling"):
        parameters = source.get("rope_parameters") or {}
        if "full_attention" in parameters:  # Gemma 3 has a set for each type of layer
            parameters = rope.flatten_rope_parameters(source)["rope_parameters"]
        others = {key: value for key, value in parameters.items() if key not in _OUTSIDE_SCALING}
        kept["rope_scaling"] = written["rope_scaling"] | others
    return kept


def patch_clip(source: Config, written: Config) -> Config:
    """Return the source's config, with the keys that we write in place of its own."""
    return (
        merge_nested(source, written)
        if source.get("model_type") == written["model_type"]
        else written
    )


def merge_nested(source: Config, written: Config) -> Config:
    merged = source | written
    for key, value in written.items():
        if isinstance(value, dict) and isinstance(source.get(key), dict):
            merged[key] = merge_nested(source[key], value)
    return merged


def list_changes(before: Config, after: Config, prefix: str = "") -> Iterator[str]:
    """Describe each key, at any depth, that was added, removed or given another value."""
    for key in sorted(before.keys() | after.keys()):
        name, old, new = prefix + key, before.get(key), after.get(key)
        if key not in after:
            yield f"{name} removed"
        elif key not in before:
            is_long = name.endswith("quantization_config")  # it names every module
            yield f"{name} added" if is_long else f"{name}={_as_json(new)} added"
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from list_changes(old, new, f"{name}.")
        elif old != new and _as_json(old) != _as_json(new):  # NaN is not equal to itself
            yield f"{name}: {_as_json(old)} -> {_as_json(new)}"


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)
