"""DeepSeek-V4. Its release has other keys than transformers, in its config and for its tensors."""

import re
from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks import hyper_connections
from ckptflow.blocks.compressed_attention import (
    HEAVY,
    RATIOS,
    SPARSE,
    UNIT_GAIN,
    WINDOW_ONLY,
    CompressedAttention,
)
from ckptflow.blocks.hashed_experts import FIXED_SETTINGS, HashedExperts
from ckptflow.blocks.hyper_connections import HyperConnections, HyperHead, HyperMtpProjection
from ckptflow.families.config_mappings import layer_numbers
from ckptflow.families.family import Family, MtpNames
from ckptflow.families.stack_support import IgnoredSetting, StackSupport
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
from ckptflow.model.settings import Fraction, Settings

_LAYER_TYPES = {
    WINDOW_ONLY: "sliding_attention",
    SPARSE: "compressed_sparse_attention",
    HEAVY: "heavily_compressed_attention",
}
_RATES = {
    "compress_rates": {_LAYER_TYPES[letter]: RATIOS[letter] for letter in (SPARSE, HEAVY)},
    "compress_rate_csa": RATIOS[SPARSE],
    "compress_rate_hca": RATIOS[HEAVY],
}
_YARN_KEYS = {
    "rope_factor": "factor",
    "rope_original_context": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
# From transformers' names to the release's, in this order. It saves a mixture of the two.
_RENAMES = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.self_attn\.": ".attn.",
    r"\.mlp\.": ".ffn.",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".ffn_norm.",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"\.sinks$": ".attn_sink",
    r"\.(compressor\.)?indexer\.scorer\.": ".indexer.",
    r"\.compressor\.indexer\.q_b_proj\.": ".indexer.wq_b.",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"\.compressor\.kv_norm\.": ".compressor.norm.",
    r"\.compressor\.gate_proj\.": ".compressor.wgate.",
    r"\.position_bias$": ".ape",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.q_a_norm\.": ".q_norm.",
    r"\.(q_a|q_b|kv|o_a|o_b)_proj\.": r".w\1.",
    r"\.e_score_correction_bias$": ".bias",
    r"\.gate_proj\.": ".w1.",
    r"\.down_proj\.": ".w2.",
    r"\.up_proj\.": ".w3.",
}
_ANY_RENAME = re.compile("|".join(_RENAMES))


def _as_released(key: str) -> str:
    if _ANY_RENAME.search(key):
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
    return key


def _require_usual_rates(config: dict[str, Any]) -> dict[str, Any]:
    for key, usual in _RATES.items():
        if config.get(key) not in (None, usual):
            raise UnsupportedError(f"{format_setting(key, config[key])} is not supported")
    return config


def _read_compression(config: Config) -> Settings:
    layers = len(layer_numbers(config))
    letters: dict[object, str] = {name: letter for letter, name in _LAYER_TYPES.items()}
    letters |= {ratio: letter for letter, ratio in RATIOS.items()}
    listed = config_value(config, "compress_ratios", list[int], [])
    listed = config_value(config, "layer_types", list[str | int], listed)
    pattern = "".join(letters.get(each, "?") for each in listed[:layers])
    if "?" in pattern or len(pattern) < layers:
        raise UnsupportedError("compress_ratios must have 0, 4 or 128 for each layer")
    return {"compress_pattern": pattern}


def _write_compression(settings: Settings) -> dict[str, Any]:
    pattern = settings["compress_pattern"]
    return {
        "compress_ratios": [RATIOS[letter] for letter in pattern] + [0] * settings["mtp_layers"],
        "layer_types": [_LAYER_TYPES[letter] for letter in pattern],
    }


def _list_mlp_types(hash_layers: int, layers: int) -> list[str]:
    return ["hash_moe"] * hash_layers + ["moe"] * (layers - hash_layers)


def _read_experts(config: Config) -> Settings:
    layers = len(layer_numbers(config))
    counted = _list_mlp_types(read_count(config, "num_hash_layers", 3), layers)
    listed = config_value(config, "mlp_layer_types", list[str], counted)[:layers]
    if listed != _list_mlp_types(hash_layers := listed.count("hash_moe"), layers):
        raise UnsupportedError("mlp_layer_types must have hash_moe first, and then moe")
    return {
        "hash_layers": hash_layers,
        "shared_ffn_size": read_size(config, "moe_intermediate_size"),
    }


def _write_experts(settings: Settings) -> dict[str, Any]:
    hash_layers = settings["hash_layers"]
    types = _list_mlp_types(hash_layers, settings["num_layers"])
    return {"num_hash_layers": hash_layers, "mlp_layer_types": types}


def _read_rope(config: Config) -> Settings:
    head_dim = read_size(config, "head_dim") or 1
    fraction = (read_size(config, "qk_rope_head_dim") or head_dim / 8) / head_dim
    fraction = config_value(config, "partial_rotary_factor", Fraction, fraction)
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config_value(config, key, dict[str, Any], {})
    in_both = {"partial_rotary_factor": fraction}
    main = {"rope_type": "default", "rope_theta": config["rope_theta"]} | in_both
    compress = {"attention_factor": 1} | rope | in_both
    compress["rope_theta"] = config["compress_rope_theta"]
    if "main" in rope or "compress" in rope:  # as transformers saves it
        main, compress = (config_value(rope, name, dict[str, Any]) for name in ("main", "compress"))
    base = main.get("rope_theta")
    if not base or main != {"rope_type": "default", "rope_theta": base} | in_both:
        raise UnsupportedError("the layers that do not compress must have an unscaled RoPE")
    if not compress.get("rope_theta") or compress.get("partial_rotary_factor") != fraction:
        raise UnsupportedError("the compressed layers need the same partial_rotary_factor")
    bases = {"window_rope_theta": base, "rope_theta": compress["rope_theta"]}
    return bases | {"rope_head_dim": int(head_dim * fraction)} | _read_scaling(compress)


