"""Gated DeltaNet, a token at a time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckptflow.blocks.gated_delta_net import GatedDeltaNet
from ckptflow.checks.reference.functions import (
    concatenate_features,
    convolve,
    rms_normalize,
    sigmoid,
    silu,
    split_grouped_features,
)
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import LayerWeights, RankWeights, StoredModel
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.operations import shift

_PROJECTIONS = ("query", "key", "value", "z", "beta", "alpha")  # torch_dist's names for the parts
_FILTERS = _PROJECTIONS[:3]


class _Projections(NamedTuple):
    """The input, projected for one rank's heads."""

    qkv: Array
    z: Array
    b: Array
    a: Array


def forward(block: GatedDeltaNet, layer: LayerWeights, x: Array) -> Array:
    if layer.model.stack == "slime":  # every rank has the whole of it
        layer = replace(layer, ranks=layer.ranks[:1])
    x = layer.norm(x, "attention_norm")
    value_heads = block.delta_value_heads // len(layer.ranks)
    results = []
    for rank in layer.ranks:  # each runs its own heads
        filters = np.concatenate([rank.model.read(part) for part in rank.parts("conv", _FILTERS)])
        if layer.model.stack == "swift":
            inputs, filters = _project_by_key_head(block, rank, x, filters[:, 0], value_heads)
        else:
            inputs, filters = _project(block, rank, x, len(filters), value_heads), filters[:, 0]
        heads = _run_delta_rule(block, rank, inputs, filters)
        heads = rms_normalize(heads, block.norm_eps) * _read_norm_weight(rank)
        results.append(heads.reshape(inputs.z.shape) * silu(inputs.z))
    return layer.row_parallel(results, "delta_out")


def _project(
    block: GatedDeltaNet, rank: RankWeights, x: Array, qkv_size: int, value_heads: int
) -> _Projections:
    """Apply one rank's input projections: fused in Megatron and Qwen3-Next, apart in Qwen3.5."""
    if "in_proj" in rank.keys:
        weights = rank.parts("in_proj", _PROJECTIONS)
        fused = concatenate_features(rank.model.multiply(x, weight) for weight in weights)
        sizes = [qkv_size, value_heads * block.delta_value_dim, value_heads, value_heads]
        return _Projections(*split_grouped_features(fused, 1, sizes))
    if not rank.has("in_proj_qkvz"):
        return _Projections(*(rank.linear(x, f"in_proj_{name}") for name in _Projections._fields))
    # Qwen3-Next fuses q, k, v and z into one matrix and b and a into another, by key head.
    groups = block.delta_key_heads
    per_group = value_heads // groups
    sizes = [block.delta_key_dim] * 2 + [per_group * block.delta_value_dim] * 2
    *qkv, z = split_grouped_features(rank.linear(x, "in_proj_qkvz"), groups, sizes)
    b, a = split_grouped_features(rank.linear(x, "in_proj_ba"), groups, [per_group, per_group])
    return _Projections(concatenate_features(qkv), z, b, a)


def _project_by_key_head(
    block: GatedDeltaNet, rank: RankWeights, x: Array, filters: Array, value_heads: int
) -> tuple[_Projections, Array]:
    """Apply ms-swift's in_proj, and return its filters for all q, then all k, then all v."""
    per_group = block.delta_value_heads // block.delta_key_heads
    groups, values = value_heads // per_group, per_group * block.delta_value_dim
    qkv_sizes = [block.delta_key_dim, block.delta_key_dim, values]
    sizes = [*qkv_sizes, values, per_group, per_group]
    *qkv, z, b, a = split_grouped_features(rank.linear(x, "in_proj"), groups, sizes)
    regrouped = concatenate_features(split_grouped_features(filters.T, groups, qkv_sizes)).T
    return _Projections(concatenate_features(qkv), z, b, a), regrouped


