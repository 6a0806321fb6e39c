"""Mamba-2, a token at a time."""

import numpy as np

from ckptflow.blocks.mamba import Mamba2
from ckptflow.checks.reference.functions import concatenate_features, convolve, rms_normalize, silu
from ckptflow.checks.reference.registry import Reference
from ckptflow.checks.reference.weights import Keys, LayerWeights, RankWeights
from ckptflow.tensors.dtypes import Array

_PROJECTIONS = ("z", "x", "B", "C", "dt")  # torch_dist's names for the parts
_FILTERS = ("x", "B", "C")


def forward(block: Mamba2, layer: LayerWeights, x: Array) -> Array:
    x = layer.norm(x, "attention_norm")
    heads = block.mamba_num_heads // len(layer.ranks)
    groups = block.mamba_num_groups // len(layer.ranks)
    results = []
    for rank in layer.ranks:  # each runs its own groups of heads
        weights = rank.parts("in_proj", _PROJECTIONS)
        projected = concatenate_features(rank.model.multiply(x, weight) for weight in weights)
        z, to_convolve, dt = np.split(projected, [heads * block.mamba_head_dim, -heads], axis=-1)
        filters, bias = (
            np.concatenate([rank.model.read(part) for part in rank.parts(role, _FILTERS)])
            for role in ("conv", "conv_bias")
        )
        convolved = silu(convolve(to_convolve, filters[:, 0]) + bias)
        gated = _scan(block, rank, convolved, dt) * silu(z)
        by_group = rms_normalize(gated.reshape(*x.shape[:2], groups, -1), block.norm_eps)
        results.append(by_group.reshape(z.shape) * rank.read("gated_norm"))
    return layer.row_parallel(results, "out_proj")


def _scan(block: Mamba2, rank: RankWeights, convolved: Array, dt: Array) -> Array:
    """Run the recurrence. ``convolved`` has each token's x, B and C."""
    batch, length, heads = dt.shape
    x, b_and_c = np.split(convolved, [heads * block.mamba_head_dim], axis=-1)
    x = x.reshape(batch, length, heads, -1)
    heads_per_group = block.mamba_num_heads // block.mamba_num_groups
    b, c = (
        np.repeat(part.reshape(batch, length, -1, block.mamba_state_dim), heads_per_group, axis=2)
        for part in np.split(b_and_c, 2, axis=-1)
    )
    step = np.logaddexp(0, dt + rank.read("dt_bias"))
    decay = np.exp(-np.exp(rank.read("a_log", keep_float32=True)) * step)
    state = np.zeros((batch, heads, block.mamba_head_dim, block.mamba_state_dim), np.float32)
    outputs: Array = x * rank.read("skip", keep_float32=True)[:, None]
    for t in range(length):
        state *= decay[:, t, :, None, None]
        state += np.einsum("bh,bhd,bhs->bhds", step[:, t], x[:, t], b[:, t])
        outputs[:, t] += np.einsum("bhds,bhs->bhd", state, c[:, t])
    return outputs.reshape(batch, length, -1)


_KEYS: Keys = {
    "attention_norm": ("norm.weight", "mixer.in_proj.layer_norm_weight"),
    "in_proj": "mixer.in_proj.weight",
    **{f"in_proj_{part}": f"mixer.in_proj.weight.{part}" for part in _PROJECTIONS},
    "conv": "mixer.conv1d.weight",
    **{f"conv_{part}": f"mixer.conv1d.weight.{part}" for part in _FILTERS},
    "conv_bias": "mixer.conv1d.bias",
    **{f"conv_bias_{part}": f"mixer.conv1d.bias.{part}" for part in _FILTERS},
    "a_log": "mixer.A_log",
    "skip": "mixer.D",
    "dt_bias": "mixer.dt_bias",
    "gated_norm": "mixer.norm.weight",
    "out_proj": "mixer.out_proj.weight",
}
REFERENCES = [Reference(block=Mamba2, forward=forward, keys={"hf": _KEYS, "megatron": _KEYS})]
