"""Multi-head latent attention."""

import numpy as np

from ckptflow.blocks.latent_attention import LatentAttention
from ckptflow.checks.reference import rope
from ckptflow.checks.reference.attention import attend, project_output
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import LayerWeights
from ckptflow.tensors.dtypes import Array

_HF_LATENT_EPS = 1e-6  # transformers gives the two latent norms this, whatever the config says


def forward(
    block: LatentAttention, layer: LayerWeights, x: Array, chosen: Array | None = None
) -> Array:
    x = layer.norm(x, "attention_norm")
    by_head = (*x.shape[:2], block.num_heads, -1)
    if block.q_rank:
        q = layer.column_parallel(compress_queries(layer, x), "q_up")
    else:
        q = layer.column_parallel(x, "latent_q")
    q_nope, q_rope = np.split(q.reshape(by_head), [block.head_dim], axis=-1)
    latent_kv, k_rope = np.split(_project_down(layer, x, "kv_down"), [block.kv_rank], axis=-1)
    kv = layer.column_parallel(_norm(layer, latent_kv, "kv_down_norm"), "kv_up")
    k_nope, v = np.split(kv.reshape(by_head), [block.head_dim], axis=-1)
    k_rope = np.broadcast_to(k_rope[:, :, None], q_rope.shape)  # all heads share it

    cos, sin = rope.compute_cos_sin(block.rope, block.rope_head_dim, layer.positions)
    q = np.concatenate([q_nope, rope.rotate(q_rope, cos, sin, adjacent_pairs=True)], axis=-1)
    k = np.concatenate([k_nope, rope.rotate(k_rope, cos, sin, adjacent_pairs=True)], axis=-1)
    scale = q.shape[-1] ** -0.5 * block.rope.yarn_gain(block.rope.yarn_mscale_all_dim) ** 2
    return project_output(layer, attend(q, k, v, scale, chosen=chosen))


def compress_queries(layer: LayerWeights, x: Array) -> Array:
    return _norm(layer, _project_down(layer, x, "q_down"), "q_down_norm")


def _norm(layer: LayerWeights, latent: Array, role: str) -> Array:
    return layer.norm(latent, role, _HF_LATENT_EPS if layer.model.layout == "hf" else None)


def _project_down(layer: LayerWeights, x: Array, role: str) -> Array:
    first_rank = layer.ranks[0]
    if first_rank.has("sign_of_te"):  # under Transformer Engine, each rank has the whole matrix
        return first_rank.linear(x, role)
    return layer.column_parallel(x, role)


_TE_KV_NORM = "self_attention.linear_kv_up_proj.layer_norm_weight"
REFERENCE = Reference(
    block=LatentAttention,
    forward=forward,
    keys={
        "hf": {
            "attention_norm": "input_layernorm.weight",
            "latent_q": "self_attn.q_proj.weight",
            "q_down": "self_attn.q_a_proj.weight",
            "q_down_norm": "self_attn.q_a_layernorm.weight",
            "q_up": "self_attn.q_b_proj.weight",
            "kv_down": "self_attn.kv_a_proj_with_mqa.weight",
            "kv_down_norm": "self_attn.kv_a_layernorm.weight",
            "kv_up": "self_attn.kv_b_proj.weight",
            "o": "self_attn.o_proj.weight",
        },
        "megatron": {
            "attention_norm": "input_layernorm.weight",
            "latent_q": "self_attention.linear_q_proj.weight",
            "q_down": "self_attention.linear_q_down_proj.weight",
            "q_down_norm": (
                "self_attention.q_layernorm.weight",
                "self_attention.linear_q_up_proj.layer_norm_weight",
            ),
            "q_up": "self_attention.linear_q_up_proj.weight",
            "kv_down": "self_attention.linear_kv_down_proj.weight",
            "kv_down_norm": ("self_attention.kv_layernorm.weight", _TE_KV_NORM),
            "sign_of_te": _TE_KV_NORM,
            "kv_up": "self_attention.linear_kv_up_proj.weight",
            "o": "self_attention.linear_proj.weight",
        },
    },
    settings=(
        *rope.SETTINGS, "num_heads", "num_kv_heads", "head_dim", "q_rank", "kv_rank",
        "rope_head_dim", "value_head_dim",
    ),
)  # fmt: skip
REFERENCES = [REFERENCE]
