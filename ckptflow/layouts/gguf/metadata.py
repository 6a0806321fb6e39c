"""A decoder's settings as GGUF's keys, in both directions."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.gguf import Value
from ckptflow.families import Decoder
from ckptflow.families.base import Facts
from ckptflow.families.decoder.blocks.rope import LLAMA3_BANDS
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import as_config, shown, stated, typed, unknown_settings
from ckptflow.storage import Place
from ckptflow.tensors.dtypes import Array, values
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

Keys = dict[str, Any]
ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}  # fmt: skip
DIVISORS = "rope_freqs.weight"
_RECORD = "ckptflow.facts"  # those that GGUF has no key for, or rounds to float32
_KEYS = {
    "num_layers": "block_count",
    "context_length": "context_length",
    "hidden_size": "embedding_length",
    "ffn_size": "feed_forward_length",
    "vocab_size": "vocab_size",
    "num_heads": "attention.head_count",
    "num_kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
_ALSO_HEAD_DIM = ("attention.value_length", "rope.dimension_count")
_EXPERTS = {"num_experts": "expert_count", "experts_per_token": "expert_used_count"}
_EXPERT_WIDTH = {"ffn_size": "expert_feed_forward_length"}
_TYPE, _FACTOR = "rope.scaling.type", {"rope_factor": "rope.scaling.factor"}
_SCALINGS = {
    "linear": _FACTOR,
    "yarn": _FACTOR | {"rope_original_context": "rope.scaling.original_context_length"},
}
_KNOWN = {*_KEYS.values(), *_EXPERTS.values(), *_EXPERT_WIDTH.values(), *_ALSO_HEAD_DIM}
_KNOWN |= {_TYPE, *_SCALINGS["yarn"].values(), "rope.scaling.finetuned"}
_FLOATS = ("norm_eps", "rope_theta", "rope_factor")
_LLAMA3 = ("rope_factor", *LLAMA3_BANDS)
_PUBLISHED = ((8.0, 1.0, 4.0, 8192), (32.0, 1.0, 4.0, 8192))  # Llama 3.1's, and 3.2's
STATES = frozenset({
    *_KEYS, *_EXPERTS, *_LLAMA3, *(f"model_type={name}" for name in ARCHITECTURES),
    *(f"rope_type={name}" for name in (*_SCALINGS, "llama3")),
    "tied_embeddings", "qkv_bias", "out_bias", "mlp_bias", "qk_norm", "sliding_window",
})  # fmt: skip


def obstacles(arch: Decoder) -> Iterator[str]:
    if arch.sliding_window and arch.sliding_window < arch.context_length:  # llama.cpp ignores it
        yield f"sliding_window={arch.sliding_window} in a longer context (target.context_length)"
    if arch.model_type.startswith("qwen") and (arch.out_bias or arch.rope_type == "llama3"):
        yield f"{'out_bias' if arch.out_bias else 'llama3 RoPE scaling'} in a {arch.model_type}"
    if arch.model_type == "qwen2" and arch.q_size != arch.hidden_size:
        yield f"head_dim={arch.head_dim} in a qwen2"
    if not all(getattr(arch, name) > 1e-37 for name in _FLOATS):
        yield "a number too small for float32"


def keys_of(arch: Decoder) -> dict[str, Value]:
    name = ARCHITECTURES[arch.model_type]
    keys = as_config(arch, _KEYS) | dict.fromkeys(_ALSO_HEAD_DIM, arch.head_dim)
    if arch.num_experts:
        keys |= as_config(arch, _EXPERTS | (_EXPERT_WIDTH if name == "qwen3moe" else {}))
    if arch.rope_type in _SCALINGS:
        keys |= {_TYPE: arch.rope_type} | as_config(arch, _SCALINGS[arch.rope_type])
    for key in keys.keys() & {(_KEYS | _FACTOR)[fact] for fact in _FLOATS}:
        keys[key] = float(keys[key])
    recorded = ("model_type", "sliding_window", *_FLOATS, *LLAMA3_BANDS)
    return {
        "general.architecture": name,
        **{f"{name}.{key}": value for key, value in keys.items()},
        _RECORD: json.dumps({fact: getattr(arch, fact) for fact in recorded}),
    }


def vectors_of(arch: Decoder) -> dict[str, bytes]:
    """Llama 3's scaling has no keys: it is a divisor for each frequency."""
    if arch.rope_type != "llama3":
        return {}
    scaling = (getattr(arch, fact) for fact in _LLAMA3)
    return {DIVISORS: _divisors(arch.head_dim, arch.rope_theta, *scaling).astype("<f4").tobytes()}


def _divisors(size: int, theta: float, *scaling: float) -> Array:
    factor, low, high, context = scaling
    with np.errstate(all="ignore"):
        turns = context * theta ** -(np.arange(0, size, 2) / size) / (2 * math.pi)
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        divisors: Array = 1 / ((1 - unscaled) / factor + unscaled)
    return divisors


