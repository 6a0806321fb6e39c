"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention, an MLP or experts."""

import math
from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.experts import EXPERT, SHARED
from ckptflow.blocks.mamba import Mamba2
from ckptflow.blocks.nope_attention import NopeAttention
from ckptflow.blocks.squared_relu import SquaredReluExperts, SquaredReluMlp
from ckptflow.families.built_in import deepseek
from ckptflow.families.family import Family, MtpNames
from ckptflow.families.stack_support import AS_IN_MEGATRON, StackSupport, in_swift
from ckptflow.model.block import Block
from ckptflow.model.config import (
    Config,
    ConfigMapping,
    as_config,
    config_value,
    format_setting,
    pick_settings,
    read_size,
)
from ckptflow.model.mappings import BRIDGE, SWIFT, VERL
from ckptflow.model.settings import Settings

_BLOCKS: dict[str, type[Block]] = {
    "M": Mamba2,
    "*": NopeAttention,
    "-": SquaredReluMlp,
    "E": SquaredReluExperts,
}
_MTP_PATTERN = "*E"
_LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), "M"),
    **dict.fromkeys(("attention", "full_attention"), "*"),
    "mlp": "-",
    "moe": "E",
}
_EXPERT_KEYS = {
    **deepseek.EXPERT_KEYS,
    "ffn_size": "moe_intermediate_size",
    "experts_per_token": "num_experts_per_tok",
    "shared_ffn_size": "moe_shared_expert_intermediate_size",
    "expert_groups": "n_group",
    "chosen_groups": "topk_group",
}
_NO_TIME_STEP_LIMIT = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


def _choose_blocks(settings: Settings, layer: int) -> list[type[Block]]:
    if not settings["layer_pattern"]:
        raise ValueError("it needs source.base, or model.layer_pattern")
    is_mtp = layer >= settings["num_layers"]
    letters = _MTP_PATTERN if is_mtp else settings["layer_pattern"][layer]
    return [_BLOCKS[letter] for letter in letters]


def _read_pattern(config: Config) -> str:
    """Return a letter for each layer. transformers prefers its list to the publisher's pattern."""
    listed = config_value(config, "layers_block_type", list[str], [])
    pattern = "".join(_LETTERS.get(name, "?") for name in listed)
    pattern = pattern or config_value(config, "hybrid_override_pattern", str, "")
    if "M" not in pattern or set(pattern) - _BLOCKS.keys():
        raise UnsupportedError("its layers must be Mamba, with attention, MLPs or experts")
    return pattern


