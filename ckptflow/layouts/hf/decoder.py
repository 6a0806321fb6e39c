"""Decoders in transformers: their names, and their config.json in both directions."""

import re
from typing import Any

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.base import Facts
from ckptflow.families.decoder.family import FAMILIES, Family
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import as_config, shown, stated, typed, unknown_settings
from ckptflow.layouts.hf import generic_keys
from ckptflow.layouts.table import Table, measure, table
from ckptflow.tensors.recipes import Tensor, narrow, select

CONFIG = "config.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTER = {_EMBEDDING: "embed", "model.norm.weight": "final_norm", _HEAD: "head"}
_LAYER = {
    "input_layernorm.weight": "attention_norm",
    **{f"self_attn.{n}_proj.weight": n for n in "qkvo"},
    **{f"self_attn.{n}_proj.bias": f"{n}_bias" for n in "qkv"},
    **{f"self_attn.{n}_norm.weight": f"{n}_norm" for n in "qk"},
    "post_attention_layernorm.weight": "mlp_norm",
    **{f"mlp.{n}_proj.weight": n for n in ("gate", "up", "down")},
    "mlp.gate.weight": "router",
    **{f"mlp.experts.{{expert}}.{n}_proj.weight": f"expert_{n}" for n in ("gate", "up", "down")},
}
_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_size": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "context_length": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
}
LLAMA3_KEYS = {
    "rope_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_context": "original_max_position_embeddings",
}
_SCALING_KEYS = {"default": {}, "linear": {"rope_factor": "factor"}, "llama3": LLAMA3_KEYS}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
# Keys that change outputs, with the only value that the family covers.
_FIXED = {
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "is_causal": True,
}
_REWRITTEN = {
    "architectures", "model_type", "hidden_act", "rope_scaling", "rope_parameters", "dtype",
    "torch_dtype", "num_local_experts", "num_experts", "transformers_version", "_name_or_path",
}  # fmt: skip
# They bear on training alone, or _require_supported has looked at them.
_HARMLESS = {
    "attention_dropout", "auto_map", "intermediate_size", "layer_types", "max_window_layers",
    "output_router_logits", "pretraining_tp", "router_aux_loss_coef", "router_jitter_noise",
    "use_sliding_window", "is_llama_config",
}  # fmt: skip
_UNPREFIXED = ("embed_tokens.", "layers.", "norm.")
_FUSED_EXPERTS = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(gate_up|down)_proj")


def table_of(model_type: str) -> Table:
    own = FAMILIES[model_type].names
    replaced = {kind for kinds in own.values() for kind in kinds.split()}
    usual = {key: kind for key, kind in _LAYER.items() if kind not in replaced}
    return table("", _OUTER) | table("model.layers.{layer}.", usual | dict(own))


def _keys(family: Family) -> dict[str, str]:
    return _KEYS | dict(family.keys)


def stated_facts() -> frozenset[str]:
    own = (name for family in FAMILIES.values() for name in (*_keys(family), *family.implied))
    return frozenset({*own, *LLAMA3_KEYS, "model_type", "rope_type=linear", "rope_type=llama3"})


def type_of(config: dict[str, Any], known: Facts) -> str:
    model_type = config.get("model_type") if config else known.get("model_type")
    if not config and not model_type:
        raise UnsupportedError("there is no config.json beside it")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(f"the architecture {model_type!r} is not known")
    return model_type


def read(
    model_type: str, config: dict[str, Any], tensors: dict[str, Tensor], known: Facts
) -> ParsedFiles:
    family, rules = FAMILIES[model_type], table_of(model_type)
    tied = config.get("tie_word_embeddings", known.get("tied_embeddings"))
    if config and not tied and "embed_tokens.weight" in tensors and _HEAD not in tensors:
        raise UnsupportedError("it was saved without its head")
    tensors = _unfused(_prefixed(tensors), rules)
    facts = {"model_type": model_type, "qkv_bias": False, "qk_norm": False, **family.implied}
    if tied and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[_HEAD])  # a tied pair may be saved under either name
    if not config:
        return ParsedFiles(
            family=Decoder,
            stored={"": tensors},
            measured=measure(rules, Decoder, tensors) | facts,
            defaults={"context_length": 2048, "tied_embeddings": _HEAD not in tensors},
        )
    _require_supported(config, family)
    keys = _keys(family)
    full = _DEFAULTS | dict(family.defaults) | config
    experts = full.get("num_local_experts") or full.get("num_experts")
    facts |= stated(full | {"num_experts": experts, "num_local_experts": experts}, keys)
    if known.get("tied_embeddings") is False and _HEAD in tensors:
        facts.pop("tied_embeddings", None)  # the user says that the stored head is its own
    scaling, unknown = rope_facts(_rope_of(config), CONFIG)
    usual = {*_REWRITTEN, *keys.values(), *_FIXED, *_HARMLESS, *generic_keys.HARMLESS}
    if "use_sliding_window" in config:  # which is off
        usual.add("sliding_window")
    unknown += [replace(each, kept_in_hf=True) for each in unknown_settings(config, usual, CONFIG)]
    return ParsedFiles(
        family=Decoder,
        stored={"": tensors},
        facts=facts | scaling,
        config=CONFIG,
        implied={"sliding_window": None},
        defaults={"context_length": 2048},
        unknown_settings=unknown,
        hf_config={k: v for k, v in config.items() if k not in {*_REWRITTEN, *keys.values()}},
    )


