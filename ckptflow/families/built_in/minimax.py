"""MiniMax-M2: Mixtral's tensors, with a sigmoid router and QK norms over all heads."""

from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.full_norm_attention import FullNormAttention
from ckptflow.families.built_in import mistral
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import rope_types_besides
from ckptflow.families.stack_support import AS_IN_MEGATRON, in_bridge_and_verl, in_swift
from ckptflow.model.config import Config, ConfigMapping, config_value, read_size
from ckptflow.model.mappings import SWIFT
from ckptflow.model.settings import Fraction, Settings


def _read_rotary_dim(config: Config) -> Settings:
    """Return the part of each head that is rotated, which the publisher gives as a size."""
    head_dim, rotary_dim = read_size(config, "head_dim"), read_size(config, "rotary_dim")
    by_size = rotary_dim / head_dim if rotary_dim and head_dim else None
    fraction = config_value(config, "partial_rotary_factor", Fraction, by_size or 1.0)
    if by_size and int(head_dim * fraction) != rotary_dim:
        raise UnsupportedError(f"rotary_dim={rotary_dim} contradicts partial_rotary_factor")
    return {"rotary_fraction": fraction}


def _write_rotary_dim(settings: Settings) -> dict[str, Any]:
    return {"rotary_dim": int(settings["head_dim"] * settings["rotary_fraction"])}


FAMILIES = [
    Family(
        model_type="minimax_m2",
        hf_class="MiniMaxM2ForCausalLM",
        blocks=(FullNormAttention, Experts),
        fixed_settings={
            "router_score": "sigmoid",
            "normalize_router": True,
            "qk_norm": True,
            "full_qk_norm": True,
        },
        config_keys={
            "ffn_size": "intermediate_size",
            "num_experts": "num_local_experts",
            "rotary_fraction": "partial_rotary_factor",
        },
        config_mappings=(
            ConfigMapping(
                ("rotary_fraction",), ("rotary_dim",), _read_rotary_dim, _write_rotary_dim
            ),
        ),
        config_defaults={"rope_theta": 5e6, "num_key_value_heads": 8, "head_dim": 128},
        default_context_length=196608,
        config_aliases={"num_experts": "num_experts"},
        # transformers ignores these, and servers follow them.
        fixed_config={
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
            "shared_intermediate_size": 0,
            "sliding_window": None,
        },
        ignored_config_keys=("mtp_transformer_layers", "num_mtp_modules", "use_mtp"),
        classifiers=(),
        has_remote_code=True,
        tensor_names={
            **mistral.MIXTRAL_NAMES,
            "block_sparse_moe.e_score_correction_bias": "router_balance",
        },
        names_in_memory={
            "block_sparse_moe.e_score_correction_bias": ("mlp.e_score_correction_bias",)
        },
        required_setting="full_qk_norm",
        stacks={
            **in_bridge_and_verl(AS_IN_MEGATRON.ignoring(rope_types_besides())),
            SWIFT: in_swift("minimax_m2"),
        },
    )
]
