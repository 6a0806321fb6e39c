from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import EXPERT, Experts
from ckptflow.families.config_mappings import ATTENTION_BIAS, sliding_windows
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import UNTIED_HEAD, window_fields
from ckptflow.families.stack_support import (
    AS_IN_MEGATRON,
    IgnoredSetting,
    in_bridge_and_verl,
    in_swift,
)
from ckptflow.model.mappings import SWIFT
from ckptflow.model.rule import ROW_BY_ROW, Rule

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}

_USUAL_LIMIT = IgnoredSetting("swiglu_limit", 7.0, "activation_func_clamp_value")
# Bridge has the published values built in.
_IN_BRIDGE = AS_IN_MEGATRON.ignoring(
    UNTIED_HEAD,
    _USUAL_LIMIT,
    IgnoredSetting("attention_pattern", "WF", window_fields),
    IgnoredSetting("rope_type", "yarn"),
    IgnoredSetting("rope_factor", 32.0, "yarn_rotary_scaling_factor"),
    IgnoredSetting("rope_original_context", 4096, "yarn_original_max_position_embeddings"),
    IgnoredSetting("yarn_beta_fast", 32.0, "yarn_beta_fast"),
    IgnoredSetting("yarn_beta_slow", 1.0, "yarn_beta_slow"),
    IgnoredSetting("yarn_truncate", False, "yarn_correction_range_round_to_int"),
    IgnoredSetting("yarn_mscale", 1.0),
    IgnoredSetting("yarn_mscale_all_dim", 0.0),
)

FAMILIES = [
    Family(
        model_type="gpt_oss",
        hf_class="GptOssForCausalLM",
        blocks=(Attention, Experts),
        fixed_settings={
            "attention_sinks": True,
            "mlp_bias": True,
            "mlp_activation": "clamped_swiglu",
        },
        config_keys={
            "ffn_size": "intermediate_size",
            "num_experts": "num_local_experts",
            "swiglu_limit": "swiglu_limit",
        },
        config_mappings=(ATTENTION_BIAS, sliding_windows(lambda config, layer: layer % 2 == 0)),
        config_defaults={
            "attention_bias": True,
            "sliding_window": 128,
            "head_dim": 64,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "swiglu_limit": 7.0,
            "rope_theta": 150000.0,
            "rope_parameters": _YARN,
        },
        default_context_length=131072,
        config_aliases={"num_experts": "num_experts"},
        fixed_config={"swiglu_alpha": 1.702},
        ignored_config_keys=("experts_per_token", "initial_context_length"),
        tensor_names={
            "mlp.router.weight": "router",
            "mlp.router.bias": "router_bias",
            "mlp.experts.gate_up_proj": Rule(
                (f"{EXPERT}gate", f"{EXPERT}up"),
                interleave=ROW_BY_ROW,
                transposed=True,
                stacked=True,
            ),
            "mlp.experts.gate_up_proj_bias": Rule(
                (f"{EXPERT}gate_bias", f"{EXPERT}up_bias"), interleave=ROW_BY_ROW, stacked=True
            ),
            "mlp.experts.down_proj": Rule(f"{EXPERT}down", transposed=True, stacked=True),
            "mlp.experts.down_proj_bias": Rule(f"{EXPERT}down_bias", stacked=True),
        },
        is_preferred=True,
        stacks=in_bridge_and_verl(_IN_BRIDGE) | {SWIFT: in_swift("gpt_oss").ignoring(_USUAL_LIMIT)},
    )
]