def _subtracts_one(model: StoredModel) -> bool:
    return model.layout == "megatron" and model.stack not in ("swift", "slime")


def _read_norm_weight(rank: RankWeights) -> Array:
    """Return the output norm's weight, rounded as the model ``rounds_like`` stores it.

    Megatron stores this weight minus 1, which rounds it. A comparison rounds both sides alike.
    """
    subtracted_in_file = int(_subtracts_one(rank.model))
    subtracted_to_round = int(_subtracts_one(rank.model.rounds_like))
    weight = shift(
        rank.tensor("delta_norm", keep_float32=True), subtracted_in_file - subtracted_to_round
    )
    return rank.model.read(weight) + np.float32(subtracted_to_round)


def _run_delta_rule(
    block: GatedDeltaNet, rank: RankWeights, inputs: _Projections, filters: Array
) -> Array:
    """Run the gated delta rule token by token, and return batch x tokens x heads x features.

    ``filters`` has the weights of the short convolution over q, k and v.
    """
    batch, length, heads = inputs.b.shape
    qkv = silu(convolve(inputs.qkv, filters))
    qk, v = np.split(qkv, [-heads * block.delta_value_dim], axis=-1)
    repeats = block.delta_value_heads // block.delta_key_heads
    q, k = (
        np.repeat(_l2_normalize(part.reshape(batch, length, -1, block.delta_key_dim)), repeats, 2)
        for part in np.split(qk, 2, axis=-1)
    )
    v = v.reshape(batch, length, heads, -1)
    rate = np.exp(rank.read("a_log", keep_float32=True))
    decay = np.exp(-rate * np.logaddexp(0, inputs.a + rank.read("dt_bias")))
    state = np.zeros((batch, heads, block.delta_key_dim, block.delta_value_dim), np.float32)
    outputs = np.empty_like(v)
    for t in range(length):
        state *= decay[:, t, :, None, None]
        delta = v[:, t] - np.einsum("bhkv,bhk->bhv", state, k[:, t])
        state += np.einsum("bhk,bhv->bhkv", k[:, t], delta * sigmoid(inputs.b[:, t, :, None]))
        outputs[:, t] = np.einsum("bhkv,bhk->bhv", state, q[:, t]) * block.delta_key_dim**-0.5
    return outputs


def _l2_normalize(x: Array) -> Array:
    normalized: Array = x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)
    return normalized


_HF_KEYS = {
    "attention_norm": "input_layernorm.weight",
    **{
        f"in_proj_{name}": f"linear_attn.in_proj_{name}.weight"
        for name in (*_Projections._fields, "qkvz", "ba")
    },
    "conv": "linear_attn.conv1d.weight",
    "a_log": "linear_attn.A_log",
    "dt_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm.weight",
    "delta_out": "linear_attn.out_proj.weight",
}
REFERENCES = [
    Reference(
        block=GatedDeltaNet,
        forward=forward,
        keys={
            "hf": _HF_KEYS,
            "slime": {role: f"self_attention.{key}" for role, key in _HF_KEYS.items()},
            "megatron": {
                "attention_norm": (
                    "input_layernorm.weight",
                    "self_attention.in_proj.layer_norm_weight",
                ),
                "in_proj": "self_attention.in_proj.weight",
                **{f"in_proj_{p}": f"self_attention.in_proj.weight.{p}" for p in _PROJECTIONS},
                "conv": "self_attention.conv1d.weight",
                **{f"conv_{p}": f"self_attention.conv1d.weight.{p}" for p in _FILTERS},
                "a_log": "self_attention.A_log",
                "dt_bias": "self_attention.dt_bias",
                "delta_norm": "self_attention.out_norm.weight",
                "delta_out": "self_attention.out_proj.weight",
            },
        },
        settings=(
            "delta_key_heads",
            "delta_value_heads",
            "delta_key_dim",
            "delta_value_dim",
            "delta_conv_size",
        ),
        rounds_by_layout=True,
    ),
]
