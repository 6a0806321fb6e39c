"""megatron-core's GPTModel."""

import re

import numpy as np

from ckptflow.base.runner import Tick
from ckptflow.checks.consumers.base import (
    Activation,
    Consumer,
    DeltaInputs,
    Owner,
    Rank,
    in_groups,
    joined,
)
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

Stage = dict[tuple[int, int], Rank]  # by tensor rank and expert rank
_OWN = "self_attention."


class MegatronCore(Consumer):
    centres_delta_norm = True
    embedding = "embedding.word_embeddings.weight"
    positions = "embedding.position_embeddings.weight"
    final_norm, head, score = "decoder.final_layernorm.", "output_layer.", "output_layer."
    attention = _OWN + "linear_proj."
    names = {  # noqa: RUF012
        "attention": (
            "input_layernorm.",
            _OWN + "linear_qkv.layer_norm_",
            _OWN + "in_proj.layer_norm_",
        ),
        "attention_post": (_OWN + "linear_proj.post_layernorm.",),
        "mlp": ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
        "mlp_post": ("mlp.linear_fc2.post_layernorm.",),
        "q": (_OWN + "q_layernorm.",),
        "k": (_OWN + "k_layernorm.",),
        "sinks": (_OWN + "core_attention.softmax_offset",),
        "latent_q": (_OWN + "linear_q_proj.",),
        "q_down": (_OWN + "linear_q_down_proj.",),
        "q_down_norm": (_OWN + "q_layernorm.", _OWN + "linear_q_up_proj.layer_norm_"),
        "q_up": (_OWN + "linear_q_up_proj.",),
        "kv_down": (_OWN + "linear_kv_down_proj.",),
        "kv_down_norm": (_OWN + "kv_layernorm.", _OWN + "linear_kv_up_proj.layer_norm_"),
        "kv_up": (_OWN + "linear_kv_up_proj.",),
        "log_rate": (_OWN + "A_log",),
        "a_bias": (_OWN + "dt_bias",),
        "delta_norm": (_OWN + "out_norm.weight",),
        "delta_out": (_OWN + "out_proj.",),
        "router": ("mlp.router.",),
        "balance": ("mlp.router.expert_bias",),
        "shared_gate": ("mlp.shared_experts.gate_weight",),
        "mtp_embed": ("enorm.",),
        "mtp_hidden": ("hnorm.",),
        "mtp_proj": ("eh_proj.",),
        "mtp_final": ("final_layernorm.",),
    }

    def __init__(self, checkpoint: Checkpoint, dtype: str, reader: Reader, tick: Tick) -> None:
        super().__init__(checkpoint, dtype, reader, tick)
        self._options = checkpoint.description.options
        stages: dict[tuple[int, int], Stage] = {}  # by chunk and pipeline rank: in running order
        for file, tensors in self.stored.items():
            tp, *rest = map(int, re.findall(r"\d+", file) or "0")
            ep = rest.pop() if self._options.ep > 1 else 0
            for key, tensor in tensors.items():
                chunk, _, name = key.rpartition("/")
                stage = stages.setdefault((int(chunk.removeprefix("model") or 0), sum(rest)), {})
                stage.setdefault((tp, ep), {})[name] = tensor
        self._stages = [stages[place] for place in sorted(stages)]
        self._layers = [
            (stage, local)
            for stack in ("decoder", "mtp")
            for stage in self._stages
            for local in _numbers(stack, stage[0, 0])
        ]

    def _tensor_ranks(self, stage: Stage) -> list[Rank]:
        by_tensor_rank = {tp: rank for (tp, _), rank in reversed(stage.items())}
        return [by_tensor_rank[tp] for tp in range(self._options.tp)]

    def ranks(self, layer: int, expert: int | None = None) -> list[Rank]:
        stage = self._layers[layer][0]
        if expert is None:
            return self._tensor_ranks(stage)
        holder, shares = expert * self._options.ep // self.arch.num_experts, self._options.expert_tp
        by_share = {tp % shares: rank for (tp, ep), rank in reversed(stage.items()) if ep == holder}
        return [by_share[share] for share in range(shares)]

    def holders(self, key: str) -> list[Rank]:
        return next((self._tensor_ranks(s) for s in self._stages if key in s[0, 0]), [])

    def prefix(self, layer: int, role: str = "") -> str:
        local = self._layers[layer][1]
        if layer < self.arch.num_layers:
            return f"decoder.layers.{local}."
        return f"mtp.layers.{local}." + ("" if role.startswith("mtp_") else "transformer_layer.")

    def qkv(self, x: Array, layer: int) -> list[Array]:
        arch, size = self.arch, self.arch.head_dim
        fused = self.gathered(x, layer, f"{self.prefix(layer)}{_OWN}linear_qkv.")
        queries = [arch.q_size // arch.num_kv_heads] * (2 if arch.attention_gate else 1)
        q, *gate, k, v = in_groups(fused, arch.num_kv_heads, [*queries, size, size])
        return [q, k, v, *gate]

    def project(self, x: Array, layer: int, role: str) -> Array:
        rank, prefix = self.ranks(layer)[0], self.prefix(layer)
        under_te = f"{prefix}{_OWN}linear_kv_up_proj.layer_norm_weight" in rank
        if under_te and role.endswith("_down"):  # each rank has all of these
            return self.linear(x, rank, self.spelt(layer, role, "weight"))
        return super().project(x, layer, role)

    def delta_inputs(self, x: Array, layer: int, rank: Rank) -> DeltaInputs:
        def held(module: str, parts: str) -> list[Tensor]:
            """torch_dist has the parts under keys of their own, and loads them in this order."""
            key = f"{self.prefix(layer)}{_OWN}{module}.weight"
            keys = [key] if key in rank else [f"{key}.{part}" for part in parts.split()]
            return [self.get(rank, each) for each in keys]

        fused = joined(self.product(x, w) for w in held("in_proj", "query key value z beta alpha"))
        filters = np.concatenate([self.whole(w) for w in held("conv1d", "query key value")])
        heads = self.arch.delta_value_heads // self._options.tp
        widths = [len(filters), heads * self.arch.delta_value_dim, heads, heads]
        qkv, z, b, a = in_groups(fused, 1, widths)
        return DeltaInputs(qkv, z, b, a, filters, *self.delta_rates(layer, rank))

    def mlp(self, x: Array, layer: int, owner: Owner, activation: Activation) -> Array:
        ranks, module = self.ranks(layer), self.prefix(layer) + "mlp."
        if owner == "shared":
            module += "shared_experts."
        elif isinstance(owner, int):
            ranks, each = self.ranks(layer, owner), self.arch.num_experts // self._options.ep
            module += f"experts.local_experts.{owner % each}."
        inputs = 1 if self.arch.mlp_activation.startswith("gelu") else 2
        fused = (self.linear(x, rank, module + "linear_fc1.") for rank in ranks)
        inner = [activation(*np.split(both, inputs, axis=-1)) for both in fused]
        return self.summed(inner, ranks, module + "linear_fc2.")


def _numbers(stack: str, rank: Rank) -> list[int]:
    return sorted({int(key.split(".")[2]) for key in rank if key.startswith(f"{stack}.layers.")})
