"""Tiny models, built and saved by transformers, that hide no mistake.

No two sizes are equal, heads / KV heads is not the number of KV heads, the rotary permutation is
neither the identity nor its own inverse, and norms, biases, theta and epsilon are not the defaults.
"""

import copy
import json
import re
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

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
LOADERS = {
    "llama_reward": transformers.AutoModelForSequenceClassification,
    "qwen2_value": transformers.AutoModelForTokenClassification,
    "qwen3_5_vision": transformers.AutoModelForImageTextToText,
    "gemma3_vision": transformers.AutoModelForImageTextToText,
}
# DeepSeek's names for what surrounds an MTP layer, and Qwen's.
MTP_PARTS = {
    "enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "eh_proj.weight": "mtp.fc.weight",
    "shared_head.norm.weight": "mtp.norm.weight",
}
TOKENS = torch.randint(101, (2, 24), generator=torch.Generator().manual_seed(0))
LONG_TOKENS = torch.randint(101, (1, 160), generator=torch.Generator().manual_seed(0))


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 * max(parameter.shape[-1], 1) ** -0.5)
            else:
                parameter.copy_(noise * 0.3 + name.endswith("weight"))
    return model.eval()


@torch.no_grad()
def temper(model, seed):
    """Mends what ``randomise`` leaves without effect, or ill-conditioned."""
    generator = torch.Generator().manual_seed(seed)
    zero_centred = model.config.model_type.startswith(("qwen3_next", "qwen3_5", "gemma3"))
    is_gemma4 = model.config.model_type.startswith("gemma4")
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # a buffer
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.2)
        elif name.endswith("A_log"):  # a delta net that forgets at once is unstable in fp32
            tensor.sub_(4)
        elif name.endswith("gate_up_proj_bias"):  # so that gpt-oss reaches its clamp
            tensor.mul_(25)
        elif name.endswith("layer_scalar"):  # a buffer
            tensor.uniform_(0.6, 1.2, generator=generator)
        elif name.endswith(("put_min", "put_max")):  # bounds, which are infinite at first
            tensor.copy_(tensor.sign() * (2 + torch.rand((), generator=generator)))
        elif name.endswith("tid2eid"):  # each token's experts, all different
            scores = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator)
            tensor.copy_(scores.argsort()[:, : tensor.shape[1]])
        elif name.endswith("std_bias"):
            tensor.normal_(generator=generator)
        elif name.endswith(("router.scale", "per_expert_scale", "std_scale")):
            tensor.uniform_(0.5, 2, generator=generator)
        elif is_gemma4 and name.endswith("q_norm.weight"):  # its scores have no other scale
            tensor.mul_(0.3)
        elif zero_centred and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor.sub_(1)
    return model