def read(
    all_keys: Keys, divisors: Tensor | None, known: Facts, path: Place
) -> tuple[Facts, list[UnknownSetting]]:
    name = typed(all_keys, "general.architecture", str, path)
    if typed(all_keys, "split.count", int, path) > 1:
        raise CkptflowError(f"{path} is one of several parts. Join them with llama-gguf-split.")
    if name not in ARCHITECTURES.values():
        raise CkptflowError(
            f"{path} has {shown('general.architecture', name)}. Only llama, qwen2, qwen3 and "
            "qwen3moe are read."
        )
    keys = {k.removeprefix(f"{name}."): v for k, v in all_keys.items() if k.startswith(f"{name}.")}
    facts = stated(keys, _KEYS | _EXPERTS) | stated(keys, _EXPERT_WIDTH) | _scaling(keys, path)
    record = _record(all_keys)
    for fact in facts.keys() & _FLOATS:
        facts[fact] = _before_rounding(facts[fact], record.get(fact))
    width, heads = (typed(keys, _KEYS[fact], int, path) for fact in ("hidden_size", "num_heads"))
    head_dim = facts.get("head_dim") or (heads and width // heads)
    for key in (key for key in _ALSO_HEAD_DIM if keys.get(key, head_dim) != head_dim):
        raise CkptflowError(f"{path} has {shown(key, keys[key])}, which is not its head size.")
    if divisors is not None:
        facts |= _llama3_scaling(divisors, facts, (record, known), path)
    facts |= {"model_type": _model_type(name, facts, record), "normalize_router": True}
    facts["sliding_window"] = _idle_window(record, facts)
    return facts, unknown_settings(keys, _KNOWN, path.name)


def _record(keys: Keys) -> Facts:
    """It counts only where it agrees with what llama.cpp reads."""
    with suppress(ValueError, TypeError, RecursionError):
        return record if isinstance(record := json.loads(keys.get(_RECORD, "")), dict) else {}
    return {}


def _scaling(keys: Keys, path: Place) -> Facts:
    kind = typed(keys, _TYPE, str, path) or "linear"  # as llama.cpp takes it
    if kind == "none" or (kind in _SCALINGS and not stated(keys, _FACTOR).get("rope_factor")):
        return {"rope_type": "default"}
    if kind not in _SCALINGS:
        raise CkptflowError(f"{path} has {shown(_TYPE, kind)}, which is not supported.")
    usual = stated(keys, {"rope_original_context": "context_length"}) if kind == "yarn" else {}
    return {"rope_type": kind} | usual | stated(keys, _SCALINGS[kind])


def _before_rounding(number: object, recorded: object) -> object:
    """The recorded number if it rounds to this one, and else the shortest that does."""
    if not isinstance(number, float):
        return number
    with np.errstate(all="ignore"):
        if isinstance(recorded, float) and float(np.float32(recorded)) == number:
            return recorded
        return float(str(np.float32(number)))


def _llama3_scaling(stored: Tensor, facts: Facts, hints: tuple[Facts, ...], path: Place) -> Facts:
    size, theta = 2 * stored.size, facts.get("rope_theta")
    if (
        facts["rope_type"] == "default"
        and len(stored.shape) == 1
        and isinstance(theta, float | int)
    ):
        with Reader() as reader:
            found = values(reader.read(stored), stored.dtype).astype(np.float64)
        usual = dict(zip(_LLAMA3, _PUBLISHED[0], strict=True))
        hinted = ([hint.get(fact, usual[fact]) for fact in _LLAMA3] for hint in hints if hint)
        for scaling in (*hinted, *_PUBLISHED):
            with suppress(TypeError, ValueError, OverflowError):  # a hint may be anything
                fits = size == facts.get("head_dim", size)
                if fits and np.allclose(found, _divisors(size, theta, *scaling), rtol=1e-5, atol=0):
                    return {"rope_type": "llama3"} | dict(zip(_LLAMA3, scaling, strict=True))
    raise CkptflowError(
        f"{DIVISORS} in {path} fits no known RoPE scaling. If it is Llama 3's, set source.base, or "
        f"model.rope_type=llama3 and {', '.join(f'model.{fact}' for fact in _LLAMA3)}."
    )


def _model_type(name: str, facts: Facts, record: Facts) -> str:
    if name != "llama":
        return next(kind for kind, its in ARCHITECTURES.items() if its == name)
    if facts.get("num_experts"):
        return "mixtral"
    return "mistral" if record.get("model_type") == "mistral" else "llama"


def _idle_window(record: Facts, facts: Facts) -> int | None:
    """One that the context cannot fill."""
    window, context = record.get("sliding_window"), facts.get("context_length")
    return window if type(window) is int and type(context) is int and window >= context else None
