"""CodeGeeX: a GPT with learned positions, a top query layer, and the embedding as its head."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

from ckptflow.blocks.classic import ClassicAttention, ClassicMlp, layer_norm_tensors
from ckptflow.model.architecture import Architecture
from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.component import Component
from ckptflow.model.rule import TEXT
from ckptflow.model.settings import NOT_A_SETTING, Count, Settings, Size

TOP = "top"  # the component with the top query layer


class _Embeddings(Block):
    TENSORS = {
        "embed": TensorSpec("vocab_size", "hidden_size"),
        "positions": TensorSpec("context_length", "hidden_size"),
        "top_positions": TensorSpec("context_length", "hidden_size"),
        **layer_norm_tensors("final_norm"),
    }

    vocab_size: Size
    context_length: Size

    def tp_dimensions(self) -> dict[str, int]:
        return {"tokens": self.vocab_size, "positions": self.context_length}


@dataclass(frozen=True, kw_only=True)
class CodeGeeX(Architecture):
    TITLE: ClassVar[str] = "CodeGeeX model"

    category: str = field(default="codegeex", metadata=NOT_A_SETTING)
    num_layers: Count  # without the top query layer
    hidden_size: Size
    ffn_size: Size
    num_heads: Count
    vocab_size: Size
    context_length: Size

    def __post_init__(self) -> None:
        for block in self.distinct_blocks():
            block.check()

    @classmethod
    def placeholders_for(cls, settings: Settings) -> Settings:
        return {"num_heads": 1}

    @classmethod
    def block_classes(cls, component: str) -> Collection[type[Block]]:
        return _Embeddings, ClassicAttention, ClassicMlp

    def build_components(self) -> dict[str, Component]:
        settings = self.settings
        layer = ClassicAttention.from_settings(settings), ClassicMlp.from_settings(settings)
        return {
            TEXT: Component((_Embeddings.from_settings(settings),), (layer,) * self.num_layers),
            TOP: Component(layer, prefix="top."),
        }

    def tp_dimensions(self) -> dict[str, int]:
        return {"attention heads": self.num_heads} | super().tp_dimensions()

    def summary(self) -> str:
        return f"CodeGeeX, {self.num_layers} + 1 layers, hidden size {self.hidden_size}"
