"""``verify=logits``: one fp32 forward pass of source and output, streamed by slices of rows."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ckptflow.base.errors import CkptflowError, VerificationError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.checks.consumers import CONSUMERS, Consumer
from ckptflow.families import Decoder
from ckptflow.families.decoder.blocks import (
    LLAMA3_BANDS,
    Attention,
    Block,
    Experts,
    GatedMlp,
    Trunk,
)
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint, Description
from ckptflow.output.manifest import Logits
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.stream import Reader

TOKENS = 16
# Of a block's largest output. Summing in another order gives about 1e-6.
TOLERANCE = 5e-4
# The facts that the forward pass below heeds. A model with any other is refused.
RUNS = {
    "model_type", "num_layers", "hidden_size", "num_heads", "num_kv_heads", "head_dim", "ffn_size",
    "vocab_size", "norm_eps", "context_length", "tied_embeddings", "sliding_window", "qkv_bias",
    "qk_norm", "num_experts", "experts_per_token", "normalize_router", "rope_theta", "rope_factor",
    "rope_type=linear", "rope_type=llama3", *LLAMA3_BANDS,
}  # fmt: skip

# name, function of the hidden states, and whether its result is added to them
Step = tuple[str, Callable[[Array], Array], bool]


def require_runnable(description: Description) -> None:
    if not isinstance(description.arch, Decoder):
        raise CkptflowError(
            f"verify=logits covers the decoder families, and this is a {description.arch.TITLE}. "
            "Use verify=exact."
        )
    blocks = (each for each in description.arch.all_blocks() if each not in (Trunk, *_BLOCKS))
    if beyond := [*description.arch.settings_beyond(RUNS), *(each.__name__ for each in blocks)]:
        raise CkptflowError(f"verify=logits cannot run {' or '.join(beyond)}. Use verify=exact.")


def consumer_of(
    checkpoint: Checkpoint, reader: Reader, dtype: str = "keep", tick: Tick = no_tick
) -> Consumer:
    require_runnable(checkpoint.description)
    return CONSUMERS[LAYOUTS[checkpoint.description.layout].source](checkpoint, dtype, reader, tick)


def forward(model: Consumer, tokens: Array, positions: Array) -> Array:
    x = model.embed(tokens)[None]
    for _, block, residual in _steps(model, positions):
        x = x + block(x) if residual else block(x)
    logits: Array = x[0]
    return logits


def check_logits(
    source: Checkpoint, output: Checkpoint, dtype: str, tick: Tick = no_tick
) -> Logits:
    """Each block of the output also gets the source's input, so that noise cannot pile up."""
    with Reader() as reader, np.errstate(all="ignore"):
        expected = consumer_of(source, reader, dtype, tick)
        found = consumer_of(output, reader, "keep", tick)
        arch, random = expected.arch, np.random.default_rng(0)
        tokens = np.append(
            random.integers(arch.vocab_size, size=TOKENS - 2), [0, arch.vocab_size - 1]
        )
        # Spread over the whole context: a wrong RoPE scaling shows only at a distance.
        positions = np.geomspace(1, max(arch.context_length, TOKENS), TOKENS).astype(int)
        positions = np.maximum(positions - 1, np.arange(TOKENS))
        x, own = expected.embed(tokens)[None], found.embed(tokens)[None]
        _require_close("the embedding", x, own)
        for (name, reference, residual), (_, block, _) in zip(
            _steps(expected, positions), _steps(found, positions), strict=True
        ):
            wanted, (on_same_input, on_own) = (
                reference(x),
                np.split(block(np.concatenate([x, own])), 2),
            )
            _require_close(name, wanted, on_same_input)
            x, own = (x + wanted, own + on_own) if residual else (wanted, on_own)
        # After a cast, the figures say what the cast costs.
        uncast = (
            x[0]
            if dtype == "keep"
            else forward(consumer_of(source, reader, "keep", tick), tokens, positions)
        )
        return Logits(
            largest=float(np.abs(uncast).max()),
            max_difference=float(np.abs(uncast - own[0]).max()),
            same_top_token=float(np.mean(uncast.argmax(-1) == own[0].argmax(-1))),
        )


