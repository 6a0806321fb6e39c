"""RoPE in config.json, in both directions."""

import math
from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import unknown_settings
from ckptflow.model.config import as_config, config_value, get_typed, pick_settings
from ckptflow.model.rope import Rope
from ckptflow.model.settings import Positive, Settings

Config = dict[str, Any]
_CONFIG = "config.json"
_ORIGINAL = "original_max_position_embeddings"
LLAMA3_KEYS = {
    "rope_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_context": _ORIGINAL,
}
_SCALING_KEYS = {
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": LLAMA3_KEYS,
    "yarn": {"rope_factor": "factor"},
}
_YARN_KEYS = {
    "rope_original_context": _ORIGINAL,
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_ANY_TYPE = {"rope_theta": "rope_theta", "rotary_fraction": "partial_rotary_factor"}
# How images are given positions. For text, all three of their axes are the same.
MROPE_KEYS = ("mrope_section", "mrope_interleaved")
KNOWN_KEYS = {
    "rope_type", "type", "attention_factor", "mscale", "mscale_all_dim", "truncate", *MROPE_KEYS,
    *_ANY_TYPE.values(), *_YARN_KEYS.values(), *LLAMA3_KEYS.values(),
}  # fmt: skip


def flatten_rope_parameters(config: Config) -> Config:
    """Return Gemma 3's config with one set of ``rope_parameters``: that of full attention.

    The base of the sliding-window layers moves to ``rope_local_base_freq``, as in transformers 4.
    """
    by_layer = get_typed(config, "rope_parameters", dict, _CONFIG)
    if not by_layer:
        return config
    if not {"full_attention", "sliding_attention"} <= by_layer.keys():
        raise UnsupportedError("rope_parameters needs both full_attention and sliding_attention")
    sliding = get_typed(by_layer, "sliding_attention", dict, _CONFIG)
    local, _unknown = read_scaling(sliding, _CONFIG)
    if local["rope_type"] != "default":
        raise UnsupportedError("RoPE scaling in the layers with a window is not supported")
    full = get_typed(by_layer, "full_attention", dict, _CONFIG)
    full = full | get_typed(config, "rope_scaling", dict, _CONFIG)
    base = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    return config | {"rope_parameters": full, "rope_scaling": None} | base


def get_scaling(config: Config, default: Config) -> Config:
    """Return the RoPE dict that transformers would use, or ``default`` if the config has none.

    transformers 5 has ``rope_parameters``; 4 has ``rope_theta`` and ``rope_scaling``.
    """
    newer = get_typed(config, "rope_parameters", dict, _CONFIG)
    rope = get_typed(config, "rope_scaling", dict, _CONFIG) or newer or default
    theta = rope.get("rope_theta") or config.get("rope_theta")
    if theta is None and "rope_theta" in rope:
        raise UnsupportedError("its rope_theta is null")
    if newer.get("rope_theta", theta) != theta:  # transformers would drop the newer one in silence
        raise UnsupportedError(
            "rope_scaling hides the theta in rope_parameters; state that as rope_theta too"
        )
    if rope.get("rope_type", rope.get("type")) == "yarn":
        rope = {_ORIGINAL: config.get("max_position_embeddings")} | rope
    return rope | pick_settings(config, {_ORIGINAL: _ORIGINAL})


def read_scaling(rope: Config, where: str) -> tuple[Settings, list[UnknownSetting]]:
    """Return the settings in a ``rope_scaling`` or ``rope_parameters``, and its unknown keys."""
    rope_type = (
        get_typed(rope, "rope_type", str, where) or get_typed(rope, "type", str, where) or "default"
    )
    if rope_type not in _SCALING_KEYS:
        raise UnsupportedError(f"the RoPE type {rope_type!r} is not supported")
    if lacking := [key for key in _SCALING_KEYS[rope_type].values() if rope.get(key) is None]:
        raise UnsupportedError(f"its {rope_type} RoPE scaling lacks {lacking[0]}")
    settings = {"rope_type": rope_type} | pick_settings(rope, _ANY_TYPE | _SCALING_KEYS[rope_type])
    if rope_type == "yarn":
        settings |= _read_yarn(rope, where)
    return settings, unknown_settings(rope, KNOWN_KEYS, where, "rope_scaling.")


def _read_yarn(rope: Config, where: str) -> Settings:
    """Return YaRN's settings, with any ``attention_factor`` restated as an mscale."""
    given = {key: value for key, value in rope.items() if value}
    settings = {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0} | pick_settings(given, _YARN_KEYS)
    factor = config_value(rope, "factor", Positive, where=where)
    mscale, mscale_all_dim = given.get("mscale"), given.get("mscale_all_dim")
    attention_factor = config_value(rope, "attention_factor", Positive | None, where=where)
    if attention_factor is not None and (attention_factor != 1 or factor > 1):
        if attention_factor < 1 or factor <= 1 or mscale_all_dim:
            raise UnsupportedError(
                f"YaRN's attention_factor={attention_factor:g} is not supported here"
            )
        # The inverse of attention_factor = 1 + 0.1 * mscale * ln(factor).
        mscale = (attention_factor - 1) / (0.1 * math.log(factor))
    elif not (mscale and mscale_all_dim):
        # With only one of the two, transformers and DeepSeek's own code differ.
        if mscale_all_dim or mscale not in (None, 1):
            raise UnsupportedError("YaRN needs both mscale and mscale_all_dim, or neither")
        mscale = 1.0
    return settings | {
        "yarn_mscale": mscale,
        "yarn_mscale_all_dim": mscale_all_dim or 0.0,
        "yarn_truncate": bool(rope.get("truncate", True)),
    }


def write_scaling(rope: Rope) -> Config:
    """Return the ``rope_scaling`` dict of config.json."""
    scaling = {"rope_type": rope.rope_type} | as_config(
        rope.settings, _SCALING_KEYS[rope.rope_type]
    )
    if rope.rope_type != "yarn":
        return scaling
    scaling["type"] = "yarn"  # DeepSeek's own code reads "type"
    scaling |= as_config(rope.settings, _YARN_KEYS)
    if rope.yarn_mscale_all_dim:
        scaling |= {"mscale": rope.yarn_mscale, "mscale_all_dim": rope.yarn_mscale_all_dim}
    elif rope.yarn_mscale != 1:
        scaling["attention_factor"] = rope.yarn_gain(rope.yarn_mscale)
    return scaling if rope.yarn_truncate else scaling | {"truncate": False}
