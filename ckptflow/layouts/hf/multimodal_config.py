"""A vision-language model's config.json, which has a text config and a vision config in it."""

from typing import Any

from ckptflow.families import Decoder
from ckptflow.families.registry import FAMILIES, find_vision_family
from ckptflow.families.vision_family import ConfigKey, VisionFamily
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.hf import generic_keys
from ckptflow.layouts.hf.rope import MROPE_KEYS, Config
from ckptflow.model.config import get_typed, pick_settings
from ckptflow.model.settings import Settings

CONFIG, TEXT_CONFIG, VISION_CONFIG = "config.json", "text_config", "vision_config"
_TIE = "tie_word_embeddings"
_ROPE_DICTS = ("rope_scaling", "rope_parameters")  # transformers prefers the first
_CLASS_KEYS = ("model_type", "architectures")
_ONLY_FOR_TRAINING = ("attention_dropout", "is_encoder_decoder")


def text_config(config: Config) -> Config:
    """Return a vision-language model's text config, as if it stood alone. Others stay as they are.

    On text, multimodal RoPE is ordinary RoPE, so the text family's own class computes the same.
    """
    vision = find_vision_family(config.get("model_type"))
    if vision is None:
        return config
    inner = _get_inner_config(config, vision)
    model_type = vision.text_types[0]
    if len(vision.text_types) > 1:  # its text_config names the class
        model_type = inner.get("model_type", model_type)
    own_classes = (vision.hf_class, *vision.other_classes)
    text_class = FAMILIES[vision.text_types[0]].hf_class
    classes = get_typed(config, "architectures", list, CONFIG)
    outer_keys = (_TIE, *TOKEN_IDS, *(() if vision.has_remote_code else ("auto_map",)))
    text = {**vision.text_defaults, **inner, **vision.text_constants}
    text |= pick_settings(config, {key: key for key in outer_keys})
    if vision.ties_if_text_config_does and inner.get(_TIE):
        text[_TIE] = True
    if vision.text_config_type:  # the text family's class has no multimodal RoPE
        text |= {key: _without_mrope(text[key]) for key in _ROPE_DICTS if text.get(key)}
    text["architectures"] = [text_class if name in own_classes else name for name in classes]
    return text | {"model_type": model_type}


def _is_flat(config: Config, vision: VisionFamily) -> bool:
    return vision.may_have_flat_config and not config.get(TEXT_CONFIG) and "hidden_size" in config


def _get_inner_config(config: Config, vision: VisionFamily) -> Config:
    """Return the keys that describe the text model, as the config has them."""
    if not _is_flat(config, vision):
        return get_typed(config, TEXT_CONFIG, dict, CONFIG)
    of_vision = {VISION_CONFIG, "vision_token_id", *list_outer_keys(vision)}
    return {key: value for key, value in config.items() if key not in of_vision}


def list_outer_keys(vision: VisionFamily) -> list[str]:
    """Return the keys of settings, such as token ids, that are outside ``vision_config``."""
    return [path for key in vision.config_keys.values() for path in key.paths if "." not in path]


def _without_mrope(rope: Any) -> Any:
    if not isinstance(rope, dict):  # it is refused by name when it is read
        return rope
    return {
        key: "default" if value == "mrope" else value
        for key, value in rope.items()
        if key not in MROPE_KEYS
    }


def read_vision_settings(config: Config, vision: VisionFamily) -> Settings:
    """Return the settings of the vision encoder and projector. Their types are checked later."""
    settings = {name: _read_key(config, key) for name, key in vision.config_keys.items()}
    for section in vision.optional_sections:
        if config.get(section) is None:
            settings |= _settings_without(section, vision)
    if vision.default_mrope_section:
        inner = _get_inner_config(config, vision)
        in_each_dict = (_look_up(inner, f"{key}.mrope_section") for key in _ROPE_DICTS)
        settings["mrope_section"] = next(filter(None, in_each_dict), vision.default_mrope_section)
    return {"vision_type": vision.model_type} | settings


def _settings_without(section: str, vision: VisionFamily) -> Settings:
    """Return what a model has for an optional encoder's settings if it lacks that encoder."""
    neutral = Decoder.neutral_settings()
    return {name: neutral[name] for name in vision.list_settings_in(section)}


def _read_key(config: Config, key: ConfigKey) -> Any:
    values = (_look_up(config, path) for path in key.paths)
    return next((value for value in values if value is not None), key.default)


