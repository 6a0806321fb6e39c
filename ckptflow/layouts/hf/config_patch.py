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
    *SCALING_SETTINGS,
)
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "original_max_position_embeddings")
_OUTSIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_CLASS_SETTINGS = ("model_type", "num_labels", "scores_tokens")
_EXPERT_COUNTS = ("num_experts", "num_local_experts")  # transformers takes either for the other


def patch_decoder(source: Config, written: Config, arch: Decoder) -> Config:
    """Return the keys that we write for ``arch``, with all that the source's config has besides."""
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
    if unchanged(_ROPE_SETTINGS):
        return patched | _rope_with_source_keys(source, written)
    stale = [key for key in _ROPE_KEYS if key not in written]
    return {key: value for key, value in patched.items() if key not in stale}


def _rope_with_source_keys(source: Config, written: Config) -> Config:
    """``rope_scaling`` hides ``rope_parameters``, so it gets that one's unknown keys too."""
    kept = {}
    for key in ("rope_parameters", "rope_scaling"):
        if source.get(key):
            kept[key] = (written.get(key) or {}) | source[key]
    if written.get("rope_scaling") and not source.get("rope_scaling"):
        hidden = source.get("rope_parameters") or {}
        if "full_attention" in hidden:
            hidden = rope.flatten_rope_parameters(source)["rope_parameters"]
        others = {key: value for key, value in hidden.items() if key not in _OUTSIDE_SCALING}
        kept["rope_scaling"] = written["rope_scaling"] | others
    return kept


def patch_clip(source: Config, written: Config) -> Config:
    """Return the source's config, with the keys that we write in place of its own."""
    return (
        _merged(source, written) if source.get("model_type") == written["model_type"] else written
    )


def _merged(source: Config, written: Config) -> Config:
    merged = source | written
    for key, value in written.items():
        if isinstance(value, dict) and isinstance(source.get(key), dict):
            merged[key] = _merged(source[key], value)
    return merged


def list_changes(before: Config, after: Config, prefix: str = "") -> Iterator[str]:
    """Describe each key, at any depth, that was added, removed or given another value."""
    for key in sorted(before.keys() | after.keys()):
        name, old, new = prefix + key, before.get(key), after.get(key)
        if key not in after:
            yield f"{name} removed"
        elif key not in before:
            yield f"{name}={_shown(new)} added"
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from list_changes(old, new, f"{name}.")
        elif old != new and _shown(old) != _shown(new):  # NaN is not equal to itself
            yield f"{name}: {_shown(old)} -> {_shown(new)}"


def _shown(value: object) -> str:
    return json.dumps(value, sort_keys=True)
