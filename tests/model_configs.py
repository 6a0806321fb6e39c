"""The configs of tiny models that hide no mistake.

No two sizes are equal, heads / KV heads is not the number of KV heads, the rotary permutation is
neither the identity nor its own inverse, and norms, biases, theta and epsilon are not the defaults.
"""

SIZES = {
    "hidden_size": 96,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "intermediate_size": 168,
    "num_hidden_layers": 4,
    "vocab_size": 116,
    "max_position_embeddings": 512,
    "rms_norm_eps": 3e-4,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
DECODERS = {
    "llama": ("llama", {}),
    "llama_mha": ("llama", {"num_key_value_heads": 12, "rope_theta": 10000.0}),
    "llama3_tied": (
        "llama",
        {
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
            "rope_scaling": LLAMA3_ROPE,
            "max_position_embeddings": 131072,
        },
    ),
    "mistral": ("mistral", {"head_dim": 10, "sliding_window": 11}),
    "qwen2": ("qwen2", {"vocab_size": 101}),
    "qwen3": ("qwen3", {"head_dim": 14}),
    "mixtral": ("mixtral", {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 14, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 36},
    ),
}

ABSENT = object()  # for a key of SIZES that a family's config does not have
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
ROUTED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 20,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.75,
    "n_group": 1,
    "topk_group": 1,
}
LATENT = ROUTED | {
    "num_key_value_heads": 12,
    "head_dim": ABSENT,
    "q_lora_rank": 44,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "rms_norm_eps": 1e-6,  # which transformers gives the latent norms, whatever the config says
}
DEEPSEEK_YARN = YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK_V3 = LATENT | {"n_group": 4, "topk_group": 2, "rope_scaling": DEEPSEEK_YARN}
GLM = ROUTED | {
    "head_dim": 16,
    "partial_rotary_factor": 0.75,
    "attention_bias": True,
    "use_qk_norm": True,
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 36,
    "shared_expert_intermediate_size": 52,
}
DELTA_NET = {
    "num_key_value_heads": 2,
    "head_dim": 20,
    "partial_rotary_factor": 0.5,
    "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 4,
    "linear_key_head_dim": 6,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 14,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
QWEN3_5 = DELTA_NET | {
    "rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 1], "mrope_interleaved": True}
}
GEMMA = {
    "head_dim": 14,
    "query_pre_attn_scalar": 22,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_local_base_freq": 3000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
CLASSIC = dict.fromkeys(["num_key_value_heads", "head_dim", "rms_norm_eps"], ABSENT)
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The families that the release of 0.1.0 refused.
NEWER = {
    "deepseek_v3": ("deepseek_v3", DEEPSEEK_V3),
    "deepseek_v3_mtp": ("deepseek_v3", DEEPSEEK_V3),
    "kimi_k2": ("deepseek_v3", LATENT | {"rope_scaling": DEEPSEEK_YARN | {"beta_fast": 1.0}}),
    "moonlight": ("deepseek_v3", LATENT | {"q_lora_rank": None}),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | {"rope_scaling": DEEPSEEK_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "glm4_moe": ("glm4_moe", GLM),
    "glm4_moe_mtp": ("glm4_moe", GLM),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT),
    "qwen2_moe": ("qwen2_moe", QWEN_EXPERTS),
    "qwen2_moe_sparse": ("qwen2_moe", QWEN_EXPERTS | {"decoder_sparse_step": 2}),
    "qwen3_moe_dense": ("qwen3_moe", DECODERS["qwen3_moe"][1] | {"mlp_only_layers": [0, 3]}),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS),
    "qwen3_next_mtp": ("qwen3_next", DELTA_NET | QWEN_EXPERTS),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | QWEN_EXPERTS | {"intermediate_size": ABSENT}),
    "qwen3_5_mtp": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_vision": ("qwen3_5", QWEN3_5),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 14,
            "intermediate_size": 52,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "sliding_window": 11,
            "rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        },
    ),
    "gpt2": (
        "gpt2",
        CLASSIC
        | TOKEN_IDS
        | {
            "intermediate_size": ABSENT,
            "rope_theta": ABSENT,
            "n_inner": 168,
            "layer_norm_epsilon": 3e-4,
            "tie_word_embeddings": True,
        },
    ),
    "gpt_neox": (
        "gpt_neox",
        CLASSIC
        | {
            "rope_theta": ABSENT,
            "rotary_emb_base": 50000,
            "rotary_pct": 0.75,
            "layer_norm_eps": 3e-4,
            "use_parallel_residual": False,
        },
    ),
    "phi3": (
        "phi3",
        TOKEN_IDS | {"head_dim": ABSENT, "sliding_window": 11, "partial_rotary_factor": 0.75},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3_vision": ("gemma3", GEMMA),
    "llama_yarn": ("llama", {"rope_scaling": YARN}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2_windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    ),
    "ministral": (
        "ministral",
        {"sliding_window": 11, "layer_types": ["full_attention", *["sliding_attention"] * 3]},
    ),
    "llama_reward": ("llama", TOKEN_IDS | {"num_labels": 1}),
    "qwen2_value": ("qwen2", {"num_labels": 1}),
}
BAILING = ROUTED | {"head_dim": 16, "partial_rotary_factor": 0.75, "n_group": 4, "topk_group": 2}
HUNYUAN = {
    "head_dim": 14,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 36,
    "num_shared_experts": 2,
    "router_scaling_factor": 1.75,
}
# With few heads, many of the indexer's scores would be 0, and ties would choose the tokens.
INDEXER = {"index_n_heads": 32, "index_head_dim": 18, "index_topk": 7}
# Mamba has four groups, so that each of two TP ranks has more than one.
NEMOTRON_H = dict.fromkeys(["rms_norm_eps", "rope_theta"], ABSENT) | {
    "hybrid_override_pattern": "M-*M",
    "head_dim": 14,
    "mamba_num_heads": 8,
    "mamba_head_dim": 18,
    "n_groups": 4,
    "ssm_state_size": 10,
    "chunk_size": 16,
}
NEMOTRON_3 = NEMOTRON_H | {
    "hybrid_override_pattern": "ME*E",  # like pairs of attention and an MLP, but for Mamba
    "n_routed_experts": 12,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 52,
    "routed_scaling_factor": 1.75,
}
FEW_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 36}
# The families that the release of 0.2.0 refused. Only the newest Megatron runs them.
NEWEST = {
    "hy_v3": ("hy_v3", HUNYUAN),
    "hy_v3_mtp": ("hy_v3", HUNYUAN),
    "mimo_mtp": ("mimo", {"head_dim": ABSENT}),
    "bailing": ("bailing_moe_v2", BAILING),
    "bailing_mtp": ("bailing_moe_v2", BAILING),
    "sarvam_moe": ("sarvam_moe", BAILING),
    "sarvam_mla": ("sarvam_mla", DEEPSEEK_V3 | {"q_lora_rank": None}),
    "deepseek_v32": ("deepseek_v32", DEEPSEEK_V3 | INDEXER),
    "glm5": ("glm_moe_dsa", LATENT | INDEXER),
    "glm5_shared": ("glm_moe_dsa", LATENT | INDEXER | {"index_topk_pattern": "FSFS"}),
    "glm5_mtp": ("glm_moe_dsa", LATENT | INDEXER | {"index_topk_pattern": "FSFS"}),
    "nemotron_h": ("nemotron_h", NEMOTRON_H),
    "nemotron_3": ("nemotron_h", NEMOTRON_3),
    "nemotron_3_mtp": ("nemotron_h", NEMOTRON_3 | {"moe_latent_size": 44}),
    "minimax_m2": ("minimax_m2", FEW_EXPERTS | {"head_dim": 16, "rotary_dim": 12}),
    "olmoe": ("olmoe", FEW_EXPERTS | {"head_dim": ABSENT, "num_key_value_heads": 12}),
    "smollm3": ("smollm3", TOKEN_IDS | {"head_dim": ABSENT, "no_rope_layers": [1, 0, 0, 1]}),
    "seed_oss": ("seed_oss", {"head_dim": 14}),
    "glm": ("glm", TOKEN_IDS | {"head_dim": 16, "partial_rotary_factor": 0.75}),
}
# As the 31B. Bridge gives the values' norm this epsilon, and pads the vocabulary to this size.
GEMMA4 = {
    "vocab_size": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": ABSENT,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.5,
            "rope_theta": 200.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 3000.0},
    },
    "head_dim": 14,
    "global_head_dim": 20,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
}
GEMMA4_E2B = GEMMA4 | {
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 256,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_MOE = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 36,
    "rms_norm_eps": 1e-5,  # which Bridge gives the norm after attention
}
# Its layer with the ratio 128 matters only in a longer text, such as LONG_TOKENS.
DEEPSEEK_V4 = INDEXER | {
    "rms_norm_eps": 1e-6,
    "intermediate_size": ABSENT,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 44,
    "o_groups": 3,
    "o_lora_rank": 14,
    "index_head_dim": 16,
    "index_topk": 3,
    "sliding_window": 11,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rope_theta": 3000.0,
    "rope_parameters": YARN,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.75,
    "num_hash_layers": 1,
    "swiglu_limit": 2.0,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 5,
    "num_nextn_predict_layers": 0,
}
# verify=logits refuses these.
WITHOUT_REFERENCE = {
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_e2b": ("gemma4_text", GEMMA4_E2B),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "deepseek_v4": ("deepseek_v4", DEEPSEEK_V4),
    "deepseek_v4_mtp": ("deepseek_v4", DEEPSEEK_V4),
}
ALL = DECODERS | NEWER | NEWEST | WITHOUT_REFERENCE
# transformers lacks these, and has the same model under another name: its model_type and its class.
STAND_INS = {
    "kimi_k2": ("deepseek_v3", "DeepseekV3ForCausalLM"),
    "mimo": ("qwen2", "MiMoForCausalLM"),
    "bailing_moe_v2": ("sarvam_moe", "BailingMoeV2ForCausalLM"),
}
VISION_CONFIGS = {
    "qwen3_5": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_heads": 2,
        "out_hidden_size": SIZES["hidden_size"],
        "num_position_embeddings": 4,
        "patch_size": 2,
    },
    "gemma3": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
    },
}
