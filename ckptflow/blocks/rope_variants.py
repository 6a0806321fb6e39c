"""Attention whose RoPE rotates adjacent pairs, or is absent from some layers."""

from dataclasses import replace
from typing import Annotated, Self

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.blocks.attention import Attention, AttentionInMegatron
from ckptflow.blocks.patterns import repeat_pattern
from ckptflow.model.config import is_enabled
from ckptflow.model.mappings import Args, ModelView, read_layer_mask
from ckptflow.model.settings import Settings

ROPE, NO_ROPE = "R", "N"
_NO_ROPE_FREQ = "no_rope_freq"


class _InterleavedRopeInMegatron(AttentionInMegatron):
    def read_args(self, args: Args) -> Settings:
        return {"rope_interleaved": True} if self.is_selected(args) else {}


class InterleavedRopeAttention(Attention):
    megatron = _InterleavedRopeInMegatron(
        tensors=Attention.megatron.tensors,
        input_norm=Attention.megatron.input_norm,
        switch={"rotary_interleaved": True},
        other_settings=("rope_interleaved",),
    )
    megatron_by_stack = {}

    rope_interleaved: bool = False


class _PartlyNopeInMegatron(AttentionInMegatron):
    def is_selected(self, args: Args) -> bool:
        return is_enabled(args.get(_NO_ROPE_FREQ))

    def write_args(self, block: Attention, model: ModelView) -> Args:
        skipped = [int(letter == NO_ROPE) for letter in model.settings["rope_pattern"]]
        return super().write_args(block, model) | {_NO_ROPE_FREQ: skipped or None}

    def read_args(self, args: Args) -> Settings:
        if not self.is_selected(args):
            return {"rope_pattern": ""} if _NO_ROPE_FREQ in args else {}
        has_rope = read_layer_mask(args, _NO_ROPE_FREQ, odd_one_out=-1)
        if isinstance(args[_NO_ROPE_FREQ], list | tuple):  # a list has a 1 for each layer without
            has_rope = [not is_skipped for is_skipped in has_rope]
        return {"rope_pattern": "".join(ROPE if each else NO_ROPE for each in has_rope)}


class PartlyNopeAttention(Attention):
    megatron = _PartlyNopeInMegatron(
        tensors=Attention.megatron.tensors,
        input_norm=Attention.megatron.input_norm,
        other_settings=("rope_pattern",),
        other_args=(_NO_ROPE_FREQ,),
        llama_values={_NO_ROPE_FREQ: None},
        flags=(_NO_ROPE_FREQ,),
    )
    megatron_by_stack = {}

    # A letter for each layer, or none if all have RoPE. A layer's block has its own.
    rope_pattern: Annotated[str, Meta(pattern=r"^[RN]*\Z", max_length=limits.REPEATS)] = ""

    @property
    def has_rope(self) -> bool:
        return self.rope_pattern != NO_ROPE

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        block = super().for_layer(settings, layer)
        if block.rope_pattern and layer >= settings["num_layers"]:
            raise ValueError("rope_pattern has no letter for an MTP layer")
        return replace(block, rope_pattern=block.rope_pattern[layer : layer + 1])

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        pattern, layers = settings.get("rope_pattern"), settings.get("num_layers")
        if not pattern or not layers:
            return settings
        pattern = repeat_pattern(pattern, layers)
        return settings | {"rope_pattern": pattern if NO_ROPE in pattern else ""}
