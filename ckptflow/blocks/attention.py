"""Softmax attention with grouped queries (GQA), of which multi-head attention is a case."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from ckptflow.base import limits
from ckptflow.blocks.patterns import FULL, WINDOW, attention_type
from ckptflow.model.block import NormedBlock, TensorSpec, norm_tensors
from ckptflow.model.config import config_value
from ckptflow.model.mappings import (
    ARGS_IN_MESSAGES,
    SWIFT,
    Args,
    FoundBlock,
    HfMapping,
    InputNorm,
    MegatronMapping,
    ModelView,
    pick_optional_args,
    read_layer_mask,
    read_sliding_window,
    refuse_args,
)
from ckptflow.model.rope import Rope
from ckptflow.model.rule import COLUMNS, ROWS, Rule, with_biases
from ckptflow.model.settings import Count, Length, Positive, PositiveOrZero, Settings, Size

_FUSED_QKV = "self_attention.linear_qkv.weight"
_QKV_BY_GROUP = Rule(("q", "q_gate", "k", "v"), ROWS, interleave="num_kv_heads")
_GATES_BESIDE_QUERIES = replace(_QKV_BY_GROUP, head_by_head=("q", "q_gate"))


class AttentionBase(NormedBlock):
    """The settings that every kind of softmax attention has."""

    rope: Rope
    num_heads: Count
    num_kv_heads: Count
    head_dim: Size

    @classmethod
    def derive_settings(cls, settings: Settings) -> Settings:
        """Return ``head_dim`` and ``num_kv_heads``, worked out from the projections' sizes."""
        heads = settings.get("num_heads")
        if not heads:
            return {}
        q_size = settings.get("q_size") or settings.get("hidden_size") or 0
        head_dim = settings.get("head_dim") or q_size // heads
        kv_size = settings.get("kv_size") or _kv_size_in_fused_qkv(settings)
        kv_heads = kv_size // head_dim if kv_size and head_dim else heads
        return {"head_dim": head_dim, "num_kv_heads": kv_heads}

    def tp_dimensions(self) -> dict[str, int]:
        return {"attention heads": self.num_heads}


def _kv_size_in_fused_qkv(settings: Settings) -> int:
    """Return the number of K rows (V has as many) in Megatron's linear_qkv, or 0 if unknown."""
    query_rows: int = settings.get("q_size", 0) * (2 if settings.get("attention_gate") else 1)
    fused_rows: int = settings.get("fused_qkv_size", 0)
    return (fused_rows - query_rows) // 2 if fused_rows > query_rows > 0 else 0


class AttentionInMegatron(MegatronMapping["Attention"]):
    def write_args(self, block: "Attention", model: ModelView) -> Args:
        window = block.sliding_window
        # Megatron's window is (tokens before, tokens after), without the current token.
        args: Args = {"window_size": (window - 1, 0) if window else None}
        layers = model.blocks_by_layer(type(block))
        has_window = [int(bool(layer and layer.sliding_window)) for layer in layers]
        if any(has_window) and not all(has_window):
            args["window_attn_skip_freq"] = has_window
        if block.attention_gate:
            args["attention_output_gate"] = True
        if block.attention_sinks:
            args["softmax_type"] = "learnable"
        if block.query_scalar:
            args["softmax_scale"] = block.query_scalar**-0.5
        return args | super().write_args(block, model)

    def read_args(self, args: Args) -> Settings:
        gate = {"attention_gate": "attention_output_gate"}
        settings = pick_optional_args(args, gate, Attention.neutral_settings())
        softmax = args.get("softmax_type")
        if softmax not in (None, "vanilla", "learnable"):
            refuse_args(args, "softmax_type")
        if softmax:
            settings["attention_sinks"] = softmax == "learnable"
        if args.get("softmax_scale"):
            scale = config_value(args, "softmax_scale", Positive, where=ARGS_IN_MESSAGES)
            # query_scalar is scale ** -2, the inverse of what write_args computes.
            settings["query_scalar"] = round(math.exp(-2 * math.log(max(scale, 1e-9))), 6)
        if window := read_sliding_window(args):
            settings |= {"sliding_window": window, "attention_pattern": ""}
            if args.get("window_attn_skip_freq") is not None:
                mask = read_layer_mask(args, "window_attn_skip_freq", odd_one_out=-1)
                settings["attention_pattern"] = "".join(WINDOW if on else FULL for on in mask)
        return settings | super().read_args(args)

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        """Return the settings measured so far, plus the rows of linear_qkv over all TP ranks."""
        shape = found.shapes[_FUSED_QKV]
        fused = {"fused_qkv_size": shape[0] * found.tp} if shape else {}
        return found.sizes | fused | measured

    def tp_dimensions(self, block: "Attention", transformer_engine: bool) -> dict[str, int]:
        # At a TP above the number of KV heads, the fused rows are cut evenly, even through a head.
        query_rows = 2 * block.q_size if block.attention_gate else block.q_size
        return {"fused QKV rows": query_rows + 2 * block.kv_size}

    def warnings(
        self, block: "Attention", model: ModelView, tp: int, norms: str | None
    ) -> Iterator[str]:
        if block.attention_gate and tp > block.num_kv_heads:
            yield (
                "megatron-core 0.16 cannot run a gated attention at a TP above its "
                f"{block.num_kv_heads} KV groups. Use a newer one, such as 0.21."
            )
        if block.post_norms:
            yield (
                "Build it with Megatron-Bridge's Gemma 3. Megatron-LM has no flags for its second "
                "norms, its scaled embedding, its activation or the RoPE base of its windows."
            )


