"""Dense MLPs and their activations."""

import math

import numpy as np

from ckptflow.blocks.mlp import GatedMlp, MlpBase, PlainMlp
from ckptflow.checks.reference.functions import sigmoid, silu
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import Keys, LayerWeights, RankWeights
from ckptflow.tensors.dtypes import Array

_ACTIVATIONS = ("swiglu", "clamped_swiglu", "geglu", "gelu", "gelu_tanh")
SETTINGS = (
    "ffn_size", "mlp_bias", "swiglu_limit", "post_norms",
    *(f"mlp_activation={name}" for name in _ACTIVATIONS),
)  # fmt: skip
_erf = np.vectorize(math.erf, otypes=[np.float32])


def _gelu_tanh(x: Array) -> Array:
    result: Array = x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return result


def _activate_gated(block: MlpBase, gate: Array, up: Array) -> Array:
    if block.mlp_activation == "clamped_swiglu":
        limit = block.swiglu_limit
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit)
        clamped: Array = gate * sigmoid(1.702 * gate) * (up + 1)
        return clamped
    result: Array = (_gelu_tanh(gate) if block.mlp_activation == "geglu" else silu(gate)) * up
    return result


def _project_gate_and_up(rank: RankWeights, x: Array, prefix: str) -> list[Array]:
    if f"{prefix}gate_up_interleaved" in rank.keys:
        fused = rank.linear(x, f"{prefix}gate_up_interleaved")
        return [fused[..., 0::2], fused[..., 1::2]]
    if f"{prefix}gate_up" in rank.keys:
        return np.split(rank.linear(x, f"{prefix}gate_up"), 2, axis=-1)
    return [rank.linear(x, f"{prefix}gate"), rank.linear(x, f"{prefix}up")]


def run_gated_mlp(block: MlpBase, layer: LayerWeights, x: Array, prefix: str = "") -> Array:
    """Run one gated MLP. ``prefix`` picks its weights: "" (dense), "expert_" or "shared_"."""
    hidden = [
        _activate_gated(block, *_project_gate_and_up(rank, x, prefix)) for rank in layer.ranks
    ]
    return layer.row_parallel(hidden, f"{prefix}down")


def forward_gated(block: GatedMlp, layer: LayerWeights, x: Array) -> Array:
    result = run_gated_mlp(block, layer, layer.norm(x, "mlp_norm"))
    return layer.norm(result, "mlp_post_norm") if block.post_norms else result


def forward_plain(block: PlainMlp, layer: LayerWeights, x: Array) -> Array:
    x = layer.norm(x, "mlp_norm")
    hidden = []
    for rank in layer.ranks:
        up = rank.linear(x, "up")
        is_exact = block.mlp_activation == "gelu"
        hidden.append(up / 2 * (1 + _erf(up * 0.5**0.5)) if is_exact else _gelu_tanh(up))
    result = layer.row_parallel(hidden, "down")
    return layer.norm(result, "mlp_post_norm") if block.post_norms else result


def hf_keys(module: str, prefix: str = "") -> dict[str, str]:
    return {prefix + name: f"{module}.{name}_proj.weight" for name in ("gate", "up", "down")}


def meta_keys(module: str, prefix: str = "") -> dict[str, str]:
    names = {"gate": "w1", "up": "w3", "down": "w2"}
    return {prefix + role: f"{module}.{name}.weight" for role, name in names.items()}


def megatron_keys(module: str, prefix: str = "") -> dict[str, str]:
    names = {"gate_up": "linear_fc1", "up": "linear_fc1", "down": "linear_fc2"}
    return {prefix + role: f"{module}.{name}.weight" for role, name in names.items()}


MEGATRON_NORMS = {
    "mlp_norm": ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
    "mlp_post_norm": ("mlp.linear_fc2.post_layernorm.weight",),
}
_META_KEYS = {"mlp_norm": "ffn_norm.weight", **meta_keys("feed_forward")}
_KEYS: dict[str, Keys] = {
    "hf": {"mlp_norm": "post_attention_layernorm.weight", **hf_keys("mlp")},
    "megatron": {**MEGATRON_NORMS, **megatron_keys("mlp")},
    "meta": _META_KEYS,
    "mindspore": _META_KEYS,
    "gguf": {
        "mlp_norm": "ffn_norm.weight",
        **{n: f"ffn_{n}.weight" for n in ("gate", "up", "down")},
    },
}
REFERENCES = [
    Reference(block=GatedMlp, forward=forward_gated, keys=_KEYS, settings=SETTINGS),
    Reference(block=PlainMlp, forward=forward_plain, keys=_KEYS, settings=SETTINGS),
]
