"""DeepSeek-V4's attention: one KV head, seen in a window and, further back, compressed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Self

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.blocks.attention import AttentionBase
from ckptflow.blocks.latent_attention import warn_of_yarn_betas
from ckptflow.blocks.patterns import repeat_pattern
from ckptflow.model.block import TensorSpec
from ckptflow.model.config import pick_settings
from ckptflow.model.mappings import (
    Args,
    FoundBlock,
    HfMapping,
    InputNorm,
    MegatronMapping,
    ModelView,
    refuse_args,
)
from ckptflow.model.rule import with_prefix
from ckptflow.model.settings import CountOrZero, Length, Settings, SizeOrZero

# Megatron's letters: a window alone, compressed sparse attention (CSA), heavily compressed (HCA).
WINDOW_ONLY, SPARSE, HEAVY = "W", "C", "H"
RATIOS = {WINDOW_ONLY: 0, SPARSE: 4, HEAVY: 128}  # the tokens that become one key
VARIANT = {"experimental_attention_variant": "dsv4_hybrid"}
# Its YaRN scales no amplitude, as with these in DeepSeek-V3.
UNIT_GAIN = {"yarn_mscale": 1.0, "yarn_mscale_all_dim": 1.0}
_CORE = "self_attention.core_attention."
_ARGS = {
    "head_dim": "v_head_dim",
    "rope_head_dim": "qk_pos_emb_head_dim",
    "q_rank": "q_lora_rank",
    "o_groups": "output_projection_groups",
    "o_rank": "output_projection_lora_rank",
    "sliding_window": "csa_window_size",
    "rope_theta": "csa_compress_rotary_base",
    "index_n_heads": "dsa_indexer_n_heads",
    "index_head_dim": "dsa_indexer_head_dim",
    "index_topk": "dsa_indexer_topk",
}
_YARN_ARGS = {
    "rope_factor": "rotary_scaling_factor",
    "rope_original_context": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_YARN_DEFAULTS = {"rope_original_context": 4096, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0}
_FIXED_ARGS = {"csa_dense_mode": False, "qk_layernorm": True, "rotary_percent": 1}
_MASKS = "create_attention_mask_in_dataloader"
_LATENT_EPSILON = "attention_latent_norm_epsilon"


def _compressor_tensors(name: str, width: str, size: str, when: str) -> dict[str, TensorSpec]:
    return {
        f"{name}_kv": TensorSpec(width, "hidden_size", when=when, never_quantized=True),
        f"{name}_gate": TensorSpec(width, "hidden_size", when=when, never_quantized=True),
        f"{name}_positions": TensorSpec("ratio", width, when=when, keeps_float32=True),
        f"{name}_norm": TensorSpec(size, when=when),
    }


def _compressed_keys(linear: str) -> dict[str, str]:
    """Return the keys of the compressors and the indexer. ``linear`` begins each linear layer's."""
    keys = {
        "attn_sink": "sinks",
        f"indexer.{linear}wq_b.weight": "index_q",
        f"indexer.{linear}weights_proj.weight": "index_weights",
    }
    for module, name in (("compressor", "compress"), ("indexer.compressor", "index_compress")):
        keys |= {
            f"{module}.{linear}wkv.weight": f"{name}_kv",
            f"{module}.{linear}wgate.weight": f"{name}_gate",
            f"{module}.ape": f"{name}_positions",
            f"{module}.norm.weight": f"{name}_norm",
        }
    return keys


def _measure_letter(keys: set[str]) -> str:
    if f"{_CORE}indexer.compressor.ape" in keys:
        return SPARSE
    return HEAVY if f"{_CORE}compressor.ape" in keys else WINDOW_ONLY


class _CompressedAttentionInMegatron(MegatronMapping["CompressedAttention"]):
    def write_args(self, block: "CompressedAttention", model: ModelView) -> Args:
        return super().write_args(block, model) | {
            "multi_latent_attention": True,
            "qk_layernorm": True,
            "group_query_attention": False,  # the variant implies its one KV head
            "num_query_groups": block.num_heads,
            _MASKS: False,  # it takes none
            "rotary_base": model.settings["window_rope_theta"],
        }

    def read_args(self, args: Args) -> Settings:
        """Return the settings. The kind of each layer is measured from the tensors."""
        if not self.is_selected(args):
            return {}
        if others := [key for key, value in _FIXED_ARGS.items() if args.get(key, value) != value]:
            refuse_args(args, *others)
        if args.get(_LATENT_EPSILON) not in (None, args.get("layernorm_epsilon")):
            refuse_args(args, _LATENT_EPSILON, "layernorm_epsilon")
        settings = pick_settings(args, _ARGS | {"window_rope_theta": "rotary_base"})
        if yarn := pick_settings(args, _YARN_ARGS):  # whatever rope_type says
            settings |= {"rope_type": "yarn"} | UNIT_GAIN | _YARN_DEFAULTS | yarn
        return settings | {"num_kv_heads": 1, "qk_norm": False}

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        return measured | {"compress_pattern": "".join(map(_measure_letter, found.layer_keys))}

    def hybrid_symbol_of(self, block: "CompressedAttention") -> str:
        return block.compress_pattern

    def tp_dimensions(
        self, block: "CompressedAttention", transformer_engine: bool
    ) -> dict[str, int]:
        return {"KV head, which Megatron does not copy in this model": 1}

    def warnings(
        self, block: "CompressedAttention", model: ModelView, tp: int, norms: str | None
    ) -> Iterator[str]:
        return warn_of_yarn_betas(block.rope)


