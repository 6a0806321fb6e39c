"""A decoder's config.json, in both directions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.base import Settings
from ckptflow.families.decoder.blocks.rope import SCALING_SETTINGS, SCALINGS
from ckptflow.families.decoder.family import FAMILIES, FIRST_FAMILIES, Family
from ckptflow.families.decoder.spellings import Spelling, size
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import (
    as_config,
    format_setting,
    get_typed,
    pick_settings,
    unknown_settings,
)
from ckptflow.layouts.hf import generic_keys, rope
from ckptflow.layouts.hf.rope import Config

CONFIG = "config.json"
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
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
# Keys that change outputs, with the only value that is covered, unless a family reads them.
_FIXED = {
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "is_causal": True,
}
# transformers keeps these when it drops the layer, so only the tensors tell.
MTP_KEYS = {"numbered on": "num_nextn_predict_layers", "apart": "mtp_num_hidden_layers"}
_REWRITTEN = {
    "architectures", "model_type", "hidden_act", "rope_scaling", "rope_parameters", "dtype",
    "torch_dtype", "num_local_experts", "num_experts", "transformers_version", "_name_or_path",
}  # fmt: skip
# They bear on training alone, or _require_supported has looked at them.
_HARMLESS = {
    "attention_dropout", "auto_map", "classifier_dropout", "intermediate_size", "is_llama_config",
    "layer_types", "max_window_layers", "num_labels", "num_mtp_layers", "output_router_logits",
    "pretraining_tp", "router_aux_loss_coef", "router_jitter_noise", "token_classification_bias",
    "use_sliding_window", *MTP_KEYS.values(),
}  # fmt: skip
_SCORE_FACTS = ("num_labels", "score_bias", "scores_tokens")
_BY_THE_TENSORS = ("mtp_layers", "mtp_repeats_vocabulary")


class Stated(NamedTuple):
    settings: Settings
    unknown: list[UnknownSetting]
    carried: Config  # the keys that are not simply facts


def keys_of(family: Family) -> dict[str, str]:
    return {setting: key for setting, key in (_KEYS | dict(family.keys)).items() if key}


def stated_facts() -> frozenset[str]:
    own = (name for family in FAMILIES.values() for name in (*family.states, *family.implied))
    types = (f"rope_type={name}" for name in SCALINGS)
    shared = (*_KEYS, *SCALING_SETTINGS, *_SCORE_FACTS, *_BY_THE_TENSORS, "model_type")
    return frozenset({*own, *types, *shared})


def text_config(config: Config) -> Config:
    """A vision model's text model, as if it stood alone; any other config as it is."""
    towered = {each.with_vision: each for each in FAMILIES.values() if each.with_vision}
    if (family := towered.get(str(config.get("model_type")))) is None:
        return config
    whole = family.hf_class.replace("CausalLM", "ConditionalGeneration")
    named = [family.hf_class if n == whole else n for n in _list(config, "architectures")]
    outer = pick_settings(
        config, {key: key for key in ("tie_word_embeddings", "auto_map", *TOKEN_IDS)}
    )
    text = get_typed(config, "text_config", dict, CONFIG) | outer
    return text | {"model_type": family.model_type, "architectures": named}


def family_in(config: Config) -> Family:
    model_type = config.get("model_type")
    if model_type == "mistral" and config.get("layer_types") and config.get("sliding_window", 1):
        return FAMILIES["ministral"]  # as transformers reads it
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(f"the architecture {model_type!r} is not known")
    return FAMILIES[model_type]


def read(config: Config) -> Stated:
    family = family_in(config)
    config = _with_null_switches_off(config, family)
    keys = keys_of(family)
    read_keys = {*keys.values(), *(key for each in family.spellings for key in each.keys)}
    _require_supported(config, family, read_keys)
    if "window_rope_theta" in keys:
        config = rope.with_one_rope(config)
    full = _DEFAULTS | dict(family.defaults) | config
    experts = full.get("num_local_experts") or full.get("num_experts")
    settings = {
        "model_type": family.model_type,
        "qkv_bias": False,
        "qk_norm": False,
        **family.implied,
    }
    settings |= pick_settings(full | {"num_experts": experts, "num_local_experts": experts}, keys)
    for spelling in family.spellings:
        settings |= spelling.read(full)
    scaling = rope.rope_of(config, family.defaults.get("rope_parameters", {}))
    rope_settings, unknown = rope.rope_settings(scaling, CONFIG)
    if rope_settings.get("rotary_fraction", 1) != 1 and "rotary_fraction" not in keys:
        raise UnsupportedError("partial_rotary_factor is not supported")
    if rope_settings["rope_type"] != "default" and not family.scales_rope:
        raise UnsupportedError(f"RoPE scaling is not supported in a {family.model_type}")
    carried = {k: v for k, v in config.items() if k not in {*_REWRITTEN, *keys.values()}}
    if for_images := {key: scaling[key] for key in rope.FOR_IMAGES if key in scaling}:
        carried["rope_parameters"] = for_images
    settings |= rope_settings | _head_facts(config, family)
    _require_aliases_agree(config, family, settings)
    unknown += _unknown(config, family, read_keys)
    return Stated(settings, [replace(each, kept_in_hf=True) for each in unknown], carried)


