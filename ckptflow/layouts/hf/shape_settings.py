"""Reduces a config.json to the settings that decide which tensors a model has, and their shapes."""

import re
from collections.abc import Collection

from ckptflow.families.registry import FAMILIES
from ckptflow.layouts.hf import clip, decoder_config, decoder_names, multimodal_config
from ckptflow.layouts.hf.rope import Config

# These change what is computed from the tensors, and never the tensors.
_FORWARD_ONLY = (
    "attn_logit_softcapping", "clip_qkv", "final_logit_softcapping", "indexer_rope_interleave",
    "is_causal", "norm_topk_prob", "partial_rotary_factor", "rope_interleave", "rope_interleaved",
    "rope_parameters", "rope_scaling", "rotary_dim", "rotary_pct", "route_norm",
    "routed_scaling_factor", "scale_attn_by_inverse_layer_idx", "scale_attn_weights",
    "scoring_func", "sliding_window", "swiglu_alpha", "time_step_limit", "topk_method",
    "use_bidirectional_attention", "use_parallel_residual", "use_sliding_window",
)  # fmt: skip
_ACTIVATIONS = (
    "hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act", "mamba_hidden_act",
)  # fmt: skip
# transformers has other activations that have parameters, and so add tensors.
_WITHOUT_PARAMETERS = re.compile(
    r"(quick_)?gelu\w*|(leaky_)?relu\d?|silu|(hard)?swish|mish|tanh|sigmoid|linear|laplace"
)
_PLAIN_ROUTING = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 1}
_PLAIN_ROPE = {"partial_rotary_factor": 1.0, "rotary_pct": 1.0}


def shape_settings(config: Config, keys: Collection[str]) -> Config:
    """Return a config that calls for the same tensors, without its forward-only options.

    ckptflow can read the result even if it does not support those options, and so can check that no
    tensor is missing. ``keys`` are the checkpoint's tensor names.
    """
    if config.get("model_type") in clip.TYPES:
        return _without_activations(config)
    config = multimodal_config.text_config(config)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return config
    config = _without_activations(config)
    plain = {key: value for key, value in config.items() if key not in _FORWARD_ONLY}
    plain |= _PLAIN_ROUTING | _PLAIN_ROPE
    if any("experts_per_token" in block.settings_shown_by_tensors() for block in family.blocks):
        plain["num_experts_per_tok"] = config.get("num_experts_per_tok")
    for block in family.blocks:
        plain |= {key: plain.get(other) for key, other in block.hf.redundant_keys.items()}
    if "head_dim" in family.config_aliases:  # in such a family it only sizes RoPE
        plain["head_dim"] = None
    has_linear_attention = "linear_attention" in str(plain.get("layer_types"))
    if "layer_types" in family.ignored_config_keys:
        plain.pop("layer_types", None)
    elif not family.windows_change_shapes and not has_linear_attention:
        plain["layer_types"] = _all_full_attention(plain.get("layer_types"))
    if decoder_names.is_headless(keys, family):  # as embedding models are saved
        base_class = decoder_config.class_stem(family) + "Model"
        if plain.get("architectures") in (None, [base_class]):
            plain |= {"architectures": None, "tie_word_embeddings": True}
    return plain


def _all_full_attention(layer_types: object) -> object:
    return ["full_attention"] * len(layer_types) if isinstance(layer_types, list) else layer_types


def _without_activations(config: Config) -> Config:
    """Drop, at any depth, each activation key whose activation has no parameters."""
    return {
        key: _without_activations(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _ACTIVATIONS or (value and not _WITHOUT_PARAMETERS.fullmatch(str(value)))
    }
