"""What all consumers share: streamed linear layers, over any number of tensor ranks."""

from collections.abc import Callable, Iterable
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick
from ckptflow.families import Decoder
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.tensors.dtypes import Array, values
from ckptflow.tensors.recipes import Tensor, cast, narrow, shift
from ckptflow.tensors.stream import Reader

Rank = dict[str, Tensor]
Activation = Callable[..., Array]  # of the gate and up projections, or of the one input
Owner = int | Literal["dense", "shared"]  # of an MLP; a number is an expert's


class DeltaInputs(NamedTuple):
    """Of one rank's heads. The filters are for q, k and v side by side."""

    qkv: Array
    z: Array
    b: Array
    a: Array
    filters: Array
    log_rate: Array
    a_bias: Array


def joined(parts: Iterable[Array]) -> Array:
    return np.concatenate(list(parts), axis=-1)


def in_groups(x: Array, groups: int, widths: list[int]) -> list[Array]:
    """The features come group by group, and each group has this many of each part."""
    parts = np.split(x.reshape(*x.shape[:-1], groups, -1), np.cumsum(widths)[:-1], axis=-1)
    return [part.reshape(*x.shape[:-1], -1) for part in parts]


class Consumer:
    """Separate q, k and v. Subclasses give the names; a module's lacks its "weight" or "bias"."""

    adjacent_pairs: ClassVar[bool] = False  # which features RoPE turns together
    centres_delta_norm: ClassVar[bool] = False
    latent_eps: ClassVar[float | None] = None  # if it is not the model's
    embedding: ClassVar[str]
    positions: ClassVar[str] = ""
    final_norm: ClassVar[str]
    head: ClassVar[str]
    score: ClassVar[str] = ""
    layer: ClassVar[str]
    attention: ClassVar[str]
    names: ClassVar[dict[str, tuple[str, ...]]]  # by role: the spellings under a layer

    def __init__(self, checkpoint: Checkpoint, dtype: str, reader: Reader, tick: Tick) -> None:
        assert isinstance(checkpoint.description.arch, Decoder)
        self.arch, self.stored = checkpoint.description.arch, checkpoint.stored
        self._dtype, self._reader, self._tick = dtype, reader, tick
        # To compare with another consumer, whose offset rounds the delta net's norm.
        self.rounds_as_centred = self.centres_delta_norm

    # Where things are

    def ranks(self, layer: int, expert: int | None = None) -> list[Rank]:
        """The tensor ranks of a layer, or of an expert in it."""
        return list(self.stored.values())

    def holders(self, key: str) -> list[Rank]:
        """The tensor ranks with a tensor that is in no layer."""
        return [rank for rank in self.stored.values() if key in rank]

    def prefix(self, layer: int, role: str = "") -> str:
        return self.layer.format(layer)

    def get(self, rank: Rank, key: str, keep_float32: bool = False) -> Tensor:
        if key not in rank:
            raise CkptflowError(f"verify=logits needs {key}, which is not there.")
        exempt = keep_float32 and rank[key].dtype == "float32"
        return rank[key] if exempt else cast(rank[key], self._dtype, key)

    def spelt(self, layer: int, role: str, suffix: str = "") -> str:
        rank, prefix = self.ranks(layer)[0], self.prefix(layer, role)
        spellings = [prefix + name for name in self.names[role]]
        return next((name for name in spellings if name + suffix in rank), spellings[0])

    # Arithmetic

    def whole(self, tensor: Tensor) -> Array:
        return values(self._reader.read(tensor), tensor.dtype).astype(np.float32)

    def product(self, x: Array, weight: Tensor) -> Array:
        flat, outputs = x.reshape(-1, x.shape[-1]), []
        for block in self._reader.stream(weight):
            outputs.append(flat @ values(block, weight.dtype).astype(np.float32, copy=False).T)
            self._tick(block.nbytes)
        return joined(outputs).reshape(*x.shape[:-1], -1)

    def weight(self, rank: Rank, name: str) -> Tensor:
        """Outputs by inputs."""
        return self.get(rank, name + "weight")

    def bias(self, rank: Rank, name: str) -> Array | float:
        return self.whole(self.get(rank, name + "bias")) if name + "bias" in rank else 0.0

    def linear(self, x: Array, rank: Rank, name: str) -> Array:
        return self.product(x, self.weight(rank, name)) + self.bias(rank, name)

    def gathered(self, x: Array, layer: int, name: str) -> Array:
        """A column-parallel layer: each rank gives its own share of the outputs."""
        return joined(self.linear(x, rank, name) for rank in self.ranks(layer))

    def summed(self, parts: list[Array], ranks: list[Rank], name: str) -> Array:
        """A row-parallel layer: each rank multiplies its own share of the features."""
        each = [self.product(x, self.weight(r, name)) for x, r in zip(parts, ranks, strict=True)]
        total: Array = np.sum(each, axis=0) + self.bias(ranks[0], name)
        return total

    # Around the layers

    def embed(self, tokens: Array, layer: int | None = None) -> Array:
        """``layer`` is an MTP layer, which may have a copy of its own."""
        ranks = self.holders(self.embedding) if layer is None else self.ranks(layer)
        shards = [self.get(rank, self.embedding) for rank in ranks]
        by_width = shards[0].shape[1] < self.arch.hidden_size
        rows = []
        for token in map(int, tokens):
            rank, row = (0, token) if by_width else divmod(token, shards[0].shape[0])
            holders = shards if by_width else [shards[rank]]
            rows.append(joined(self.whole(narrow(shard, 0, row, row + 1))[0] for shard in holders))
        return np.stack(rows)

    def learned_positions(self, positions: Array) -> Array:
        table = self.get(self.holders(self.positions)[0], self.positions)
        return np.concatenate([self.whole(narrow(table, 0, n, n + 1)) for n in map(int, positions)])

    def norm(self, layer: int | None, role: str) -> tuple[Array, Array | float]:
        """The weight and the bias. With no layer, the last norm's."""
        if layer is None:
            rank, name = self.holders(self.final_norm + "weight")[0], self.final_norm
        else:
            rank, name = self.ranks(layer)[0], self.spelt(layer, role, "weight")
        return self.whole(self.get(rank, name + "weight")), self.bias(rank, name)

    def logits(self, x: Array) -> Array:
        if self.arch.num_labels:
            return self.linear(x, self.holders(self.score + "weight")[0], self.score)
        key = self.head + "weight" if self.holders(self.head + "weight") else self.embedding
        logits = joined(self.product(x, self.get(rank, key)) for rank in self.holders(key))
        return logits[..., : self.arch.vocab_size]

    # Inside them

    def qkv(self, x: Array, layer: int) -> list[Array]:
        """The queries, keys and values, and then the gates if there are any."""
        names = (self.prefix(layer) + self.attention.format(name) for name in "qkv")
        return [self.gathered(x, layer, name) for name in names]

    def attention_out(self, x: Array, layer: int) -> Array:
        ranks, name = self.ranks(layer), self.prefix(layer) + self.attention.format("o")
        return self.summed(np.split(x, len(ranks), axis=-1), ranks, name)

    def sinks(self, layer: int) -> Array:
        key = self.spelt(layer, "sinks")
        return joined(self.whole(self.get(rank, key)) for rank in self.ranks(layer))

    def project(self, x: Array, layer: int, role: str) -> Array:
        return self.gathered(x, layer, self.spelt(layer, role, "weight"))

    def delta_inputs(self, x: Array, layer: int, rank: Rank) -> DeltaInputs:
        raise NotImplementedError

    def delta_rates(self, layer: int, rank: Rank) -> tuple[Array, Array]:
        log_rate = self.get(rank, self.spelt(layer, "log_rate"), keep_float32=True)
        return self.whole(log_rate), self.whole(self.get(rank, self.spelt(layer, "a_bias")))

    def delta_norm(self, layer: int, rank: Rank) -> Array:
        weight = self.get(rank, self.spelt(layer, "delta_norm"), keep_float32=True)
        weight = shift(weight, self.centres_delta_norm - self.rounds_as_centred)
        return self.whole(weight) + np.float32(self.rounds_as_centred)

    def mlp_names(self, owner: Owner) -> list[str]:
        """The inputs of the activation, and then the layer after it."""
        raise NotImplementedError

    def mlp(self, x: Array, layer: int, owner: Owner, activation: Activation) -> Array:
        *inputs, down = (self.prefix(layer) + name for name in self.mlp_names(owner))
        ranks = self.ranks(layer)
        inner = [activation(*(self.linear(x, rank, name) for name in inputs)) for rank in ranks]
        return self.summed(inner, ranks, down)

    def route(self, x: Array, layer: int) -> Array:
        rank, name = self.ranks(layer)[0], self.spelt(layer, "router", "weight")
        weight = self.get(rank, name + "weight", keep_float32=self.arch.has_sigmoid_router)
        return self.product(x, weight) + self.bias(rank, name)

    def balance(self, layer: int) -> Array:
        key = self.spelt(layer, "balance")
        return self.whole(self.get(self.ranks(layer)[0], key, keep_float32=True))

    def shared_score(self, x: Array, layer: int) -> Array:
        return self.product(x, self.get(self.ranks(layer)[0], self.spelt(layer, "shared_gate")))
