"""A decoder's settings as GGUF's keys, in both directions."""

import json
import math
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.gguf import Value
from ckptflow.families import Decoder
from ckptflow.layouts.gguf.model_keys import EXPERT_WIDTH, Keys
from ckptflow.model.config import as_config, format_setting, get_typed, pick_settings
from ckptflow.model.rope import LLAMA3_BANDS
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.tensors.dtypes import Array, values
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}  # fmt: skip
DIVISORS, HEAD = "rope_freqs.weight", "output.weight"
_RECORD = "ckptflow.facts"  # the settings that GGUF has no key for, or rounds to float32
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
_EXPERT_WIDTH = {"ffn_size": EXPERT_WIDTH}
_TYPE, _FACTOR = "rope.scaling.type", {"rope_factor": "rope.scaling.factor"}
_SCALINGS = {
    "linear": _FACTOR,
    "yarn": _FACTOR | {"rope_original_context": "rope.scaling.original_context_length"},
}
_OLDER_FACTOR, _ATTN_FACTOR = "rope.scale_linear", "rope.scaling.attn_factor"
_FLOATS = ("norm_eps", "rope_theta", "rope_factor")
_LLAMA3 = ("rope_factor", *LLAMA3_BANDS)
_META_SCALINGS = ((8.0, 1.0, 4.0, 8192), (32.0, 1.0, 4.0, 8192))  # Llama 3.1's, and 3.2's
SUPPORTED_SETTINGS = frozenset({
    *_KEYS, *_EXPERTS, *_LLAMA3, *(f"model_type={name}" for name in ARCHITECTURES),
    *(f"rope_type={name}" for name in (*_SCALINGS, "llama3")),
    "tied_embeddings", "qkv_bias", "out_bias", "mlp_bias", "qk_norm", "sliding_window",
})  # fmt: skip


def unsupported_values(arch: Decoder) -> Iterator[str]:
    """Describe each setting whose value GGUF cannot store, or llama.cpp would not apply."""
    settings = arch.settings
    window, head_dim = settings["sliding_window"], settings["head_dim"]
    if window and window < arch.context_length:  # llama.cpp ignores it
        yield f"sliding_window={window} in a longer context (target.context_length)"
    if arch.model_type.startswith("qwen"):
        if settings["out_bias"]:
            yield f"out_bias in a {arch.model_type}"
        elif arch.rope.rope_type == "llama3":
            yield f"llama3 RoPE scaling in a {arch.model_type}"
    if arch.model_type == "qwen2" and head_dim * settings["num_heads"] != arch.hidden_size:
        yield f"head_dim={head_dim} in a qwen2"
    if not all(arch.settings[name] > 1e-37 for name in _FLOATS):
        yield "a number too small for float32"
    if problem := _find_yarn_problem(arch.settings):
        yield problem


def _find_yarn_problem(settings: Settings) -> str | None:
    """Describe a YaRN whose ramp would end before it begins, or return None.

    llama.cpp and transformers compute different frequencies for such a ramp.
    """
    theta, context = settings.get("rope_theta"), settings.get("rope_original_context")
    if settings.get("rope_type") != "yarn" or theta is None or not context:
        return None
    if 1 < theta < math.inf:
        head_dim = settings["head_dim"]
        # The ramp's ends are the dimensions that rotate 32 times and once in the original context.
        first, last = (
            head_dim / 2 * math.log(context / (rotations * math.tau), theta)
            for rotations in (32, 1)
        )
        if max(math.floor(first), 0) <= min(math.ceil(last), head_dim - 1):
            return None
    return f"YaRN with a RoPE base of {theta:g} and an original context of {context}"


def build_keys(arch: Decoder) -> dict[str, Value]:
    """Return the GGUF keys that store a decoder's settings."""
    name = ARCHITECTURES[arch.model_type]
    keys = as_config(arch.settings, _KEYS)
    keys |= dict.fromkeys(_ALSO_HEAD_DIM, arch.settings["head_dim"])
    if arch.num_experts:
        keys |= as_config(arch.settings, _EXPERTS | (_EXPERT_WIDTH if name == "qwen3moe" else {}))
    if arch.rope.rope_type in _SCALINGS:
        keys |= {_TYPE: arch.rope.rope_type} | as_config(
            arch.settings, _SCALINGS[arch.rope.rope_type]
        )
    float_keys = {(_KEYS | _FACTOR)[setting] for setting in _FLOATS}
    for key in keys.keys() & float_keys:  # llama.cpp refuses an integer in these
        keys[key] = float(keys[key])
    optional = ("tied_embeddings", "rope_type")  # these say which optional tensors were written
    recorded = ("model_type", "sliding_window", *_FLOATS, *LLAMA3_BANDS, *optional)
    return {
        "general.architecture": name,
        **{f"{name}.{key}": value for key, value in keys.items()},
        _RECORD: json.dumps({setting: arch.settings[setting] for setting in recorded}),
    }


