"""Softmax attention and its rotary positions."""

import numpy as np

from ckptflow.checks.consumers import Consumer
from ckptflow.checks.forward.basics import normed, sigmoid, softmax
from ckptflow.families import Decoder
from ckptflow.families.decoder.blocks.attention import WINDOW
from ckptflow.tensors.dtypes import Array


def grouped(model: Consumer, layer: int, positions: Array, x: Array) -> Array:
    arch, windowed = model.arch, model.arch.attention_at(layer) == WINDOW
    q, k, v, *gate = (part.reshape(*x.shape[:2], -1, arch.head_dim) for part in model.qkv(x, layer))
    if arch.qk_norm:
        q, k = normed(model, layer, "q", q), normed(model, layer, "k", k)
    if not arch.learned_positions:
        size = int(arch.head_dim * arch.rotary_fraction)
        cos, sin = _turns(arch, size, positions, arch.window_rope_theta if windowed else 0)
        q, k = (_rotated(part, cos, sin, model.adjacent_pairs) for part in (q, k))
    k, v = (np.repeat(part, q.shape[2] // part.shape[2], axis=2) for part in (k, v))
    mixed = _mixed(
        _scores(q, k) * (arch.query_scalar or arch.head_dim) ** -0.5,
        v,
        arch.sliding_window if windowed else None,
        model.sinks(layer) if arch.attention_sinks else None,
    )
    if gate:
        mixed = mixed * sigmoid(gate[0])
    return model.attention_out(mixed.reshape(*x.shape[:2], -1), layer)


def latent(model: Consumer, layer: int, positions: Array, x: Array) -> Array:
    arch, heads, eps = model.arch, (*x.shape[:2], model.arch.num_heads, -1), model.latent_eps or 0
    if arch.q_rank:
        narrowed = normed(model, layer, "q_down_norm", model.project(x, layer, "q_down"), eps)
        q = model.project(narrowed, layer, "q_up")
    else:
        q = model.project(x, layer, "latent_q")
    q, q_turning = np.split(q.reshape(heads), [arch.head_dim], axis=-1)
    narrowed, k_turning = np.split(model.project(x, layer, "kv_down"), [arch.kv_rank], axis=-1)
    both = model.project(normed(model, layer, "kv_down_norm", narrowed, eps), layer, "kv_up")
    k, v = np.split(both.reshape(heads), [arch.head_dim], axis=-1)
    cos, sin = _turns(arch, arch.rope_head_dim, positions)
    k_turning = np.broadcast_to(k_turning[:, :, None], q_turning.shape)
    q, k = (
        np.concatenate([still, _rotated(turning, cos, sin, adjacent_pairs=True)], axis=-1)
        for still, turning in ((q, q_turning), (k, k_turning))
    )
    scale = q.shape[-1] ** -0.5 * arch.yarn_gain(arch.yarn_mscale_all_dim) ** 2
    return model.attention_out(_mixed(_scores(q, k) * scale, v).reshape(*x.shape[:2], -1), layer)


def _scores(q: Array, k: Array) -> Array:
    scores: Array = np.einsum("bqhd,bkhd->bhqk", q, k)
    return scores


def _mixed(scores: Array, v: Array, window: int | None = None, sinks: Array | None = None) -> Array:
    length = v.shape[1]
    behind = np.arange(length)[:, None] - np.arange(length)
    visible = (behind >= 0) & (behind < (window or length))
    scores = np.where(visible, scores, -np.inf)
    if sinks is not None:
        one_more = np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        scores = np.concatenate([scores, one_more], axis=-1)
    mixed: Array = np.einsum("bhqk,bkhd->bqhd", softmax(scores)[..., :length], v)
    return mixed


def _turns(arch: Decoder, size: int, positions: Array, own_base: float = 0) -> tuple[Array, Array]:
    """The cosines and the sines. With a base of its own, a layer is not scaled."""
    frequencies, gain = (own_base or arch.rope_theta) ** -(np.arange(0, size, 2) / size), 1.0
    if not own_base:
        kept = _kept_by_scaling(arch, frequencies)
        frequencies = frequencies * (kept + (1 - kept) / arch.rope_factor)
        if arch.rope_type == "yarn":
            gain = arch.yarn_gain(arch.yarn_mscale) / arch.yarn_gain(arch.yarn_mscale_all_dim)
    angles = (positions[:, None, None] * frequencies).astype(np.float32)
    return gain * np.cos(angles), gain * np.sin(angles)


def _kept_by_scaling(arch: Decoder, frequencies: Array) -> Array:
    """Fast waves stay (1), slow ones are stretched (0), and the rest blend."""
    if arch.rope_type == "llama3":
        turns = arch.rope_original_context * frequencies / (2 * np.pi)
        low, high = arch.rope_low_freq_factor, arch.rope_high_freq_factor
        kept: Array = np.clip((turns - low) / (high - low), 0, 1)
        return kept
    if arch.rope_type != "yarn":
        return np.zeros_like(frequencies)
    waves = len(frequencies)
    first, last = (
        waves * np.log(arch.rope_original_context / (2 * np.pi * beta)) / np.log(arch.rope_theta)
        for beta in (arch.yarn_beta_fast, arch.yarn_beta_slow)
    )
    if arch.yarn_truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * waves - 1)
    stretched: Array = np.clip((np.arange(waves) - first) / (last - first or 0.001), 0, 1)
    return 1 - stretched


def _rotated(x: Array, cos: Array, sin: Array, adjacent_pairs: bool) -> Array:
    """The result is in halves either way; a dot product does not mind the order."""
    turning, still = np.split(x, [2 * cos.shape[-1]], axis=-1)
    if adjacent_pairs:
        a, b = turning[..., 0::2], turning[..., 1::2]
    else:
        a, b = np.split(turning, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, still], axis=-1)
