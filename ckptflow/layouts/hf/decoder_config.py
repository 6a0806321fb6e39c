"""A decoder's config.json, in both directions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.family import Family
from ckptflow.families.registry import FAMILIES
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.hf import generic_keys, rope
from ckptflow.layouts.hf.rope import Config
from ckptflow.model.config import (
    ConfigMapping,
    as_config,
    format_setting,
    get_typed,
    pick_settings,
    read_size,
)
from ckptflow.model.rope import SCALING_SETTINGS, SCALINGS
from ckptflow.model.settings import Settings

CONFIG = "config.json"
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
# Keys that change outputs, with the only value that is supported, unless a family reads them.
_REQUIRED_VALUES = {
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "is_causal": True,
}
# transformers keeps these when it drops the MTP layers, so only the tensors tell.
MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_REWRITTEN = {
    "architectures", "model_type", "hidden_act", "rope_scaling", "rope_parameters", "dtype",
    "torch_dtype", "num_local_experts", "num_experts", "transformers_version", "_name_or_path",
}  # fmt: skip
# They only affect training, or _require_supported has looked at them.
_IGNORED = {
    "attention_dropout", "auto_map", "classifier_dropout", "intermediate_size", "is_llama_config",
    "layer_types", "max_window_layers", "num_labels", "num_mtp_layers", "output_router_logits",
    "pretraining_tp", "router_aux_loss_coef", "router_jitter_noise", "token_classification_bias",
    "use_sliding_window", *MTP_KEYS,
}  # fmt: skip
_SCORE_SETTINGS = ("num_labels", "score_bias", "scores_tokens")
_SHOWN_BY_TENSORS = ("mtp_layers", "mtp_repeats_vocabulary")


class ParsedConfig(NamedTuple):
    settings: Settings
    unknown: list[UnknownSetting]
    other_keys: Config  # those that are not simply a setting


def supported_settings() -> frozenset[str]:
    """Return the settings that some family's config can store."""
    names = {*SCALING_SETTINGS, *_SCORE_SETTINGS, *_SHOWN_BY_TENSORS, "model_type"}
    for family in FAMILIES.values():
        names |= {*family.config_settings, *family.fixed_settings}
    return frozenset(names | {f"rope_type={name}" for name in SCALINGS})


def get_family(config: Config) -> Family:
    model_type = config.get("model_type")
    if model_type == "mistral" and config.get("layer_types") and config.get("sliding_window", 1):
        return FAMILIES["ministral"]  # as transformers reads it
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(f"the architecture {model_type!r} is not known")
    return FAMILIES[model_type]


def read(config: Config) -> ParsedConfig:
    """Split a config.json into settings, unrecognised keys, and other keys to carry over."""
    family = get_family(config)
    config = _turn_null_switches_off(_with_usual_keys(config, family), family)
    keys = family.all_config_keys
    read_keys = {*keys.values(), *(key for each in family.config_mappings for key in each.keys)}
    _require_supported(config, family, read_keys)
    if "window_rope_theta" in keys:
        config = rope.flatten_rope_parameters(config)
    scaling: Config = {}
    if not family.has_own_rope:
        scaling = rope.get_scaling(config, family.config_defaults.get("rope_parameters", {}))
    rope_settings, unknown = _read_rope(scaling, family)
    settings = _read_settings(config, family)
    settings = rope_settings | settings if family.has_own_rope else settings | rope_settings
    settings |= _read_head(config, family)
    _require_aliases_agree(config, family, settings)

    regenerated = {*_REWRITTEN, *keys.values()}  # build_config writes these afresh
    other_keys = {key: value for key, value in config.items() if key not in regenerated}
    if mrope := {key: scaling[key] for key in rope.MROPE_KEYS if key in scaling}:
        other_keys["rope_parameters"] = mrope
    unknown += _list_unknown_keys(config, family, read_keys)
    return ParsedConfig(settings, [replace(each, kept_in_hf=True) for each in unknown], other_keys)


def read_all_settings(config: Config) -> Settings:
    """Return every setting that a config means, including default and derived ones."""
    settings = Decoder.normalize_settings(read(config).settings)
    return Decoder.neutral_settings() | Decoder.derive_settings(settings) | settings


def _read_settings(config: Config, family: Family) -> Settings:
    config = _DEFAULTS | dict(family.config_defaults) | config
    experts = config.get("num_local_experts") or config.get("num_experts")
    either_name = {"num_experts": experts, "num_local_experts": experts}
    settings = {"model_type": family.model_type, "qkv_bias": False, "qk_norm": False}
    settings |= family.fixed_settings
    settings |= pick_settings(config | either_name, family.all_config_keys)
    for mapping in family.config_mappings:
        settings |= mapping.read(config)
    return settings


def _read_rope(scaling: Config, family: Family) -> tuple[Settings, list[UnknownSetting]]:
    settings, unknown = rope.read_scaling(scaling, CONFIG)
    if settings.get("rotary_fraction", 1) != 1 and "rotary_fraction" not in family.all_config_keys:
        raise UnsupportedError("partial_rotary_factor is not supported")
    if settings["rope_type"] != "default" and not family.supports_rope_scaling:
        raise UnsupportedError(f"RoPE scaling is not supported in a {family.model_type}")
    return settings, unknown


