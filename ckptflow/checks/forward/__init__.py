"""A decoder's forward pass in fp32, as a list of steps over a consumer's tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptflow.checks.consumers import Consumer
from ckptflow.checks.forward import attention, delta_net, mlp
from ckptflow.checks.forward.basics import normed
from ckptflow.families.decoder.blocks import (
    LLAMA3_BANDS,
    YARN,
    Attention,
    Block,
    DeltaNet,
    Experts,
    GatedMlp,
    LatentAttention,
    Mtp,
    PlainMlp,
)
from ckptflow.tensors.dtypes import Array

_RUNS = """
model_type num_layers hidden_size vocab_size norm_eps context_length tied_embeddings norm_type=layer
norm_type=zero_centred post_norms parallel_residual learned_positions scaled_embeddings num_labels
score_bias scores_tokens mtp_layers mtp_repeats_vocabulary rope_theta rotary_fraction rope_factor
rope_type=linear rope_type=llama3 rope_type=yarn num_heads num_kv_heads head_dim sliding_window
attention_pattern qkv_bias out_bias qk_norm attention_gate attention_sinks query_scalar
window_rope_theta q_rank kv_rank rope_head_dim value_head_dim delta_key_heads delta_value_heads
delta_key_dim delta_value_dim delta_conv_size ffn_size dense_ffn_size mlp_bias swiglu_limit
num_experts experts_per_token normalize_router router_score=sigmoid router_scale expert_groups
chosen_groups shared_ffn_size shared_gate dense_layers mlp_pattern
"""
# The facts that it heeds. A model with any other is refused.
RUNS = {*_RUNS.split(), *LLAMA3_BANDS, *YARN, *(f"mlp_activation={n}" for n in mlp.ACTIVATIONS)}
# Each block's name, the role of its norms, and its function of a model, layer, positions and input.
BLOCKS: dict[type[Block], tuple[str, str, Callable[[Consumer, int, Array, Array], Array]]] = {
    Attention: ("attention", "attention", attention.grouped),
    LatentAttention: ("attention", "attention", attention.latent),
    DeltaNet: ("delta net", "attention", delta_net.gated),
    GatedMlp: ("MLP", "mlp", mlp.dense),
    PlainMlp: ("MLP", "mlp", mlp.dense),
    Experts: ("MLP", "mlp", mlp.experts),
}


class Step(NamedTuple):
    name: str
    function: Callable[[Array], Array]
    residual: bool = False  # whether its result is added to its input


def embedded(model: Consumer, tokens: Array, positions: Array, layer: int | None = None) -> Array:
    x = model.embed(tokens, layer)[None]
    if model.arch.scaled_embeddings:
        x = x * np.float32(model.arch.hidden_size**0.5)
    return x + model.learned_positions(positions) if model.arch.learned_positions else x


def trunk(model: Consumer, positions: Array) -> Iterator[Step]:
    """From the embeddings to what the head gets."""
    for layer in range(model.arch.num_layers):
        yield from _layer(model, layer, positions)
    yield Step("the last norm", partial(normed, model, None, "final"))


def mtp(model: Consumer, layer: int, tokens: Array, positions: Array) -> Iterator[Step]:
    """From what the head gets, to what it gets for one token further on."""
    ahead = np.roll(tokens, model.arch.num_layers - layer - 1)

    def project(x: Array) -> Array:
        embeddings = normed(model, layer, "mtp_embed", embedded(model, ahead, positions, layer))
        both = np.broadcast_to(embeddings, x.shape), normed(model, layer, "mtp_hidden", x)
        return model.project(np.concatenate(both, axis=-1), layer, "mtp_proj")

    yield Step("MTP's projection", project)
    yield from _layer(model, layer, positions)
    yield Step("MTP's last norm", partial(normed, model, layer, "mtp_final"))


def through(steps: Iterator[Step], x: Array) -> Array:
    for step in steps:
        x = x + step.function(x) if step.residual else step.function(x)
    return x


def _layer(model: Consumer, layer: int, positions: Array) -> list[Step]:
    blocks = [block for block in model.arch.blocks(layer) if block is not Mtp]
    functions = [partial(_block, model, layer, positions, block) for block in blocks]
    if model.arch.parallel_residual:
        return [Step(f"layer {layer}", lambda x: np.sum([f(x) for f in functions], axis=0), True)]
    return [
        Step(f"layer {layer}'s {BLOCKS[block][0]}", function, True)
        for block, function in zip(blocks, functions, strict=True)
    ]


def _block(model: Consumer, layer: int, positions: Array, block: type[Block], x: Array) -> Array:
    _, role, function = BLOCKS[block]
    result = function(model, layer, positions, normed(model, layer, role, x))
    return normed(model, layer, f"{role}_post", result) if model.arch.post_norms else result
