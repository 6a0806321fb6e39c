"""Softmax attention with grouped queries."""

from dataclasses import replace

import numpy as np

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.full_norm_attention import FullNormAttention, OlmoeAttention
from ckptflow.blocks.nope_attention import NopeAttention
from ckptflow.blocks.rope_variants import InterleavedRopeAttention, PartlyNopeAttention
from ckptflow.checks.reference import rope
from ckptflow.checks.reference.functions import (
    concatenate_features,
    rms_normalize,
    sigmoid,
    softmax,
    split_grouped_features,
)
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import LayerWeights
from ckptflow.tensors.dtypes import Array


def forward(block: Attention, layer: LayerWeights, x: Array) -> Array:
    x = layer.norm(x, "attention_norm")
    by_head = (*x.shape[:2], -1, block.head_dim)
    q, k, v, *gate = (part.reshape(by_head) for part in _project(block, layer, x))
    if isinstance(block, FullNormAttention):
        q, k = _norm_over_all_heads(layer, q, "q_norm"), _norm_over_all_heads(layer, k, "k_norm")
    elif block.qk_norm:
        q, k = layer.norm(q, "q_norm"), layer.norm(k, "k_norm")
    if block.has_rope:
        rotated_size = int(block.head_dim * block.rope.rotary_fraction)
        cos, sin = rope.compute_cos_sin(block.rope, rotated_size, layer.positions)
        in_pairs = block.settings.get("rope_interleaved") or _rotates_adjacent_pairs(layer)
        q, k = (rope.rotate(part, cos, sin, in_pairs) for part in (q, k))
    k, v = (np.repeat(part, q.shape[2] // part.shape[2], axis=2) for part in (k, v))
    sinks = None
    if block.attention_sinks:
        sinks = concatenate_features(rank.read("sinks") for rank in layer.ranks)
    scale = (block.query_scalar or block.head_dim) ** -0.5
    heads = attend(q, k, v, scale, block.sliding_window, sinks)
    if gate:
        heads = heads * sigmoid(gate[0])
    result = project_output(layer, heads)
    return layer.norm(result, "attention_post_norm") if block.post_norms else result


def _norm_over_all_heads(layer: LayerWeights, heads: Array, role: str) -> Array:
    features = heads.reshape(*heads.shape[:2], -1)
    weight = layer.ranks[0].read(role)
    if layer.model.layout == "megatron" and layer.model.stack != "swift":  # each rank has a part
        weight = concatenate_features(rank.read(role) for rank in layer.ranks)
    result: Array = rms_normalize(features, layer.model.arch.norm_eps) * weight
    return result.reshape(heads.shape)


def _rotates_adjacent_pairs(layer: LayerWeights) -> bool:
    """Return whether this layout's q and k are ordered for RoPE on adjacent pairs, not halves."""
    layout, model_type = layer.model.layout, layer.model.arch.model_type
    return layout == "meta" or (layout == "gguf" and not model_type.startswith("qwen"))


def _project(block: Attention, layer: LayerWeights, x: Array) -> list[Array]:
    """Return the queries, keys and values, and then the gates if there are any."""
    size = block.head_dim
    # Fused and interleaved by KV group: each group has its queries, any gates, a key and a value.
    if layer.defines("qkv_by_group"):
        queries = [block.q_size // block.num_kv_heads] * (2 if block.attention_gate else 1)
        fused = layer.column_parallel(x, "qkv_by_group")
        if block.attention_gate and layer.model.stack == "swift":  # each query, then its gate
            both, k, v = split_grouped_features(
                fused, block.num_kv_heads, [sum(queries), size, size]
            )
            q, gates = split_grouped_features(both, block.num_heads, [size, size])
            return [q, k, v, gates]
        q, *gate, k, v = split_grouped_features(fused, block.num_kv_heads, [*queries, size, size])
        return [q, k, v, *gate]
    if layer.defines("qkv"):
        fused = layer.column_parallel(x, "qkv")
        return split_grouped_features(fused, 1, [block.q_size, block.kv_size, block.kv_size])
    q, k, v = (layer.column_parallel(x, role) for role in "qkv")
    if not block.attention_gate:
        return [q, k, v]
    # Each head's rows of the q projection are its query and then its gate.
    q, gates = split_grouped_features(q, block.num_heads, [size, size])
    return [q, k, v, gates]


def attend(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    window: int | None = None,
    sinks: Array | None = None,
    chosen: Array | None = None,
) -> Array:
    """Run causal attention on arrays of batch x tokens x heads x features.

    ``chosen`` is batch x queries x keys, and is false where a query may not see a key.
    """
    length = v.shape[1]
    distance = np.arange(length)[:, None] - np.arange(length)
    visible = (distance >= 0) & (distance < (window or length))
    if chosen is not None:
        visible = (visible & chosen)[:, None]
    scores = np.where(visible, np.einsum("bqhd,bkhd->bhqk", q, k) * scale, -np.inf)
    if sinks is not None:
        # A sink is one more score in each head's softmax. It has no value, so it is dropped below.
        sink_scores = np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        scores = np.concatenate([scores, sink_scores], axis=-1)
    result: Array = np.einsum("bhqk,bkhd->bqhd", softmax(scores)[..., :length], v)
    return result


def project_output(layer: LayerWeights, heads: Array) -> Array:
    features = heads.reshape(*heads.shape[:2], -1)
    return layer.row_parallel(np.split(features, len(layer.ranks), axis=-1), "o")


_META_KEYS = {
    "attention_norm": "attention_norm.weight",
    **{role: f"attention.w{role}.weight" for role in "qkvo"},
}
REFERENCE = Reference(
    block=Attention,
    forward=forward,
    keys={
        "hf": {
            "attention_norm": "input_layernorm.weight",
            **{role: f"self_attn.{role}_proj.weight" for role in "qkvo"},
            "q_norm": "self_attn.q_norm.weight",
            "k_norm": "self_attn.k_norm.weight",
            "sinks": "self_attn.sinks",
        },
        "megatron": {
            "attention_norm": (
                "input_layernorm.weight",
                "self_attention.linear_qkv.layer_norm_weight",
            ),
            "qkv_by_group": "self_attention.linear_qkv.weight",
            "o": "self_attention.linear_proj.weight",
            "q_norm": "self_attention.q_layernorm.weight",
            "k_norm": "self_attention.k_layernorm.weight",
            "sinks": "self_attention.core_attention.softmax_offset",
            "attention_post_norm": "self_attention.linear_proj.post_layernorm.weight",
        },
        "meta": _META_KEYS,
        "mindspore": _META_KEYS,
        "gguf": {
            "attention_norm": "attn_norm.weight",
            **{role: f"attn_{role}.weight" for role in "qkv"},
            "o": "attn_output.weight",
            "q_norm": "attn_q_norm.weight",
            "k_norm": "attn_k_norm.weight",
        },
    },
    settings=(
        *rope.SETTINGS, "rotary_fraction", "num_heads", "num_kv_heads", "head_dim",
        "sliding_window", "qkv_bias", "out_bias", "qk_norm", "attention_gate",
        "attention_sinks", "query_scalar", "post_norms",
    ),
)  # fmt: skip
_WITH_FULL_NORMS = replace(
    REFERENCE,
    keys={
        **REFERENCE.keys,
        "swift": {
            **REFERENCE.keys["megatron"],
            **{role: f"self_attention.{role}.weight" for role in ("q_norm", "k_norm")},
        },
    },
    settings=(*(REFERENCE.settings or ()), "full_qk_norm"),
)
REFERENCES = [
    REFERENCE,
    replace(_WITH_FULL_NORMS, block=FullNormAttention),
    replace(_WITH_FULL_NORMS, block=OlmoeAttention),
    *(
        replace(REFERENCE, block=block, settings=(*(REFERENCE.settings or ()), setting))
        for block, setting in (
            (NopeAttention, "no_rope"),
            (PartlyNopeAttention, "rope_pattern"),
            (InterleavedRopeAttention, "rope_interleaved"),
        )
    ),
]
