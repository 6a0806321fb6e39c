"""Functions that several blocks use."""

import numpy as np

from ckptflow.checks.consumers import Consumer
from ckptflow.tensors.dtypes import Array


def by_rms(x: Array, eps: float) -> Array:
    scaled: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
    return scaled


def normed(model: Consumer, layer: int | None, role: str, x: Array, eps: float = 0) -> Array:
    weight, bias = model.norm(layer, role)
    if model.arch.norm_type == "layer":
        x = x - x.mean(-1, keepdims=True)
    if model.arch.norm_type == "zero_centred":
        weight = weight + 1
    result: Array = by_rms(x, eps or model.arch.norm_eps) * weight + bias
    return result


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def silu(x: Array) -> Array:
    result: Array = x / (1 + np.exp(-x))
    return result


def softmax(scores: Array) -> Array:
    raised: Array = np.exp(scores - scores.max(-1, keepdims=True))
    raised /= raised.sum(-1, keepdims=True)
    return raised
