"""Hunyuan V3: GLM-4.5's layers, with QK norms and no biases."""

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import SHARED, Experts, choose_mlp
from ckptflow.blocks.mlp import GatedMlp, hf_mlp_names
from ckptflow.families.built_in import deepseek, glm
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import DENSE_LAYERS_FIRST_IN_SWIFT, rope_types_besides
from ckptflow.families.stack_support import WITH_LISTED_LAYERS, in_swift
from ckptflow.model.mappings import BRIDGE, SWIFT

FAMILIES = [
    Family(
        model_type="hy_v3",
        hf_class="HYV3ForCausalLM",
        blocks=(Attention, GatedMlp, Experts),
        choose_blocks=lambda settings, layer: (Attention, choose_mlp(settings, layer)),
        fixed_settings={"router_score": "sigmoid", "qk_norm": True, "normalize_router": True},
        config_keys={"router_scale": "router_scaling_factor"},
        config_mappings=(
            deepseek.shared_experts("num_shared_experts"),
            glm.ONE_DENSE_LAYER_UNLESS_LISTED,
        ),
        config_defaults={
            "rms_norm_eps": 1e-5,
            "rope_theta": 11158840.0,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "num_shared_experts": 1,
            "router_scaling_factor": 2.826,
        },
        default_context_length=131072,
        config_aliases={"num_experts": "num_experts", "expert_hidden_dim": "ffn_size"},
        # transformers ignores these, and servers follow them.
        fixed_config=dict.fromkeys(
            ("moe_router_use_sigmoid", "moe_router_enable_expert_bias", "qk_norm", "route_norm"),
            True,
        ),
        ignored_config_keys=(
            "enable_attention_fp32_softmax",
            "enable_lm_head_fp32",
            "enable_moe_fp32_combine",
        ),
        classifiers=(),
        tensor_names={
            "mlp.router.gate.weight": "router",
            "mlp.expert_bias": "router_balance",
            **hf_mlp_names("mlp.shared_mlp", SHARED),
        },
        names_in_memory={
            "mlp.expert_bias": ("mlp.e_score_correction_bias",),
            "mlp.shared_mlp.": ("mlp.shared_experts.",),
        },
        mtp=deepseek.MTP_AS_IN_MEGATRON,
        stacks={
            BRIDGE: WITH_LISTED_LAYERS.ignoring(rope_types_besides("yarn")),
            SWIFT: in_swift("hy_v3", lists_layers=True).ignoring(DENSE_LAYERS_FIRST_IN_SWIFT),
        },
    )
]
