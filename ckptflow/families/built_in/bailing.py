"""Bailing (Ling) MoE V2: GLM-4.5's layers, with q, k and v in one matrix."""

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts, choose_mlp
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.families.built_in import deepseek, glm
from ckptflow.families.config_mappings import boolean_key
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import UNROUNDED_YARN, WHOLE_ROPE, rope_types_besides
from ckptflow.families.stack_support import IgnoredSetting, in_swift
from ckptflow.model.mappings import BRIDGE, SWIFT, VERL
from ckptflow.model.rule import with_biases

ALWAYS_QK_NORM = IgnoredSetting("qk_norm", True, "qk_layernorm")
NO_QKV_BIAS = IgnoredSetting("qkv_bias", False, "add_qkv_bias")
_IN_BRIDGE = deepseek.IN_BRIDGE.ignoring(
    glm.ONE_SHARED_EXPERT, ALWAYS_QK_NORM, rope_types_besides("yarn")
)

V2 = Family(
    model_type="bailing_moe_v2",
    hf_class="BailingMoeV2ForCausalLM",
    blocks=(Attention, GatedMlp, Experts),
    choose_blocks=lambda settings, layer: (Attention, choose_mlp(settings, layer)),
    fixed_settings={"router_score": "sigmoid", "normalize_router": True},
    config_keys={
        "router_scale": "routed_scaling_factor",
        "qk_norm": "use_qk_norm",
        "rotary_fraction": "partial_rotary_factor",
    },
    config_mappings=(
        deepseek.EXPERT_GROUPS,
        deepseek.shared_experts("num_shared_experts"),
        deepseek.FIRST_LAYERS_DENSE,
        boolean_key("use_qkv_bias", "qkv_bias"),
    ),
    config_defaults={
        "rope_theta": 600000.0,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "partial_rotary_factor": 1.0,
        "use_qk_norm": True,
        "first_k_dense_replace": 1,
        "num_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 1.0,
    },
    default_context_length=32768,
    fixed_config={
        "score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "norm_topk_prob": True,
        "use_bias": False,
    },
    ignored_config_keys=(
        "embedding_dropout", "moe_shared_expert_intermediate_size", "mtp_loss_scaling_factor",
        "output_dropout", "router_dtype", "use_rmsnorm",
    ),
    classifiers=(),
    has_remote_code=True,
    tensor_names={
        **with_biases({"attention.query_key_value.weight": ("q", "k", "v")}),
        "attention.dense.weight": "o",
        "attention.query_layernorm.weight": "q_norm",
        "attention.key_layernorm.weight": "k_norm",
        "mlp.gate.expert_bias": "router_balance",
    },
    outer_tensor_names={"model.word_embeddings.weight": "embed"},
    mtp=deepseek.MTP_AS_IN_MEGATRON,
    stacks={
        BRIDGE: _IN_BRIDGE,
        VERL: _IN_BRIDGE.ignoring(WHOLE_ROPE, UNROUNDED_YARN),
        SWIFT: in_swift("bailing_moe", lists_layers=True).ignoring(NO_QKV_BIAS),
    },
)  # fmt: skip

FAMILIES = [V2]
