"""Keyword arguments for megatron-core, from Hugging Face's config.json and nothing else.

"config" is for TransformerConfig, with the activation by its name, and "model" is for GPTModel.
"""

from pathlib import Path

from tests import models

_ZERO_CENTRED = ("qwen3_next", "qwen3_5", "gemma3")
_LLAMA_LIKE = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "activation_func": "silu",
}
_CLASSIC = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "add_bias_linear": True,
    "activation_func": "gelu",
}


def describe(folder, mtp=False):
    whole = models.load_config(Path(folder))
    hf = whole.get_text_config().to_dict()
    spec = _gpt2(hf) if hf["model_type"] == "gpt2" else _rotary_decoder(hf)
    spec["model"]["share_embeddings_and_output_weights"] = whole.tie_word_embeddings
    if mtp:
        spec["config"]["mtp_num_layers"] = 1
    if (kind := whole.architectures[0]).endswith("Classification"):
        spec["score"] = {"out_features": whole.num_labels, "bias": "ForToken" in kind}
    return spec | {"vocab": hf["vocab_size"]}


def _gpt2(hf):
    config = {
        "num_layers": hf["n_layer"],
        "hidden_size": hf["n_embd"],
        "ffn_hidden_size": hf["n_inner"] or 4 * hf["n_embd"],
        "num_attention_heads": hf["n_head"],
        "layernorm_epsilon": hf["layer_norm_epsilon"],
        "bias_activation_fusion": True,  # only the fused GELU is the tanh form
    }
    model = {
        "max_sequence_length": hf["n_positions"],
        "position_embedding_type": "learned_absolute",
    }
    return {"config": _CLASSIC | config, "model": model}


def _rotary_decoder(hf):
    kind, heads = hf["model_type"], hf["num_attention_heads"]
    rope = hf["rope_parameters"].get("full_attention", hf["rope_parameters"])
    config = _LLAMA_LIKE | {
        "num_layers": hf["num_hidden_layers"],
        "hidden_size": hf["hidden_size"],
        "ffn_hidden_size": hf.get("intermediate_size") or hf["moe_intermediate_size"],
        "num_attention_heads": heads,
        "num_query_groups": hf.get("num_key_value_heads", heads),
        "kv_channels": hf.get("head_dim") or hf["hidden_size"] // heads,
        "layernorm_epsilon": hf.get("rms_norm_eps") or hf["layer_norm_eps"],
        "add_qkv_bias": kind.startswith("qwen2") or hf.get("attention_bias", False),
        "qk_layernorm": kind.startswith(("qwen3", "gemma3", "apertus"))
        or hf.get("use_qk_norm", False),
    }
    config |= _windows(hf) | _experts(hf) | _delta_net(hf) | _of_one_family(hf)
    if kind.startswith(_ZERO_CENTRED):
        config["layernorm_zero_centered_gamma"] = True
    model = {
        "max_sequence_length": hf["max_position_embeddings"],
        "position_embedding_type": "rope",
        "rotary_base": rope["rope_theta"],
        "rope_scaling": rope["rope_type"] == "llama3",
        "rope_scaling_factor": rope["factor"] if rope["rope_type"] == "llama3" else 8.0,
        "seq_len_interpolation_factor": rope["factor"] if rope["rope_type"] == "linear" else None,
        "rotary_percent": rope.get("partial_rotary_factor", 1.0),
    }
    spec = {"config": config, "model": model}
    if "kv_lora_rank" in hf:
        config |= _latent_attention(hf, rope)
    elif rope["rope_type"] == "yarn":
        model["position_embedding_type"] = "yarn"
        config |= _yarn(rope)
    if kind == "gemma3_text":
        spec["gemma"] = {"local_base": hf["rope_parameters"]["sliding_attention"]["rope_theta"]}
    return spec