def build_rope_freqs(arch: Decoder) -> dict[str, bytes]:
    """Return the rope_freqs tensor, by which GGUF stores Llama 3's RoPE scaling, if any."""
    if arch.rope.rope_type != "llama3":
        return {}
    scaling = (arch.settings[setting] for setting in _LLAMA3)
    divisors = _llama3_divisors(arch.settings["head_dim"], arch.rope.rope_theta, *scaling)
    return {DIVISORS: divisors.astype("<f4").tobytes()}


def _llama3_divisors(head_dim: int, theta: float, *scaling: float) -> Array:
    """Return what Llama 3's scaling divides each RoPE frequency by.

    ``scaling`` is the factor, the low and the high frequency factor, and the original context.
    """
    factor, low, high, context = scaling
    with np.errstate(all="ignore"):
        rotations = context * theta ** -(np.arange(0, head_dim, 2) / head_dim) / (2 * math.pi)
        unscaled = np.clip((rotations - low) / (high - low), 0, 1)
        divisors: Array = 1 / ((1 - unscaled) / factor + unscaled)
    return divisors


def read_architecture(all_keys: Keys, path: Place) -> str:
    """Return the file's architecture, or refuse a file that cannot be read."""
    name = get_typed(all_keys, "general.architecture", str, path)
    if get_typed(all_keys, "split.count", int, path) > 1:
        raise CkptflowError(f"{path} is one of several parts. Join them with llama-gguf-split.")
    if name not in ARCHITECTURES.values():
        raise CkptflowError(
            f"{path} has {format_setting('general.architecture', name)}. Only llama, qwen2, qwen3 "
            "and qwen3moe are read."
        )
    return name


def require_loadable(name: str, tensors: Collection[str], path: Place) -> None:
    """Refuse tensors that llama.cpp loads only in a llama. ``name`` is the GGUF architecture."""
    for tensor in (DIVISORS, "blk.0.attn_output.bias"):
        if name != "llama" and tensor in tensors:
            raise CkptflowError(f"{path} has {tensor}, which llama.cpp does not load in a {name}.")


def require_recorded_tensors(all_keys: Keys, tensors: Collection[str], path: Place) -> None:
    """Refuse a file that ckptflow wrote and that has since lost its head or its rope_freqs.

    llama.cpp would run without them, with no warning.
    """
    record = _read_recorded_settings(all_keys)
    written = {
        HEAD: record.get("tied_embeddings") is False,
        DIVISORS: record.get("rope_type") == "llama3",
    }
    for tensor, was_written in written.items():
        if was_written and tensor not in tensors:
            raise CkptflowError(
                f"{path} lacks {tensor}, although its key {_RECORD} says that it was written with "
                "one. If you removed the tensor on purpose, remove that key too."
            )


