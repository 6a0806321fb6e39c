"""``verify=logits``: one fp32 forward pass of source and output, streamed by slices of rows."""

from collections.abc import Iterable

import numpy as np

from ckptflow.base.errors import CkptflowError, VerificationError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.checks import forward as passes
from ckptflow.checks.consumers import Consumer, consumer_for
from ckptflow.checks.forward import Step
from ckptflow.families import Decoder
from ckptflow.families.decoder.blocks import Mtp, Trunk
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint, Description
from ckptflow.output.manifest import Logits
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.stream import Reader

TOKENS = 16
# Of a step's largest output. Summing in another order gives about 1e-6.
TOLERANCE = 5e-4
_BETWEEN_GELUS = 2e-5  # the two forms differ by less than TOLERANCE


def require_runnable(description: Description) -> None:
    arch = description.arch
    if not isinstance(arch, Decoder):
        raise CkptflowError(
            f"verify=logits covers the decoder families, and this is a {arch.TITLE}. "
            "Use verify=exact."
        )
    blocks = (each for each in arch.all_blocks() if each not in (Trunk, Mtp, *passes.BLOCKS))
    if beyond := [*arch.settings_beyond(passes.RUNS), *(each.__name__ for each in blocks)]:
        raise CkptflowError(f"verify=logits cannot run {' or '.join(beyond)}. Use verify=exact.")


def consumer_of(
    checkpoint: Checkpoint, reader: Reader, dtype: str = "keep", tick: Tick = no_tick
) -> Consumer:
    description = checkpoint.description
    require_runnable(description)
    kind = consumer_for(LAYOUTS[description.layout].group, description.arch.settings["model_type"])
    return kind(checkpoint, dtype, reader, tick)


def forward(model: Consumer, tokens: Array, positions: Array) -> Array:
    x = passes.embedded(model, tokens, positions)
    return model.logits(passes.through(passes.trunk(model, positions), x)[0])


def check_logits(
    source: Checkpoint, output: Checkpoint, dtype: str, tick: Tick = no_tick
) -> Logits:
    with Reader() as reader, np.errstate(all="ignore"):
        expected = consumer_of(source, reader, dtype, tick)
        found = consumer_of(output, reader, "keep", tick)
        expected.rounds_as_centred = found.centres_delta_norm
        tokens, positions = _inputs(expected.arch)
        logits, own = _compare(expected, found, tokens, positions)
        # The figures say what a cast and the norm's offset cost.
        offset = expected.centres_delta_norm != found.centres_delta_norm
        if dtype != "keep" or (offset and expected.arch.delta_key_heads):
            logits = forward(consumer_of(source, reader, "keep", tick), tokens, positions)
        return Logits(
            largest=float(np.abs(logits).max()),
            max_difference=float(np.abs(logits - own).max()),
            same_top_token=float(np.mean(logits.argmax(-1) == own.argmax(-1))),
        )


def _inputs(arch: Decoder) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    tokens = np.append(random.integers(arch.vocab_size, size=TOKENS - 2), [0, arch.vocab_size - 1])
    # Spread over the whole context: a wrong RoPE scaling shows only at a distance.
    positions = np.geomspace(1, max(arch.context_length, TOKENS), TOKENS).astype(int)
    positions = np.maximum(positions - 1, np.arange(TOKENS))
    return tokens, positions % arch.context_length if arch.learned_positions else positions


def _compare(
    expected: Consumer, found: Consumer, tokens: Array, positions: Array
) -> tuple[Array, Array]:
    """The logits of both, if all their steps agree."""
    arch, models = expected.arch, (expected, found)
    in_mlps = _BETWEEN_GELUS if arch.mlp_activation.startswith("gelu") else TOLERANCE

    def in_step(both: Iterable[Iterable[Step]], x: Array, own: Array) -> tuple[Array, Array]:
        """Each step of the output also gets the source's input, so that noise cannot pile up."""
        for reference, step in zip(*both, strict=True):
            wanted = reference.function(x)
            on_same_input, on_own = np.split(step.function(np.concatenate([x, own])), 2)
            tolerance = in_mlps if step.name.endswith("MLP") else TOLERANCE
            _require_close(step.name, wanted, on_same_input, tolerance)
            x, own = (x + wanted, own + on_own) if step.residual else (wanted, on_own)
        return x, own

    x, own = (passes.embedded(model, tokens, positions) for model in models)
    _require_close("the embedding", x, own, TOLERANCE)
    x, own = in_step((passes.trunk(model, positions) for model in models), x, own)
    logits = in_step(([Step("the head", model.logits)] for model in models), x, own)
    for layer in range(arch.num_layers, arch.num_layers + arch.mtp_layers):
        x, own = in_step((passes.mtp(model, layer, tokens, positions) for model in models), x, own)
    return logits[0][0], logits[1][0]


def _require_close(name: str, expected: Array, found: Array, tolerance: float) -> None:
    if not np.isfinite(expected).all():
        raise CkptflowError(
            f"The source itself gives inf or NaN at {name}, so logits prove nothing. "
            "To convert it all the same, use verify=exact."
        )
    gap, scale = np.abs(expected - found).max(), np.abs(expected).max()
    if not gap <= tolerance * scale:
        raise VerificationError(
            f"Verification failed: the forward passes first differ at {name}, by {gap:.3g} "
            f"where values reach {scale:.3g}."
        )