def _look_up(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def list_unknown_vision_keys(
    config: Config, vision: VisionFamily, where: str = CONFIG
) -> list[UnknownSetting]:
    """Return the keys of the encoders' configs that are neither settings nor known as harmless."""
    return [
        unknown
        for section in vision.encoder_sections
        if isinstance(config.get(section), dict)
        for unknown in _list_unknown_keys(config[section], section, vision, where)
    ]


def _list_unknown_keys(
    encoder_config: Config, section: str, vision: VisionFamily, where: str
) -> list[UnknownSetting]:
    paths = (path.split(".") for key in vision.config_keys.values() for path in key.paths)
    known = {path[1] for path in paths if path[0] == section}
    known |= {*generic_keys.IGNORED_CONFIG_KEYS, *_ONLY_FOR_TRAINING}
    usual = vision.usual_vision_config
    known |= {key for key, value in usual.items() if encoder_config.get(key) == value}
    return [
        UnknownSetting(each.text, each.config, each.may_change_outputs, kept_in_hf=True)
        for each in unknown_settings(encoder_config, known, where, f"{section}.")
    ]


def build_config(arch: Decoder, text: Config, source: Config) -> Config:
    """Return a vision-language model's config.json, as a patch of the ``source`` config if any.

    ``text`` is the config of its text model alone.
    """
    vision = arch.vision_family
    assert vision is not None
    if source.get("model_type") != vision.model_type:
        source = {}
    inner = _patch_inner_config(text, source, vision)
    inner |= _write_mrope(inner, arch, vision)
    # transformers goes by the outer flag, and ms-swift by the inner one.
    inner[_TIE] = arch.tied_embeddings
    config = source | (inner if _is_flat(source, vision) else {TEXT_CONFIG: inner})
    config |= {key: text[key] for key in TOKEN_IDS if key in source and key in text}
    config |= {"model_type": vision.model_type, _TIE: arch.tied_embeddings}
    config["architectures"] = source.get("architectures") or [vision.hf_class]
    keys = dict(vision.config_keys)
    for section in vision.optional_sections:
        if _settings_without(section, vision).items() <= arch.settings.items():
            keys = {
                name: keys[name] for name in keys if name not in vision.list_settings_in(section)
            }
            config[section] = None
    for name, key in keys.items():
        config = _write_key(config, key, arch.settings[name], is_patch=bool(source))
    return config


def _patch_inner_config(text: Config, source: Config, vision: VisionFamily) -> Config:
    """Return the source's own text keys, with those changed in which ``text`` differs from them."""
    inner = _get_inner_config(source, vision)
    before = text_config(source) if inner else {}
    patched = {
        key: value
        for key, value in inner.items()
        if key in text or key not in _ROPE_DICTS  # a stale one could outrank the new one
    }
    patched |= {
        key: value
        for key, value in text.items()
        if key not in _CLASS_KEYS and (key not in before or before[key] != value)
    }
    patched.setdefault("model_type", vision.text_config_type or text["model_type"])
    # transformers ignores these, and the stacks do not.
    return patched | {key: text.get(key, value) for key, value in vision.text_constants.items()}


def _write_mrope(inner: Config, arch: Decoder, vision: VisionFamily) -> Config:
    """Return the text config's RoPE dicts, with the sections of multimodal RoPE in each."""
    if not vision.default_mrope_section:
        return {}
    dicts = {key: dict(inner[key]) for key in _ROPE_DICTS if inner.get(key)}
    dicts = dicts or {"rope_scaling": {"rope_type": "default"}}
    for rope in dicts.values():
        rope["mrope_section"] = list(arch.settings["mrope_section"])
        # transformers goes by the class, and ms-swift by this key alone.
        if vision.interleaves_mrope or "mrope_interleaved" in rope:
            rope["mrope_interleaved"] = vision.interleaves_mrope
    return dicts


def _write_key(config: Config, key: ConfigKey, value: Any, is_patch: bool) -> Config:
    """Return the config with a setting under transformers' key, and under any other that it has."""
    own_path, *other_paths = key.paths
    paths = [path for path in other_paths if _look_up(config, path) is not None]
    # transformers 4 would not know a dict, such as rope_parameters, that has only a default.
    may_stay_absent = is_patch or own_path.count(".") > 1
    if not (may_stay_absent and value == key.default and _look_up(config, own_path) is None):
        paths.append(own_path)
    for path in paths:
        config = _with_value(config, path, list(value) if isinstance(value, tuple) else value)
    return config


def _with_value(config: Config, path: str, value: Any) -> Config:
    key, _, rest = path.partition(".")
    if rest:
        value = _with_value(get_typed(config, key, dict, CONFIG), rest, value)
    return config if config.get(key) == value else config | {key: value}
