"""Gemma 4's attention: full layers have other heads, and the last layers may share earlier KV."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from ckptflow.blocks.attention import Attention, AttentionInMegatron
from ckptflow.blocks.patterns import WINDOW, attention_type
from ckptflow.model.block import TensorSpec
from ckptflow.model.config import as_config, pick_settings
from ckptflow.model.mappings import (
    SWIFT,
    Args,
    FoundBlock,
    HfMapping,
    InputNorm,
    ModelView,
    refuse_args,
)
from ckptflow.model.rope import Rope
from ckptflow.model.rule import COLUMNS, ROWS, Rule
from ckptflow.model.settings import CountOrZero, Settings, SizeOrZero

# What every Gemma 4 has.
FIXED_SETTINGS = {
    "value_norm": True,
    "qk_norm": True,
    "query_scalar": 1.0,
    "post_norms": True,
    "scaled_embeddings": True,
    "mlp_activation": "geglu",
}
# Megatron-Bridge has one config class for dense models, and another for those with experts.
_IN_BOTH = {"attention_k_eq_v": "attention_k_eq_v"}
_DENSE_ARGS = _IN_BOTH | {
    "global_head_dim": "global_kv_channels",
    "global_kv_heads": "num_global_query_groups",
    "kv_shared_layers": "num_kv_shared_layers",
    "rope_theta": "full_attention_rope_base",
    "window_rope_theta": "sliding_window_rope_base",
    "rotary_fraction": "full_attention_rope_partial_factor",
}
_MOE_ARGS = _IN_BOTH | {
    "global_head_dim": "global_head_dim",
    "global_kv_heads": "num_global_key_value_heads",
    "rotary_fraction": "global_rotary_percent",
}
SWITCH = {"scale_embeddings_by_hidden_size": True}
_FIXED_ARGS = SWITCH | {"softmax_scale": 1}
_QKV_KEY, _K_NORM_KEY = "self_attention.linear_qkv.weight", "self_attention.k_layernorm.weight"
_QKV = Rule(("q", "k", "v"), ROWS, interleave="num_kv_heads")
_IN_EVERY_STACK = {
    _QKV_KEY: _QKV,
    "self_attention.linear_proj.weight": Rule("o", COLUMNS),
    "self_attention.q_layernorm.weight": Rule("q_norm"),
    _K_NORM_KEY: Rule("k_norm"),
}
_IN_BRIDGE = _IN_EVERY_STACK | {_QKV_KEY: replace(_QKV, keeps_unused_rows=True)}
_FUSED_NORM = InputNorm("attention_norm", "input_layernorm", "self_attention.linear_qkv")


def is_gemma4(args: Args) -> bool:
    return _DENSE_ARGS["global_head_dim"] in args or _MOE_ARGS["global_head_dim"] in args


def shares_kv(settings: Settings, layer: int) -> bool:
    """Return whether a layer takes its keys and values from the last earlier one of its kind."""
    return bool(layer >= settings["num_layers"] - settings["kv_shared_layers"])


class _Gemma4AttentionInMegatron(AttentionInMegatron):
    def is_selected(self, args: Args) -> bool:
        return is_gemma4(args)

    def write_args(self, block: Attention, model: ModelView) -> Args:
        """Return the arguments, under the names of Bridge's dense model."""
        if not any(type(each) is type(block) for each in model.blocks_by_layer(Attention)):
            return {}
        own = as_config(model.settings, _DENSE_ARGS)
        return super().write_args(block, model) | own | {"rotary_percent": 1.0}

    def read_args(self, args: Args) -> Settings:
        if not self.is_selected(args):
            return {}
        if others := [
            key for key, usual in _FIXED_ARGS.items() if args.get(key) not in (None, usual)
        ]:
            refuse_args(args, *others)
        # Bridge's attention has these two, whatever the args say.
        settings: Settings = {"qk_norm": True, "query_scalar": 1.0}
        settings |= {"value_norm": True, "kv_shared_layers": 0} | pick_settings(args, _MOE_ARGS)
        return settings | pick_settings(args, _DENSE_ARGS)

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        """Drop the sizes of the first layer's heads, which may be those of either kind."""
        of_heads = ("head_dim", "q_size", "fused_qkv_size")
        return {name: measured[name] for name in measured if name not in of_heads} | FIXED_SETTINGS

    def tp_dimensions(self, block: Attention, transformer_engine: bool) -> dict[str, int]:
        return {"rows of the keys": block.kv_size}

    def warnings(
        self, block: Attention, model: ModelView, tp: int, norms: str | None
    ) -> Iterator[str]:
        if any(type(each) is type(block) for each in model.blocks_by_layer(Attention)):
            yield (
                "Megatron-LM has no flags for Gemma 4. Build it with Megatron-Bridge's, or use a "
                "stack's target, such as bridge."
            )