class CompressedAttention(AttentionBase):
    """``rope`` is that of the layers that compress. The others have ``window_rope_theta``."""

    TITLE = "compressed attention"
    TENSORS = {
        "attention_norm": TensorSpec("hidden_size"),
        "q_down": TensorSpec("q_rank", "hidden_size"),
        "q_down_norm": TensorSpec("q_rank"),
        "q_up": TensorSpec("q_size", "q_rank"),
        "kv": TensorSpec("head_dim", "hidden_size"),  # the key, which is the value too
        "kv_norm": TensorSpec("head_dim"),
        "o_down": TensorSpec("o_down_size", "group_size"),
        "o_up": TensorSpec("hidden_size", "o_down_size"),
        "sinks": TensorSpec("num_heads", keeps_float32=True),
        **_compressor_tensors("compress", "compressor_size", "head_dim", when="ratio"),
        "index_q": TensorSpec("index_q_size", "q_rank", when="has_indexer"),
        "index_weights": TensorSpec(
            "index_n_heads", "hidden_size", when="has_indexer", never_quantized=True
        ),
        **_compressor_tensors(
            "index_compress", "index_compressor_size", "index_head_dim", when="has_indexer"
        ),
    }
    hf = HfMapping(
        tensors={
            "attn_norm.weight": "attention_norm",
            "attn.wq_a.weight": "q_down",
            "attn.q_norm.weight": "q_down_norm",
            "attn.wq_b.weight": "q_up",
            "attn.wkv.weight": "kv",
            "attn.kv_norm.weight": "kv_norm",
            "attn.wo_a.weight": "o_down",
            "attn.wo_b.weight": "o_up",
            **with_prefix("attn.", _compressed_keys(linear="")),
        },
        config={
            "num_heads": "num_attention_heads",
            "q_rank": "q_lora_rank",
            "o_rank": "o_lora_rank",
            **{name: name for name in ("head_dim", "o_groups", "sliding_window")},
            **{name: name for name in ("index_n_heads", "index_head_dim", "index_topk")},
        },
    )
    megatron = _CompressedAttentionInMegatron(
        tensors={
            "self_attention.linear_q_down_proj.weight": "q_down",
            "self_attention.q_layernorm.weight": "q_down_norm",
            "self_attention.linear_q_up_proj.weight": "q_up",
            "self_attention.linear_kv_proj.weight": "kv",
            "self_attention.kv_layernorm.weight": "kv_norm",
            "self_attention.linear_o_group_proj": "o_down",
            "self_attention.linear_proj.weight": "o_up",
            **with_prefix(_CORE, _compressed_keys(linear="linear_")),
        },
        input_norm=InputNorm("attention_norm", "input_layernorm"),
        marker="self_attention.linear_o_group_proj",
        args=_ARGS,
        switch=VARIANT,
        other_settings=("compress_pattern",),
        other_args=(*_FIXED_ARGS, _LATENT_EPSILON, "csa_compress_ratios"),
        claimed_args=("multi_latent_attention", "position_embedding_type", "rotary_base"),
        flags=(*VARIANT, *_ARGS.values()),
        negated_flags=(_MASKS,),
        hybrid_symbol="".join(RATIOS),
        needs_hybrid_pairs=True,
        has_own_layer_spec=True,
        te_modules=("compressor.norm",),
    )

    sliding_window: Length | None = None
    rope_head_dim: SizeOrZero = 0  # the last features of each head
    q_rank: SizeOrZero = 0
    o_groups: CountOrZero = 0  # each group of heads is projected to o_rank features
    o_rank: SizeOrZero = 0
    index_n_heads: CountOrZero = 0
    index_head_dim: SizeOrZero = 0
    index_topk: SizeOrZero = 0
    # A letter for each layer. A layer's block has its own.
    compress_pattern: Annotated[str, Meta(pattern=r"^[WCH]*\Z", max_length=limits.REPEATS)] = ""

    @property
    def ratio(self) -> int:
        return RATIOS[self.compress_pattern]

    @property
    def has_indexer(self) -> bool:
        return self.compress_pattern == SPARSE

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def group_size(self) -> int:
        return self.q_size // self.o_groups

    @property
    def o_down_size(self) -> int:
        return self.o_groups * self.o_rank

    @property
    def compressor_size(self) -> int:
        """In CSA each token is in two overlapping groups, with other features for each."""
        return 2 * self.head_dim if self.has_indexer else self.head_dim

    @property
    def index_compressor_size(self) -> int:
        return 2 * self.index_head_dim

    @property
    def index_q_size(self) -> int:
        return self.index_n_heads * self.index_head_dim

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        """Build one layer's block. MTP layers, which are past the pattern, do not compress."""
        block = cls.from_settings(settings)
        block.require("compress_pattern")
        letter = block.compress_pattern[layer : layer + 1] or WINDOW_ONLY
        return replace(block, compress_pattern=letter)

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        pattern, layers = settings.get("compress_pattern"), settings.get("num_layers")
        if not pattern or not layers:
            return settings
        return settings | {"compress_pattern": repeat_pattern(pattern, layers)}

    def check(self) -> None:
        self.require("sliding_window", "rope_head_dim", "q_rank", "o_groups", "o_rank")
        self.require("index_n_heads", "index_head_dim", "index_topk")
        if self.num_kv_heads != 1 or self.q_size % self.o_groups or self.q_size > limits.AXIS:
            raise ValueError("it needs one KV head, and o_groups that divide its heads' features")
        is_plain_yarn = self.rope.yarn_truncate and self.settings.items() >= UNIT_GAIN.items()
        if self.rope.rope_type != "default" and not (
            self.rope.rope_type == "yarn" and is_plain_yarn
        ):
            raise ValueError("its only RoPE scaling is YaRN, with both of its mscales at 1")
        if self.rope_head_dim % 2:
            raise ValueError(f"RoPE cannot rotate {self.rope_head_dim} features of each head")
