"""A mixture of experts and its router."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ckptflow.blocks.experts import Experts
from ckptflow.checks.reference import mlp
from ckptflow.checks.reference.functions import sigmoid, softmax, top_k_mask
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import Keys, LayerWeights, RankWeights
from ckptflow.tensors.dtypes import Array


def forward(block: Experts, layer: LayerWeights, x: Array) -> Array:
    x = layer.norm(x, "mlp_norm")
    run_expert = partial(mlp.run_gated_mlp, block, prefix="expert_")
    total = run_experts(run_expert, layer, x, route(block, layer.ranks[0], x))
    if block.shared_ffn_size:
        gate = sigmoid(layer.ranks[0].linear(x, "shared_router")) if block.shared_gate else 1
        total += gate * mlp.run_gated_mlp(block, layer, x, "shared_")
    return layer.norm(total, "mlp_post_norm") if block.post_norms else total


def run_experts(
    run_expert: Callable[[LayerWeights, Array], Array],
    layer: LayerWeights,
    x: Array,
    routing_weights: Array,
) -> Array:
    """Return the weighted sum of the results of each token's experts."""
    total = np.zeros_like(x)
    for expert in range(routing_weights.shape[-1]):
        is_routed_here = routing_weights[..., expert] != 0
        if is_routed_here.any():
            result = run_expert(layer.for_expert(expert), x[is_routed_here])
            total[is_routed_here] += result * routing_weights[is_routed_here][:, expert, None]
    return total


def route(block: Experts, rank: RankWeights, x: Array) -> Array:
    """Return each expert's weight for each token, which is 0 unless the expert is chosen."""
    logits = rank.linear(x, "router", keep_float32=block.has_sigmoid_router)
    if block.has_sigmoid_router:
        weights = sigmoid(logits)
        scores = weights + rank.read("expert_bias", keep_float32=True)
    else:
        weights = scores = softmax(logits)
    # Group-limited routing: only the experts in the best groups can be chosen.
    by_group = scores.reshape(*x.shape[:-1], block.expert_groups, -1)
    group_scores = np.sort(by_group, axis=-1)[..., -block.group_top_k :].sum(-1)
    in_chosen_groups = top_k_mask(group_scores, block.chosen_groups)[..., None]
    scores = np.where(in_chosen_groups, by_group, -np.inf).reshape(weights.shape)
    weights = weights * top_k_mask(scores, block.experts_per_token)
    if block.normalize_router:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return weights * np.float32(block.router_scale)


ROUTING_SETTINGS = (
    "num_experts", "experts_per_token", "normalize_router", "router_score=sigmoid", "router_scale",
    "expert_groups", "chosen_groups",
)  # fmt: skip
MEGATRON_KEYS: Keys = {
    **mlp.MEGATRON_NORMS,
    "router": "mlp.router.weight",
    "expert_bias": "mlp.router.expert_bias",
    **mlp.megatron_keys("mlp.experts.local_experts.{expert}", "expert_"),
    **mlp.megatron_keys("mlp.shared_experts", "shared_"),
    "shared_router": "mlp.shared_experts.gate_weight",
}
REFERENCES = [
    Reference(
        block=Experts,
        forward=forward,
        keys={
            "hf": {
                "mlp_norm": "post_attention_layernorm.weight",
                "router": "mlp.gate.weight",
                "expert_bias": "mlp.gate.e_score_correction_bias",
                **mlp.hf_keys("mlp.experts.{expert}", "expert_"),
                **mlp.hf_keys("mlp.shared_experts", "shared_"),
                "shared_router": "mlp.shared_expert_gate.weight",
            },
            "megatron": MEGATRON_KEYS,
            "meta": {
                "mlp_norm": "ffn_norm.weight",
                "router": "feed_forward.gate.weight",
                **mlp.meta_keys("feed_forward.experts.{expert}", "expert_"),
            },
            "gguf": {
                "mlp_norm": "ffn_norm.weight",
                "router": "ffn_gate_inp.weight",
                **{f"expert_{name}": f"ffn_{name}_exps.weight" for name in ("gate", "up", "down")},
            },
        },
        settings=(*mlp.SETTINGS, *ROUTING_SETTINGS, "shared_ffn_size", "shared_gate"),
    )
]