def _read_scaling(rope: Config) -> Settings:
    """Return the compressed layers' scaling: none, or a YaRN that leaves the amplitude alone."""
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return {"rope_type": "default"}
    known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "attention_factor"}
    settings = {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0} | pick_settings(rope, _YARN_KEYS)
    is_plain = rope.keys() <= known.union(_YARN_KEYS.values()) and rope.get("attention_factor") == 1
    if rope_type != "yarn" or not is_plain or settings.keys() != _YARN_KEYS.keys():
        raise UnsupportedError(
            "its RoPE scaling must be yarn, with a factor, an original_max_position_embeddings "
            "and an attention_factor of 1"
        )
    return settings | UNIT_GAIN | {"rope_type": "yarn"}


def _write_rope(settings: Settings) -> dict[str, Any]:
    yarn = {"type": "yarn", "rope_type": "yarn"} | as_config(settings, _YARN_KEYS)
    return {
        "rope_theta": settings["window_rope_theta"],
        "compress_rope_theta": settings["rope_theta"],
        "qk_rope_head_dim": settings["rope_head_dim"],
        "partial_rotary_factor": settings["rope_head_dim"] / settings["head_dim"],
        "rope_scaling": yarn if settings["rope_type"] == "yarn" else None,
    }


_MAPPINGS = (
    ConfigMapping(
        ("compress_pattern",),
        ("compress_ratios", "layer_types"),
        _read_compression,
        _write_compression,
    ),
    ConfigMapping(
        ("hash_layers", "shared_ffn_size"),
        ("num_hash_layers", "mlp_layer_types"),
        _read_experts,
        _write_experts,
    ),
    ConfigMapping(
        ("window_rope_theta", "rope_theta", "rope_head_dim", *_YARN_KEYS),
        (
            "rope_parameters", "rope_scaling", "rope_theta", "compress_rope_theta",
            "qk_rope_head_dim", "partial_rotary_factor",
        ),
        _read_rope,
        _write_rope,
    ),
)  # fmt: skip
_MTP = MtpNames(
    config_key="num_nextn_predict_layers",
    layer_prefix="mtp.0.",
    tensors={
        "mtp.0.enorm.weight": "mtp_embed_norm",
        "mtp.0.hnorm.weight": "mtp_hidden_norm",
        "mtp.0.e_proj.weight": "mtp_embed_proj",
        "mtp.0.h_proj.weight": "mtp_hidden_proj",
        "mtp.0.norm.weight": "mtp_final_norm",
        **{f"mtp.0.{name}": name for name in hyper_connections.HEAD_TENSORS},
    },
    copies={"mtp.0.emb.tok_emb.weight": "embed", "mtp.0.head.weight": "head"},
    projection=HyperMtpProjection,
)

FAMILIES = [
    Family(
        model_type="deepseek_v4",
        hf_class="DeepseekV4ForCausalLM",
        blocks=(CompressedAttention, HashedExperts, HyperConnections),
        outer_blocks=(HyperHead,),
        fixed_settings={**FIXED_SETTINGS, "num_kv_heads": 1},
        config_keys={"rope_theta": None},
        config_mappings=_MAPPINGS,
        config_defaults={
            "head_dim": 512,
            "q_lora_rank": 1024,
            "o_groups": 8,
            "o_lora_rank": 1024,
            "sliding_window": 128,
            "index_n_heads": 64,
            "index_head_dim": 128,
            "index_topk": 512,
            "rope_theta": 1e4,
            "compress_rope_theta": 16e4,
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "hc_mult": 4,
            "hc_sinkhorn_iters": 20,
        },
        default_context_length=1048576,
        config_aliases={"intermediate_size": "ffn_size", "num_local_experts": "num_experts"},
        normalize_config=_require_usual_rates,
        fixed_config={
            "hc_eps": hyper_connections.EPSILON,
            "n_shared_experts": 1,
            "norm_topk_prob": True,
            "num_key_value_heads": 1,
            "scoring_func": "sqrtsoftplus",
        },
        ignored_config_keys=(*_RATES, "topk_method"),
        windows_change_shapes=True,
        classifiers=(),
        layer_prefix="layers.{layer}.",
        outer_tensor_names={
            "embed.weight": "embed",
            "norm.weight": "final_norm",
            "head.weight": "head",
        },
        normalize_key=_as_released,
        mtp=_MTP,
        required_setting="compress_pattern",
        stacks={
            BRIDGE: StackSupport(
                ignored_settings=(IgnoredSetting("rope_type", "yarn"),),
                bridge_code=r"deepseek\.deepseek_v4_(config|hybrid_provider)\."
                r"DeepSeekV4(Hybrid)?Model(Builder|Config|Provider)"
                r"|hybrid\.hybrid_provider\.transformer_engine_hybrid_stack_spec",
            ),
        },
    )
]
