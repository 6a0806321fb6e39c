"""DeepSeek Sparse Attention (DSA): latent attention to the tokens that an indexer chooses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Self

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.latent_attention import LatentAttention, LatentAttentionInMegatron
from ckptflow.blocks.patterns import repeat_pattern
from ckptflow.model.block import TensorSpec
from ckptflow.model.config import pick_settings
from ckptflow.model.mappings import (
    Args,
    FoundBlock,
    HfMapping,
    ModelView,
    refuse_args,
    write_layer_mask,
)
from ckptflow.model.rule import Table, with_biases, with_prefix
from ckptflow.model.settings import CountOrZero, Settings, SizeOrZero

OWN_INDEXER, SHARED_INDEXER = "F", "S"  # transformers' letters, for "full" and "shared"
KEY_NORM_EPS = 1e-6  # of the indexer's LayerNorm, whatever the model's other norms have
_INDEXER = "self_attention.core_attention.indexer."
_VARIANT, _INTERLEAVED = "experimental_attention_variant", "dsa_indexer_rope_interleaved"
_KEY_NORM_EPS = "dsa_indexer_k_norm_epsilon"
_FREQUENCY, _OFFSET = "dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"
_ARGS = {
    "index_n_heads": "dsa_indexer_n_heads",
    "index_head_dim": "dsa_indexer_head_dim",
    "index_topk": "dsa_indexer_topk",
    "index_rope_interleaved": _INTERLEAVED,
}
# With any other value of these, Megatron chooses other tokens than transformers.
_FIXED_ARGS = {
    "dsa_indexer_mode": "standard",
    "dsa_indexer_scoring_relu": True,
    "dsa_indexer_kpool": 1,
    "dsa_fwd_use_dense_attn": False,
}
# The Hadamard rotation turns queries and keys alike, and needs a package and bfloat16.
_ROTATION = "dsa_indexer_rotate_activation"
# transformers has the heads' weights in float32. Megatron's bfloat16 changes close choices.
_WEIGHTS_DTYPE = "dsa_indexer_weights_proj_output_dtype"
_QUANTIZED_WEIGHTS = "dsa_indexer_weights_proj_use_quantization"


def list_indexer_letters(layers: int, frequency: int, offset: int) -> str:
    """Return the pattern in which ``offset`` layers have an indexer, and then every so many."""
    is_shared = (max(number - offset, 0) % frequency for number in range(1, layers + 1))
    return "".join(SHARED_INDEXER if shared else OWN_INDEXER for shared in is_shared)


def find_schedule(pattern: str) -> tuple[int, int] | None:
    """Return the frequency and the offset that give the pattern, or None if it is uneven."""
    from_first_shared = pattern.lstrip(OWN_INDEXER)
    shared_in_a_row = len(from_first_shared) - len(from_first_shared.lstrip(SHARED_INDEXER))
    schedule = shared_in_a_row + 1, len(pattern) - len(from_first_shared)
    return schedule if list_indexer_letters(len(pattern), *schedule) == pattern else None


class _SparseAttentionInMegatron(LatentAttentionInMegatron["SparseAttention"]):
    def rules(self, transformer_engine: bool) -> Table:
        """Return the rules. Only Transformer Engine builds it, and yet no norm is fused."""
        rules = super().rules(transformer_engine=False)
        for name in ("q", "kv"):
            key = f"self_attention.linear_{name}_down_proj.weight"
            rules[key] = replace(rules[key], split=None)
        indexer = {
            "linear_wq_b.weight": "index_q",
            "linear_wk.weight": "index_k",
            "linear_weights_proj.weight": "index_weights",
        }
        return rules | with_prefix(
            _INDEXER, indexer | with_biases({"k_norm.weight": "index_k_norm"})
        )

    def write_args(self, block: "SparseAttention", model: ModelView) -> Args:
        args = super().write_args(block, model)
        args |= {_VARIANT: "dsa", _KEY_NORM_EPS: KEY_NORM_EPS, _ROTATION: False}
        args |= {_WEIGHTS_DTYPE: "fp32", _QUANTIZED_WEIGHTS: False}
        if block.index_topk_pattern and (schedule := find_schedule(block.index_topk_pattern)):
            args[_FREQUENCY], args[_OFFSET] = schedule
            # Only with such a list does torch_dist keep layers that differ apart.
            args["moe_layer_freq"] = write_layer_mask(model, Experts.from_settings(model.settings))
        return args

    def read_args(self, args: Args) -> Settings:
        """Return the indexer's settings. Which layers have one is measured from the tensors."""
        if not self.is_selected(args):
            return {}
        if _INTERLEAVED not in args:  # megatron-core then rotates the last columns of each head
            raise UnsupportedError(f"an indexer from before Megatron had {_INTERLEAVED}")
        if others := [key for key, value in _FIXED_ARGS.items() if args.get(key, value) != value]:
            refuse_args(args, *others)
        if (args.get(_KEY_NORM_EPS) or args.get("layernorm_epsilon")) != KEY_NORM_EPS:
            refuse_args(args, _KEY_NORM_EPS, "layernorm_epsilon")
        return pick_settings(args, _ARGS)

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        letters = (OWN_INDEXER if present else SHARED_INDEXER for present in found.in_layers)
        return measured | found.sizes | {"index_topk_pattern": "".join(letters)}

    def tp_dimensions(self, block: "SparseAttention", transformer_engine: bool) -> dict[str, int]:
        return {}

    def has_same_spec(self, block: "SparseAttention", other: "SparseAttention") -> bool:
        return True  # a layer's number decides whether it has an indexer

    def needs_earlier_layer(self, block: "SparseAttention") -> str:
        return "" if block.has_indexer else "shares an earlier layer's indexer"

    def unsupported_values(self, block: "SparseAttention") -> Iterator[str]:
        yield from super().unsupported_values(block)
        if not find_schedule(block.index_topk_pattern):
            yield "indexers that are shared at uneven intervals (indexer_types)"


