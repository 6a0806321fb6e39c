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
    """Put Gemma 3's two sets of ``rope_parameters`` under its keys of transformers 4."""
    by_layer = get_typed(config, "rope_parameters", dict, _CONFIG)
    if not by_layer:
        return config
    if not {"full_attention", "sliding_attention"} <= by_layer.keys():
        raise UnsupportedError("rope_parameters needs both full_attention and sliding_attention")
    local = read_scaling(get_typed(by_layer, "sliding_attention", dict, _CONFIG), _CONFIG)[0]
    if local["rope_type"] != "default":
        raise UnsupportedError("RoPE scaling in the layers with a window is not supported")
    full = get_typed(by_layer, "full_attention", dict, _CONFIG)
    full = full | get_typed(config, "rope_scaling", dict, _CONFIG)
    base = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    return config | {"rope_parameters": full, "rope_scaling": None} | base


def get_scaling(config: Config, default: Config) -> Config:
    """transformers 5 has ``rope_parameters``; 4 has ``rope_theta`` and ``rope_scaling``."""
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
    given = {key: value for key, value in rope.items() if value}
    settings = {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0} | pick_settings(given, _YARN_KEYS)
    factor = config_value(rope, "factor", Positive, where=where)
    mscale, all_dim = given.get("mscale"), given.get("mscale_all_dim")
    gain = config_value(rope, "attention_factor", Positive | None, where=where)
    if gain is not None and (gain != 1 or factor > 1):
        if gain < 1 or factor <= 1 or all_dim:
            raise UnsupportedError(f"YaRN's attention_factor={gain:g} is not supported here")
        mscale = (gain - 1) / (0.1 * math.log(factor))
    elif not (mscale and all_dim):
        if all_dim or mscale not in (None, 1):  # transformers and DeepSeek's own code then differ
            raise UnsupportedError("YaRN needs both mscale and mscale_all_dim, or neither")
        mscale = 1.0
    return settings | {
        "yarn_mscale": mscale,
        "yarn_mscale_all_dim": all_dim or 0.0,
        "yarn_truncate": bool(rope.get("truncate", True)),
    }


def write_scaling(rope: Rope) -> Config:
    scaling = {"rope_type": rope.rope_type} | as_config(
        rope.settings, _SCALING_KEYS[rope.rope_type]
    )
    if rope.rope_type != "yarn":
        return scaling
    scaling |= {"type": "yarn"} | as_config(
        rope.settings, _YARN_KEYS
    )  # DeepSeek's own code reads "type"
    if rope.yarn_mscale_all_dim:
        scaling |= {"mscale": rope.yarn_mscale, "mscale_all_dim": rope.yarn_mscale_all_dim}
    elif rope.yarn_mscale != 1:
        scaling["attention_factor"] = rope.yarn_gain(rope.yarn_mscale)
    return scaling if rope.yarn_truncate else scaling | {"truncate": False}
