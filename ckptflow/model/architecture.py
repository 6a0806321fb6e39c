"""An architecture: a model's settings, and the components that are built from them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import MISSING
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.component import Component, PlacedBlock
from ckptflow.model.rule import TEXT
from ckptflow.model.settings import SettingGroup, Settings
from ckptflow.tensors.operations import cast
from ckptflow.tensors.recipes import Shape, Tensor

B = TypeVar("B", bound=SettingGroup)


def name_pattern(name: str) -> str:
    """Return a tensor's name with N for its layer and expert numbers."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "N", name)


class Architecture(SettingGroup):
    """All that gives a model's weights their meaning. Each subclass is a frozen dataclass."""

    TITLE: ClassVar[str]
    SETTINGS_IN_WORDS: ClassVar[dict[str, str]] = {}  # for messages, by ``name`` or ``name=value``

    category: str  # which subclass it is. JSON documents call this "family".

    @classmethod
    def from_settings(cls, settings: Settings, **other_fields: Any) -> Self:
        # msgspec would leave a default out of the instance, and so out of its JSON.
        return super().from_settings(settings, category=cls.category, **other_fields)

    # Working out the settings, before there is an instance

    @classmethod
    def required_settings(cls, settings: Settings) -> list[str]:
        """Return the settings that have no default, and that a model with ``settings`` needs."""
        neutral = cls.neutral_settings()
        return [name for name in cls.setting_types() if name not in neutral]

    @classmethod
    def assumptions_about(cls, settings: Settings) -> dict[str, str]:
        """Describe, by name, each setting that ``settings`` lacks and whose default is assumed."""
        return {}

    @classmethod
    def placeholders_for(cls, settings: Settings) -> Settings:
        """Return stand-ins for the settings that change outputs but no shape.

        A checkpoint that lacks one of them can be inspected and compared, but not converted.
        """
        return {}

    @classmethod
    def block_classes(cls, component: str) -> Collection[type[Block]]:
        """Return the classes of block that a component may have."""
        return ()

    @classmethod
    def setting_name(cls, component: str, attribute: str) -> str:
        """Return the model's name for a setting of a block in a component."""
        return attribute

    # What the model is made of

    def build_components(self) -> dict[str, Component]:
        return {}

    @cached_property
    def components(self) -> dict[str, Component]:
        return self.build_components()

    def placed_blocks(self) -> list[PlacedBlock]:
        """Return every block: those outside the layers first, and then layer by layer."""
        placed = [each for part in self.components.values() for each in part.placed_blocks()]
        return sorted(placed, key=lambda each: -1 if each.layer is None else each.layer)

    def distinct_blocks(self) -> list[Block]:
        return list(dict.fromkeys(placed.block for placed in self.placed_blocks()))

    def blocks_by_layer(self, block_class: type[B]) -> list[B | None]:
        """Return, for each layer of the text model, its block of this class or None."""
        return [
            next((block for block in layer if isinstance(block, block_class)), None)
            for layer in self.components[TEXT].layers
        ]

    def logical_tensors(self) -> Iterator[tuple[str, TensorSpec, Shape]]:
        for placed in self.placed_blocks():
            yield from placed.tensors()

    def without(self, *components: str) -> Self:
        """Return the model without these of the components that ``source.skip`` can name."""
        return self

    def shapes(self) -> dict[str, Shape]:
        """Return the shape of every logical tensor that this model must have."""
        return {name: shape for name, _, shape in self.logical_tensors()}

    def ties(self) -> dict[str, str]:
        """Return the tied weights: each tensor's name, with the name of the one that it equals."""
        return {}

    def rotary_tensors(self) -> dict[str, int]:
        """Return the head size of each tensor whose row order depends on the RoPE convention."""
        return {
            placed.prefix + name: placed.block.settings["head_dim"]
            for placed in self.placed_blocks()
            for name in placed.block.shapes
            if placed.block.TENSORS[name].rotary
        }

    def keeps_float32(self, name: str) -> bool:
        """Return whether a logical tensor that is in float32 is exempt from a cast."""
        return name in self._float32_tensors

    @cached_property
    def _float32_tensors(self) -> frozenset[str]:
        names = []
        for placed in self.placed_blocks():
            for name, spec, _ in placed.tensors():
                keeps_float32 = spec.keeps_float32
                if isinstance(keeps_float32, str):  # the name of an attribute of the block
                    keeps_float32 = getattr(placed.block, keeps_float32)
                if keeps_float32:
                    names.append(name)
        return frozenset(names)

    @cached_property
    def integer_tensors(self) -> frozenset[str]:
        return frozenset(name for name, spec, _ in self.logical_tensors() if spec.has_integers)

    def cast(self, name: str, tensor: Tensor, dtype: str) -> Tensor:
        exempt = tensor.dtype == "float32" and self.keeps_float32(name)
        return tensor if exempt else cast(tensor, dtype, name)

    def tp_dimensions(self) -> dict[str, int]:
        """Return the sizes that the TP size must divide, by label, such as "attention heads"."""
        sizes: dict[str, int] = {}
        for placed in self.placed_blocks():
            for what, size in placed.block.tp_dimensions().items():
                if sizes.setdefault(what, size) != size:  # an earlier layer has another size
                    sizes[f"{what} of layer {placed.layer}"] = size
        return sizes

    def settings_beyond(self, allowed: Collection[str]) -> list[str]:
        """Describe each setting that is not at its default and is not in ``allowed``.

        ``allowed`` has entries of the form ``name`` or ``name=value``. So a new setting, or a new
        choice for an old one, is refused by every layout and check until it is listed there.
        """
        beyond, neutral = [], self.neutral_settings()
        for name, value in self.settings.items():
            setting = f"{name}={value}"
            if value == neutral.get(name, MISSING) or name in allowed or setting in allowed:
                continue
            words = self.SETTINGS_IN_WORDS.get(setting) or self.SETTINGS_IN_WORDS.get(name)
            beyond.append(f"{words} ({setting})" if words else setting)
        return beyond

    @property
    def plugin(self) -> str:
        """The name of the plugin that describes this model, if one does."""
        return ""

    def plugin_advice(self) -> str:
        """Return a sentence to add to an error that a mistake in a plugin may have caused."""
        if not self.plugin:
            return ""
        return f" The plugin {self.plugin} describes this model, so check its mappings too."

    def summary(self) -> str:
        raise NotImplementedError