def _with_null_switches_off(config: Config, family: Family) -> Config:
    """transformers takes a null switch as false, or rejects it. It never gives it the default."""
    defaults = {**family.defaults, **family.fixed}
    nulls = [key for key in defaults if type(defaults[key]) is bool and config.get(key, 0) is None]
    if on_by_default := [key for key in nulls if defaults[key]]:
        raise UnsupportedError(f"{on_by_default[0]} is null; set it to true or false")
    return config | dict.fromkeys(nulls, False)


def _require_aliases_agree(config: Config, family: Family, settings: Settings) -> None:
    """transformers lets an alias win over the key that it stands for."""
    for alias, name in family.aliases.items():
        if config.get(alias) is None:
            continue
        value = settings.get(name)
        if value is None and name == "head_dim":
            value = size(config, "hidden_size") // (size(config, "num_attention_heads") or 1)
        if value is not None and config[alias] != value:
            contradiction = format_setting(alias, config[alias])
            raise UnsupportedError(
                f"{contradiction} contradicts other keys, which give {value!s:.40}"
            )


def _list(config: Config, key: str) -> list[Any]:
    return get_typed(config, key, list, CONFIG)


def _require_supported(config: Config, family: Family, read_keys: set[str]) -> None:
    fixed = {key: value for key, value in _FIXED.items() if key not in read_keys}
    for key, value in (fixed | dict(family.fixed)).items():
        if config.get(key) not in (None, value) and key not in family.harmless.split():
            raise UnsupportedError(f"{format_setting(key, config[key])} is not supported")
    unread = {k: v for k, v in config.items() if k not in {*read_keys, *family.harmless.split()}}
    if unread.get("hidden_act") not in (None, "silu", "swish"):
        raise UnsupportedError(
            f"{format_setting('hidden_act', config['hidden_act'])} is not supported"
        )
    if unread.get("use_sliding_window") and config.get("sliding_window", True):
        raise UnsupportedError("use_sliding_window=True is not supported")
    if any(kind != "full_attention" for kind in _list(unread, "layer_types")):
        raise UnsupportedError("layer_types other than full_attention are not supported")
    for code in remote_classes(config):
        if not family.own_code or code.rpartition(".")[2] not in _classes(family).values():
            raise UnsupportedError("it runs its own code (auto_map)")


def remote_classes(config: Config) -> list[str]:
    classes = get_typed(config, "auto_map", dict, CONFIG)
    return [str(code) for name, code in classes.items() if name.startswith("AutoModelFor")]


def _unknown(config: Config, family: Family, read_keys: set[str]) -> list[UnknownSetting]:
    known = {*_REWRITTEN, *read_keys, *_FIXED, *family.fixed, *family.harmless.split()}
    known |= family.aliases.keys() | _HARMLESS | generic_keys.HARMLESS
    if "use_sliding_window" in config:  # which is off, or was read
        known.add("sliding_window")
    unknown = unknown_settings(config, known, CONFIG)
    unknown += [
        UnknownSetting(format_setting("auto_map", c), CONFIG, True)
        for c in remote_classes(config)[:1]
    ]
    return unknown


def class_stem(family: Family) -> str:
    """Return what the names of the family's classes begin with, such as ``Llama``."""
    stem = family.hf_class.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    return stem + "Text" if family.with_vision else stem


def _classes(family: Family) -> dict[str, str]:
    """By the kind of head."""
    scorers = {head: f"{class_stem(family)}For{head}Classification" for head in family.scorers}
    return {"": family.hf_class} | scorers


