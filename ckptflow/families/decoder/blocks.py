"""The parts of a decoder. Each has its tensors, and its facts, whose defaults are neutral."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ckptflow.base import limits
from ckptflow.families.base import Kind, Length, Positive, Repeats, RepeatsOrZero, Size, kinds

_LAYER = "layers.{layer}."
_VOCABULARY = "vocab_size hidden_size"
_MLP_NORM = kinds(_LAYER, {"mlp_norm": "hidden_size"})
_MLP = {
    "gate": "ffn_size hidden_size",
    "up": "ffn_size hidden_size",
    "down": "hidden_size ffn_size",
}
LLAMA3_BANDS = ("rope_low_freq_factor", "rope_high_freq_factor", "rope_original_context")


class Block:
    KINDS: ClassVar[dict[str, Kind]]
    ROTATED: ClassVar[tuple[str, ...]] = ()  # the kinds whose rows have a rotary order

    def check(self) -> None:
        """Raise ValueError if the block's facts cannot be."""


@dataclass(frozen=True, kw_only=True)
class Trunk(Block):
    """What lies around the layers."""

    KINDS = kinds("", {"embed": _VOCABULARY, "final_norm": "hidden_size", "head": _VOCABULARY})

    num_layers: Repeats
    hidden_size: Size
    vocab_size: Size
    model_type: str
    norm_eps: Positive
    context_length: Length
    tied_embeddings: bool = False


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Grouped queries with RoPE, after an RMS norm."""

    KINDS = {  # noqa: RUF012
        **kinds(_LAYER, {"attention_norm": "hidden_size", "q": "q_size hidden_size"}),
        **kinds(_LAYER, dict.fromkeys("kv", "kv_size hidden_size") | {"o": "hidden_size q_size"}),
        **kinds(_LAYER, {"q_bias": "q_size", "k_bias": "kv_size", "v_bias": "kv_size"}, "qkv_bias"),
        **kinds(_LAYER, {"q_norm": "head_dim", "k_norm": "head_dim"}, "qk_norm"),
    }
    ROTATED = ("q", "k", "q_bias", "k_bias", "q_norm", "k_norm")

    num_heads: Repeats
    num_kv_heads: Repeats
    head_dim: Size
    qkv_bias: bool = False
    qk_norm: bool = False
    sliding_window: Length | None = None
    rope_theta: Positive
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_factor: Positive = 1.0
    rope_low_freq_factor: Positive = 1.0
    rope_high_freq_factor: Positive = 4.0
    rope_original_context: Length = 8192

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    def check(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_kv_heads} KV heads do not divide {self.num_heads} heads")
        if self.head_dim % 2 or self.q_size > limits.AXIS:
            raise ValueError(f"{self.num_heads} rotary heads of size {self.head_dim} cannot be")


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Block):
    """SwiGLU, after an RMS norm."""

    KINDS = _MLP_NORM | kinds(_LAYER, _MLP)

    ffn_size: Size


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """Gated MLPs of ``ffn_size``, of which a softmax router chooses a few for each token."""

    KINDS = _MLP_NORM | kinds(_LAYER, {"router": "num_experts hidden_size"})
    KINDS |= kinds(_LAYER + "experts.{expert}.", _MLP, alias="expert_")

    num_experts: RepeatsOrZero = 0
    experts_per_token: RepeatsOrZero = 0
    normalize_router: bool = True  # whether the chosen experts' weights are scaled to sum to 1

    def check(self) -> None:
        if not 1 <= self.experts_per_token <= self.num_experts:
            raise ValueError(f"model.experts_per_token must be from 1 to {self.num_experts}")