class Attention(AttentionBase):
    TITLE = "attention"
    TENSORS = {
        **norm_tensors("attention_norm"),
        "q": TensorSpec("q_size", "hidden_size", rotary=True),
        "q_gate": TensorSpec("q_size", "hidden_size", when="attention_gate"),
        "k": TensorSpec("kv_size", "hidden_size", rotary=True),
        "v": TensorSpec("kv_size", "hidden_size"),
        "o": TensorSpec("hidden_size", "q_size"),
        "q_bias": TensorSpec("q_size", when="qkv_bias", rotary=True),
        "k_bias": TensorSpec("kv_size", when="qkv_bias", rotary=True),
        "v_bias": TensorSpec("kv_size", when="qkv_bias"),
        "o_bias": TensorSpec("hidden_size", when="out_bias"),
        "q_norm": TensorSpec("head_dim", when="qk_norm", rotary=True),
        "k_norm": TensorSpec("head_dim", when="qk_norm", rotary=True),
        "sinks": TensorSpec("num_heads", when="attention_sinks"),
        "attention_post_norm": TensorSpec("hidden_size", when="post_norms"),
    }
    hf = HfMapping(
        tensors={
            "input_layernorm.weight": "attention_norm",
            **with_biases({f"self_attn.{name}_proj.weight": name for name in "qkvo"}),
            "self_attn.q_norm.weight": "q_norm",
            "self_attn.k_norm.weight": "k_norm",
            "self_attn.sinks": "sinks",
        },
        config={
            "num_heads": "num_attention_heads",
            "num_kv_heads": "num_key_value_heads",
            "head_dim": "head_dim",
        },
    )
    megatron = AttentionInMegatron(
        tensors={
            _FUSED_QKV: _QKV_BY_GROUP,
            "self_attention.linear_proj.weight": Rule("o", COLUMNS),
            "self_attention.linear_qkv.bias": Rule(
                ("q_bias", "k_bias", "v_bias"), ROWS, interleave="num_kv_heads"
            ),
            "self_attention.linear_proj.bias": "o_bias",
            "self_attention.q_layernorm.weight": "q_norm",
            "self_attention.k_layernorm.weight": "k_norm",
            "self_attention.core_attention.softmax_offset": Rule("sinks", ROWS),
            "self_attention.linear_proj.post_layernorm.weight": "attention_post_norm",
        },
        input_norm=InputNorm("attention_norm", "input_layernorm", "self_attention.linear_qkv"),
        marker=_FUSED_QKV,
        other_settings=("sliding_window", "attention_pattern", "query_scalar"),
        llama_values={
            "attention_output_gate": None,
            "softmax_scale": None,
            "softmax_type": "vanilla",
            "window_attn_skip_freq": None,
            "window_size": None,
        },
        flags=("window_size", "window_attn_skip_freq", "softmax_type", "attention_output_gate"),
        hybrid_symbol="*",
    )
    # ms-swift leaves each head's gate beside its query. The key and the shape are Megatron's.
    megatron_by_stack = {
        SWIFT: replace(megatron, tensors={**megatron.tensors, _FUSED_QKV: _GATES_BESIDE_QUERIES})
    }

    sliding_window: Length | None = None
    learned_positions: bool = False  # so RoPE is not applied
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False  # a sigmoid gate on each head's result
    attention_sinks: bool = False  # one more score in each head's softmax, with no value
    query_scalar: PositiveOrZero = 0.0  # scores are divided by its square root, not by head_dim's
    post_norms: bool = False  # a second norm, on the block's result

    @property
    def has_rope(self) -> bool:
        return not self.learned_positions

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        """Build one layer's attention. A sliding-window layer may have a RoPE base of its own."""
        block = cls.from_settings(settings)
        if attention_type(settings, layer) != WINDOW:
            return replace(block, sliding_window=None)
        if theta := settings["window_rope_theta"]:
            unscaled = Rope(rope_theta=theta, rotary_fraction=block.rope.rotary_fraction)
            return replace(block, rope=unscaled)
        return block

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        settings = dict(settings)
        if settings.get("sliding_window") == 0:
            settings["sliding_window"] = None
        if settings.get("query_scalar", 0) == settings.get("head_dim"):
            settings["query_scalar"] = 0.0
        return settings

    def check(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_kv_heads} KV heads do not divide {self.num_heads} heads")
        rotated = int(self.head_dim * self.rope.rotary_fraction) if self.has_rope else 0
        if rotated % 2 or self.q_size > limits.AXIS:
            raise ValueError(f"{self.num_heads} rotary heads of size {rotated} cannot be")
