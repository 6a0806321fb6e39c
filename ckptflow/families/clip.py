"""CLIP with a ViT: a vision encoder, and maybe its last norm, projections and text encoder."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from ckptflow.blocks.classic import ClassicAttention, ClassicMlp, layer_norm_tensors
from ckptflow.families.vision_family import VISION
from ckptflow.model.architecture import Architecture
from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.component import Component
from ckptflow.model.rule import TEXT
from ckptflow.model.settings import (
    NOT_A_SETTING,
    Count,
    CountOrZero,
    Positive,
    Settings,
    Size,
    SizeOrZero,
)

SIMILARITY = "similarity"  # its component besides the two encoders
# With these values, a model is the bare vision encoder that Megatron keeps.
VISION_ENCODER_ONLY: Settings = {
    "post_norm": False,
    "embed_size": 0,
    "text_num_layers": 0,
    "text_hidden_size": 0,
    "text_ffn_size": 0,
    "text_num_heads": 0,
    "vocab_size": 0,
    "context_length": 0,
}
_SIZES_OF_EACH_ENCODER = ("num_layers", "hidden_size", "ffn_size", "num_heads")


class _VisionEnds(Block):
    """What comes before and after the vision encoder's layers."""

    TENSORS = {
        "class_token": TensorSpec("hidden_size"),
        "patches": TensorSpec("hidden_size", "channels", "patch_size", "patch_size"),
        "positions": TensorSpec("positions", "hidden_size"),
        **layer_norm_tensors("pre_norm"),
        **layer_norm_tensors("post_norm", when="post_norm"),
        "projection": TensorSpec("embed_size", "hidden_size", when="embed_size"),
    }

    patch_size: Size
    image_size: Size
    channels: Size
    post_norm: bool
    embed_size: SizeOrZero

    @property
    def positions(self) -> int:
        return (self.image_size // self.patch_size) ** 2 + 1


class _TextEnds(Block):
    """What comes before and after the text encoder's layers."""

    TENSORS = {
        "embed": TensorSpec("vocab_size", "hidden_size"),
        "positions": TensorSpec("context_length", "hidden_size"),
        **layer_norm_tensors("final_norm"),
        "projection": TensorSpec("embed_size", "hidden_size"),
    }

    vocab_size: SizeOrZero
    context_length: SizeOrZero
    embed_size: SizeOrZero


class _LogitScale(Block):
    TENSORS = {"logit_scale": TensorSpec()}


def _build_encoder(ends: type[Block], settings: Settings, prefix: str) -> Component:
    """Build a CLIP encoder. ``ends`` is the block with its tensors outside the layers."""
    layer = ClassicAttention.from_settings(settings), ClassicMlp.from_settings(settings)
    return Component((ends.from_settings(settings),), (layer,) * settings["num_layers"], prefix)


@dataclass(frozen=True, kw_only=True)
class Clip(Architecture):
    TITLE: ClassVar[str] = "CLIP model"

    category: str = field(default="clip", metadata=NOT_A_SETTING)
    num_layers: Count
    hidden_size: Size
    ffn_size: Size
    num_heads: Count
    patch_size: Size
    image_size: Size
    channels: Size = 3
    activation: Literal["quick_gelu", "gelu"]
    norm_eps: Positive
    post_norm: bool = False
    embed_size: SizeOrZero = 0
    text_num_layers: CountOrZero = 0
    text_hidden_size: SizeOrZero = 0
    text_ffn_size: SizeOrZero = 0
    text_num_heads: CountOrZero = 0
    vocab_size: SizeOrZero = 0
    context_length: SizeOrZero = 0

    def __post_init__(self) -> None:
        for block in self.distinct_blocks():
            block.check()

    @classmethod
    def derive_settings(cls, settings: Settings) -> Settings:
        """Return the image size, given a position embedding for each patch and the class token."""
        if settings.get("positions") and settings.get("patch_size"):
            return {"image_size": math.isqrt(settings["positions"] - 1) * settings["patch_size"]}
        return {}

    @classmethod
    def block_classes(cls, component: str) -> Collection[type[Block]]:
        ends = {VISION: _VisionEnds, TEXT: _TextEnds, SIMILARITY: _LogitScale}[component]
        return ends, ClassicAttention, ClassicMlp

    @classmethod
    def setting_name(cls, component: str, attribute: str) -> str:
        is_text_size = component == TEXT and attribute in _SIZES_OF_EACH_ENCODER
        return f"text_{attribute}" if is_text_size else attribute

    def build_components(self) -> dict[str, Component]:
        settings = self.settings
        components = {VISION: _build_encoder(_VisionEnds, settings, "vision.")}
        if self.text_num_layers:
            text_sizes = {name: settings[f"text_{name}"] for name in _SIZES_OF_EACH_ENCODER}
            components[TEXT] = _build_encoder(_TextEnds, settings | text_sizes, "text.")
            components[SIMILARITY] = Component((_LogitScale.from_settings(settings),))
        return components

    def vision_encoder_alone(self) -> Self:
        return replace(self, **VISION_ENCODER_ONLY)

    def tp_dimensions(self) -> dict[str, int]:
        """Return the sizes that TP must divide. Only the vision encoder is ever split."""
        return {"attention heads": self.num_heads, "MLP rows": self.ffn_size}

    def summary(self) -> str:
        return (
            f"CLIP {'ViT' if self.text_num_layers else 'vision encoder'}, {self.num_layers} "
            f"layers, hidden size {self.hidden_size}, {self.num_heads} heads, patch "
            f"{self.patch_size}"
        )
