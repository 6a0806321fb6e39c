"""transformers' classes."""

import numpy as np

from ckptflow.checks.consumers.base import (
    Activation,
    Consumer,
    DeltaInputs,
    Owner,
    Rank,
    in_groups,
    joined,
)
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.recipes import Tensor, select, transpose


class Transformers(Consumer):
    latent_eps = 1e-6
    embedding, final_norm = "model.embed_tokens.weight", "model.norm."
    head, score = "lm_head.", "score."
    layer, attention = "model.layers.{}.", "self_attn.{}_proj."
    names = {  # noqa: RUF012
        "attention": ("input_layernorm.",),
        "mlp": ("post_attention_layernorm.",),
        "q": ("self_attn.q_norm.",),
        "k": ("self_attn.k_norm.",),
        "sinks": ("self_attn.sinks",),
        "latent_q": ("self_attn.q_proj.",),
        "q_down": ("self_attn.q_a_proj.",),
        "q_down_norm": ("self_attn.q_a_layernorm.",),
        "q_up": ("self_attn.q_b_proj.",),
        "kv_down": ("self_attn.kv_a_proj_with_mqa.",),
        "kv_down_norm": ("self_attn.kv_a_layernorm.",),
        "kv_up": ("self_attn.kv_b_proj.",),
        "log_rate": ("linear_attn.A_log",),
        "a_bias": ("linear_attn.dt_bias",),
        "delta_norm": ("linear_attn.norm.weight",),
        "delta_out": ("linear_attn.out_proj.",),
        "router": ("mlp.gate.", "block_sparse_moe.gate.", "mlp.router."),
        "balance": ("mlp.gate.e_score_correction_bias",),
        "shared_gate": ("mlp.shared_expert_gate.weight",),
        "mtp_embed": ("enorm.", "pre_fc_norm_embedding."),
        "mtp_hidden": ("hnorm.", "pre_fc_norm_hidden."),
        "mtp_proj": ("eh_proj.", "fc."),
        "mtp_final": ("shared_head.norm.", "norm."),
    }

    def mlp_names(self, owner: Owner) -> list[str]:
        if self.arch.model_type == "mixtral":
            return [f"block_sparse_moe.experts.{owner}.{name}." for name in ("w1", "w3", "w2")]
        shared = "mlp.shared_expert" if self.arch.shared_gate else "mlp.shared_experts"
        module = {"dense": "mlp", "shared": shared}.get(str(owner), f"mlp.experts.{owner}")
        return [f"{module}.{name}_proj." for name in ("gate", "up", "down")]


class Gemma3(Transformers):
    names = Transformers.names | {
        "attention_post": ("post_attention_layernorm.",),
        "mlp": ("pre_feedforward_layernorm.",),
        "mlp_post": ("post_feedforward_layernorm.",),
    }


class Phi3(Transformers):
    def qkv(self, x: Array, layer: int) -> list[Array]:
        fused = self.gathered(x, layer, self.prefix(layer) + "self_attn.qkv_proj.")
        return in_groups(fused, 1, [self.arch.q_size, self.arch.kv_size, self.arch.kv_size])

    def mlp(self, x: Array, layer: int, owner: Owner, activation: Activation) -> Array:
        both = self.gathered(x, layer, self.prefix(layer) + "mlp.gate_up_proj.")
        inner = activation(*np.split(both, 2, axis=-1))
        return self.gathered(inner, layer, self.prefix(layer) + "mlp.down_proj.")


class Qwen35(Transformers):
    def prefix(self, layer: int, role: str = "") -> str:
        if layer < self.arch.num_layers:
            return super().prefix(layer)
        return "mtp." if role.startswith("mtp_") else "mtp.layers.0."

    def qkv(self, x: Array, layer: int) -> list[Array]:
        both, k, v = super().qkv(x, layer)
        q, gate = in_groups(both, self.arch.num_heads, [self.arch.head_dim] * 2)
        return [q, k, v, gate]

    def projections(self, x: Array, rank: Rank, prefix: str) -> list[Array]:
        return [self.linear(x, rank, f"{prefix}in_proj_{n}.") for n in ("qkv", "z", "b", "a")]

    def delta_inputs(self, x: Array, layer: int, rank: Rank) -> DeltaInputs:
        prefix = self.prefix(layer) + "linear_attn."
        qkv, z, b, a = self.projections(x, rank, prefix)
        filters = self.whole(self.get(rank, prefix + "conv1d.weight"))
        return DeltaInputs(qkv, z, b, a, filters, *self.delta_rates(layer, rank))


class Qwen3Next(Qwen35):
    def projections(self, x: Array, rank: Rank, prefix: str) -> list[Array]:
        arch, groups = self.arch, self.arch.delta_key_heads
        each = arch.delta_value_heads // groups
        widths = [arch.delta_key_dim] * 2 + [each * arch.delta_value_dim] * 2
        *qkv, z = in_groups(self.linear(x, rank, prefix + "in_proj_qkvz."), groups, widths)
        b, a = in_groups(self.linear(x, rank, prefix + "in_proj_ba."), groups, [each, each])
        return [joined(qkv), z, b, a]


class GptOss(Transformers):
    def mlp(self, x: Array, layer: int, owner: Owner, activation: Activation) -> Array:
        def through(x: Array, name: str) -> Array:
            key, rank = f"{self.prefix(layer)}mlp.experts.{name}_proj", self.ranks(layer)[0]
            weight, bias = (select(self.get(rank, k), int(owner)) for k in (key, key + "_bias"))
            result: Array = x @ self.whole(weight) + self.whole(bias)
            return result

        both = through(x, "gate_up")
        return through(activation(both[..., 0::2], both[..., 1::2]), "down")


class Gpt2(Transformers):
    embedding, positions = "transformer.wte.weight", "transformer.wpe.weight"
    final_norm, layer, attention = "transformer.ln_f.", "transformer.h.{}.", "attn.c_proj."
    names = {"attention": ("ln_1.",), "mlp": ("ln_2.",)}  # noqa: RUF012

    def weight(self, rank: Rank, name: str) -> Tensor:
        weight = super().weight(rank, name)
        return transpose(weight) if ".c_" in name else weight

    def qkv(self, x: Array, layer: int) -> list[Array]:
        return np.split(self.gathered(x, layer, self.prefix(layer) + "attn.c_attn."), 3, axis=-1)

    def mlp_names(self, owner: Owner) -> list[str]:
        return ["mlp.c_fc.", "mlp.c_proj."]


class NeoX(Transformers):
    embedding, final_norm = "gpt_neox.embed_in.weight", "gpt_neox.final_layer_norm."
    head, layer, attention = "embed_out.", "gpt_neox.layers.{}.", "attention.dense."

    def qkv(self, x: Array, layer: int) -> list[Array]:
        fused = self.gathered(x, layer, self.prefix(layer) + "attention.query_key_value.")
        return in_groups(fused, self.arch.num_heads, [self.arch.head_dim] * 3)

    def mlp_names(self, owner: Owner) -> list[str]:
        return ["mlp.dense_h_to_4h.", "mlp.dense_4h_to_h."]


BY_MODEL_TYPE: dict[str, type[Transformers]] = {
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "gpt_neox": NeoX,
    "gpt_oss": GptOss,
    "phi3": Phi3,
    "qwen3_5_moe_text": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_next": Qwen3Next,
}
