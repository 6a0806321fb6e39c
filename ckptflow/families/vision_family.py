"""A family of vision-language models: a vision encoder and a projector around a text family."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ckptflow.blocks.vision import VisionBlock
from ckptflow.families.stack_support import Stacks
from ckptflow.model.component import Component
from ckptflow.model.rule import ShortTable
from ckptflow.model.settings import Settings
from ckptflow.tensors.recipes import Tensor

VISION, PROJECTOR, DEEPSTACK = "vision", "projector", "deepstack"  # the names of components
AUDIO, AUDIO_PROJECTOR = "audio", "audio_projector"
# source.skip=[vision] means all of these.
VISION_COMPONENTS = (VISION, PROJECTOR, DEEPSTACK, AUDIO, AUDIO_PROJECTOR)
VISION_SETTINGS = tuple(VisionBlock.neutral_settings())
Tensors = dict[str, Tensor]


class ConfigKey:
    """Where config.json has a setting.

    Args:
        default: transformers' value, if the config has none.
        paths: Keys, with a dot for each level. The first is transformers' own.
    """

    def __init__(self, default: Any, *paths: str) -> None:
        self.default, self.paths = default, paths


def vision_keys(
    section: str = "vision_config", /, **settings: tuple[str, Any]
) -> dict[str, ConfigKey]:
    """Return the keys in a section of the config, given each setting's key and its default."""
    return {
        name: ConfigKey(default, f"{section}.{key}") for name, (key, default) in settings.items()
    }


def token_id_keys(**defaults: int) -> dict[str, ConfigKey]:
    """Return the keys of token ids that have their settings' names."""
    return {name: ConfigKey(default, name) for name, default in defaults.items()}


def build_encoder(
    settings: Settings,
    ends: type[VisionBlock],
    layer: type[VisionBlock],
    prefix: str,
    layer_prefix: str = "blocks.{layer}.",
) -> Component:
    """Build a vision encoder. ``ends`` is the block with its tensors outside the layers."""
    layers = ((layer.from_settings(settings),),) * settings["vision_layers"]
    return Component((ends.from_settings(settings),), layers, prefix, layer_prefix=layer_prefix)


def build_projector(settings: Settings, block: type[VisionBlock], prefix: str) -> Component:
    return Component((block.from_settings(settings),), prefix=prefix)


def list_tp_dimensions(component: Component) -> dict[str, int]:
    """Return the sizes that TP must divide, if a stack builds this from Megatron's modules."""
    sizes: dict[str, int] = {}
    for placed in component.placed_blocks():
        assert isinstance(placed.block, VisionBlock)
        sizes |= placed.block.tp_dimensions_if_rebuilt()
    return sizes


def rename_keys(tensors: Tensors, replacements: Mapping[str, str]) -> Tensors:
    """Replace the start of each key by the first pattern that matches it.

    If two keys would become one, none changes, and the extra tensor is reported later.
    """

    def rename(key: str) -> str:
        for pattern, replacement in replacements.items():
            if match := re.match(pattern, key):
                return match.expand(replacement) + key[match.end() :]
        return key

    renamed = {rename(key): tensor for key, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors


def renaming(replacements: Mapping[str, str]) -> Callable[[Tensors, Settings], Tensors]:
    return lambda tensors, _settings: rename_keys(tensors, replacements)


_KEEP_KEYS = renaming({})


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    model_type: str
    hf_class: str
    text_types: tuple[str, ...]  # the families that its text model may be of, the usual one first
    build_components: Callable[[Settings], dict[str, Component]]
    stacks: Stacks

    # config.json
    config_keys: Mapping[str, ConfigKey]
    optional_sections: tuple[str, ...] = ()  # without one, the model lacks that encoder
    # Other keys of vision_config, each with the value at which it says nothing new.
    usual_vision_config: Mapping[str, Any] = field(default_factory=dict)
    default_mrope_section: tuple[int, ...] = ()  # empty, with no multimodal RoPE
    interleaves_mrope: bool = False  # time, height and width take turns among the frequencies
    text_config_type: str = ""  # text_config's model_type, if that is not the text family's
    text_defaults: Mapping[str, Any] = field(default_factory=dict)  # if not the text family's
    # Keys that only the text family's own class reads, each with the value that this class acts on.
    text_constants: Mapping[str, Any] = field(default_factory=dict)
    may_have_flat_config: bool = False  # the text model's keys may be in the outer config
    ties_if_text_config_does: bool = False  # even if the outer config does not
    other_classes: tuple[str, ...] = ()  # other names of the same class
    has_remote_code: bool = False  # its publisher ships this very class under auto_map

    # The publisher's keys
    text_prefix: str = "model.language_model."  # in the place of a text model's "model."
    head_prefix: str = ""
    text_tensor_names: ShortTable = field(default_factory=dict)  # if not the text family's
    # Given the encoder's tensors under any keys that transformers loads, returns the publisher's.
    to_published_keys: Callable[[Tensors, Settings], Tensors] = _KEEP_KEYS

    @cached_property
    def encoder_sections(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(("vision_config", *self.optional_sections)))

    def list_settings_in(self, section: str) -> list[str]:
        keys = self.config_keys.items()
        return [name for name, key in keys if key.paths[0].startswith(f"{section}.")]

    @cached_property
    def setting_names(self) -> tuple[str, ...]:
        mrope = ("mrope_section",) if self.default_mrope_section else ()
        return ("vision_type", *self.config_keys, *mrope)
