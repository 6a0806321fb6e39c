"""OLMoE: Qwen3-MoE's tensors, with QK norms over all heads."""

from ckptflow.blocks.experts import Experts
from ckptflow.blocks.full_norm_attention import OlmoeAttention
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import UNTIED_HEAD, rope_types_besides
from ckptflow.families.stack_support import (
    IgnoredSetting,
    StackSupport,
    in_bridge_and_verl,
    in_swift,
)
from ckptflow.model.mappings import SWIFT

_IN_BRIDGE = StackSupport(has_tp=False).ignoring(
    UNTIED_HEAD,
    rope_types_besides(),
    IgnoredSetting("num_kv_heads", lambda settings: settings["num_heads"]),
    IgnoredSetting("normalize_router", False, lambda settings: {"moe_router_pre_softmax": False}),
)

FAMILIES = [
    Family(
        model_type="olmoe",
        hf_class="OlmoeForCausalLM",
        blocks=(OlmoeAttention, Experts),
        fixed_settings={"qk_norm": True, "full_qk_norm": True},
        config_keys={
            "ffn_size": "intermediate_size",
            "normalize_router": "norm_topk_prob",
            "head_dim": None,
        },
        config_defaults={"rms_norm_eps": 1e-5, "norm_topk_prob": False},
        default_context_length=4096,
        config_aliases={"num_experts": "num_experts", "head_dim": "head_dim"},
        fixed_config={"clip_qkv": None, "sliding_window": None},
        classifiers=(),
        required_setting="full_qk_norm",
        stacks={**in_bridge_and_verl(_IN_BRIDGE), SWIFT: in_swift("olmoe")},
    )
]