def _of_one_family(hf):
    match hf["model_type"]:
        case "apertus":
            return {"gated_linear_unit": False, "activation_func": "xielu"}
        case "gpt_neox":
            return _CLASSIC
        case "gemma3_text":
            scale = hf["query_pre_attn_scalar"] ** -0.5
            return {"activation_func": "tanh_gelu", "softmax_scale": scale}
        case "gpt_oss":
            return {
                "add_bias_linear": True,
                "softmax_type": "learnable",
                "activation_func": "quick_gelu",
                "activation_func_clamp_value": 7.0,
                "glu_linear_offset": 1.0,
            }
    return {"add_bias_linear": True} if hf.get("mlp_bias") else {}


def _windows(hf):
    if not hf.get("sliding_window"):
        return {}
    config = {"window_size": (hf["sliding_window"] - 1, 0)}
    if kinds := hf.get("layer_types"):
        config["window_attn_skip_freq"] = [int(kind == "sliding_attention") for kind in kinds]
    return config


def _yarn(rope):
    return {
        "yarn_rotary_scaling_factor": rope["factor"],
        "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
        "yarn_beta_fast": rope.get("beta_fast", 32.0),
        "yarn_beta_slow": rope.get("beta_slow", 1.0),
        "yarn_mscale": 1.0,
        "yarn_mscale_all_dim": 0.0,
        "yarn_correction_range_round_to_int": rope.get("truncate", True),
    }


def _latent_attention(hf, rope):
    config = {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": hf["q_lora_rank"],
        "kv_lora_rank": hf["kv_lora_rank"],
        "qk_head_dim": hf["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": hf["qk_rope_head_dim"],
        "v_head_dim": hf["v_head_dim"],
        "kv_channels": hf["v_head_dim"],  # which only the local attention reads
        "rotary_base": rope["rope_theta"],
        "rope_type": "yarn" if rope["rope_type"] == "yarn" else "rope",
        "rotary_scaling_factor": rope.get("factor", 1.0),
    }
    same = "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"
    return config | {key: rope[key] for key in same if key in rope}


def _delta_net(hf):
    if "linear_attention" not in (hf.get("layer_types") or ()):
        return {}
    return {key: value for key, value in hf.items() if key.startswith("linear_")} | {
        "experimental_attention_variant": "gated_delta_net",
        "linear_attention_freq": [int(kind == "linear_attention") for kind in hf["layer_types"]],
        "attention_output_gate": True,
    }


def _experts(hf):
    count = hf.get("n_routed_experts") or hf.get("num_local_experts") or hf.get("num_experts")
    if not count:
        return {}
    config = {
        "num_moe_experts": count,
        "moe_ffn_hidden_size": hf.get("moe_intermediate_size") or hf["intermediate_size"],
        "moe_router_topk": hf["num_experts_per_tok"],
        "moe_router_pre_softmax": not hf.get("norm_topk_prob", True),
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "allgather",  # the others open a CUDA stream
    }
    if not all(sparse := _sparse_layers(hf)):
        config["moe_layer_freq"] = sparse
    if width := hf.get("shared_expert_intermediate_size"):
        config |= {"moe_shared_expert_intermediate_size": width, "moe_shared_expert_gate": True}
    return config | (_deepseek_router(hf) if "n_routed_experts" in hf else {})


def _sparse_layers(hf):
    if kinds := hf.get("mlp_layer_types"):
        return [int(kind == "sparse") for kind in kinds]
    dense = {*range(hf.get("first_k_dense_replace", 0)), *(hf.get("mlp_only_layers") or ())}
    step = hf.get("decoder_sparse_step", 1)
    return [int(i not in dense and (i + 1) % step == 0) for i in range(hf["num_hidden_layers"])]


def _deepseek_router(hf):
    config = {
        "moe_shared_expert_intermediate_size": hf["n_shared_experts"] * hf["moe_intermediate_size"],
        "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
    }
    if hf["model_type"] != "deepseek_v2":
        config |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    if (hf["n_group"] or 1) > 1:
        config |= {
            "moe_router_num_groups": hf["n_group"],
            "moe_router_group_topk": hf["topk_group"],
        }
    return config