def decoder(name, seed=0, **changes):
    """The model that transformers builds, which never has an MTP layer."""
    model_type, own = ALL[name]
    model_type, _ = STAND_INS.get(model_type, (model_type, None))
    settings = {k: copy.deepcopy(v) for k, v in (SIZES | own | changes).items() if v is not ABSENT}
    if model_type in VISION_CONFIGS:
        settings = {
            "text_config": settings,
            "vision_config": dict(VISION_CONFIGS[model_type]),
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
    if model_type == "gemma3":
        settings["mm_tokens_per_image"] = 4
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = LOADERS.get(name, transformers.AutoModelForCausalLM).from_config(config)
    return temper(randomise(model, seed), seed)


def save(name, folder, **changes):
    """Saves the tiny model as its publisher would, and returns the folder."""
    model = decoder(name, **changes)
    model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")
    model_type = "kimi_k2" if name == "kimi_k2" else ALL[name][0]
    if model_type == "deepseek_v4":
        donor = decoder(name, seed=1, **changes) if name.endswith("_mtp") else None
        _use_deepseek_v4s_keys(folder, donor)
    elif name.endswith("_mtp"):
        _add_mtp(folder, model.config, decoder(name, seed=1, **changes), model_type)
    if model_type in STAND_INS:
        _amend_config(folder, model_type=model_type, architectures=[STAND_INS[model_type][1]])
    if model_type == "bailing_moe_v2":
        _use_bailings_keys(folder)
    return folder


def _use_bailings_keys(folder):
    config = json.loads((folder / "config.json").read_text())
    config["num_experts"] = config.pop("n_routed_experts")
    config["num_shared_experts"] = config.pop("n_shared_experts")
    config["use_qkv_bias"] = config.pop("attention_bias")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _as_deepseek_v4_has_them(folder):
    """transformers saves a mixture of the release's keys and its own."""
    renames = {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^lm_head\.": "head.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }
    tensors = {}
    for key, tensor in saved_tensors(folder).items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor.int() if key.endswith("tid2eid") else tensor.clone()
    return tensors


def _use_deepseek_v4s_keys(folder, donor):
    """The MTP layer has the first layer's attention of ``donor``, and its last layer's experts."""
    tensors = _as_deepseek_v4_has_them(folder)
    if donor:
        donor.save_pretrained(folder)
        last, width = donor.config.num_hidden_layers - 1, donor.config.hidden_size
        for key, tensor in _as_deepseek_v4_has_them(folder).items():
            taken = rf"layers\.0\.(?=\w*attn)|layers\.{last}\.(?=\w*ffn)|(?=hc_head|norm)"
            if match := re.match(taken, key):
                tensors["mtp.0." + key[match.end() :]] = tensor
        generator = torch.Generator().manual_seed(2)
        for letter in "eh":
            noise = torch.randn(width + 1, width, generator=generator)
            tensors[f"mtp.0.{letter}norm.weight"] = 1 + 0.3 * noise[0]
            tensors[f"mtp.0.{letter}_proj.weight"] = noise[1:] * width**-0.5
        tensors["mtp.0.emb.tok_emb.weight"] = tensors["embed.weight"].clone()
        tensors["mtp.0.head.weight"] = tensors["head.weight"].clone()
        _amend_config(folder, num_nextn_predict_layers=1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _mtp_keys(model_type, layers):
    """Returns the prefix of a family's MTP layer, and its key for each of DeepSeek's parts."""
    if model_type.startswith("qwen"):
        return "mtp.layers.0.", MTP_PARTS
    prefix, names = f"model.layers.{layers}.", ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    if model_type in ("hy_v3", "bailing_moe_v2"):
        names[-1] = "final_layernorm"
    if model_type == "nemotron_h":
        prefix, names = "mtp.layers.", ["0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"]
    if model_type == "mimo":
        prefix = "model.mtp_layers.0."
        names = ["token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"]
    return prefix, {
        part: f"{prefix}{name}.weight" for part, name in zip(MTP_PARTS, names, strict=True)
    }


def _amend_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys, indent=2))


def _add_mtp(folder, config, donor, model_type):
    """transformers saves no MTP layer, so the last layer of another model becomes one."""
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(folder).items()}
    qwen, layers = model_type.startswith("qwen"), config.num_hidden_layers
    prefix, keys = _mtp_keys(model_type, layers)
    copied = {layers - 1: prefix}
    if model_type == "glm_moe_dsa":  # the last with an indexer
        copied = {layers - 2: prefix}
    if model_type == "nemotron_h":  # attention, and experts
        copied = {layers - 2: f"{prefix}0.", layers - 1: f"{prefix}1."}
    donor.save_pretrained(folder)
    for key, tensor in saved_tensors(folder).items():
        for layer, new_prefix in copied.items():
            _, found, rest = key.partition(f".layers.{layer}.")
            if found:
                tensors[new_prefix + rest] = tensor.clone()

    generator, width = torch.Generator().manual_seed(2), config.hidden_size
    for part, key in keys.items():
        if part == "eh_proj.weight":
            tensor = torch.randn(width, 2 * width, generator=generator) * width**-0.5
        else:
            tensor = torch.randn(width, generator=generator) * 0.3 + (0 if qwen else 1)
        tensors[key] = tensor
    if config.model_type == "deepseek_v3":
        tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _amend_config(folder, **{"mtp_num_hidden_layers" if qwen else "num_nextn_predict_layers": 1})


