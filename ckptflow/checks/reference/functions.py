"""Functions that several blocks use."""

from collections.abc import Iterable

import numpy as np

from ckptflow.tensors.dtypes import Array


def concatenate_features(parts: Iterable[Array]) -> Array:
    return np.concatenate(list(parts), axis=-1)


def split_grouped_features(x: Array, groups: int, sizes: list[int]) -> list[Array]:
    """Separate features that come group by group, where each group has parts of these sizes."""
    parts = np.split(x.reshape(*x.shape[:-1], groups, -1), np.cumsum(sizes)[:-1], axis=-1)
    return [part.reshape(*x.shape[:-1], -1) for part in parts]


def rms_normalize(x: Array, eps: float) -> Array:
    normalized: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
    return normalized


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def silu(x: Array) -> Array:
    result: Array = x / (1 + np.exp(-x))
    return result


def softmax(scores: Array) -> Array:
    exponentials: Array = np.exp(scores - scores.max(-1, keepdims=True))
    exponentials /= exponentials.sum(-1, keepdims=True)
    return exponentials


def top_k_mask(scores: Array, k: int) -> Array:
    """Return a mask that is True at the k highest scores of the last axis."""
    # Sorting twice gives each score its place in the order, with 0 for the highest.
    places = np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1)
    return places < k


def convolve(x: Array, filters: Array) -> Array:
    """Convolve each feature over the last few tokens, with a filter of its own."""
    padded = np.pad(x, ((0, 0), (filters.shape[1] - 1, 0), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[1], axis=1)
    convolved: Array = (windows * filters).sum(-1)
    return convolved
