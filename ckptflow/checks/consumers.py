"""How each layout's real consumer uses its stored tensors, for the logits check.

Names and arithmetic are written out here on purpose. Nothing comes from the layout tables, so a
mistake in a table cannot repeat itself here.
"""

import re
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick
from ckptflow.families import Decoder
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.tensors.dtypes import Array, values
from ckptflow.tensors.recipes import Tensor, cast, narrow
from ckptflow.tensors.stream import Reader

Rank = dict[str, Tensor]


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate(list(parts), axis=-1)


def _gated(gate: Array, up: Array) -> Array:
    gated: Array = gate / (1 + np.exp(-gate)) * up
    return gated


class Consumer:
    """Separate q, k and v, over any number of tensor ranks. Subclasses give the names."""

    adjacent_pairs: ClassVar[bool] = False  # which features RoPE turns together
    embedding: ClassVar[str]
    final_norm: ClassVar[str]
    head: ClassVar[str]
    layer: ClassVar[str]
    norms: ClassVar[tuple[tuple[str, ...], tuple[str, ...]]]  # spellings of the two in a layer
    attention: ClassVar[str]
    qk_norm: ClassVar[str] = ""
    router: ClassVar[tuple[str, ...]] = ()

    def __init__(self, checkpoint: Checkpoint, dtype: str, reader: Reader, tick: Tick) -> None:
        assert isinstance(checkpoint.description.arch, Decoder)
        self.arch, self.stored = checkpoint.description.arch, checkpoint.stored
        self._dtype, self._reader, self._tick = dtype, reader, tick

    def ranks(self, layer: int, expert: int = 0) -> list[Rank]:
        """The tensor ranks of a layer; -1 is the embedding, and one past the last the head."""
        return list(self.stored.values())

    def prefix(self, layer: int) -> str:
        return self.layer.format(layer)

    def get(self, rank: Rank, prefix: str, *spellings: str) -> Tensor:
        key = next((prefix + name for name in spellings if prefix + name in rank), None)
        if key is None:
            raise CkptflowError(f"verify=logits needs {prefix}{spellings[0]}, which is not there.")
        return cast(rank[key], self._dtype, key)

    def whole(self, tensor: Tensor) -> Array:
        return values(self._reader.read(tensor), tensor.dtype).astype(np.float32)

    def linear(self, x: Array, rank: Rank, name: str) -> Array:
        weight, flat, outputs = self.get(rank, name, ".weight"), x.reshape(-1, x.shape[-1]), []
        for block in self._reader.stream(weight):
            outputs.append(flat @ values(block, weight.dtype).astype(np.float32, copy=False).T)
            self._tick(block.nbytes)
        y = _joined(outputs).reshape(*x.shape[:-1], -1)
        return y + self.whole(self.get(rank, name, ".bias")) if f"{name}.bias" in rank else y

    def summed(self, parts: list[Array], ranks: list[Rank], name: str) -> Array:
        """A row-parallel layer: each rank multiplies its own share of the features."""
        total: Array = np.sum(
            [self.linear(x, r, name) for x, r in zip(parts, ranks, strict=True)], axis=0
        )
        return total

    def embed(self, tokens: Array) -> Array:
        shards = [self.get(rank, "", self.embedding) for rank in self.ranks(-1)]
        by_width = shards[0].shape[1] < self.arch.hidden_size
        rows = []
        for token in map(int, tokens):
            rank, row = (0, token) if by_width else divmod(token, shards[0].shape[0])
            holders = shards if by_width else [shards[rank]]
            rows.append(_joined(self.whole(narrow(shard, 0, row, row + 1))[0] for shard in holders))
        return np.stack(rows)

    def norm_weight(self, layer: int, which: int) -> Array:
        return self.whole(self.get(self.ranks(layer)[0], self.prefix(layer), *self.norms[which]))

    def qk_norm_weight(self, layer: int, name: str) -> Array:
        return self.whole(
            self.get(self.ranks(layer)[0], self.prefix(layer), self.qk_norm.format(name))
        )

    def final_norm_weight(self) -> Array:
        return self.whole(self.get(self.ranks(self.arch.num_layers)[0], "", self.final_norm))

    def qkv(self, x: Array, layer: int) -> list[Array]:
        names = (self.prefix(layer) + self.attention.format(name) for name in "qkv")
        return [_joined(self.linear(x, rank, name) for rank in self.ranks(layer)) for name in names]

    def attention_out(self, x: Array, layer: int) -> Array:
        ranks, name = self.ranks(layer), self.prefix(layer) + self.attention.format("o")
        return self.summed(np.split(x, len(ranks), axis=-1), ranks, name)

    def mlp_names(self, expert: int | None) -> list[str]:
        """Gate, up and down."""
        raise NotImplementedError

    def mlp(self, x: Array, layer: int, expert: int | None = None) -> Array:
        gate, up, down = (self.prefix(layer) + name for name in self.mlp_names(expert))
        ranks = self.ranks(layer)
        inner = [_gated(self.linear(x, rank, gate), self.linear(x, rank, up)) for rank in ranks]
        return self.summed(inner, ranks, down)

    def route(self, x: Array, layer: int) -> Array:
        weight = self.whole(self.get(self.ranks(layer)[0], self.prefix(layer), *self.router))
        scores: Array = x @ weight.T
        return scores

    def logits(self, x: Array) -> Array:
        ranks = self.ranks(self.arch.num_layers)
        tied = f"{self.head}.weight" not in ranks[0]
        name = self.embedding.removesuffix(".weight") if tied else self.head
        return _joined(self.linear(x, rank, name) for rank in ranks)[..., : self.arch.vocab_size]


