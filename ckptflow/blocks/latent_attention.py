"""Multi-head latent attention (MLA), as in DeepSeek."""

from collections.abc import Iterator
from typing import TypeVar

from ckptflow.blocks.attention import AttentionBase
from ckptflow.model.block import TensorSpec, norm_tensors
from ckptflow.model.config import as_config, pick_settings
from ckptflow.model.mappings import (
    Args,
    HfMapping,
    InputNorm,
    MegatronMapping,
    ModelView,
    pick_optional_args,
    refuse_args,
)
from ckptflow.model.rope import Rope
from ckptflow.model.rule import COLUMNS, ROWS, Rule, Table, with_prefix
from ckptflow.model.settings import Settings, SizeOrZero

L = TypeVar("L", bound="LatentAttention")


def warn_of_yarn_betas(rope: Rope) -> Iterator[str]:
    fast, slow = rope.yarn_beta_fast, rope.yarn_beta_slow
    if (fast, slow) != (32, 1):
        yield (
            f"Make sure that your script sets beta_fast={fast:g} and beta_slow={slow:g} in "
            "MLATransformerConfig. They have no flag."
        )


class LatentAttentionInMegatron(MegatronMapping[L]):
    def rules(self, transformer_engine: bool) -> Table:
        q_norm, kv_norm = "q_layernorm.weight", "kv_layernorm.weight"
        down_split: int | None = ROWS
        if transformer_engine:
            down_split = None  # each rank has the whole of both down projections
            q_norm = "linear_q_up_proj.layer_norm_weight"
            kv_norm = "linear_kv_up_proj.layer_norm_weight"
        return with_prefix(
            "self_attention.",
            {
                "linear_q_proj.weight": Rule("latent_q", ROWS),
                "linear_q_down_proj.weight": Rule("q_down", down_split),
                q_norm: "q_down_norm",
                "linear_q_up_proj.weight": Rule("q_up", ROWS),
                "linear_kv_down_proj.weight": Rule("kv_down", down_split),
                kv_norm: "kv_down_norm",
                "linear_kv_up_proj.weight": Rule("kv_up", ROWS),
                "linear_proj.weight": Rule("latent_o", COLUMNS),
            },
        )

    def write_args(self, block: L, model: ModelView) -> Args:
        return as_config(block.settings, self.args) | {
            "multi_latent_attention": True,
            "qk_layernorm": True,
            "q_lora_rank": block.q_rank or None,
            "kv_channels": block.value_head_dim,  # only the local attention reads it
        }

    def read_args(self, args: Args) -> Settings:
        if not args.get("multi_latent_attention"):
            return {}
        if args.get("qk_layernorm") is False:
            refuse_args(args, "multi_latent_attention", "qk_layernorm")
        settings = pick_settings(args, {"num_kv_heads": "num_attention_heads", **self.args})
        settings |= pick_optional_args(args, {"q_rank": "q_lora_rank"}, {"q_rank": 0})
        return settings | {"qk_norm": False}  # here qk_layernorm means the two latent norms

    def tp_dimensions(self, block: L, transformer_engine: bool) -> dict[str, int]:
        if transformer_engine:
            return {}
        return {"latent query rows": block.q_rank, "latent key and value rows": block.kv_down_size}

    def unsupported_values(self, block: L) -> Iterator[str]:
        rope = block.rope
        if rope.rope_type in ("linear", "llama3") or not rope.yarn_truncate:
            yield f"this {rope.rope_type} RoPE scaling with latent attention"

    def warnings(self, block: L, model: ModelView, tp: int, norms: str | None) -> Iterator[str]:
        yield from warn_of_yarn_betas(block.rope)
        if not block.q_rank and norms == "te":
            yield (
                "megatron-core 0.21 adds a norm to linear_q_proj that this model does not have. "
                "Use 0.16, or Megatron-Bridge, which removes it."
            )


class LatentAttention(AttentionBase):
    """Keys and values, and maybe queries, pass through a low-rank projection and a norm.

    Each head's query and key have ``head_dim`` features (``qk_nope_head_dim``), and
    ``rope_head_dim`` more that RoPE rotates in adjacent pairs.
    """

    TITLE = "latent attention"
    TENSORS = {
        **norm_tensors("attention_norm"),
        "latent_q": TensorSpec("latent_q_size", "hidden_size", when="has_full_rank_queries"),
        "q_down": TensorSpec("q_rank", "hidden_size", when="q_rank"),
        "q_down_norm": TensorSpec("q_rank", when="q_rank"),
        "q_up": TensorSpec("latent_q_size", "q_rank", when="q_rank"),
        "kv_down": TensorSpec("kv_down_size", "hidden_size"),
        "kv_down_norm": TensorSpec("kv_rank"),
        "kv_up": TensorSpec("kv_up_size", "kv_rank"),
        "latent_o": TensorSpec("hidden_size", "value_size"),
    }
    hf = HfMapping(
        tensors={
            "input_layernorm.weight": "attention_norm",
            "self_attn.q_proj.weight": "latent_q",
            "self_attn.q_a_proj.weight": "q_down",
            "self_attn.q_a_layernorm.weight": "q_down_norm",
            "self_attn.q_b_proj.weight": "q_up",
            "self_attn.kv_a_proj_with_mqa.weight": "kv_down",
            "self_attn.kv_a_layernorm.weight": "kv_down_norm",
            "self_attn.kv_b_proj.weight": "kv_up",
            "self_attn.o_proj.weight": "latent_o",
        },
        config={
            "num_heads": "num_attention_heads",
            "num_kv_heads": "num_key_value_heads",
            "head_dim": "qk_nope_head_dim",
            "rope_head_dim": "qk_rope_head_dim",
            "value_head_dim": "v_head_dim",
            "kv_rank": "kv_lora_rank",
        },
        redundant_keys={"num_key_value_heads": "num_attention_heads"},
    )
    megatron = LatentAttentionInMegatron(
        input_norm=InputNorm("attention_norm", "input_layernorm"),
        marker="self_attention.linear_kv_up_proj.weight",
        args={
            "kv_rank": "kv_lora_rank",
            "head_dim": "qk_head_dim",
            "rope_head_dim": "qk_pos_emb_head_dim",
            "value_head_dim": "v_head_dim",
        },
        switch={"multi_latent_attention": True},
        other_args=("q_lora_rank",),
        flags=(
            "multi_latent_attention", "q_lora_rank", "kv_lora_rank", "qk_head_dim",
            "qk_pos_emb_head_dim", "v_head_dim",
        ),
        hybrid_symbol="+",
        has_own_layer_spec=True,
    )  # fmt: skip

    q_rank: SizeOrZero = 0  # 0: the queries have no low-rank projection
    kv_rank: SizeOrZero = 0
    rope_head_dim: SizeOrZero = 0
    value_head_dim: SizeOrZero = 0

    @property
    def has_full_rank_queries(self) -> bool:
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
