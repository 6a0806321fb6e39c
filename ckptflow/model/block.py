"""A block: one part of a model, with its settings, its tensors and its mappings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, dataclass_transform

from ckptflow.model.mappings import HfMapping, MegatronMapping
from ckptflow.model.settings import Positive, SettingGroup, Settings, Size
from ckptflow.tensors.recipes import Shape

# A zero-centred norm is an RMSNorm that scales by 1 + its weight.
NormType = Literal["rms", "zero_centred", "layer"]


class TensorSpec:
    """One logical tensor of a block.

    Args:
        axes: The length of each axis: a number, or the name of an attribute of the block.
        when: An attribute of the block. If it is false, the block lacks the tensor.
        keeps_float32: Whether ``target.dtype`` leaves it in float32, or an attribute that says so.
        rotary: Whether RoPE fixes the order of its rows within each head.
        never_centred: Whether it is a plain norm's weight, even among zero-centred norms.
        has_integers: Whether it is a table of whole numbers, and no weight.
        never_quantized: Whether servers need this matrix in floats, as they do a router.
        stand_in: The tensor that fills its unused rows, if the block lacks it. By default, zeros.
    """

    def __init__(
        self,
        *axes: str | int,
        when: str = "",
        keeps_float32: bool | str = False,
        rotary: bool = False,
        never_centred: bool = False,
        has_integers: bool = False,
        never_quantized: bool = False,
        stand_in: str = "",
    ) -> None:
        self.axes, self.when, self.keeps_float32 = axes, when, keeps_float32
        self.rotary, self.never_centred, self.stand_in = rotary, never_centred, stand_in
        self.has_integers, self.never_quantized = has_integers, never_quantized


def norm_tensors(name: str) -> dict[str, TensorSpec]:
    """Return a norm's weight, and the bias that it has if it is a LayerNorm."""
    bias = TensorSpec("hidden_size", when="has_norm_bias")
    return {name: TensorSpec("hidden_size"), f"{name}_bias": bias}


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _FrozenDataclasses:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Block(SettingGroup, _FrozenDataclasses):
    """A subclass is a frozen dataclass, and each of its fields is a setting."""

    TITLE: ClassVar[str] = "block"  # for messages
    # By logical name. A name with {expert} stands for ``num_experts`` tensors.
    TENSORS: ClassVar[dict[str, TensorSpec]] = {}
    hf: ClassVar[HfMapping] = HfMapping()
    megatron: ClassVar[MegatronMapping[Any]] = MegatronMapping()
    # For each training stack that stores the block otherwise than megatron-core does.
    megatron_by_stack: ClassVar[Mapping[str, MegatronMapping[Any]]] = {}

    hidden_size: Size

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        """Build the block of one layer. Override this where sizes differ between layers."""
        return cls.from_settings(settings)

    @classmethod
    def megatron_in(cls, stack: str | None) -> MegatronMapping[Any]:
        return cls.megatron_by_stack.get(stack or "", cls.megatron)

    def check(self) -> None:
        """Raise ValueError if the block's settings are impossible."""

    def tp_dimensions(self) -> dict[str, int]:
        """Return the sizes that the TP size must divide, by label, such as "attention heads"."""
        return {}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each tensor that this block has."""
        return {
            name: self.shape_of(name)
            for name, spec in self.TENSORS.items()
            if not spec.when or getattr(self, spec.when)
        }

    def shape_of(self, name: str) -> Shape:
        """Return the shape of one of ``TENSORS``, whether or not this block has it."""
        axes = self.TENSORS[name].axes
        return tuple(getattr(self, axis) if isinstance(axis, str) else axis for axis in axes)

    @classmethod
    def settings_shown_by_tensors(cls) -> set[str]:
        """Return the settings that are a tensor's axis, or that say whether a tensor is there."""
        named = {name for spec in cls.TENSORS.values() for name in (*spec.axes, spec.when)}
        return {name for name in cls.setting_types() if name in named}

    def require(self, *names: str) -> None:
        """Raise ValueError unless each of these settings is given and is not zero."""
        if missing := [f"model.{name}" for name in names if not getattr(self, name)]:
            raise ValueError(f"it needs source.base, or {', '.join(missing)}")


class NormedBlock(Block):
    """A block with norms of the model's kind."""

    norm_eps: Positive
    norm_type: NormType = "rms"

    @property
    def has_norm_bias(self) -> bool:
        return self.norm_type == "layer"
