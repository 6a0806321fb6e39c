"""The members of the decoder family, by Hugging Face ``model_type``.

Each states what sets it apart. Where files do not name the type, the first member with the right
traits is taken.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Variant(NamedTuple):
    hf_class: str
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: bool = False
    sliding_window: bool = False  # may have one
    hf_defaults: Mapping[str, Any] = {}  # what transformers assumes, where that is not Llama's
    hf_keys: Mapping[str, str] = {}  # fact -> key of config.json, where that is not Llama's
    hf_names: Mapping[str, str] = {}  # key under a layer -> the kinds in it, where not Llama's


VARIANTS = {
    "llama": Variant("LlamaForCausalLM"),
    "mistral": Variant(
        "MistralForCausalLM",
        sliding_window=True,
        hf_defaults={"sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": Variant("Qwen2ForCausalLM", qkv_bias=True, hf_defaults={"num_key_value_heads": 32}),
    "qwen3": Variant(
        "Qwen3ForCausalLM", qk_norm=True, hf_defaults={"num_key_value_heads": 32, "head_dim": 128}
    ),
    "mixtral": Variant(
        "MixtralForCausalLM",
        experts=True,
        sliding_window=True,
        hf_defaults={"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        hf_names={
            "block_sparse_moe.gate.weight": "router",
            "block_sparse_moe.experts.{expert}.w1.weight": "expert_gate",
            "block_sparse_moe.experts.{expert}.w3.weight": "expert_up",
            "block_sparse_moe.experts.{expert}.w2.weight": "expert_down",
        },
    ),
    "qwen3_moe": Variant(
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        experts=True,
        hf_defaults={"num_key_value_heads": 4, "norm_topk_prob": False},
        hf_keys={
            "ffn_size": "moe_intermediate_size",
            "num_experts": "num_experts",
            "normalize_router": "norm_topk_prob",
        },
    ),
}