def read(
    all_keys: Keys, keys: Keys, divisors: Tensor | None, known: Settings, path: Place
) -> Settings:
    """Return the model's settings from a GGUF file's metadata.

    ``keys`` are the type-checked keys under the architecture's prefix, without that prefix.
    ``divisors`` is the rope_freqs tensor, if any. ``known`` has the settings from outside the
    weight files: the user's, the base model's and ckptflow.json's.
    """
    name = all_keys["general.architecture"]
    settings = (
        pick_settings(keys, _KEYS | _EXPERTS)
        | pick_settings(keys, _EXPERT_WIDTH)
        | _read_rope_scaling(keys, path)
    )
    record = _read_recorded_settings(all_keys)
    for setting in settings.keys() & _FLOATS:
        settings[setting] = _before_rounding(settings[setting], record.get(setting))
    hidden_size, heads = (
        get_typed(keys, _KEYS[setting], int, path) for setting in ("hidden_size", "num_heads")
    )
    head_dim = settings.get("head_dim") or (hidden_size // heads if heads else 0)
    if problem := _find_yarn_problem(settings | {"head_dim": head_dim}):
        raise CkptflowError(f"{path} has {problem}, on which llama.cpp and transformers differ.")
    for key in _ALSO_HEAD_DIM:
        if keys.get(key, head_dim) != head_dim:
            raise CkptflowError(
                f"{path} has {format_setting(key, keys[key])}, which is not its head size."
            )
    if divisors is not None:
        settings |= _identify_llama3_scaling(divisors, settings, (record, known), path)
    settings |= {"model_type": _model_type(name, settings, record), "normalize_router": True}
    settings["sliding_window"] = _recorded_window(record, settings)
    return settings


def _read_recorded_settings(keys: Keys) -> Settings:
    """Return the settings that ckptflow recorded in the file, or none if that key is not valid.

    They are used only where they agree with the keys that llama.cpp reads.
    """
    with suppress(ValueError, TypeError, RecursionError):
        record = json.loads(keys.get(_RECORD, ""))
        if isinstance(record, dict):
            return record
    return {}


def _read_rope_scaling(keys: Keys, path: Place) -> Settings:
    """Return the RoPE scaling as llama.cpp reads it: a factor or context of 0 means unset."""
    rope_type = keys.get(_TYPE, "linear")
    if rope_type not in ("none", *_SCALINGS):
        raise CkptflowError(
            f"{path} has {format_setting(_TYPE, rope_type)}, which is not supported."
        )
    factor = keys.get(_FACTOR["rope_factor"], keys.get(_OLDER_FACTOR))
    settings: Settings = {"rope_type": rope_type, "rope_factor": factor}
    if rope_type == "none" or factor in (None, 0, 1):
        settings = {"rope_type": "default"}
    elif rope_type == "yarn":
        context_key = _SCALINGS[rope_type]["rope_original_context"]
        original_context = keys.get(context_key) or keys.get("context_length")
        if original_context:
            settings["rope_original_context"] = original_context
    return settings | _yarn_mscale(keys.get(_ATTN_FACTOR, 1.0), settings, path)


def _yarn_mscale(multiplier: float, scaling: Settings, path: Place) -> Settings:
    """Return llama.cpp's ``attn_factor``, which multiplies q and k, as YaRN's mscale."""
    if multiplier == 1:
        return {}
    if scaling["rope_type"] == "yarn" and scaling["rope_factor"] > 1:
        # YaRN scales q and k by 1 + mscale * slope. llama.cpp takes an mscale of 1, and multiplies.
        slope = 0.1 * math.log(scaling["rope_factor"])
        total_scale = multiplier * (1 + slope)
        if 1 <= total_scale < math.inf:
            return {"yarn_mscale": (total_scale - 1) / slope}
    raise CkptflowError(
        f"{path} has {_ATTN_FACTOR}={multiplier:g}, which scales its attention. That is "
        "supported only with YaRN, and where the whole scale is at least 1."
    )


def _before_rounding(number: object, recorded: object) -> object:
    """Return the value that ``number`` had before GGUF rounded it to float32.

    That is ``recorded``, ckptflow's exact copy, if it rounds to ``number``. Otherwise it is the
    shortest decimal that does.
    """
    if not isinstance(number, float):
        return number
    with np.errstate(all="ignore"):
        if isinstance(recorded, float) and float(np.float32(recorded)) == number:
            return recorded
        return float(str(np.float32(number)))


def _identify_llama3_scaling(
    stored: Tensor, settings: Settings, hints: tuple[Settings, ...], path: Place
) -> Settings:
    """Return the Llama 3 scaling that gives the stored rope_freqs tensor, or raise an error.

    The candidates are the settings in ``hints``, and then Meta's published ones.
    """
    head_dim, theta = 2 * stored.size, settings.get("rope_theta")
    if (
        settings["rope_type"] == "default"
        and len(stored.shape) == 1
        and isinstance(theta, float | int)
    ):
        with Reader() as reader:
            stored_divisors = values(reader.read(stored), stored.dtype).astype(np.float64)
        llama31_scaling = dict(zip(_LLAMA3, _META_SCALINGS[0], strict=True))
        hinted = (
            [hint.get(setting, llama31_scaling[setting]) for setting in _LLAMA3]
            for hint in hints
            if hint
        )
        for scaling in (*hinted, *_META_SCALINGS):
            with suppress(TypeError, ValueError, OverflowError):  # a hint may be anything
                fits = head_dim == settings.get("head_dim", head_dim)
                if fits and np.allclose(
                    stored_divisors, _llama3_divisors(head_dim, theta, *scaling), rtol=1e-5, atol=0
                ):
                    return {"rope_type": "llama3"} | dict(zip(_LLAMA3, scaling, strict=True))
    raise CkptflowError(
        f"{DIVISORS} in {path} fits no known RoPE scaling. If it is Llama 3's, set source.base, or "
        f"model.rope_type=llama3 and {', '.join(f'model.{setting}' for setting in _LLAMA3)}."
    )


def _model_type(name: str, settings: Settings, record: Settings) -> str:
    """Return transformers' model_type for the GGUF architecture ``name``.

    GGUF's llama also covers Mixtral and Mistral. Only ``record``, the settings that ckptflow wrote
    into the file, tells Mistral apart.
    """
    if name != "llama":
        return next(model_type for model_type in ARCHITECTURES if ARCHITECTURES[model_type] == name)
    if settings.get("num_experts"):
        return "mixtral"
    return "mistral" if record.get("model_type") == "mistral" else "llama"


def _recorded_window(record: Settings, settings: Settings) -> int | None:
    """Return the sliding window that ckptflow recorded, if it spans the whole context.

    llama.cpp applies no window, so a shorter one would not describe this file.
    """
    window, context = record.get("sliding_window"), settings.get("context_length")
    return window if type(window) is int and type(context) is int and window >= context else None
