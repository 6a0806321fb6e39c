"""Gemma 4's text model, dense or with experts."""

from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.embedding import LogitSoftcap
from ckptflow.blocks.gemma4_attention import FIXED_SETTINGS, Gemma4Attention, Gemma4MoeAttention
from ckptflow.blocks.gemma4_mlp import Gemma4Experts, Gemma4Mlp
from ckptflow.blocks.patterns import FULL, WINDOW, attention_type
from ckptflow.blocks.per_layer_input import PerLayerEmbedding, PerLayerInput
from ckptflow.families.config_mappings import (
    all_but_every_nth,
    boolean_key,
    list_layer_types,
    read_attention_pattern,
)
from ckptflow.families.family import Family
from ckptflow.families.stack_support import IgnoredSetting, StackSupport
from ckptflow.model.block import Block
from ckptflow.model.config import (
    Config,
    ConfigMapping,
    as_config,
    config_value,
    format_setting,
    pick_settings,
    read_count,
    read_size,
)
from ckptflow.model.mappings import BRIDGE
from ckptflow.model.settings import Settings

_Dicts = dict[str, dict[str, Any]]
_HEAD_KEYS = {"global_head_dim": "head_dim", "global_kv_heads": "num_key_value_heads"}
_EXPERT_KEYS = {
    "num_experts": "num_experts",
    "experts_per_token": "top_k_experts",
    "ffn_size": "moe_intermediate_size",
    "shared_ffn_size": "intermediate_size",
}
_DEFAULT_ROPE = {"rope_theta": 1e6, "window_rope_theta": 1e4, "rotary_fraction": 0.25}


def _choose_blocks(settings: Settings, _layer: int) -> list[type[Block]]:
    has_inputs = settings["per_layer_input_size"]
    if not settings["num_experts"]:
        return [Gemma4Attention, Gemma4Mlp, *([PerLayerInput] if has_inputs else [])]
    if has_inputs or settings["kv_shared_layers"]:
        raise ValueError("experts do not go with per-layer inputs or shared KV")
    return [Gemma4MoeAttention, Gemma4Experts]


def _read_attention(config: Config) -> Settings:
    """Return which layers have a window, and the heads of the others."""
    pattern = read_attention_pattern(config, WINDOW, all_but_every_nth("", 6))
    pattern = pattern[:-1] + FULL  # transformers insists
    if WINDOW not in pattern or not config.get("sliding_window"):
        raise UnsupportedError("a Gemma 4 with no sliding_attention is not supported")
    heads = {key: config.get(key) for key in _HEAD_KEYS.values()}
    if "per_layer_config" in config:
        heads |= _read_per_layer_config(config, pattern)
    else:
        heads["head_dim"] = config.get("global_head_dim", 512)
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            heads["num_key_value_heads"] = config["num_global_key_value_heads"]
    window = {"sliding_window": config["sliding_window"], "attention_pattern": pattern}
    return window | pick_settings(heads, _HEAD_KEYS)


def _read_per_layer_config(config: Config, pattern: str) -> dict[str, Any]:
    """Return the keys that the full layers override. They must all do so alike, and no other."""
    listed = config_value(config, "per_layer_config", _Dicts, {})
    by_layer = {
        number.lstrip("0") or "0": {key: own[key] for key in own if own[key] != config.get(key)}
        for number, own in listed.items()
    }
    of_full = by_layer.get(str(len(pattern) - 1), {})
    is_regular = all(
        by_layer.get(str(number), {}) == (of_full if letter == FULL else {})
        for number, letter in enumerate(pattern)
    )
    if not is_regular or not of_full.keys() <= set(_HEAD_KEYS.values()):
        raise UnsupportedError("per_layer_config may only give all full layers the same heads")
    return of_full