_IN_SWIFT = _Gemma4AttentionInMegatron(
    tensors=_IN_EVERY_STACK | {"post_attention_layernorm.weight": "attention_post_norm"},
    input_norm=_FUSED_NORM,
    marker="post_attention_layernorm.weight",
    renamed_settings={"rope_theta": "window_rope_theta"},
)


class Gemma4Attention(Attention):
    """In full layers, RoPE is proportional: ``rotary_fraction`` is a share of its frequencies."""

    TITLE = "Gemma 4 attention"
    TENSORS = {
        "attention_norm": TensorSpec("hidden_size"),
        "q": Attention.TENSORS["q"],
        "k": TensorSpec("kv_size", "hidden_size", when="has_keys", rotary=True),
        "v": TensorSpec("kv_size", "hidden_size", when="has_values", stand_in="k"),
        "o": Attention.TENSORS["o"],
        "q_norm": TensorSpec("head_dim", rotary=True),
        "k_norm": TensorSpec("head_dim", when="has_keys", rotary=True),
        "attention_post_norm": TensorSpec("hidden_size"),
    }
    hf = HfMapping(
        tensors={**Attention.hf.tensors, "post_attention_layernorm.weight": "attention_post_norm"},
        config=Attention.hf.config,
    )
    # Bridge builds the dense model from local layers, and from norms of its own.
    megatron = _Gemma4AttentionInMegatron(
        tensors=_IN_BRIDGE
        | {
            "input_layernorm.weight": Rule("attention_norm", no_extra_state=True),
            "self_attention.q_layernorm.weight": Rule("q_norm", no_extra_state=True),
            _K_NORM_KEY: Rule("k_norm", keeps_unused_rows=True, no_extra_state=True),
            "post_self_attn_layernorm.weight": Rule("attention_post_norm", no_extra_state=True),
        },
        marker="post_self_attn_layernorm.weight",
        switch=SWITCH,
        other_settings=(*_DENSE_ARGS, "value_norm"),
        other_args=(*_DENSE_ARGS.values(), *_MOE_ARGS.values()),
        supports_pp=False,
        stacks_by_window=True,
    )
    megatron_by_stack = {SWIFT: _IN_SWIFT}

    value_norm: bool = False  # an RMSNorm with no weight
    global_head_dim: SizeOrZero = 0  # of the full layers, as is the next
    global_kv_heads: CountOrZero = 0
    # A layer's block has these two only if they apply to it.
    attention_k_eq_v: bool = False  # in full layers, k_proj gives the values too
    kv_shared_layers: CountOrZero = 0  # the last layers, which have no keys or values of their own

    @property
    def has_keys(self) -> bool:
        return not self.kv_shared_layers

    @property
    def has_values(self) -> bool:
        return self.has_keys and not self.attention_k_eq_v

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        block = cls.from_settings(settings)
        block.require("global_head_dim", "global_kv_heads")
        kind = attention_type(settings, layer)
        if shares_kv(settings, layer):
            unshared = range(settings["num_layers"] - block.kv_shared_layers)
            if not any(attention_type(settings, earlier) == kind for earlier in unshared):
                raise ValueError(f"layer {layer} has no earlier one whose KV it could share")
        else:
            block = replace(block, kv_shared_layers=0)
        if kind == WINDOW:
            rope = Rope(rope_theta=settings["window_rope_theta"])
            return replace(block, rope=rope, attention_k_eq_v=False)
        heads = {"head_dim": block.global_head_dim, "num_kv_heads": block.global_kv_heads}
        return cls.from_settings(block.settings | heads | {"sliding_window": None})

    def check(self) -> None:
        if self.rope.rope_type != "default":
            raise ValueError(f"a Gemma 4 has no {self.rope.rope_type} RoPE scaling")
        # Proportional RoPE pairs all of a head's features, whatever share of them turns.
        Attention.check(replace(self, rope=Rope(rope_theta=self.rope.rope_theta)))


class Gemma4MoeAttention(Gemma4Attention):
    """Bridge builds a model with experts from Transformer Engine's layers."""

    megatron = replace(
        Gemma4Attention.megatron,
        tensors=_IN_BRIDGE
        | {"self_attention.linear_proj.post_layernorm.weight": "attention_post_norm"},
        input_norm=_FUSED_NORM,
        marker="post_ffn_layernorm.weight",
        has_own_layer_spec=True,
        supports_pp=True,
    )
