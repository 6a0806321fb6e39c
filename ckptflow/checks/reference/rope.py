"""Rotary position embeddings."""

import numpy as np

from ckptflow.model.rope import LLAMA3_BANDS, YARN, Rope
from ckptflow.tensors.dtypes import Array

SETTINGS = (
    "rope_theta", "rope_factor", "rope_type=linear", "rope_type=llama3", "rope_type=yarn",
    *LLAMA3_BANDS, *YARN,
)  # fmt: skip


def compute_cos_sin(rope: Rope, size: int, positions: Array) -> tuple[Array, Array]:
    """Return the cosines and sines that rotate ``size`` features at each position."""
    frequencies = rope.rope_theta ** -(np.arange(0, size, 2) / size)
    unscaled = _unscaled_fraction(rope, frequencies)
    frequencies = frequencies * (unscaled + (1 - unscaled) / rope.rope_factor)
    gain = 1.0
    if rope.rope_type == "yarn":
        gain = rope.yarn_gain(rope.yarn_mscale) / rope.yarn_gain(rope.yarn_mscale_all_dim)
    angles = (positions[:, None, None] * frequencies).astype(np.float32)
    return gain * np.cos(angles), gain * np.sin(angles)


def _unscaled_fraction(rope: Rope, frequencies: Array) -> Array:
    """Return how much of each RoPE frequency stays unscaled, from 0 (fully scaled) to 1."""
    if rope.rope_type == "llama3":
        periods = rope.rope_original_context * frequencies / (2 * np.pi)
        low, high = rope.rope_low_freq_factor, rope.rope_high_freq_factor
        fraction: Array = np.clip((periods - low) / (high - low), 0, 1)
        return fraction
    if rope.rope_type != "yarn":
        return np.zeros_like(frequencies)
    count = len(frequencies)
    # YaRN ramps between the frequencies that turn beta_fast and beta_slow times in the context.
    first, last = (
        count * np.log(rope.rope_original_context / (2 * np.pi * beta)) / np.log(rope.rope_theta)
        for beta in (rope.yarn_beta_fast, rope.yarn_beta_slow)
    )
    if rope.yarn_truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    ramp: Array = np.clip((np.arange(count) - first) / (last - first or 0.001), 0, 1)
    return 1 - ramp


def rotate(x: Array, cos: Array, sin: Array, adjacent_pairs: bool) -> Array:
    """Apply RoPE to adjacent pairs of features, or to pairs from the two halves.

    The result is ordered in halves either way. That is harmless, since q and k get the same order.
    """
    rotated, rest = np.split(x, [2 * cos.shape[-1]], axis=-1)
    if adjacent_pairs:
        a, b = rotated[..., 0::2], rotated[..., 1::2]
    else:
        a, b = np.split(rotated, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
