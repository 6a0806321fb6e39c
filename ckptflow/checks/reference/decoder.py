"""A decoder's forward pass in float32, as a list of operations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptflow.checks.reference.functions import concatenate_features
from ckptflow.checks.reference.registry import BY_BLOCK, KEYS_BY_MODEL_TYPE
from ckptflow.checks.reference.weights import (
    Keys,
    LayerWeights,
    RankTensors,
    RankWeights,
    StoredModel,
)
from ckptflow.families.decoder import MTP
from ckptflow.model.block import Block
from ckptflow.model.rule import TEXT
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.operations import narrow

# The settings that this module follows, or that only choose each layer's blocks.
SETTINGS = (
    "model_type", "num_layers", "hidden_size", "vocab_size", "norm_eps", "context_length",
    "tied_embeddings", "norm_type=layer", "norm_type=zero_centred", "parallel_residual",
    "learned_positions", "scaled_embeddings", "num_labels", "score_bias", "scores_tokens",
    "mtp_layers", "mtp_repeats_vocabulary", "attention_pattern", "window_rope_theta",
    "dense_layers", "mlp_pattern", "dense_ffn_size",
)  # fmt: skip
_MTP_KEYS = {
    "mtp_embed_norm": "enorm.weight",
    "mtp_hidden_norm": "hnorm.weight",
    "mtp_proj": "eh_proj.weight",
}
_KEYS: dict[str, Keys] = {
    "hf": {
        "embedding": "model.embed_tokens.weight",
        "final_norm": "model.norm.weight",
        "head": "lm_head.weight",
        "score": "score.weight",
        **dict.fromkeys(
            ("layer_prefix", "mtp_prefix", "mtp_layer_prefix"), "model.layers.{layer}."
        ),
        **_MTP_KEYS,
        "mtp_final_norm": "shared_head.norm.weight",
    },
    "megatron": {
        "embedding": "embedding.word_embeddings.weight",
        "positions": "embedding.position_embeddings.weight",
        "final_norm": "decoder.final_layernorm.weight",
        "head": "output_layer.weight",
        "score": "output_layer.weight",
        "layer_prefix": "decoder.layers.{layer}.",
        "mtp_prefix": "mtp.layers.{layer}.",
        "mtp_layer_prefix": "mtp.layers.{layer}.transformer_layer.",
        **_MTP_KEYS,
        "mtp_final_norm": "final_layernorm.weight",
    },
    "meta": {
        "embedding": "tok_embeddings.weight",
        "final_norm": "norm.weight",
        "head": "output.weight",
        "layer_prefix": "layers.{layer}.",
    },
    "mindspore": {
        "embedding": "model.tok_embeddings.embedding_weight",
        "final_norm": "model.norm_out.weight",
        "head": "lm_head.weight",
        "layer_prefix": "model.layers.{layer}.",
    },
    "gguf": {
        "embedding": "token_embd.weight",
        "final_norm": "output_norm.weight",
        "head": "output.weight",
        "layer_prefix": "blk.{layer}.",
    },
}


class Operation(NamedTuple):
    name: str
    function: Callable[[Array], Array]
    is_residual: bool = False  # its result is added to its input
    probes: tuple["Operation", ...] = ()  # inner values of it, which are only compared


def run(operations: Iterable[Operation], x: Array) -> Array:
    for operation in operations:
        x = x + operation.function(x) if operation.is_residual else operation.function(x)
    return x


class ForwardPass:
    """The forward pass of one checkpoint, for tokens at the given positions."""

    def __init__(self, model: StoredModel, tokens: Array, positions: Array) -> None:
        self.model, self._arch = model, model.arch
        self._tokens, self._positions = tokens, positions
        self._carried: dict[str, Array] = {}
        # These map a tensor's role, such as "embedding", to its key in the state dict. Under
        # Hugging Face, some model types name a tensor differently from Llama.
        is_hf = model.layout == "hf"
        self._family_keys = KEYS_BY_MODEL_TYPE.get(model.arch.model_type, {}) if is_hf else {}
        self._keys = {**_KEYS[model.layout], **self._family_keys}

    def embed(self, mtp_layer: int | None = None) -> Array:
        """Return the tokens' embeddings. For an MTP layer, embed the later tokens that it sees."""
        tokens, ranks = self._tokens, self._weights_outside_layers("embedding").ranks
        if mtp_layer is not None:
            tokens = np.roll(tokens, self._arch.num_layers - mtp_layer - 1)
            # The MTP layer's pipeline stage may have a copy of the embedding.
            ranks = self._ranks(self.model.layer_ranks(mtp_layer), "", self._keys)
        x = np.stack([self._look_up(ranks, int(token)) for token in tokens])[None]
        if self._arch.settings["scaled_embeddings"]:
            x = x * np.float32(self._arch.hidden_size**0.5)
        if self._arch.learned_positions:
            table = self._weights_outside_layers("positions").ranks[0].tensor("positions")
            rows = [narrow(table, 0, index, index + 1) for index in map(int, self._positions)]
            x = x + np.concatenate([self.model.read(row) for row in rows])
        return x

    def _look_up(self, ranks: list[RankWeights], token: int) -> Array:
        """Return a token's embedding, whether the TP ranks split the vocabulary or the width."""
        shards = [rank.tensor("embedding") for rank in ranks]
        row = token
        shard_rows, shard_width = shards[0].shape
        if shard_width == self._arch.hidden_size:  # the ranks split the vocabulary
            rank, row = divmod(token, shard_rows)
            shards = [shards[rank]]
        return concatenate_features(
            self.model.read(narrow(shard, 0, row, row + 1))[0] for shard in shards
        )

    def text_operations(self) -> Iterator[Operation]:
        """Yield the operations from the embeddings to the head's input."""
        for number, blocks in enumerate(self._arch.components[TEXT].layers):
            yield from self._layer_operations(number, blocks, "layer_prefix")
        yield Operation(
            "the last norm",
            partial(self._weights_outside_layers("final_norm").norm, role="final_norm"),
        )

    def logits(self, x: Array) -> Array:
        """Return the logits without the vocabulary's padding, or the scores of a score head."""
        if self._arch.num_labels:
            return self._weights_outside_layers("score").ranks[0].linear(x, "score")
        role = (
            "head" if self._weights_outside_layers("head").ranks else "embedding"
        )  # a tied head may be left out
        shards = (
            self.model.multiply(x, rank.tensor(role))
            for rank in self._weights_outside_layers(role).ranks
        )
        return concatenate_features(shards)[..., : self._arch.vocab_size]

    def mtp_operations(self) -> Iterator[Operation]:
        """Yield the operations of the MTP layers, which start from the LM head's input."""
        layers = self._arch.components[MTP].layers if self._arch.mtp_layers else ()
        for number, (_projection, *blocks) in enumerate(layers, self._arch.num_layers):
            weights = self._layer(number, "mtp_prefix", self._keys)
            yield Operation("MTP's projection", partial(self._project_for_mtp, weights))
            yield from self._layer_operations(number, blocks, "mtp_layer_prefix")
            yield Operation("MTP's last norm", partial(weights.norm, role="mtp_final_norm"))

    def _project_for_mtp(self, weights: LayerWeights, x: Array) -> Array:
        embeddings = weights.norm(self.embed(weights.number), "mtp_embed_norm")
        both = np.broadcast_to(embeddings, x.shape), weights.norm(x, "mtp_hidden_norm")
        if weights.defines("mtp_proj_of_hidden_first"):
            return weights.column_parallel(
                concatenate_features(both[::-1]), "mtp_proj_of_hidden_first"
            )
        return weights.column_parallel(concatenate_features(both), "mtp_proj")

    def _layer_operations(
        self, number: int, blocks: Sequence[Block], prefix_role: str
    ) -> list[Operation]:
        """Return an operation for each block of a layer, or one for all if they run in parallel.

        ``prefix_role`` names the entry of the key table that has the prefix of the layer's keys.
        """
        operations = []
        for position, block in enumerate(blocks):
            reference = BY_BLOCK[type(block)]
            in_layout = reference.keys.get(self.model.layout, {})
            keys = {**reference.keys.get(self.model.stack or "", in_layout), **self._family_keys}
            weights = self._layer(number, prefix_role, keys, position)
            probes = tuple(
                Operation(f"layer {number}'s {title}", partial(probe, block, weights))
                for title, probe in reference.probes.items()
            )
            function = partial(reference.forward, block, weights)
            operations.append(Operation(f"layer {number}'s {block.TITLE}", function, True, probes))
        if not self._arch.parallel_residual:
            return operations

        def run_in_parallel(x: Array) -> Array:
            total: Array = np.sum([operation.function(x) for operation in operations], axis=0)
            return total

        probes = tuple(probe for operation in operations for probe in operation.probes)
        return [Operation(f"layer {number}", run_in_parallel, is_residual=True, probes=probes)]

    def _layer(self, number: int, prefix_role: str, keys: Keys, position: int = 0) -> LayerWeights:
        """Return a layer's weights. Its prefix may depend on a block's ``position`` in it."""
        local_number = self.model.local_layer(number)
        prefix = str(self._keys[prefix_role]).format(layer=local_number, position=position)
        ranks = self._ranks(self.model.layer_ranks(number), prefix, keys)
        return LayerWeights(self.model, ranks, number, self._positions, self._carried)

    def _weights_outside_layers(self, role: str) -> LayerWeights:
        """Return the weights of the TP ranks that have this tensor, such as the embedding."""
        ranks = self._ranks(self.model.ranks_with(str(self._keys[role])), "", self._keys)
        return LayerWeights(self.model, ranks, 0, self._positions)

    def _ranks(self, ranks: list[RankTensors], prefix: str, keys: Keys) -> list[RankWeights]:
        return [RankWeights(self.model, tensors, prefix, keys) for tensors in ranks]
