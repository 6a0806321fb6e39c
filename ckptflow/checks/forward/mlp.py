"""MLPs, their activations, and the routing of experts."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ckptflow.checks.consumers import Consumer
from ckptflow.checks.forward.basics import sigmoid, silu, softmax
from ckptflow.families import Decoder
from ckptflow.tensors.dtypes import Array

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _gelu_tanh(x: Array) -> Array:
    result: Array = x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return result


def _clamped_swiglu(arch: Decoder, gate: Array, up: Array) -> Array:
    gate, up = np.minimum(gate, arch.swiglu_limit), up.clip(-arch.swiglu_limit, arch.swiglu_limit)
    result: Array = gate * sigmoid(1.702 * gate) * (up + 1)
    return result


ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "swiglu": lambda _, gate, up: silu(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
    "geglu": lambda _, gate, up: _gelu_tanh(gate) * up,
    "gelu": lambda _, x: x / 2 * (1 + _erf(x * 0.5**0.5)),
    "gelu_tanh": lambda _, x: _gelu_tanh(x),
}


def _activation(arch: Decoder) -> Callable[..., Array]:
    return partial(ACTIVATIONS[arch.mlp_activation], arch)


def dense(model: Consumer, layer: int, _: Array, x: Array) -> Array:
    return model.mlp(x, layer, "dense", _activation(model.arch))


def experts(model: Consumer, layer: int, _: Array, x: Array) -> Array:
    arch, activation, shares = model.arch, _activation(model.arch), _shares(model, layer, x)
    total = np.zeros_like(x)
    for expert in range(arch.num_experts):
        if (chosen := shares[..., expert] != 0).any():
            result = model.mlp(x[chosen], layer, expert, activation)
            total[chosen] += result * shares[chosen][:, expert, None]
    if arch.shared_ffn_size:
        gate = sigmoid(model.shared_score(x, layer)) if arch.shared_gate else 1
        total += gate * model.mlp(x, layer, "shared", activation)
    return total


def _shares(model: Consumer, layer: int, x: Array) -> Array:
    """Each expert's weight for each token: 0 unless it is chosen."""
    arch, scores = model.arch, model.route(x, layer)
    shares = sigmoid(scores) if arch.has_sigmoid_router else softmax(scores)
    merits = shares + model.balance(layer) if arch.has_sigmoid_router else shares
    groups = merits.reshape(*x.shape[:-1], arch.expert_groups, -1)
    group_merits = np.sort(groups, axis=-1)[..., -arch.experts_ranking_a_group :].sum(-1)
    eligible = np.where(_best(group_merits, arch.chosen_groups)[..., None], groups, -np.inf)
    shares = shares * _best(eligible.reshape(shares.shape), arch.experts_per_token)
    if arch.normalize_router:
        shares /= shares.sum(-1, keepdims=True) + 1e-20
    return shares * np.float32(arch.router_scale)


def _best(merits: Array, count: int) -> Array:
    places = np.argsort(np.argsort(-merits, axis=-1, kind="stable"), axis=-1)
    return places < count