def _with_usual_keys(config: Config, family: Family) -> Config:
    """Return the config with each value under the key that the family reads."""
    config = dict(config)
    for synonym, key in family.config_synonyms.items():
        value = config.get(synonym)
        if value is not None and config.setdefault(key, value) != value:
            raise UnsupportedError(f"{format_setting(synonym, value)} contradicts {key}")
    return family.normalize_config(config)


def _turn_null_switches_off(config: Config, family: Family) -> Config:
    """Return the config with its null booleans as false. Refuse one whose default is true.

    transformers takes such a null as false, or rejects it. It never gives it the default.
    """
    defaults = {**family.config_defaults, **family.fixed_config}
    booleans = [key for key in defaults if type(defaults[key]) is bool]
    nulls = [key for key in booleans if key in config and config[key] is None]
    if on_by_default := [key for key in nulls if defaults[key]]:
        raise UnsupportedError(f"{on_by_default[0]} is null; set it to true or false")
    return config | dict.fromkeys(nulls, False)


def _require_aliases_agree(config: Config, family: Family, settings: Settings) -> None:
    """Refuse an alias that contradicts the key it stands for: transformers would let it win."""
    for alias, name in family.config_aliases.items():
        if config.get(alias) is None:
            continue
        value = settings.get(name)
        if value is None and name == "head_dim":
            heads = read_size(config, "num_attention_heads") or 1
            value = read_size(config, "hidden_size") // heads
        if value is not None and config[alias] != value:
            contradiction = format_setting(alias, config[alias])
            raise UnsupportedError(
                f"{contradiction} contradicts other keys, which give {value!s:.40}"
            )


def _get_list(config: Config, key: str) -> list[Any]:
    return get_typed(config, key, list, CONFIG)


def _require_supported(config: Config, family: Family, read_keys: set[str]) -> None:
    """Refuse config values that change outputs and that the family does not implement.

    ``read_keys`` are exempt, since the family reads them into settings.
    """
    read_keys = read_keys | family.config_synonyms.keys()
    fixed = {key: value for key, value in _REQUIRED_VALUES.items() if key not in read_keys}
    for key, value in (fixed | dict(family.fixed_config)).items():
        if config.get(key) not in (None, value) and key not in family.ignored_config_keys:
            raise UnsupportedError(f"{format_setting(key, config[key])} is not supported")
    handled = {*read_keys, *family.ignored_config_keys, *family.fixed_config}
    unread = {key: value for key, value in config.items() if key not in handled}
    if (activation := unread.get("hidden_act")) not in (None, "silu", "swish"):
        raise UnsupportedError(f"{format_setting('hidden_act', activation)} is not supported")
    if unread.get("use_sliding_window") and config.get("sliding_window", True):
        raise UnsupportedError("use_sliding_window=True is not supported")
    if any(each != "full_attention" for each in _get_list(unread, "layer_types")):
        raise UnsupportedError("layer_types other than full_attention are not supported")
    for remote_class in list_remote_classes(config):
        is_known_class = remote_class.rpartition(".")[2] in _list_classes(family).values()
        if not (family.has_remote_code and is_known_class):
            raise UnsupportedError("it needs remote code (auto_map)")


def list_remote_classes(config: Config) -> list[str]:
    classes = get_typed(config, "auto_map", dict, CONFIG)
    return [str(path) for name, path in classes.items() if name.startswith("AutoModelFor")]


def _list_unknown_keys(config: Config, family: Family, read_keys: set[str]) -> list[UnknownSetting]:
    recognised = {
        *_REWRITTEN,
        *read_keys,
        *_REQUIRED_VALUES,
        *family.fixed_config,
        *family.config_synonyms,
        *family.ignored_config_keys,
    }
    recognised |= family.config_aliases.keys() | _IGNORED | generic_keys.IGNORED_CONFIG_KEYS
    if "use_sliding_window" in config:  # the window is then off, or the family has read it
        recognised.add("sliding_window")
    unknown = unknown_settings(config, recognised, CONFIG)
    if remote_classes := list_remote_classes(config):
        unknown.append(UnknownSetting(format_setting("auto_map", remote_classes[0]), CONFIG, True))
    return unknown


def class_stem(family: Family) -> str:
    """Return what the names of the family's classes begin with, such as ``Llama``."""
    stem = family.hf_class.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    return stem + "Text" if family.multimodal_type else stem


def _list_classes(family: Family) -> dict[str, str]:
    """Return the family's classes by their head: "" for the LM head, "Sequence" or "Token"."""
    stem = class_stem(family)
    classifiers = {head: f"{stem}For{head}Classification" for head in family.classifiers}
    return {"": family.hf_class} | classifiers


