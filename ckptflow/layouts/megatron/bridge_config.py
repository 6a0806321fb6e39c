"""A ``run_config.yaml``, for the models that Megatron-Bridge cannot build from ``args``.

From ``args`` it builds no YaRN and no clamped activation, and it drops RoPE factors.
"""

from typing import Any

from ckptflow.families import Decoder
from ckptflow.layouts.megatron.tables import list_blocks_with_own_spec
from ckptflow.model.mappings import Args

_PROVIDER = "megatron.bridge.models.gpt_provider.GPTModelProvider"
_BLOCK_SPEC = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
_ACTIVATIONS = {
    "swiglu": "torch.nn.functional.silu",
    "clamped_swiglu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
}
# Arguments that the provider has under the same name, as it has those that begin with these.
_PREFIXES = ("moe_", "yarn_")
_SAME_NAME = (
    "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups",
    "kv_channels", "seq_length", "normalization", "layernorm_epsilon", "add_bias_linear",
    "add_qkv_bias", "qk_layernorm", "softmax_type", "window_size", "window_attn_skip_freq",
    "position_embedding_type", "rotary_base", "rotary_percent", "rope_scaling_factor",
    "activation_func_clamp_value", "glu_linear_offset", "bias_dropout_fusion", "mtp_num_layers",
    "attention_dropout", "hidden_dropout", "bf16", "fp16", "transformer_impl",
    "tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_tensor_parallel_size",
)  # fmt: skip
_RENAMED = {
    "num_experts": "num_moe_experts",
    "padded_vocab_size": "vocab_size",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "use_rope_scaling": "rope_scaling",
}


def is_needed(arch: Decoder) -> bool:
    """Return whether to write a run_config.yaml for Megatron-Bridge.

    That is so if Bridge would build the wrong RoPE or activation from ``args`` alone, and its
    GPTModelProvider can build the model.
    """
    needs_custom_spec = list_blocks_with_own_spec(arch) or arch.settings["post_norms"]
    activation = arch.settings["mlp_activation"]
    if needs_custom_spec or arch.num_labels or activation not in _ACTIVATIONS:
        return False
    has_usual_factor = arch.rope.rope_type == "llama3" and arch.rope.rope_factor == 8
    args_give_rope = arch.rope.rope_type == "default" or has_usual_factor
    return not args_give_rope or activation == "clamped_swiglu"


def run_config_bytes(arch: Decoder, args: Args) -> bytes:
    """Return a run_config.yaml that restates ``args`` as Megatron-Bridge's GPTModelProvider."""
    import yaml  # few conversions need it

    model: dict[str, Any] = {"_target_": _PROVIDER}
    for key, value in args.items():
        if value is not None and (
            key in _SAME_NAME or key in _RENAMED or key.startswith(_PREFIXES)
        ):
            model[_RENAMED.get(key, key)] = value
    dtype = "bfloat16" if args["bf16"] else "float16" if args["fp16"] else "float32"
    activation = arch.settings["mlp_activation"]
    model |= {
        "activation_func": _uncalled_target(_ACTIVATIONS[activation]),
        "gated_linear_unit": True,
        "bias_activation_fusion": activation == "swiglu",
        "share_embeddings_and_output_weights": arch.tied_embeddings,
        "params_dtype": _uncalled_target(f"torch.{dtype}"),
        "transformer_layer_spec": {
            "_target_": _BLOCK_SPEC,
            "_partial_": True,
            "use_transformer_engine": args["transformer_impl"] != "local",
            "normalization": args["normalization"],
        },
    }
    saved = {"save_optim": False, "save_rng": False, "fully_parallel_save": False}
    return yaml.safe_dump({"model": model, "checkpoint": saved}).encode()


def _uncalled_target(name: str) -> dict[str, Any]:
    """Return the YAML node by which Megatron-Bridge imports ``name`` without calling it."""
    return {"_target_": name, "_call_": False}