def _normalize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the number of layers, which transformers takes from the pattern."""
    if (limit := config.get("time_step_limit")) not in _NO_TIME_STEP_LIMIT:
        raise UnsupportedError(f"{format_setting('time_step_limit', limit)} is not supported")
    return config | {"num_hidden_layers": len(_read_pattern(config))}


def _read_layers(config: Config) -> Settings:
    pattern, mlp_size = _read_pattern(config), read_size(config, "intermediate_size")
    if "E" not in pattern:  # transformers saves the experts' keys all the same
        return {"layer_pattern": pattern, "ffn_size": mlp_size}
    return pick_settings(config, _EXPERT_KEYS) | {
        "layer_pattern": pattern,
        "router_score": "sigmoid",
        "dense_ffn_size": mlp_size,
        "moe_latent_size": read_size(config, "moe_latent_size"),
    }


def _write_layers(settings: Settings) -> dict[str, Any]:
    config = {
        "hybrid_override_pattern": settings["layer_pattern"],
        "intermediate_size": settings["dense_ffn_size"] or settings["ffn_size"],
    }
    if settings["num_experts"]:
        config |= as_config(settings, _EXPERT_KEYS)
        config["moe_latent_size"] = settings["moe_latent_size"] or None
    if settings["mtp_layers"]:
        config["mtp_hybrid_override_pattern"] = _MTP_PATTERN
    return config


def _mlp_names(module: str, prefix: str = "") -> dict[str, str]:
    return {f"{module}.{name}_proj.weight": prefix + name for name in ("up", "down")}


_LAYERS = ConfigMapping(
    settings=("layer_pattern", "router_score", "dense_ffn_size", "moe_latent_size", *_EXPERT_KEYS),
    keys=(
        "hybrid_override_pattern", "layers_block_type", "intermediate_size", "moe_latent_size",
        *_EXPERT_KEYS.values(),
    ),
    read=_read_layers,
    write=_write_layers,
)  # fmt: skip
_MTP = MtpNames(
    config_key="num_nextn_predict_layers",
    layer_prefix="mtp.layers.0.",
    tensors={
        "mtp.layers.0.enorm.weight": "mtp_embed_norm",
        "mtp.layers.0.hnorm.weight": "mtp_hidden_norm",
        "mtp.layers.0.eh_proj.weight": "mtp_proj",
        "mtp.layers.1.final_layernorm.weight": "mtp_final_norm",
    },
    copies={},
    block_prefixes={NopeAttention: "mtp.layers.0.", SquaredReluExperts: "mtp.layers.1."},
)
# Its Bridge fails on transformers' default pattern for MTP, if there is no such layer.
_IN_VERL = StackSupport(
    extra_config=lambda settings: {} if settings["mtp_layers"] else {"mtp_layers_block_type": []}
)

FAMILIES = [
    Family(
        model_type="nemotron_h",
        hf_class="NemotronHForCausalLM",
        blocks=tuple(_BLOCKS.values()),
        choose_blocks=_choose_blocks,
        fixed_settings={"no_rope": True, "mlp_activation": "squared_relu"},
        config_keys={
            "norm_eps": "layer_norm_epsilon",
            **dict.fromkeys(("rope_theta", "ffn_size", "num_experts", "experts_per_token"), None),
        },
        config_mappings=(_LAYERS,),
        config_defaults={
            "layer_norm_epsilon": 1e-5,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "n_groups": 8,
            "conv_kernel": 4,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
            "norm_topk_prob": True,
        },
        default_context_length=4096,
        config_aliases={"attention_head_dim": "head_dim", "norm_eps": "norm_eps"},
        config_synonyms={
            "layer_types": "layers_block_type",
            "num_local_experts": "n_routed_experts",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_conv_bias": "use_conv_bias",
            "mamba_dt_limit": "time_step_limit",
        },
        normalize_config=_normalize_config,
        fixed_config={
            "mlp_hidden_act": "relu2",
            "mamba_hidden_act": "silu",
            "use_conv_bias": True,
            "sliding_window": None,
            "tie_word_embeddings": False,  # transformers ignores it
            **dict.fromkeys(("use_bias", "mamba_proj_bias", "attention_bias", "mlp_bias"), False),
        },
        ignored_config_keys=(
            "chunk_size", "expand", "hidden_dropout", "mamba_ssm_cache_dtype",
            "moe_shared_expert_overlap", "mtp_hybrid_override_pattern", "mtp_layers_block_type",
            "n_shared_experts", "num_logits_to_keep", "rescale_prenorm_residual",
            "residual_in_fp32", "rms_norm_eps", "rope_theta", "time_step_floor", "time_step_limit",
            "time_step_max", "time_step_min", "time_step_rank", "use_mamba_kernels",
        ),
        classifiers=(),
        has_remote_code=True,
        layer_prefix="backbone.layers.{layer}.",
        tensor_names={
            "norm.weight": ("attention_norm", "mlp_norm"),  # whichever the layer has
            **{f"mixer.{name}_proj.weight": name for name in "qkvo"},
            **_mlp_names("mixer"),
            "mixer.gate.weight": "router",
            "mixer.gate.e_score_correction_bias": "router_balance",
            **_mlp_names("mixer.experts.{expert}", EXPERT),
            **_mlp_names("mixer.shared_experts", SHARED),
            "mixer.fc1_latent_proj.weight": "to_latent",
            "mixer.fc2_latent_proj.weight": "from_latent",
        },
        outer_tensor_names={
            "backbone.embeddings.weight": "embed",
            "backbone.norm_f.weight": "final_norm",
        },
        names_in_memory={"backbone.": ("model.",), "embeddings.": ("embedding.",)},
        mtp=_MTP,
        required_setting="mamba_num_heads",
        stacks={BRIDGE: AS_IN_MEGATRON, VERL: _IN_VERL, SWIFT: in_swift("nemotron_h")},
    )
]  # fmt: skip