class SparseAttention(LatentAttention):
    """Each token attends to the ``index_topk`` tokens that a small attention scores highest."""

    TITLE = "sparse attention"
    TENSORS = {
        **LatentAttention.TENSORS,
        "index_q": TensorSpec("index_q_size", "q_rank", when="has_indexer"),
        "index_k": TensorSpec("index_head_dim", "hidden_size", when="has_indexer"),
        "index_k_norm": TensorSpec("index_head_dim", when="has_indexer", never_centred=True),
        "index_k_norm_bias": TensorSpec("index_head_dim", when="has_indexer"),
        "index_weights": TensorSpec(
            "index_n_heads", "hidden_size", when="has_indexer", never_quantized=True
        ),
    }
    hf = HfMapping(
        tensors={
            **LatentAttention.hf.tensors,
            "self_attn.indexer.wq_b.weight": "index_q",
            "self_attn.indexer.wk.weight": "index_k",
            **with_biases({"self_attn.indexer.k_norm.weight": "index_k_norm"}),
            "self_attn.indexer.weights_proj.weight": "index_weights",
        },
        config={
            **LatentAttention.hf.config,
            **{name: name for name in ("index_n_heads", "index_head_dim", "index_topk")},
        },
        redundant_keys=LatentAttention.hf.redundant_keys,
    )
    megatron = _SparseAttentionInMegatron(
        input_norm=LatentAttention.megatron.input_norm,
        marker=f"{_INDEXER}linear_wk.weight",
        args={**LatentAttention.megatron.args, **_ARGS},
        switch={_VARIANT: "dsa", "multi_latent_attention": True},
        other_settings=("index_topk_pattern",),
        flags=(_VARIANT, *_ARGS.values(), _KEY_NORM_EPS, _FREQUENCY, _OFFSET, _WEIGHTS_DTYPE),
        negated_flags=(_ROTATION, _QUANTIZED_WEIGHTS),
        hybrid_symbol="D",
        has_own_layer_spec=True,
        te_modules=("k_norm",),
    )

    index_n_heads: CountOrZero = 0
    index_head_dim: SizeOrZero = 0
    index_topk: SizeOrZero = 0
    index_rope_interleaved: bool = False  # the indexer rotates adjacent pairs, and not halves
    # A letter for each layer, or none if all have an indexer. A layer's block has "S" or none.
    index_topk_pattern: Annotated[str, Meta(pattern=r"^[FS]*\Z", max_length=limits.REPEATS)] = ""

    @property
    def has_indexer(self) -> bool:
        return self.index_topk_pattern != SHARED_INDEXER

    @property
    def index_q_size(self) -> int:
        return self.index_n_heads * self.index_head_dim

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        """Build one layer's block. MTP layers, which are past the pattern, have an indexer."""
        is_shared = settings["index_topk_pattern"][layer : layer + 1] == SHARED_INDEXER
        if is_shared and layer == 0:
            raise ValueError("the first layer has no earlier one whose indexer it could share")
        return cls.from_settings(settings | {"index_topk_pattern": SHARED_INDEXER * is_shared})

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        pattern, layers = settings.get("index_topk_pattern"), settings.get("num_layers")
        if pattern and layers:
            pattern = repeat_pattern(pattern, layers)
        if pattern is None:
            return settings
        return settings | {"index_topk_pattern": pattern if SHARED_INDEXER in pattern else ""}

    def check(self) -> None:
        super().check()
        self.require("q_rank", "index_n_heads", "index_head_dim", "index_topk")
        if self.index_head_dim < self.rope_head_dim:
            raise ValueError("the indexer's heads are smaller than the part that RoPE rotates")