def _read_head(config: Config, family: Family) -> Settings:
    """Return a classifier's settings from ``architectures``, or {} for a language model."""
    # The first LLaMA conversions had LLaMAForCausalLM, and the first Ministral had Mistral's class.
    heads = {name.lower(): head for head, name in _list_classes(family).items()}
    heads.setdefault(FAMILIES[config["model_type"]].hf_class.lower(), "")
    head = ""
    for name in _get_list(config, "architectures"):
        if str(name).lower() not in heads:
            raise UnsupportedError(f"the architecture {name!r} is not known")
        head = heads[str(name).lower()]
    if not head:
        return {}
    return {
        "num_labels": count_labels(config),
        "scores_tokens": head == "Token",
        "score_bias": head == "Token" and bool(config.get("token_classification_bias", True)),
    }


def count_labels(config: Config) -> int:
    """Return a classifier's number of labels. transformers' default is 2."""
    return read_size(config, "num_labels") or len(get_typed(config, "id2label", dict, CONFIG)) or 2


def build_config(arch: Decoder, other_keys: Config) -> Config:
    """Return a decoder's config.json. ``other_keys`` are the source's keys to carry over."""
    family = arch.family
    config = dict(other_keys) | as_config(arch.settings, family.all_config_keys)
    config |= {key: value for key, value in family.fixed_config.items() if key not in other_keys}
    config |= {"model_type": arch.model_type} | _write_head(arch, other_keys)
    if "swiglu" in arch.settings["mlp_activation"]:
        config.setdefault("hidden_act", "silu")
    if "rope_theta" in family.all_config_keys:
        config |= _write_rope(arch, other_keys)
    if family.mtp:
        config[family.mtp.config_key] = arch.mtp_layers
    for mapping in family.config_mappings:
        config = _write_mapping(config, mapping, arch)
    synonyms = family.config_synonyms.items()
    return config | {other: config[key] for other, key in synonyms if {other, key} <= config.keys()}


def _write_rope(arch: Decoder, other_keys: Config) -> Config:
    """Return the RoPE keys, preferring ``rope_scaling``, which every transformers reads alike."""
    scaling = rope.write_scaling(arch.rope)
    if mrope := get_typed(other_keys, "rope_parameters", dict, CONFIG):  # multimodal RoPE's keys
        return {"rope_parameters": mrope | scaling | {"rope_theta": arch.rope.rope_theta}}
    scales_by_default = "rope_parameters" in arch.family.config_defaults
    is_implied = arch.rope.rope_type == "default" and not scales_by_default
    return {"rope_scaling": None if is_implied else scaling}


def _write_head(arch: Decoder, other_keys: Config) -> Config:
    """Return the config's class name and, for a classifier, its labels."""
    family = arch.family
    if not arch.num_labels:
        return {"architectures": [family.hf_class]}
    head = "Token" if arch.settings["scores_tokens"] else "Sequence"
    config: Config = {"architectures": [_list_classes(family).get(head, family.hf_class)]}
    if head == "Token":
        config["token_classification_bias"] = arch.settings["score_bias"]
    if count_labels(other_keys) != arch.num_labels:
        labels = {str(number): f"LABEL_{number}" for number in range(arch.num_labels)}
        config |= {"id2label": labels, "label2id": {v: int(k) for k, v in labels.items()}}
        config["num_labels"] = arch.num_labels
    return config


def _write_mapping(config: Config, mapping: ConfigMapping, arch: Decoder) -> Config:
    """Return the config with the keys that ``mapping`` writes for a group of settings.

    The config's own values stay if they read back as the same settings. A Llama-like model gets no
    further keys for settings that are neutral (change nothing).
    """
    settings, neutral = arch.settings, arch.neutral_settings()
    with_neutral = settings | {name: neutral[name] for name in mapping.settings if name in neutral}

    def reads_back(candidate: Config) -> bool:
        try:
            read_back = mapping.read(dict(arch.family.config_defaults) | candidate)
            read_back = Decoder.normalize_settings(with_neutral | read_back)
        except CkptflowError:
            return False
        return all(read_back.get(name) == settings[name] for name in mapping.settings)

    written = mapping.write(settings)
    if not reads_back(config):
        return config | written
    if with_neutral == settings and arch.family.is_llama_like:
        return config
    completed = config | {key: value for key, value in written.items() if key not in config}
    return completed if reads_back(completed) else config | written


def unsupported_values(arch: Decoder) -> Iterator[str]:
    """Describe each setting that would read back differently from its family's config."""
    if arch.settings_beyond(supported_settings()):  # the caller names those
        return
    yield from list_lost_settings(arch, build_config(arch, {}), arch.model_type)
    mtp = arch.family.mtp
    if arch.mtp_layers > 1 and mtp and "{layer}" not in mtp.layer_prefix:
        yield f"mtp_layers={arch.mtp_layers} in a {arch.model_type}"


def list_lost_settings(arch: Decoder, config: Config, model_type: str) -> Iterator[str]:
    """Describe each setting to which a text config gives another value than the model has."""
    try:
        found = read_all_settings(config)
    except UnsupportedError as reason:
        yield f"this {model_type} ({reason})"
        return
    compared = (supported_settings() & found.keys() & arch.settings.keys()) - {*_SHOWN_BY_TENSORS}
    for name in sorted(compared):
        if found[name] != arch.settings[name]:
            yield f"{name}={arch.settings[name]} in a {model_type}"
