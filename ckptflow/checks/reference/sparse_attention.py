"""DeepSeek Sparse Attention and its indexer."""

import numpy as np

from ckptflow.blocks.sparse_attention import SparseAttention
from ckptflow.checks.reference import latent_attention, rope
from ckptflow.checks.reference.functions import rms_normalize, top_k_mask
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import LayerWeights
from ckptflow.tensors.dtypes import Array


def forward(block: SparseAttention, layer: LayerWeights, x: Array) -> Array:
    if block.has_indexer:
        is_earlier = np.tri(x.shape[1], dtype=bool)
        scores = np.where(is_earlier, _score_tokens(block, layer, x), -np.inf)
        layer.carried["chosen tokens"] = top_k_mask(scores, block.index_topk)
    return latent_attention.forward(block, layer, x, layer.carried["chosen tokens"])


def _score_tokens(block: SparseAttention, layer: LayerWeights, x: Array) -> Array:
    """Return the indexer's scores, as batch x queries x keys. Each rank has all of the indexer."""
    if not block.has_indexer:
        return np.zeros(1, np.float32)
    rank, x = layer.ranks[0], layer.norm(x, "attention_norm")
    q = rank.linear(latent_attention.compress_queries(layer, x), "index_q")
    q = q.reshape(*x.shape[:2], block.index_n_heads, -1)
    k = rank.linear(x, "index_k")
    k = rms_normalize(k - k.mean(-1, keepdims=True), 1e-6)
    k = (k * rank.read("index_k_norm") + rank.bias("index_k_norm"))[:, :, None]
    cos, sin = rope.compute_cos_sin(block.rope, block.rope_head_dim, layer.positions)
    q, k = (rope.rotate(part, cos, sin, block.index_rope_interleaved) for part in (q, k))
    by_head = np.maximum(np.einsum("bqhd,bkd->bqhk", q, k[:, :, 0]), 0)
    scores: Array = np.einsum("bqh,bqhk->bqk", rank.linear(x, "index_weights"), by_head)
    return scores


_LATENT = latent_attention.REFERENCE
_IN_MEGATRON = "self_attention.core_attention.indexer"
REFERENCES = [
    Reference(
        block=SparseAttention,
        forward=forward,
        keys={
            "hf": {
                **_LATENT.keys["hf"],
                "index_q": "self_attn.indexer.wq_b.weight",
                "index_k": "self_attn.indexer.wk.weight",
                "index_k_norm": "self_attn.indexer.k_norm.weight",
                "index_weights": "self_attn.indexer.weights_proj.weight",
            },
            "megatron": {
                **_LATENT.keys["megatron"],
                "sign_of_te": "self_attention.kv_layernorm.weight",  # it has no other layer spec
                "index_q": f"{_IN_MEGATRON}.linear_wq_b.weight",
                "index_k": f"{_IN_MEGATRON}.linear_wk.weight",
                "index_k_norm": f"{_IN_MEGATRON}.k_norm.weight",
                "index_weights": f"{_IN_MEGATRON}.linear_weights_proj.weight",
            },
        },
        settings=(
            *(_LATENT.settings or ()), "index_n_heads", "index_head_dim", "index_topk",
            "index_rope_interleaved", "index_topk_pattern",
        ),
        # Up to index_topk tokens, all are chosen whatever their scores.
        probes={"indexer": _score_tokens},
    )
]  # fmt: skip
