"""Config values that a stack might not follow, for each family that some stack has."""

from tests.model_configs import YARN

_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {
    "yarn": {"rope_scaling": YARN},
    "yarn_betas": {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 2.0}},
}
_LINEAR = {"linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}}
_TIED = {"tied": {"tie_word_embeddings": True}}
# Megatron has no YaRN on a part of each head.
_WITH_PARTIAL_ROPE = _TIED | _LINEAR | {"llama3": {"rope_scaling": _LLAMA3}}
_USUAL = _WITH_PARTIAL_ROPE | _YARN | {"unrounded": {"rope_scaling": YARN | {"truncate": False}}}
_WINDOW = {"window": {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}}
_QWEN_EXPERTS = {
    "normalised": {"norm_topk_prob": True},
    "not_normalised": {"norm_topk_prob": False},
    "dense_first": {"mlp_only_layers": [0]},
    "dense_between": {"mlp_only_layers": [1]},
}
_ROUTED = {
    "groups": {"n_group": 4, "topk_group": 2},
    "one_shared": {"n_shared_experts": 1},
    "no_dense": {"first_k_dense_replace": 0},
}
_DELTA_NET = {
    "uneven_layers": {"layer_types": ["full_attention", *["linear_attention"] * 3]},
    "published_layers": {"layer_types": [*["linear_attention"] * 3, "full_attention"]},
}
_OTHER_WINDOWS = {"other_windows": {"layer_types": ["full_attention", "sliding_attention"] * 3}}
_GPT_OSS = {
    "published": {"rope_scaling": None, "rope_theta": 150000.0},
    "limit": {"swiglu_limit": 3.0},
}
_PLAIN_GLM = {"plain": {"attention_bias": False, "use_qk_norm": False}}
_FUSED_QKV = {"biases": {"attention_bias": True}, "no_qk_norm": {"use_qk_norm": False}}
_MLP_TYPES = {"dense_between": {"mlp_layer_types": ["sparse", "dense"] * 2}}
_GEMMA4 = {
    "untied": {"tie_word_embeddings": False},
    "own_values": {"attention_k_eq_v": False},
    "no_cap": {"final_logit_softcapping": None},
    "full_first": {"layer_types": ["full_attention", *["sliding_attention"] * 2, "full_attention"]},
    "unpadded": {"vocab_size": 200},
}

# By the name of a test model: the changes in all of its variants, and those of each.
COMMON = {
    "gemma3": {"num_hidden_layers": 6, "layer_types": None, "rms_norm_eps": 1e-5},
    "gpt_oss": {"num_hidden_layers": 6},
}
TEXT = {
    "llama": _USUAL,
    "llama_biases": {},
    "mistral": _USUAL | {"no_window": {"sliding_window": None}},
    "qwen2": _USUAL | _WINDOW,
    "qwen3": _USUAL | _WINDOW,
    "qwen2_moe": _USUAL | _WINDOW | _QWEN_EXPERTS | {"no_bias": {"qkv_bias": False}},
    "qwen3_moe": _USUAL | _WINDOW | _QWEN_EXPERTS,
    "qwen3_next": _WITH_PARTIAL_ROPE | _QWEN_EXPERTS | _DELTA_NET,
    "qwen3_next_mtp": {},
    "qwen3_5": _WITH_PARTIAL_ROPE | _DELTA_NET,
    "qwen3_5_moe": _TIED,
    "qwen3_5_mtp": {},
    "deepseek_v2": _TIED | _YARN,
    "deepseek_v3": _TIED | _YARN | _ROUTED,
    "deepseek_v3_mtp": {},
    "moonlight": {},
    "glm4_moe": _WITH_PARTIAL_ROPE | _ROUTED | _PLAIN_GLM,
    "glm4_moe_mtp": {},
    "glm4_moe_lite": _TIED | _YARN | _ROUTED | _MLP_TYPES,
    "hy_v3": _TIED | _YARN | _LINEAR | _MLP_TYPES,
    "hy_v3_mtp": {},
    "mimo_mtp": {},
    "bailing": _TIED | _LINEAR | _FUSED_QKV | {"no_dense": _ROUTED["no_dense"]},
    "bailing_mtp": {},
    "sarvam_moe": _TIED | _LINEAR | _FUSED_QKV,
    "sarvam_mla": {"no_yarn": {"rope_scaling": None}, "q_rank": {"q_lora_rank": 44}} | _YARN,
    "deepseek_v32": _MLP_TYPES,
    "glm5": _TIED | _MLP_TYPES | {"yarn": _YARN["yarn"], "groups": _ROUTED["groups"]},
    "glm5_shared": {},
    "glm5_mtp": {},
    "nemotron_h": {},
    "nemotron_3": {"groups": _ROUTED["groups"], "mixed": {"hybrid_override_pattern": "M-E*"}},
    "nemotron_3_mtp": {},
    "minimax_m2": _TIED | _LINEAR,
    "olmoe": _TIED
    | _LINEAR
    | {"normalised": {"norm_topk_prob": True}, "grouped": {"num_key_value_heads": 4}},
    "gpt_oss": _TIED | _YARN | _LINEAR | _GPT_OSS | _OTHER_WINDOWS,
    "gemma3": _USUAL | _OTHER_WINDOWS | {"untied": {"tie_word_embeddings": False}},
    "gemma4": _GEMMA4 | {"eps": {"rms_norm_eps": 1e-5}},
    "gemma4_e2b": {"narrow": {"use_double_wide_mlp": False}},
    "gemma4_moe": _GEMMA4,
    "deepseek_v4": _TIED
    | {
        "no_hashes": {"num_hash_layers": 0},
        "no_yarn": {"rope_parameters": None},
        "yarn_betas": {"rope_parameters": _YARN["yarn_betas"]["rope_scaling"]},
        "alike": {"compress_ratios": [4] * 4, "num_hash_layers": 0},
    },
    "deepseek_v4_mtp": {},
}

_ANY_YARN, _DENSE = ("yarn", "yarn_betas", "unrounded"), ("dense_first", "dense_between")
_REFUSED_BY_BOTH_BRIDGES = {
    "qwen3_moe": _DENSE,
    "qwen3_next": _DENSE,
    "gpt_oss": ("linear",),
    "olmoe": ("grouped",),
    "gemma4": ("eps",),
    "gemma3": (*_ANY_YARN, "llama3"),
}
_REFUSED = {
    "bridge": _REFUSED_BY_BOTH_BRIDGES
    | {"qwen3_5": ("linear", "llama3"), "glm5": ("yarn",), "sarvam_mla": ("q_rank",)}
    | {"deepseek_v4": ("no_yarn",)},
    "verl": _REFUSED_BY_BOTH_BRIDGES
    | {"mistral": _ANY_YARN, "gemma3": (*_ANY_YARN, "llama3", "other_windows")}
    | {"sarvam_mla": ("q_rank",)},
    "swift": {"qwen3_next": _DENSE},
}


def is_refused(stack, name, variant):
    return variant in _REFUSED[stack].get(name, ())
