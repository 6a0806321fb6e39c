"""The keys in which transformers' families differ from Llama and DeepSeek."""

from ckptflow.checks.reference.mlp import hf_keys, meta_keys
from ckptflow.checks.reference.registry import FamilyKeys
from ckptflow.checks.reference.weights import Transposed

_QWEN_WITH_MTP = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")

REFERENCES = [
    FamilyKeys(
        model_types=("mixtral", "minimax_m2"),
        keys={
            "expert_bias": "block_sparse_moe.e_score_correction_bias",
            "router": "block_sparse_moe.gate.weight",
            **meta_keys("block_sparse_moe.experts.{expert}", "expert_"),
        },
    ),
    FamilyKeys(
        model_types=("gemma3_text",),
        keys={
            "attention_post_norm": "post_attention_layernorm.weight",
            "mlp_norm": "pre_feedforward_layernorm.weight",
            "mlp_post_norm": "post_feedforward_layernorm.weight",
        },
    ),
    FamilyKeys(
        model_types=("phi3",),
        keys={"qkv": "self_attn.qkv_proj.weight", "gate_up": "mlp.gate_up_proj.weight"},
    ),
    FamilyKeys(model_types=("glm",), keys={"gate_up": "mlp.gate_up_proj.weight"}),
    FamilyKeys(
        model_types=("qwen2_moe", *_QWEN_WITH_MTP), keys=hf_keys("mlp.shared_expert", "shared_")
    ),
    FamilyKeys(
        model_types=_QWEN_WITH_MTP,
        keys={
            "mtp_prefix": "mtp.",
            "mtp_layer_prefix": "mtp.layers.0.",
            "mtp_embed_norm": "pre_fc_norm_embedding.weight",
            "mtp_hidden_norm": "pre_fc_norm_hidden.weight",
            "mtp_proj": "fc.weight",
            "mtp_final_norm": "norm.weight",
        },
    ),
    FamilyKeys(
        model_types=("hy_v3",),
        keys={
            "router": "mlp.router.gate.weight",
            "expert_bias": "mlp.expert_bias",
            **hf_keys("mlp.shared_mlp", "shared_"),
        },
    ),
    FamilyKeys(
        model_types=("bailing_moe_v2", "sarvam_moe"),
        keys={
            "embedding": "model.word_embeddings.weight",
            "qkv": "attention.query_key_value.weight",
            "o": "attention.dense.weight",
            "q_norm": "attention.query_layernorm.weight",
            "k_norm": "attention.key_layernorm.weight",
            "expert_bias": "mlp.gate.expert_bias",
        },
    ),
    FamilyKeys(
        model_types=("hy_v3", "bailing_moe_v2", "mimo"),
        keys={"mtp_final_norm": "final_layernorm.weight"},
    ),
    FamilyKeys(
        model_types=("mimo",),
        keys={
            **dict.fromkeys(("mtp_prefix", "mtp_layer_prefix"), "model.mtp_layers.0."),
            "mtp_embed_norm": "token_layernorm.weight",
            "mtp_hidden_norm": "hidden_layernorm.weight",
            "mtp_proj_of_hidden_first": "input_proj.weight",
        },
    ),
    FamilyKeys(
        model_types=("nemotron_h",),
        keys={
            "embedding": "backbone.embeddings.weight",
            "final_norm": "backbone.norm_f.weight",
            "layer_prefix": "backbone.layers.{layer}.",
            **dict.fromkeys(("attention_norm", "mlp_norm"), "norm.weight"),
            **{role: f"mixer.{role}_proj.weight" for role in "qkvo"},
            "mtp_prefix": "mtp.layers.",
            "mtp_layer_prefix": "mtp.layers.{position}.",
            "mtp_embed_norm": "0.enorm.weight",
            "mtp_hidden_norm": "0.hnorm.weight",
            "mtp_proj": "0.eh_proj.weight",
            "mtp_final_norm": "1.final_layernorm.weight",
        },
    ),
    FamilyKeys(
        model_types=("gpt_oss",),
        keys={
            "router": "mlp.router.weight",
            "expert_gate_up_interleaved": Transposed("mlp.experts.gate_up_proj"),
            "expert_down": Transposed("mlp.experts.down_proj"),
        },
    ),
    FamilyKeys(
        model_types=("gpt2",),
        keys={
            "embedding": "transformer.wte.weight",
            "positions": "transformer.wpe.weight",
            "final_norm": "transformer.ln_f.weight",
            "layer_prefix": "transformer.h.{layer}.",
            "attention_norm": "ln_1.weight",
            "qkv": Transposed("attn.c_attn.weight"),
            "o": Transposed("attn.c_proj.weight"),
            "mlp_norm": "ln_2.weight",
            "up": Transposed("mlp.c_fc.weight"),
            "down": Transposed("mlp.c_proj.weight"),
        },
    ),
    FamilyKeys(
        model_types=("gpt_neox",),
        keys={
            "embedding": "gpt_neox.embed_in.weight",
            "final_norm": "gpt_neox.final_layer_norm.weight",
            "head": "embed_out.weight",
            "layer_prefix": "gpt_neox.layers.{layer}.",
            "qkv_by_group": "attention.query_key_value.weight",
            "o": "attention.dense.weight",
            "up": "mlp.dense_h_to_4h.weight",
            "down": "mlp.dense_4h_to_h.weight",
        },
    ),
]
