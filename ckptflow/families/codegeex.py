"""CodeGeeX: a GPT with learned positions, a top query layer, and the embedding as its head."""

from dataclasses import dataclass
from typing import ClassVar

from ckptflow.families.base import Architecture, Kind, Repeats, Settings, Size, kinds

_BLOCK = {
    **dict.fromkeys(("attention_norm", "attention_norm_bias"), "hidden_size"),
    **dict.fromkeys("qkvo", "hidden_size hidden_size"),
    **dict.fromkeys(("q_bias", "k_bias", "v_bias", "o_bias"), "hidden_size"),
    **dict.fromkeys(("mlp_norm", "mlp_norm_bias"), "hidden_size"),
    "up": "ffn_size hidden_size",
    "up_bias": "ffn_size",
    "down": "hidden_size ffn_size",
    "down_bias": "hidden_size",
}
_OUTER = {
    "embed": "vocab_size hidden_size",
    "positions": "context_length hidden_size",
    "top_positions": "context_length hidden_size",
    "final_norm": "hidden_size",
    "final_norm_bias": "hidden_size",
}


@dataclass(frozen=True, kw_only=True)
class CodeGeeX(Architecture):
    TITLE: ClassVar[str] = "CodeGeeX model"
    KINDS: ClassVar[dict[str, Kind]] = {
        **kinds("", _OUTER),
        **kinds("layers.{layer}.", _BLOCK),
        **kinds("top.", _BLOCK, alias="top_"),
    }
    PLACEHOLDERS: ClassVar[Settings] = {"num_heads": 1}

    category: str = "codegeex"
    num_layers: Repeats  # without the top query layer
    hidden_size: Size
    ffn_size: Size
    num_heads: Repeats
    vocab_size: Size
    context_length: Size

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_heads:
            raise ValueError(f"{self.num_heads} heads do not divide a width of {self.hidden_size}")

    def split_counts(self) -> dict[str, int]:
        return {
            "attention heads": self.num_heads,
            "MLP rows": self.ffn_size,
            "tokens": self.vocab_size,
            "positions": self.context_length,
        }

    def summary(self) -> str:
        return f"CodeGeeX, {self.num_layers} + 1 layers, width {self.hidden_size}"
