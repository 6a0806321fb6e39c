"""A family of decoders: the blocks of each layer, and how transformers stores them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptflow.blocks.mtp import MtpProjection
from ckptflow.families.stack_support import Stacks
from ckptflow.model.block import Block
from ckptflow.model.component import Layer
from ckptflow.model.config import ConfigMapping
from ckptflow.model.rule import ShortTable
from ckptflow.model.settings import Settings

_MODEL_CONFIG_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "context_length": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
}


class MtpNames(NamedTuple):
    """Where a family's Hugging Face files keep its MTP layers."""

    config_key: str  # that counts them
    layer_prefix: str  # without {layer}, there is room for one layer only
    tensors: ShortTable  # whole key -> a tensor of the MTP projection
    copies: Mapping[str, str]  # whole key -> the embedding or head, which a file may store again
    block_prefixes: Mapping[type[Block], str] = {}  # if each block is numbered as a layer
    projection: type[Block] = MtpProjection  # what it has besides an ordinary layer's blocks


@dataclass(frozen=True, kw_only=True)
class Family:
    """Every field but the first three says how the family differs from Llama."""

    model_type: str
    hf_class: str
    blocks: tuple[type[Block], ...]  # in the order in which a layer runs them
    # Given the settings and a layer's number, returns those of the blocks that the layer has.
    choose_blocks: Callable[[Settings, int], Sequence[type[Block]]] | None = None
    outer_blocks: tuple[type[Block], ...] = ()  # besides the embedding, final norm and head
    fixed_settings: Mapping[str, Any] = field(default_factory=dict)  # that all its models have

    # config.json
    config_keys: Mapping[str, str | None] = field(default_factory=dict)  # setting -> key, or none
    config_mappings: tuple[ConfigMapping, ...] = ()
    config_defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own
    default_context_length: int = 2048
    # A key that transformers takes in place of another -> the setting that it gives.
    config_aliases: Mapping[str, str] = field(default_factory=dict)
    # Other names for its keys, either of which a config may have alone -> the family's key.
    config_synonyms: Mapping[str, str] = field(default_factory=dict)
    # Restates any other older form of the config, as transformers does on loading it.
    normalize_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    # Keys that change outputs and are no setting, each with the only value that is supported.
    fixed_config: Mapping[str, Any] = field(default_factory=dict)
    ignored_config_keys: tuple[str, ...] = ()  # they change no output
    windows_change_shapes: bool = False  # so layer_types says which tensors there must be
    supports_rope_scaling: bool = True
    classifiers: tuple[str, ...] = ("Sequence", "Token")  # its ...Classification classes
    has_remote_code: bool = False  # its publisher ships this very class under auto_map
    multimodal_type: str = ""  # the model_type whose text_config has this one's model_type

    # The keys of tensors
    layer_prefix: str = "model.layers.{layer}."
    tensor_names: ShortTable = field(default_factory=dict)  # by key under a layer
    outer_tensor_names: ShortTable = field(default_factory=dict)  # outside the layers
    # A part of a key -> what transformers has there in memory. Several tensors are joined by rows.
    names_in_memory: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    normalize_key: Callable[[str], str] = str  # restates any other key that transformers loads
    # Given the settings, returns the keys that its files may have and transformers passes over.
    list_unused_keys: Callable[[Settings], list[str]] = lambda _settings: []
    mtp: MtpNames | None = None

    # Checkpoints that name no model_type, such as Megatron's
    required_setting: str = ""  # one that none of its models has at zero
    never_guessed: tuple[str, ...] = ()  # fixed settings that alone tell it from another family
    is_preferred: bool = False  # it is chosen before other families that fit as well
    is_llama_like: bool = False  # a setting that nothing records may be assumed to be neutral

    stacks: Stacks = field(default_factory=dict)  # the training stacks that have its models
    plugin: str = ""  # the name of the plugin that registered it

    @property
    def all_blocks(self) -> tuple[type[Block], ...]:
        return (*self.blocks, *self.outer_blocks)

    @cached_property
    def all_config_keys(self) -> dict[str, str]:
        """The key of each setting that config.json stores as one key."""
        keys: dict[str, str | None] = dict(_MODEL_CONFIG_KEYS)
        for block in self.all_blocks:
            keys |= block.hf.config
        keys |= self.config_keys
        return {name: key for name, key in keys.items() if key}

    @cached_property
    def config_settings(self) -> frozenset[str]:
        """The settings that its config.json can store."""
        mapped = (name for mapping in self.config_mappings for name in mapping.settings)
        return frozenset({*self.all_config_keys, *mapped})

    @cached_property
    def has_own_rope(self) -> bool:
        """Whether one of its ``config_mappings`` reads and writes RoPE."""
        return any("rope_parameters" in mapping.keys for mapping in self.config_mappings)

    def build_layer(self, settings: Settings, layer: int) -> Layer:
        """Return the blocks, such as attention and an MLP, of the layer with this number."""
        classes = self.choose_blocks(settings, layer) if self.choose_blocks else self.blocks
        if unlisted := [each.__name__ for each in classes if each not in self.blocks]:
            raise ValueError(f"the family {self.model_type} does not list {unlisted[0]} in blocks")
        return tuple(block_class.for_layer(settings, layer) for block_class in classes)
