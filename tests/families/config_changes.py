"""Changes each key of a transformers config in turn."""

import copy
import dataclasses
import random

from transformers.activations import ACT2CLS

REMOVED = object()
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "proportional")
# Other values for text, and for the keys that are null or absent in the tiny models.
VALUES = {
    "_attn_implementation": ["sdpa"],
    "attn_logit_softcapping": [2.0],
    "cache_implementation": ["hybrid"],
    "clip_qkv": [0.5],
    "compress_rates": [{"compressed_sparse_attention": 8, "heavily_compressed_attention": 128}],
    "dtype": ["float32"],
    "final_logit_softcapping": [2.0],
    "head_dim": [4],
    "index_topk_pattern": ["FFSF"],
    "is_causal": [False],
    "mamba_hidden_act": ["relu"],
    "mamba_ssm_cache_dtype": ["bfloat16"],
    "mlp_hidden_act": ["silu"],
    "mlp_only_layers": [[1]],
    "moe_intermediate_size": [16],
    "moe_latent_size": [16],
    "n_group": [2],
    "n_inner": [64],
    "num_experts": [4],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{}, {"1": {"head_dim": 20, "num_key_value_heads": 2}}],
    "problem_type": ["regression"],
    "q_lora_rank": [16],
    "rope_theta": [700.0],
    "scoring_func": ["sigmoid"],
    "sliding_window": [5],
    "summary_activation": ["tanh"],
    "summary_type": ["mean"],
    "time_step_limit": [[0.0, 0.1]],
    "top_k_experts": [2],
    "topk_group": [2],
    "topk_method": ["greedy", "group_limited_greedy", "noaux_tc"],
    "transformers_version": ["4.40.0"],
    "use_bidirectional_attention": ["all", "vision"],
} | {f"{token}_token_id": [3] for token in ("bos", "eos", "pad")}
ROPE_VALUES = {
    "attention_factor": [1.5],
    "beta_fast": [4.0],
    "beta_slow": [0.25],
    "factor": [3.0],
    "mscale": [0.5],
    "mscale_all_dim": [0.5],
    "original_max_position_embeddings": [32],
    "partial_rotary_factor": [0.5],
    "rope_type": ROPE_TYPES,
    "truncate": [False],
}
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
# They choose the class, or name its labels.
NOT_SETTINGS = ("architectures", "model_type", "id2label", "label2id")


def changed_configs(config_class, saved):
    """Yield a description and a config for each key, with another value and without the key."""
    fields = [field.name for field in dataclasses.fields(config_class)]
    # transformers reads these from any config that has them.
    optional = ["head_dim", "is_causal", "partial_rotary_factor", "rope_theta", "sliding_window"]
    keys = {*fields, *saved, *config_class.attribute_map, *optional}.difference(NOT_SETTINGS)
    for key in sorted(keys):
        if key == "rope_parameters" and saved.get(key):
            yield from _changed_rope(saved, [key])
            continue
        current = saved.get(key, saved.get(config_class.attribute_map.get(key)))
        current = getattr(config_class, key, None) if current is None else current
        for value in [*_other_values(key, current, VALUES), *([REMOVED] if key in saved else [])]:
            yield _changed(saved, [key], value)


def _changed_rope(saved, path):
    rope = saved
    for key in path:
        rope = rope[key]
    yield _changed(saved, path, REMOVED)
    if "full_attention" in rope or "compress" in rope:
        for layer_type in rope:
            yield from _changed_rope(saved, [*path, layer_type])
        return
    for key in sorted({*rope, *ROPE_VALUES}):
        others = _other_values(key, rope.get(key), ROPE_VALUES)
        for value in [*others, *([REMOVED] if key in rope else [])]:
            yield _changed(saved, [*path, key], value)


def _other_values(key, current, by_key):
    if key in ACTIVATION_KEYS:
        others = random.Random(key).sample(sorted(ACT2CLS), 2)
        return sorted({"gelu", "gelu_fast", "silu", "swish", *others} - {current})
    if isinstance(current, bool):
        return [not current, None]
    if isinstance(current, int):
        return [current + 1, current // 2, None]
    if isinstance(current, float):
        return [current / 2 or 0.25, *([current * 300] if "eps" in key else [])]
    if key == "time_step_limit":  # a pair, which may have an object for infinity
        return by_key[key]
    if isinstance(current, list) and len(set(current)) > 1:
        return [current[::-1]]
    if key == "layer_types" and current:
        return [["sliding_attention", *current[1:]]]
    if key in ("type", "rope_parameters", "layer_types"):  # other keys change these
        return []
    return [value for value in by_key[key] if value != current]


def _changed(saved, path, value):
    config = inner = copy.deepcopy(saved)
    for key in path[:-1]:
        inner = inner[key]
    if value is REMOVED:
        del inner[path[-1]]
        return f"no {'.'.join(path)}", config
    inner[path[-1]] = value
    return f"{'.'.join(path)}={value}", config
