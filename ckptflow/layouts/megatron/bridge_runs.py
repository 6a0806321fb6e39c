"""The model configs of Megatron-Bridge's own classes, such as its vision-language models'."""

import re
from typing import Any, NamedTuple

from ckptflow.families import Decoder
from ckptflow.families.family import Family
from ckptflow.families.registry import FAMILIES, VISION_FAMILIES
from ckptflow.families.vision_family import VisionFamily
from ckptflow.layouts.hf import multimodal_config
from ckptflow.layouts.hf.multimodal_config import TEXT_CONFIG
from ckptflow.model.config import config_value, get_typed
from ckptflow.model.mappings import BRIDGE
from ckptflow.model.settings import Count, CountOrZero, Length, Positive, Settings

Config = dict[str, Any]
_PACKAGE = "megatron.bridge.models."
_GEMMA_PATTERN = "interleaved_attn_pattern"


class BridgeModel(NamedTuple):
    """A family that Bridge builds with code of its own."""

    text: Family
    vision: VisionFamily | None = None

    def is_built_by(self, name: object) -> bool:
        """Return whether a class or a layer spec is known to compute this family."""
        support = (self.vision or self.text).stacks.get(BRIDGE)
        if not support or not support.bridge_code or not str(name).startswith(_PACKAGE):
            return False
        return bool(re.fullmatch(support.bridge_code, str(name).removeprefix(_PACKAGE)))


def find_model(class_name: object, has_experts: bool) -> BridgeModel | None:
    """Return the family that a class builds. One class may serve a dense and an MoE family."""
    models = [BridgeModel(FAMILIES[each.text_types[0]], each) for each in VISION_FAMILIES.values()]
    models += map(BridgeModel, FAMILIES.values())
    built = [model for model in models if model.is_built_by(class_name)]
    built.sort(key=lambda model: ("num_experts" in model.text.config_settings) != has_experts)
    return built[0] if built else None


def build_multimodal_config(config: Config, vision: VisionFamily, where: str) -> Config:
    """Return config.json without its text config, as far as the model config records it.

    The sizes beside ``vision_config`` are stale defaults, which the vision encoder does not use.
    """
    sections = {
        section: _as_json_config(get_typed(config, section, dict, where))
        for section in vision.encoder_sections
        if config.get(section) or section not in vision.optional_sections
    }
    if names := vision.list_settings_in(TEXT_CONFIG):  # they say how the text model sees images
        text_config = _as_json_config(get_typed(config, TEXT_CONFIG, dict, where))
        keys = (vision.config_keys[name].paths[0].partition(".")[2] for name in names)
        sections[TEXT_CONFIG] = {key: text_config.get(key) for key in keys}
    outer = {key: config.get(key) for key in multimodal_config.list_outer_keys(vision)}
    outer = {key: value for key, value in outer.items() if isinstance(value, int | float)}
    return outer | {"model_type": vision.model_type} | sections


def _as_json_config(recorded: Config) -> Config:
    return {
        key: value
        for key, value in recorded.items()
        if isinstance(key, str) and key not in ("_target_", "dtype", "torch_dtype")
        if value is not None and _is_json(value)
    }


def _is_json(value: Any, depth: int = 3) -> bool:
    """Return whether a value of a YAML file can be written as JSON, with little nesting."""
    if isinstance(value, dict | list):
        inner = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and len(inner) < 256 and all(_is_json(each, depth - 1) for each in inner)
    return isinstance(value, str | int | float | None)


def split_gemma_fields(config: Config, where: str) -> tuple[Config, Settings]:
    """Return a config without the fields that have another meaning in Gemma 3, and their settings.

    Any other model's config is returned as it is.
    """
    if _GEMMA_PATTERN not in config:
        return config, {}

    def read(key: str, expected: Any, default: Any = None) -> Any:
        return config_value(config, key, expected, default, where)

    local_base, global_base = read("rotary_base", tuple[Positive, Positive])
    pattern = read(_GEMMA_PATTERN, list[str | int])
    if all(isinstance(each, str) for each in pattern):
        letters = "".join("W" if each == "sliding_attention" else "F" for each in pattern)
    else:
        windows, full = read(_GEMMA_PATTERN, tuple[CountOrZero, Count])
        letters = "W" * windows + "F" * full
    settings = {
        "rope_theta": global_base,
        "window_rope_theta": local_base,
        "rope_type": "linear",
        "rope_factor": read("rope_scaling_factor", Positive, 1.0),
        "sliding_window": read("window_size", Length),
        "attention_pattern": letters,
        "num_layers": read("num_layers", Count),
    }
    own_fields = (
        "rotary_base",
        "rope_scaling",
        "rope_scaling_factor",
        "window_size",
        _GEMMA_PATTERN,
    )
    rest = {key: value for key, value in config.items() if key not in own_fields}
    return rest, Decoder.normalize_settings(settings)
