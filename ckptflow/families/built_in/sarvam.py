"""Sarvam's two: the 30B has Bailing's tensors, and the 105B has DeepSeek-V3's."""

from dataclasses import replace
from typing import Any

from ckptflow.families.built_in import bailing, deepseek
from ckptflow.families.ignored_settings import WHOLE_ROPE, rope_types_besides
from ckptflow.families.stack_support import IgnoredSetting
from ckptflow.model.config import get_typed
from ckptflow.model.mappings import BRIDGE, VERL

_MOE_CLASS, _MLA_CLASS = "SarvamMoEForCausalLM", "SarvamMLAForCausalLM"
# transformers runs them with other families' classes, and saves those names and these keys.
_CLASSES = {"Glm4MoeForCausalLM": _MOE_CLASS, "DeepseekV3ForCausalLM": _MLA_CLASS}
_SYNONYMS = {
    "n_routed_experts": "num_experts",
    "num_local_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
}
_DEFAULTS = {
    "first_k_dense_replace": 1,
    "num_shared_experts": 1,
    "routed_scaling_factor": 2.5,
}


def _normalize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the publisher's class, and transformers' name for YaRN."""
    classes = get_typed(config, "architectures", list, "config.json")
    config = config | {"architectures": [_CLASSES.get(str(name), name) for name in classes]}
    scaling = get_typed(config, "rope_scaling", dict, "config.json")
    if "deepseek_yarn" in (scaling.get("type"), scaling.get("rope_type")):
        config["rope_scaling"] = scaling | {"rope_type": "yarn"}
    return config


_IN_BRIDGE = deepseek.IN_BRIDGE.ignoring(
    IgnoredSetting("norm_eps", 1e-6, "layernorm_epsilon"),
    IgnoredSetting("router_scale", 2.5, "moe_router_topk_scaling_factor"),
    IgnoredSetting(
        "expert_groups",
        1,
        lambda settings: {
            "moe_router_num_groups": settings["expert_groups"],
            "moe_router_group_topk": settings["chosen_groups"],
        },
    ),
)
_MOE_IN_BRIDGE = replace(
    _IN_BRIDGE.ignoring(bailing.ALWAYS_QK_NORM, bailing.NO_QKV_BIAS, rope_types_besides("yarn")),
    extra_config=lambda _: {"architectures": [_MOE_CLASS]},
    bridge_code=r"sarvam\.\w+\.SarvamMoEModel(Config|Provider)",
)
_MLA_IN_BRIDGE = replace(
    _IN_BRIDGE.ignoring(IgnoredSetting("q_rank", 0)),
    extra_config=lambda _: {"architectures": [_MLA_CLASS]},
)
# verl's Bridge reads nothing of RoPE but its base.
_MOE_IN_VERL = _MOE_IN_BRIDGE.ignoring(
    WHOLE_ROPE,
    IgnoredSetting("rope_type", lambda each: each["rope_type"].replace("yarn", "default")),
)
_MLA_IN_VERL = _MLA_IN_BRIDGE.ignoring(
    IgnoredSetting("rope_factor", 40, "rotary_scaling_factor"),
    IgnoredSetting("rope_original_context", 4096, "original_max_position_embeddings"),
    IgnoredSetting("yarn_beta_fast", 32, "beta_fast"),
    IgnoredSetting("yarn_beta_slow", 1, "beta_slow"),
    IgnoredSetting("yarn_mscale", 1, "mscale"),
    IgnoredSetting("yarn_mscale_all_dim", 1, "mscale_all_dim"),
)

FAMILIES = [
    replace(
        bailing.V2,
        model_type="sarvam_moe",
        hf_class=_MOE_CLASS,
        config_defaults={
            **_DEFAULTS,
            "rope_theta": 8e6,
            "num_key_value_heads": 4,
            "head_dim": 64,
            "partial_rotary_factor": 1.0,
            "use_qk_norm": True,
        },
        default_context_length=131072,
        config_synonyms=_SYNONYMS | {"attention_bias": "use_qkv_bias"},
        normalize_config=_normalize_config,
        names_in_memory={
            "word_embeddings.": ("embed_tokens.",),
            "attention.query_key_value.": tuple(f"self_attn.{name}_proj." for name in "qkv"),
            "attention.dense.": ("self_attn.o_proj.",),
            "attention.query_layernorm.": ("self_attn.q_norm.",),
            "attention.key_layernorm.": ("self_attn.k_norm.",),
            "gate.expert_bias": ("gate.e_score_correction_bias",),
        },
        mtp=None,
        stacks={BRIDGE: _MOE_IN_BRIDGE, VERL: _MOE_IN_VERL},
    ),
    replace(
        deepseek.V3,
        model_type="sarvam_mla",
        hf_class=_MLA_CLASS,
        config_keys=deepseek.EXPERT_KEYS | {"num_experts": "num_experts"},
        config_mappings=(
            deepseek.Q_RANK,
            deepseek.EXPERT_GROUPS,
            deepseek.shared_experts("num_shared_experts"),
            deepseek.FIRST_LAYERS_DENSE,
        ),
        config_defaults=_DEFAULTS | {"norm_topk_prob": True},
        config_aliases={},
        config_synonyms=_SYNONYMS,
        normalize_config=_normalize_config,
        ignored_config_keys=(
            *deepseek.V3.ignored_config_keys,
            "default_theta",
            "embedding_dropout",
            "moe_router_enable_expert_bias",
            "output_dropout",
            "q_head_dim",
            "use_qk_norm",
        ),
        classifiers=(),
        mtp=None,
        is_preferred=False,
        stacks={BRIDGE: _MLA_IN_BRIDGE, VERL: _MLA_IN_VERL},
    ),
]