def _prefixed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers also loads a model that was saved without its outer class."""
    renamed = {
        f"model.{key}" if key.startswith(_UNPREFIXED) else key: tensor
        for key, tensor in tensors.items()
    }
    return renamed if len(renamed) == len(tensors) else tensors


def _require_supported(config: dict[str, Any], family: Family) -> None:
    for key, value in _FIXED.items():
        if config.get(key) not in (None, value):
            raise UnsupportedError(f"{shown(key, config[key])} is not supported")
    if config.get("hidden_act") not in (None, "silu", "swish"):
        raise UnsupportedError(f"{shown('hidden_act', config['hidden_act'])} is not supported")
    if config.get("use_sliding_window") and config.get("sliding_window", True):
        raise UnsupportedError("use_sliding_window=True is not supported")
    for name in typed(config, "architectures", list, CONFIG):
        # The first LLaMA conversions had LLaMAForCausalLM.
        if str(name).lower() != family.hf_class.lower():
            raise UnsupportedError(f"the architecture {name!r} is not known")
    if "AutoModelForCausalLM" in typed(config, "auto_map", dict, CONFIG):
        raise UnsupportedError("it runs its own code (auto_map)")
    if any(kind != "full_attention" for kind in typed(config, "layer_types", list, CONFIG)):
        raise UnsupportedError("layer_types other than full_attention are not supported")


def _rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 has ``rope_parameters``; 4 has ``rope_theta`` and ``rope_scaling``."""
    newer = typed(config, "rope_parameters", dict, CONFIG)
    rope = typed(config, "rope_scaling", dict, CONFIG) or newer
    theta = rope.get("rope_theta") or config.get("rope_theta")
    if newer.get("rope_theta", theta) != theta:  # transformers would drop the newer one in silence
        raise UnsupportedError(
            "rope_scaling hides the theta in rope_parameters; state that as rope_theta too"
        )
    return rope


def rope_facts(rope: dict[str, Any], where: str) -> tuple[Facts, list[UnknownSetting]]:
    """What a ``rope_scaling`` or ``rope_parameters`` says."""
    rope_type = typed(rope, "rope_type", str, where) or typed(rope, "type", str, where) or "default"
    rescales_attention = any(rope.get(key) for key in ("attention_factor", "mscale"))
    if rope_type == "yarn" and rope.get("factor") == 1 and not rescales_attention:
        return {"rope_type": "default"} | stated(rope, {"rope_theta": "rope_theta"}), []
    if rope_type not in _SCALING_KEYS:
        raise UnsupportedError(f"the RoPE type {rope_type!r} is not supported")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("partial_rotary_factor is not supported")
    if lacking := [key for key in _SCALING_KEYS[rope_type].values() if rope.get(key) is None]:
        raise UnsupportedError(f"its {rope_type} RoPE scaling lacks {lacking[0]}")
    keys = {"rope_theta": "rope_theta"} | _SCALING_KEYS[rope_type]
    known = {"rope_type", "type", "partial_rotary_factor", "rope_theta", *LLAMA3_KEYS.values()}
    unknown = unknown_settings(rope, known, where, "rope_scaling.")
    return {"rope_type": rope_type} | stated(rope, keys), unknown


def _unfused(tensors: dict[str, Tensor], rules: Table) -> dict[str, Tensor]:
    """Experts that were saved as transformers holds them in memory, under their usual names."""
    keys = {rule.kinds: key for key, rule in rules.items()}
    result = dict(tensors)
    for name, fused in tensors.items():
        match = _FUSED_EXPERTS.fullmatch(name)
        if not match or len(fused.shape) != 3:
            continue
        limits.enforce(f"The number of experts in {name}", fused.shape[0], limits.REPEATS)
        limits.enforce("The number of tensors", len(result), limits.TENSORS)
        del result[name]
        kinds = match[2].split("_")
        height = fused.shape[1] // len(kinds)
        for expert in range(fused.shape[0]):
            for number, kind in enumerate(kinds):
                stop = fused.shape[1] if kind == kinds[-1] else height
                key = keys[f"expert_{kind}"].format(layer=match[1], expert=expert)
                result[key] = narrow(select(fused, expert), 0, number * height, stop)
        if (router := f"model.layers.{match[1]}.mlp.gate.weight") in result:
            result[keys["router"].format(layer=match[1])] = result.pop(router)
    return result


def config_of(arch: Decoder) -> dict[str, Any]:
    """RoPE is stated under the older keys, which every version of transformers reads alike."""
    family = FAMILIES[arch.model_type]
    scaling = {"rope_type": arch.rope_type} | as_config(arch, _SCALING_KEYS[arch.rope_type])
    return as_config(arch, _keys(family)) | {
        "architectures": [family.hf_class],
        "model_type": arch.model_type,
        "hidden_act": "silu",
        "rope_scaling": None if arch.rope_type == "default" else scaling,
    }
