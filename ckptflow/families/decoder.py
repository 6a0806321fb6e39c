"""Llama-like decoders: RMS norms, rotary attention and a gated SiLU MLP, dense or of experts."""

from typing import ClassVar, Literal

from ckptflow.base import limits
from ckptflow.base.errors import UnsupportedError
from ckptflow.families.base import (
    Architecture,
    Facts,
    Kind,
    Length,
    Positive,
    Repeats,
    RepeatsOrZero,
    Size,
    kinds,
)
from ckptflow.families.variants import VARIANTS

_LAYER = "layers.{layer}."
_ATTENTION = {
    "attention_norm": "hidden_size",
    "q": "q_size hidden_size",
    "k": "kv_size hidden_size",
    "v": "kv_size hidden_size",
    "o": "hidden_size q_size",
    "mlp_norm": "hidden_size",
}
_MLP = {
    "gate": "ffn_size hidden_size",
    "up": "ffn_size hidden_size",
    "down": "hidden_size ffn_size",
}
_VOCABULARY = "vocab_size hidden_size"
LLAMA3_BANDS = ("rope_low_freq_factor", "rope_high_freq_factor", "rope_original_context")


class Decoder(Architecture, frozen=True, kw_only=True, tag="decoder"):
    TITLE: ClassVar[str] = "Llama-like decoder"
    KINDS: ClassVar[dict[str, Kind]] = {
        **kinds("", {"embed": _VOCABULARY, "final_norm": "hidden_size", "head": _VOCABULARY}),
        **kinds(_LAYER, _ATTENTION),
        **kinds(_LAYER, {"q_bias": "q_size", "k_bias": "kv_size", "v_bias": "kv_size"}, "qkv_bias"),
        **kinds(_LAYER, {"q_norm": "head_dim", "k_norm": "head_dim"}, "qk_norm"),
        **kinds(_LAYER, _MLP, "dense"),
        **kinds(_LAYER, {"router": "num_experts hidden_size"}, "num_experts"),
        **kinds(_LAYER + "experts.{expert}.", _MLP, "num_experts", alias="expert_"),
    }
    PLACEHOLDERS: ClassVar[Facts] = {"norm_eps": 1e-5, "rope_theta": 1e4}
    IN_WORDS: ClassVar[dict[str, str]] = {
        "rope_type=linear": "this linear RoPE scaling",
        "rope_type=llama3": "llama3 RoPE scaling",
        **dict.fromkeys(LLAMA3_BANDS, "RoPE scaling with other bands than Llama 3's"),
    }

    num_layers: Repeats
    hidden_size: Size
    num_heads: Repeats
    num_kv_heads: Repeats
    head_dim: Size
    ffn_size: Size  # of one expert, if there are experts
    vocab_size: Size
    model_type: str
    norm_eps: Positive
    rope_theta: Positive
    context_length: Length
    tied_embeddings: bool = False
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_factor: Positive = 1.0
    rope_low_freq_factor: Positive = 1.0
    rope_high_freq_factor: Positive = 4.0
    rope_original_context: Length = 8192
    sliding_window: Length | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    num_experts: RepeatsOrZero = 0
    experts_per_token: RepeatsOrZero = 0
    normalize_router: bool = True  # whether the chosen experts' weights are scaled to sum to 1

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_kv_heads} KV heads do not divide {self.num_heads} heads")
        if self.head_dim % 2 or self.q_size > limits.AXIS:
            raise ValueError(f"{self.num_heads} rotary heads of size {self.head_dim} cannot be")
        if not bool(self.num_experts) <= self.experts_per_token <= self.num_experts:
            raise ValueError(f"model.experts_per_token must be from 1 to {self.num_experts}")
        if 3 * self.num_layers * self.num_experts > limits.TENSORS:
            raise ValueError(f"it has more tensors than the limit of {limits.TENSORS:,}")
        if self.model_type not in _variants_with(self._traits()):
            raise ValueError(f"it is not of model_type {self.model_type}")

    def _traits(self) -> Facts:
        return {name: getattr(self, name) for name in self.__struct_fields__}

    @classmethod
    def derive(cls, facts: Facts) -> Facts:
        derived: Facts = {}
        if not (matching := _variants_with(facts)):
            traits = [
                t for t in ("qkv_bias", "qk_norm", "num_experts", "sliding_window") if facts.get(t)
            ]
            raise UnsupportedError(f"a decoder with {' and '.join(traits)} is of no known family")
        derived["model_type"] = matching[0]
        if heads := facts.get("num_heads"):
            width = facts.get("q_size") or facts.get("hidden_size") or 0
            derived["head_dim"] = head_dim = facts.get("head_dim") or width // heads
            kv_size = facts.get("kv_size")
            derived["num_kv_heads"] = kv_size // head_dim if kv_size and head_dim else heads
        return derived

    @classmethod
    def simplified(cls, facts: Facts) -> Facts:
        facts = dict(facts)
        if facts.get("sliding_window") == 0:
            facts["sliding_window"] = None
        if facts.get("rope_type") in ("linear", "llama3") and facts.get("rope_factor") == 1:
            facts["rope_type"] = "default"
        if facts.get("rope_type") == "default":
            facts.pop("rope_factor", None)
        if facts.get("rope_type") in ("default", "linear"):
            facts = {name: value for name, value in facts.items() if name not in LLAMA3_BANDS}
        return facts

    @classmethod
    def taken_for_granted(cls, facts: Facts) -> dict[str, str]:
        variant = VARIANTS.get(facts.get("model_type", ""))
        words = {"rope_type": "no RoPE scaling"}
        if facts.get("rope_type") == "linear":
            words["rope_factor"] = "a RoPE factor of 1"
        if not variant or variant.sliding_window:
            words["sliding_window"] = "no sliding window"
        if facts.get("num_experts") and (not variant or "normalize_router" in variant.hf_keys):
            words["normalize_router"] = "a normalised router"
        return {name: text for name, text in words.items() if name not in facts}

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def dense(self) -> bool:
        return not self.num_experts

    def ties(self) -> dict[str, str]:
        return {"head": "embed"} if self.tied_embeddings else {}

    def rotary_tensors(self) -> dict[str, int]:
        rotated = filter(self.has, ("q", "k", "q_bias", "k_bias", "q_norm", "k_norm"))
        return {f"layers.{i}.{k}": self.head_dim for k in rotated for i in range(self.num_layers)}

    def split_counts(self) -> dict[str, int]:
        return {"attention heads": self.num_heads, "MLP rows": self.ffn_size}

    def summary(self) -> str:
        experts = f", {self.num_experts} experts" if self.num_experts else ""
        return (
            f"{self.model_type}, {self.num_layers} layers, width {self.hidden_size}, "
            f"{self.num_heads}/{self.num_kv_heads} heads{experts}"
        )


def _variants_with(facts: Facts) -> list[str]:
    return [
        name
        for name, variant in VARIANTS.items()
        if variant.qkv_bias == bool(facts.get("qkv_bias"))
        and variant.qk_norm == bool(facts.get("qk_norm"))
        and variant.experts == bool(facts.get("num_experts"))
        and (variant.sliding_window or not facts.get("sliding_window"))
        and ("normalize_router" in variant.hf_keys or facts.get("normalize_router", True))
    ]