def _head_facts(config: Config, family: Family) -> Settings:
    # The first LLaMA conversions had LLaMAForCausalLM, and the first Ministral had Mistral's class.
    heads = {name.lower(): head for head, name in _classes(family).items()}
    heads.setdefault(FAMILIES[config["model_type"]].hf_class.lower(), "")
    head = ""
    for name in _list(config, "architectures"):
        if str(name).lower() not in heads:
            raise UnsupportedError(f"the architecture {name!r} is not known")
        head = heads[str(name).lower()]
    if not head:
        return {}
    return {
        "num_labels": label_count(config),
        "scores_tokens": head == "Token",
        "score_bias": head == "Token" and bool(config.get("token_classification_bias", True)),
    }


def label_count(config: Config) -> int:
    return size(config, "num_labels") or len(get_typed(config, "id2label", dict, CONFIG)) or 2


def config_of(arch: Decoder, carried: Config) -> Config:
    """RoPE is stated under the older keys, which every version of transformers reads alike."""
    family = FAMILIES[arch.model_type]
    config = dict(carried) | as_config(arch, keys_of(family))
    config |= {key: value for key, value in family.fixed.items() if key not in carried}
    config |= {"model_type": arch.model_type} | _head_config(arch, family, carried)
    if "swiglu" in arch.mlp_activation:
        config["hidden_act"] = "silu"
    if not arch.learned_positions:
        config |= _rope_config(arch, family, carried)
    if family.mtp:
        config[MTP_KEYS[family.mtp]] = arch.mtp_layers
    for spelling in family.spellings:
        config = _spelt(config, spelling, arch, family)
    return config


def _rope_config(arch: Decoder, family: Family, carried: Config) -> Config:
    scaling = rope.scaling_of(arch)
    if for_images := get_typed(carried, "rope_parameters", dict, CONFIG):
        return {"rope_parameters": for_images | scaling | {"rope_theta": arch.rope_theta}}
    goes_without_saying = arch.rope_type == "default" and "rope_parameters" not in family.defaults
    return {"rope_scaling": None if goes_without_saying else scaling}


def _head_config(arch: Decoder, family: Family, carried: Config) -> Config:
    if not arch.num_labels:
        return {"architectures": [family.hf_class]}
    head = "Token" if arch.scores_tokens else "Sequence"
    config: Config = {"architectures": [_classes(family).get(head, family.hf_class)]}
    if arch.scores_tokens:
        config["token_classification_bias"] = arch.score_bias
    if label_count(carried) != arch.num_labels:
        labels = {str(number): f"LABEL_{number}" for number in range(arch.num_labels)}
        config |= {"id2label": labels, "label2id": {v: int(k) for k, v in labels.items()}}
        config["num_labels"] = arch.num_labels
    return config


def _spelt(config: Config, spelling: Spelling, arch: Decoder, family: Family) -> Config:
    """Keys that came with the model stay as they are, if they say the right thing."""
    settings, neutral = arch.settings, arch.neutral_settings()
    unsaid = settings | {name: neutral[name] for name in spelling.settings if name in neutral}

    def is_right(keys: Config) -> bool:
        try:
            said = Decoder.normalize_settings(unsaid | spelling.read(dict(family.defaults) | keys))
        except CkptflowError:
            return False
        return all(said.get(name) == settings[name] for name in spelling.settings)

    written = spelling.write(arch)
    completed = config | {key: value for key, value in written.items() if key not in config}
    if is_right(config) and unsaid == settings and family.model_type in FIRST_FAMILIES:
        return config
    return completed if is_right(config) and is_right(completed) else config | written


def unsupported_values(arch: Decoder) -> Iterator[str]:
    """What would read back otherwise from its family's config."""
    if arch.settings_beyond(stated_facts()):  # those are named as such
        return
    try:
        found = Decoder.normalize_settings(read(config_of(arch, {})).settings)
    except UnsupportedError as reason:
        yield f"this {arch.model_type} ({reason})"
        return
    found = arch.neutral_settings() | Decoder.derive(found) | found
    for name in sorted(stated_facts().intersection(found).difference(_BY_THE_TENSORS)):
        if found[name] != (value := getattr(arch, name)):
            yield f"{name}={value} in a {arch.model_type}"
    if arch.mtp_layers > 1 and FAMILIES[arch.model_type].mtp == "apart":
        yield f"mtp_layers={arch.mtp_layers} in a {arch.model_type}"