class Transformers(Consumer):
    embedding, final_norm, head = "model.embed_tokens.weight", "model.norm.weight", "lm_head"
    layer, attention, qk_norm = "model.layers.{}.", "self_attn.{}_proj", "self_attn.{}_norm.weight"
    norms = ("input_layernorm.weight",), ("post_attention_layernorm.weight",)
    router = ("mlp.gate.weight", "block_sparse_moe.gate.weight")

    def mlp_names(self, expert: int | None) -> list[str]:
        if self.arch.model_type == "mixtral":
            return [f"block_sparse_moe.experts.{expert}.{name}" for name in ("w1", "w3", "w2")]
        owner = "mlp" if expert is None else f"mlp.experts.{expert}"
        return [f"{owner}.{name}_proj" for name in ("gate", "up", "down")]


class MetaCode(Consumer):
    """Meta's model code, and Mistral's."""

    adjacent_pairs = True
    embedding, final_norm, head = "tok_embeddings.weight", "norm.weight", "output"
    layer, attention = "layers.{}.", "attention.w{}"
    norms = ("attention_norm.weight",), ("ffn_norm.weight",)
    router = ("feed_forward.gate.weight",)

    def mlp_names(self, expert: int | None) -> list[str]:
        owner = "feed_forward" if expert is None else f"feed_forward.experts.{expert}"
        return [f"{owner}.{name}" for name in ("w1", "w3", "w2")]


class MindFormers(MetaCode):
    adjacent_pairs = False
    embedding, final_norm = "model.tok_embeddings.embedding_weight", "model.norm_out.weight"
    head, layer = "lm_head", "model.layers.{}."


class MegatronCore(Consumer):
    embedding, head = "embedding.word_embeddings.weight", "output_layer"
    final_norm, qk_norm = "decoder.final_layernorm.weight", "self_attention.{}_layernorm.weight"
    norms = (
        ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
        ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
    )
    router = ("mlp.router.weight",)

    def __init__(self, checkpoint: Checkpoint, dtype: str, reader: Reader, tick: Tick) -> None:
        super().__init__(checkpoint, dtype, reader, tick)
        self._expert_ranks = checkpoint.description.options.ep
        # (chunk, pipeline rank) -> expert rank -> tensor rank. Sorted, the first is running order.
        stages: dict[tuple[int, int], dict[int, dict[int, Rank]]] = {}
        for file, tensors in self.stored.items():
            tp, *rest = map(int, re.findall(r"\d+", file) or "0")
            ep = rest.pop() if self._expert_ranks > 1 else 0
            for key, tensor in tensors.items():
                chunk, _, name = key.rpartition("/")
                stage = stages.setdefault((int(chunk.removeprefix("model") or 0), sum(rest)), {})
                stage.setdefault(ep, {}).setdefault(tp, {})[name] = tensor
        ordered = [stages[stage] for stage in sorted(stages)]
        self._places = {-1: (ordered[0], 0), self.arch.num_layers: (ordered[-1], 0)}
        for stage in ordered:
            for local in range(sum(name.endswith("linear_qkv.weight") for name in stage[0][0])):
                self._places[len(self._places) - 2] = stage, local

    def ranks(self, layer: int, expert: int = 0) -> list[Rank]:
        held = self._places[layer][0][expert * self._expert_ranks // (self.arch.num_experts or 1)]
        return [held[tp] for tp in sorted(held)]

    def prefix(self, layer: int) -> str:
        return f"decoder.layers.{self._places[layer][1]}."

    def qkv(self, x: Array, layer: int) -> list[Array]:
        name, size = self.prefix(layer) + "self_attention.linear_qkv", self.arch.head_dim
        fused = _joined(self.linear(x, rank, name) for rank in self.ranks(layer))
        groups = fused.reshape(*x.shape[:-1], self.arch.num_kv_heads, -1)
        parts = np.split(groups, [-2 * size, -size], axis=-1)
        return [part.reshape(*x.shape[:-1], -1) for part in parts]

    def attention_out(self, x: Array, layer: int) -> Array:
        ranks, name = self.ranks(layer), self.prefix(layer) + "self_attention.linear_proj"
        return self.summed(np.split(x, len(ranks), axis=-1), ranks, name)

    def mlp(self, x: Array, layer: int, expert: int | None = None) -> Array:
        ranks, owner = self.ranks(layer, expert or 0), self.prefix(layer) + "mlp."
        if expert is not None:
            owner += (
                f"experts.local_experts.{expert % (self.arch.num_experts // self._expert_ranks)}."
            )
        fused = (self.linear(x, rank, owner + "linear_fc1") for rank in ranks)
        inner = [_gated(*np.split(both, 2, axis=-1)) for both in fused]
        return self.summed(inner, ranks, owner + "linear_fc2")


CONSUMERS: dict[str, type[Consumer]] = {
    "hf": Transformers,
    "meta": MetaCode,
    "mindspore": MindFormers,
    "megatron": MegatronCore,
}