def _write_attention(settings: Settings) -> dict[str, Any]:
    """Return the heads in both forms: only newer transformers reads per_layer_config."""
    full_layers = (n for n in range(settings["num_layers"]) if attention_type(settings, n) == FULL)
    return {
        "sliding_window": settings["sliding_window"],
        "layer_types": list_layer_types(settings),
        "global_head_dim": settings["global_head_dim"],
        "num_global_key_value_heads": settings["global_kv_heads"],
        "per_layer_config": {str(n): as_config(settings, _HEAD_KEYS) for n in full_layers},
    }


def _read_rope(config: Config) -> Settings:
    if config.get("rope_scaling"):
        raise UnsupportedError("rope_scaling is not supported in a Gemma 4")
    if config.get("rope_parameters") is None:
        return dict(_DEFAULT_ROPE)
    by_type = config_value(config, "rope_parameters", _Dicts)
    full, window = by_type.get("full_attention", {}), by_type.get("sliding_attention", {})
    settings = {
        "rope_theta": full.get("rope_theta"),
        "window_rope_theta": window.get("rope_theta"),
        "rotary_fraction": full.get("partial_rotary_factor"),
    }
    if None in settings.values() or by_type != _write_rope(settings)["rope_parameters"]:
        raise UnsupportedError(
            "its rope_parameters must be default for sliding_attention, and proportional with a "
            "partial_rotary_factor for full_attention, each with a rope_theta and nothing more"
        )
    return settings


def _write_rope(settings: Settings) -> dict[str, Any]:
    full = {"rope_type": "proportional", "partial_rotary_factor": settings["rotary_fraction"]}
    by_type = {
        "full_attention": full | {"rope_theta": settings["rope_theta"]},
        "sliding_attention": {"rope_type": "default", "rope_theta": settings["window_rope_theta"]},
    }
    return {"rope_parameters": by_type}


def _read_mlp(config: Config) -> Settings:
    if not config.get("enable_moe_block"):
        return {"num_experts": 0, "ffn_size": read_size(config, "intermediate_size")}
    if config.get("hidden_size_per_layer_input") or config.get("num_kv_shared_layers"):
        raise UnsupportedError(
            "enable_moe_block with hidden_size_per_layer_input or num_kv_shared_layers is not "
            "supported"
        )
    return pick_settings(config, _EXPERT_KEYS)


def _write_mlp(settings: Settings) -> dict[str, Any]:
    if settings["num_experts"]:
        return {"enable_moe_block": True} | as_config(settings, _EXPERT_KEYS)
    return {"enable_moe_block": False, "intermediate_size": settings["ffn_size"]}


def _read_per_layer_inputs(config: Config) -> Settings:
    return {
        "per_layer_input_size": read_size(config, "hidden_size_per_layer_input"),
        "per_layer_vocab_size": read_size(config, "vocab_size_per_layer_input"),
        "kv_shared_layers": read_count(config, "num_kv_shared_layers"),
    }


def _write_per_layer_inputs(settings: Settings) -> dict[str, Any]:
    return {
        "hidden_size_per_layer_input": settings["per_layer_input_size"],
        "vocab_size_per_layer_input": settings["per_layer_vocab_size"] or settings["vocab_size"],
        "num_kv_shared_layers": settings["kv_shared_layers"],
    }


def _require_causal(config: dict[str, Any]) -> dict[str, Any]:
    key = "use_bidirectional_attention"
    if config.get(key) not in (None, "vision"):  # text alone is then causal
        raise UnsupportedError(f"{format_setting(key, config[key])} is not supported")
    return config


def _list_unused_keys(settings: Settings) -> list[str]:
    """Return the keys and values of the layers that share KV, which the first releases saved."""
    layers, shared = settings.get("num_layers"), settings.get("kv_shared_layers")
    if type(layers) is not int or type(shared) is not int or shared > limits.REPEATS:
        return []
    return [
        f"model.layers.{layer}.self_attn.{module}.weight"
        for layer in range(layers - shared, layers)
        for module in ("k_proj", "v_proj", "k_norm")
    ]