def _require_close(name: str, expected: Array, found: Array) -> None:
    if not np.isfinite(expected).all():
        raise CkptflowError(
            f"The source itself gives inf or NaN at {name}, so logits prove nothing. "
            "To convert it all the same, use verify=exact."
        )
    gap, scale = np.abs(expected - found).max(), np.abs(expected).max()
    if not gap <= TOLERANCE * scale:
        raise VerificationError(
            f"Verification failed: the forward passes first differ at {name}, by {gap:.3g} "
            f"where values reach {scale:.3g}."
        )


def _steps(model: Consumer, positions: Array) -> Iterator[Step]:
    angles = (positions[:, None, None] * _frequencies(model.arch)).astype(np.float32)
    for layer in range(model.arch.num_layers):
        for block in model.arch.blocks(layer):
            name, function = _BLOCKS[block]
            yield f"layer {layer}'s {name}", partial(function, model, layer, angles), True
    yield "the head", lambda x: model.logits(_normed(model, x, model.final_norm_weight())), False


def _frequencies(arch: Decoder) -> Array:
    plain: Array = arch.rope_theta ** -(np.arange(0, arch.head_dim, 2) / arch.head_dim)
    if arch.rope_type == "default":
        return plain
    kept: Array | float = 0.0
    if arch.rope_type == "llama3":  # fast waves stay, slow ones are stretched, the rest blend
        turns = arch.rope_original_context * plain / (2 * np.pi)
        low, high = arch.rope_low_freq_factor, arch.rope_high_freq_factor
        kept = np.clip((turns - low) / (high - low), 0, 1)
    return plain * (kept + (1 - kept) / arch.rope_factor)


def _normed(model: Consumer, x: Array, weight: Array) -> Array:
    normed: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + model.arch.norm_eps) * weight
    return normed


def _softmax(scores: Array) -> Array:
    raised: Array = np.exp(scores - scores.max(-1, keepdims=True))
    raised /= raised.sum(-1, keepdims=True)
    return raised


def _rotated(x: Array, angles: Array, adjacent_pairs: bool) -> Array:
    """The result is in halves either way; a dot product does not mind the order."""
    a, b = (x[..., 0::2], x[..., 1::2]) if adjacent_pairs else np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _attention(model: Consumer, layer: int, angles: Array, x: Array) -> Array:
    arch, (batch, length, _) = model.arch, x.shape
    projected = model.qkv(_normed(model, x, model.norm_weight(layer, 0)), layer)
    q, k, v = (part.reshape(batch, length, -1, arch.head_dim) for part in projected)
    if arch.qk_norm:
        q, k = (_normed(model, t, model.qk_norm_weight(layer, n)) for t, n in ((q, "q"), (k, "k")))
    q, k = (_rotated(part, angles, model.adjacent_pairs) for part in (q, k))
    k, v = (np.repeat(part, q.shape[2] // part.shape[2], axis=2) for part in (k, v))
    behind = np.arange(length)[:, None] - np.arange(length)
    visible = (behind >= 0) & (behind < (arch.sliding_window or length))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * arch.head_dim**-0.5
    mixed = np.einsum("bhqk,bkhd->bqhd", _softmax(np.where(visible, scores, -np.inf)), v)
    return model.attention_out(mixed.reshape(batch, length, -1), layer)


def _mlp(model: Consumer, layer: int, _: Array, x: Array) -> Array:
    return model.mlp(_normed(model, x, model.norm_weight(layer, 1)), layer)


def _experts(model: Consumer, layer: int, _: Array, x: Array) -> Array:
    arch, x = model.arch, _normed(model, x, model.norm_weight(layer, 1))
    shares = _softmax(model.route(x, layer))
    passed_over = np.argsort(-shares, axis=-1, kind="stable")[..., arch.experts_per_token :]
    np.put_along_axis(shares, passed_over, 0, axis=-1)
    if arch.normalize_router:
        shares /= shares.sum(-1, keepdims=True)
    total = np.zeros_like(x)
    for expert in range(arch.num_experts):
        if (chosen := shares[..., expert] > 0).any():
            total[chosen] += model.mlp(x[chosen], layer, expert) * shares[chosen][:, expert, None]
    return total


_BLOCKS: dict[type[Block], tuple[str, Callable[[Consumer, int, Array, Array], Array]]] = {
    Attention: ("attention", _attention),
    GatedMlp: ("MLP", _mlp),
    Experts: ("MLP", _experts),
}
