"""MLPs and experts with a squared ReLU."""

from functools import partial

import numpy as np

from ckptflow.blocks.squared_relu import SquaredReluExperts, SquaredReluMlp
from ckptflow.checks.reference import experts, mlp
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import LayerWeights
from ckptflow.tensors.dtypes import Array


def _run_mlp(layer: LayerWeights, x: Array, prefix: str = "") -> Array:
    hidden = [np.maximum(rank.linear(x, f"{prefix}up"), 0) ** 2 for rank in layer.ranks]
    return layer.row_parallel(hidden, f"{prefix}down")


def forward_dense(block: SquaredReluMlp, layer: LayerWeights, x: Array) -> Array:
    return _run_mlp(layer, layer.norm(x, "mlp_norm"))


def forward_experts(block: SquaredReluExperts, layer: LayerWeights, x: Array) -> Array:
    x, rank = layer.norm(x, "mlp_norm"), layer.ranks[0]
    inputs = rank.linear(x, "to_latent") if block.moe_latent_size else x
    run_expert = partial(_run_mlp, prefix="expert_")
    total = experts.run_experts(run_expert, layer, inputs, experts.route(block, rank, x))
    if block.moe_latent_size:
        total = rank.linear(total, "from_latent")
    return total + _run_mlp(layer, x, "shared_") if block.shared_ffn_size else total


_SETTINGS = ("ffn_size", "mlp_activation=squared_relu")
REFERENCES = [
    Reference(
        block=SquaredReluMlp,
        forward=forward_dense,
        keys={
            "hf": mlp.hf_keys("mixer"),
            "megatron": {**mlp.MEGATRON_NORMS, **mlp.megatron_keys("mlp")},
        },
        settings=_SETTINGS,
    ),
    Reference(
        block=SquaredReluExperts,
        forward=forward_experts,
        keys={
            "hf": {
                "router": "mixer.gate.weight",
                "expert_bias": "mixer.gate.e_score_correction_bias",
                **mlp.hf_keys("mixer.experts.{expert}", "expert_"),
                **mlp.hf_keys("mixer.shared_experts", "shared_"),
                "to_latent": "mixer.fc1_latent_proj.weight",
                "from_latent": "mixer.fc2_latent_proj.weight",
            },
            "megatron": {
                **experts.MEGATRON_KEYS,
                "to_latent": "mlp.fc1_latent_proj.weight",
                "from_latent": "mlp.fc2_latent_proj.weight",
            },
        },
        settings=(*_SETTINGS, *experts.ROUTING_SETTINGS, "shared_ffn_size", "moe_latent_size"),
    ),
]