def _if_dense(name: str, value: Any, field: str = "") -> IgnoredSetting:
    """Return a setting for which only Bridge's dense model has a value of its own."""
    return IgnoredSetting(name, lambda each: each[name] if each["num_experts"] else value, field)


def _vocabulary_in_bridge(settings: Settings) -> int:
    size: int = settings["vocab_size"]
    return size if settings["num_experts"] else size + -size % 128


def _assume_in_bridge(settings: Settings) -> str:
    if not settings["num_experts"] or settings["norm_eps"] == 1e-5:
        return ""
    return "that the norm after attention can take Bridge's epsilon of 1e-5"


_MAPPINGS = (
    ConfigMapping(
        ("sliding_window", "attention_pattern", *_HEAD_KEYS),
        (
            "sliding_window", "layer_types", "per_layer_config", "global_head_dim",
            "num_global_key_value_heads",
        ),
        _read_attention,
        _write_attention,
    ),
    ConfigMapping(tuple(_DEFAULT_ROPE), ("rope_parameters",), _read_rope, _write_rope),
    ConfigMapping(
        tuple(_EXPERT_KEYS), ("enable_moe_block", *_EXPERT_KEYS.values()), _read_mlp, _write_mlp
    ),
    ConfigMapping(
        ("per_layer_input_size", "per_layer_vocab_size", "kv_shared_layers"),
        ("hidden_size_per_layer_input", "vocab_size_per_layer_input", "num_kv_shared_layers"),
        _read_per_layer_inputs,
        _write_per_layer_inputs,
    ),
    ConfigMapping(
        ("final_logit_softcap",),
        ("final_logit_softcapping",),
        lambda config: {"final_logit_softcap": config.get("final_logit_softcapping") or 0.0},
        lambda settings: {"final_logit_softcapping": settings["final_logit_softcap"] or None},
    ),
    boolean_key("attention_k_eq_v", "attention_k_eq_v"),
    boolean_key("use_double_wide_mlp", "double_wide_mlp"),
)  # fmt: skip
IN_BRIDGE = StackSupport(
    bridge_code=r"gemma\.(gemma4_(config|provider|builder)|modeling_gemma4)\."
    r"(Gemma4(Dense)?(Model)?(Config|Provider|Builder)|gemma4_(moe_layer|block)_spec)",
    ignored_settings=(
        _if_dense("norm_eps", 1e-6),  # of the values' norm
        _if_dense("tied_embeddings", True, "share_embeddings_and_output_weights"),
        IgnoredSetting(
            "vocab_size", _vocabulary_in_bridge, lambda _: {"make_vocab_size_divisible_by": 1}
        ),
    ),
    assumption=_assume_in_bridge,
)

FAMILIES = [
    Family(
        model_type="gemma4_text",
        hf_class="Gemma4ForCausalLM",
        blocks=(Gemma4Attention, Gemma4MoeAttention, Gemma4Mlp, Gemma4Experts, PerLayerInput),
        choose_blocks=_choose_blocks,
        outer_blocks=(PerLayerEmbedding, LogitSoftcap),
        fixed_settings=FIXED_SETTINGS,
        config_keys={"rope_theta": None, "ffn_size": None},
        config_mappings=_MAPPINGS,
        config_defaults={
            "vocab_size": 262144,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "sliding_window": 512,
            "tie_word_embeddings": True,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
        },
        default_context_length=131072,
        normalize_config=_require_causal,
        fixed_config={"hidden_activation": "gelu_pytorch_tanh"},
        ignored_config_keys=("use_bidirectional_attention", "hidden_act", "rope_theta"),
        windows_change_shapes=True,
        classifiers=(),
        multimodal_type="gemma4",
        list_unused_keys=_list_unused_keys,
        required_setting="value_norm",
        stacks={BRIDGE: IN_BRIDGE},
    )
]