def add_unused_kv(folder):
    """Gives Gemma 4's layers that share KV the unused keys and values that published files have."""
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(folder).items()}
    for key in [key for key in tensors if key.endswith("self_attn.q_norm.weight")]:
        module, head_dim = key.removesuffix("q_norm.weight"), len(tensors[key])
        if f"{module}k_norm.weight" in tensors:
            continue
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        tensors[f"{module}k_norm.weight"] = tensors[key] + 1
        for name in "kv":
            shape = (text["num_key_value_heads"] * head_dim, text["hidden_size"])
            tensors[f"{module}{name}_proj.weight"] = torch.full(shape, 0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def phi3():
    sizes = {key: value for key, value in SIZES.items() if key != "head_dim"}
    config = transformers.Phi3Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return randomise(transformers.Phi3ForCausalLM(config))


def save_tokenizer(folder, size=SIZES["vocab_size"], end=7, **special):
    """One word for each id, and "<end>" at ``end``."""
    words = {"<end>" if number == end else f"w{number}": number for number in range(size)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", **special
    )
    fast.save_pretrained(folder)
    return folder


def load_config(folder):
    stated = json.loads((folder / "config.json").read_text())
    if stated["model_type"] in STAND_INS:
        known, _ = STAND_INS[stated["model_type"]]
        return transformers.CONFIG_MAPPING[known].from_dict(stated | {"model_type": known})
    return transformers.AutoConfig.from_pretrained(folder)


def _loader(config):
    """The class that the config names, if a causal model's would not load all of it."""
    named = (config.architectures or [""])[0]
    if named.endswith(("Classification", "ForConditionalGeneration")):
        return getattr(transformers, named)
    return transformers.AutoModelForCausalLM


def load_strictly(folder, kind=None):
    folder, given = Path(folder), {}
    if kind is None:
        given["config"] = load_config(folder)
        kind = _loader(given["config"])
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **given
    )
    # transformers passes over an MTP layer only at the number that it has in the published models.
    text_config = model.config.get_text_config()
    if hasattr(text_config, "num_nextn_predict_layers"):
        mtp = rf"model\.((language_model\.)?layers\.{text_config.num_hidden_layers}|mtp_layers)\."
        report["unexpected_keys"] = [k for k in report["unexpected_keys"] if not re.match(mtp, k)]
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(folder, tokens=TOKENS):
    """Of a reward or value model, the score at every position."""
    model = load_strictly(folder)
    if hasattr(model, "score"):
        return model.score(model.model(tokens).last_hidden_state)
    return model(tokens).logits


@torch.no_grad()
def mtp_logits(folder, tokens=TOKENS):
    """The MTP layer sees each state and the token after it, so the last position has none."""
    from transformers.modeling_layers import MtpModel  # which the oldest transformers lacks

    model = load_strictly(folder)
    layers = model.config.num_hidden_layers
    prefix, tensors = f"model.layers.{layers}.", saved_tensors(Path(folder))
    # transformers loads an MTP layer only from a folder, and only under DeepSeek's names.
    renamed = {qwens: prefix + part for part, qwens in MTP_PARTS.items()}
    tensors = {renamed.get(k, k.replace("mtp.layers.0.", prefix)): v for k, v in tensors.items()}
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{layers}.*"]
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, f"{scratch}/model.safetensors", {"format": "pt"})
        model.config.name_or_path = scratch
        drafter = MtpModel.from_pretrained(model)
    hidden = model.model(tokens, use_cache=False).last_hidden_state[:, :-1]
    positions = torch.arange(1, tokens.shape[1]).expand(len(tokens), -1)
    return model.lm_head(drafter.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:]))


def reply(folder):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        load_strictly(folder),
    )
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def saved_tensors(folder):
    """Every tensor of a Hugging Face folder, read by safetensors."""
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        other = found[key]
        assert (other.dtype, other.shape) == (tensor.dtype, tensor.shape), key
        as_bytes = (t.detach().contiguous().reshape(-1).view(torch.uint8) for t in (other, tensor))
        assert torch.equal(*as_bytes), key
