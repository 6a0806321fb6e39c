"""CLIP with a ViT: a vision tower, and optionally its last norm, the projections and the text."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from ckptflow.families.base import (
    Architecture,
    Kind,
    Positive,
    Repeats,
    RepeatsOrZero,
    Settings,
    Size,
    SizeOrZero,
    kinds,
)

# With these values, a model is the bare vision tower that Megatron keeps.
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


def _norm(name: str, width: str) -> dict[str, str]:
    return {name: width, f"{name}_bias": width}


def _block(width: str, ffn: str) -> dict[str, str]:
    linears = dict.fromkeys("qkvo", (width, width)) | {"up": (ffn, width), "down": (width, ffn)}
    return {
        **_norm("attention_norm", width),
        **_norm("mlp_norm", width),
        **{name: " ".join(axes) for name, axes in linears.items()},
        **{f"{name}_bias": axes[0] for name, axes in linears.items()},
    }


_VISION = {
    "class_token": "hidden_size",
    "patches": "hidden_size channels patch_size patch_size",
    "positions": "positions hidden_size",
    **_norm("pre_norm", "hidden_size"),
}
_TEXT = {
    "embed": "vocab_size text_hidden_size",
    "positions": "context_length text_hidden_size",
    **_norm("final_norm", "text_hidden_size"),
    "projection": "embed_size text_hidden_size",
}
_TEXT_BLOCK = _block("text_hidden_size", "text_ffn_size")


@dataclass(frozen=True, kw_only=True)
class Clip(Architecture):
    TITLE: ClassVar[str] = "CLIP model"
    KINDS: ClassVar[dict[str, Kind]] = {
        **kinds("vision.", _VISION),
        **kinds("vision.layers.{layer}.", _block("hidden_size", "ffn_size")),
        **kinds("vision.", _norm("post_norm", "hidden_size"), "post_norm"),
        **kinds("vision.", {"projection": "embed_size hidden_size"}, "embed_size"),
        **kinds("text.", _TEXT, "text_num_layers", alias="text_"),
        **kinds("text.layers.{text_layer}.", _TEXT_BLOCK, "text_num_layers", alias="text_"),
        **kinds("", {"logit_scale": ""}, "text_num_layers"),
    }

    category: str = "clip"
    num_layers: Repeats
    hidden_size: Size
    ffn_size: Size
    num_heads: Repeats
    patch_size: Size
    image_size: Size
    channels: Size = 3
    activation: Literal["quick_gelu", "gelu"]
    norm_eps: Positive
    post_norm: bool = False
    embed_size: SizeOrZero = 0
    text_num_layers: RepeatsOrZero = 0
    text_hidden_size: SizeOrZero = 0
    text_ffn_size: SizeOrZero = 0
    text_num_heads: RepeatsOrZero = 0
    vocab_size: SizeOrZero = 0
    context_length: SizeOrZero = 0

    def __post_init__(self) -> None:
        towers = [(self.hidden_size, self.num_heads)]
        towers += [(self.text_hidden_size, self.text_num_heads)] if self.text_num_layers else []
        for width, heads in towers:
            if not heads or width % heads:
                raise ValueError(f"{heads} heads do not divide a width of {width}")

    @classmethod
    def derive(cls, settings: Settings) -> Settings:
        if settings.get("positions") and settings.get("patch_size"):
            return {"image_size": math.isqrt(settings["positions"] - 1) * settings["patch_size"]}
        return {}

    @property
    def positions(self) -> int:
        return (self.image_size // self.patch_size) ** 2 + 1

    @property
    def num_kv_heads(self) -> int:
        return self.num_heads

    def tower(self) -> Self:
        return replace(self, **VISION_ENCODER_ONLY)

    def split_counts(self) -> dict[str, int]:
        return {"attention heads": self.num_heads, "MLP rows": self.ffn_size}

    def summary(self) -> str:
        return (
            f"CLIP {'ViT' if self.text_num_layers else 'vision tower'}, {self.num_layers} layers, "
            f"width {self.hidden_size}, {self.num_heads} heads, patch {self.patch_size}"
        )
