"""Softmax attention, with grouped queries or with latent keys and values."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.families.base import Length, PositiveOrZero, Repeats, Size, SizeOrZero, kinds
from ckptflow.families.decoder.blocks.rope import Rope
from ckptflow.families.decoder.blocks.trunk import LAYER, Trunk, norm

FULL, WINDOW, LINEAR = "F", "W", "L"
ATTENTION_NORM = norm(LAYER, "attention_norm")


@dataclass(frozen=True, kw_only=True)
class Heads(Rope, Trunk):
    num_heads: Repeats
    num_kv_heads: Repeats
    head_dim: Size
    sliding_window: Length | None = None
    # A letter for each layer, repeated to their number. With none, any window is in every layer.
    attention_pattern: Annotated[str, Meta(pattern=r"^[FWL]*\Z", max_length=limits.REPEATS)] = ""

    def attention_at(self, layer: int) -> str:
        if not self.attention_pattern:
            return WINDOW if self.sliding_window else FULL
        if layer >= self.num_layers:  # MTP
            return FULL
        return self.attention_pattern[layer % len(self.attention_pattern)]

    def divided(self) -> dict[str, int]:
        return {"attention heads": self.num_heads}


@dataclass(frozen=True, kw_only=True)
class Attention(Heads):
    """Grouped queries, after a norm."""

    KINDS = {  # noqa: RUF012
        **ATTENTION_NORM,
        **kinds(LAYER, {"q": "q_size hidden_size"}),
        **kinds(LAYER, {"q_gate": "q_size hidden_size"}, "attention_gate"),
        **kinds(LAYER, dict.fromkeys("kv", "kv_size hidden_size") | {"o": "hidden_size q_size"}),
        **kinds(LAYER, {"q_bias": "q_size", "k_bias": "kv_size", "v_bias": "kv_size"}, "qkv_bias"),
        **kinds(LAYER, {"o_bias": "hidden_size"}, "out_bias"),
        **kinds(LAYER, {"q_norm": "head_dim", "k_norm": "head_dim"}, "qk_norm"),
        **kinds(LAYER, {"sinks": "num_heads"}, "attention_sinks"),
        **kinds(LAYER, {"attention_post_norm": "hidden_size"}, "post_norms"),
    }
    ROTATED = ("q", "k", "q_bias", "k_bias", "q_norm", "k_norm")

    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False  # a sigmoid gate on each head's result
    attention_sinks: bool = False  # one more score in each head's softmax, with no value
    query_scalar: PositiveOrZero = 0.0  # scores are divided by its root, and not by head_dim's
    window_rope_theta: PositiveOrZero = 0.0  # layers with a window have this base, unscaled

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    def check(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_kv_heads} KV heads do not divide {self.num_heads} heads")
        turning = 0 if self.learned_positions else int(self.head_dim * self.rotary_fraction)
        if turning % 2 or self.q_size > limits.AXIS:
            raise ValueError(f"{self.num_heads} rotary heads of size {turning} cannot be")


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Heads):
    """Keys and values, and maybe queries, pass through a narrow projection and a norm.

    A head's query and key have ``head_dim`` features, and ``rope_head_dim`` more that turn in
    adjacent pairs.
    """

    KINDS = {  # noqa: RUF012
        **ATTENTION_NORM,
        **kinds(LAYER, {"latent_q": "latent_q_size hidden_size"}, "has_whole_queries"),
        **kinds(
            LAYER,
            {
                "q_down": "q_rank hidden_size",
                "q_down_norm": "q_rank",
                "q_up": "latent_q_size q_rank",
            },
            "q_rank",
        ),
        **kinds(
            LAYER,
            {
                "kv_down": "kv_down_size hidden_size",
                "kv_down_norm": "kv_rank",
                "kv_up": "kv_up_size kv_rank",
                "latent_o": "hidden_size value_size",
            },
        ),
    }

    q_rank: SizeOrZero = 0
    kv_rank: SizeOrZero = 0
    rope_head_dim: SizeOrZero = 0
    value_head_dim: SizeOrZero = 0

    @property
    def has_whole_queries(self) -> bool:
        return not self.q_rank

    @property
    def latent_q_size(self) -> int:
        return self.num_heads * (self.head_dim + self.rope_head_dim)

    @property
    def kv_down_size(self) -> int:
        return self.kv_rank + self.rope_head_dim

    @property
    def kv_up_size(self) -> int:
        return self.num_heads * (self.head_dim + self.value_head_dim)

    @property
    def value_size(self) -> int:
        return self.num_heads * self.value_head_dim

    def check(self) -> None:
        self.require("kv_rank", "rope_head_dim", "value_head_dim")
        if self.num_kv_heads != self.num_heads or self.rope_head_dim % 2:
            raise ValueError("latent attention has a key for each head, and an even rope_head_dim")
