"""The gated delta net, a token at a time."""

import numpy as np

from ckptflow.checks.consumers import Consumer
from ckptflow.checks.consumers.base import DeltaInputs
from ckptflow.checks.forward.basics import by_rms, sigmoid, silu
from ckptflow.families import Decoder
from ckptflow.tensors.dtypes import Array


def gated(model: Consumer, layer: int, _: Array, x: Array) -> Array:
    """Each rank runs its own heads."""
    ranks, results = model.ranks(layer), []
    for rank in ranks:
        inputs = model.delta_inputs(x, layer, rank)
        recalled = _recalled(model.arch, inputs)
        normed = by_rms(recalled, model.arch.norm_eps) * model.delta_norm(layer, rank)
        results.append(normed.reshape(inputs.z.shape) * silu(inputs.z))
    return model.summed(results, ranks, model.spelt(layer, "delta_out", "weight"))


def _recalled(arch: Decoder, inputs: DeltaInputs) -> Array:
    batch, length, heads = inputs.b.shape
    mixed = silu(_convolved(inputs.qkv, inputs.filters[:, 0]))
    queries_and_keys, v = np.split(mixed, [-heads * arch.delta_value_dim], axis=-1)
    q, k = (
        np.repeat(
            _unit(part.reshape(batch, length, -1, arch.delta_key_dim)),
            arch.delta_value_heads // arch.delta_key_heads,
            axis=2,
        )
        for part in np.split(queries_and_keys, 2, axis=-1)
    )
    v = v.reshape(batch, length, heads, -1)
    kept = np.exp(-np.exp(inputs.log_rate) * np.logaddexp(0, inputs.a + inputs.a_bias))
    state = np.zeros((batch, heads, arch.delta_key_dim, arch.delta_value_dim), np.float32)
    recalled = np.empty_like(v)
    for t in range(length):
        state *= kept[:, t, :, None, None]
        surprise = v[:, t] - np.einsum("bhkv,bhk->bhv", state, k[:, t])
        state += np.einsum("bhk,bhv->bhkv", k[:, t], surprise * sigmoid(inputs.b[:, t, :, None]))
        recalled[:, t] = np.einsum("bhkv,bhk->bhv", state, q[:, t]) * arch.delta_key_dim**-0.5
    return recalled


def _convolved(x: Array, filters: Array) -> Array:
    """Each feature over the last few tokens, by a filter of its own."""
    padded = np.pad(x, ((0, 0), (filters.shape[1] - 1, 0), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[1], axis=1)
    convolved: Array = (windows * filters).sum(-1)
    return convolved


def _unit(x: Array) -> Array:
    unit: Array = x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)
    return unit
