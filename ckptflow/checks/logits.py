"""``verify=logits``: one float32 forward pass of source and output, streamed by slices of rows."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, VerificationError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.checks.reference import decoder
from ckptflow.checks.reference.decoder import ForwardPass, Operation
from ckptflow.checks.reference.megatron import MegatronModel
from ckptflow.checks.reference.registry import BY_BLOCK
from ckptflow.checks.reference.weights import StoredModel
from ckptflow.families import Decoder, Unsupported
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint, Description
from ckptflow.layouts.entries import build_stored
from ckptflow.output.manifest import Logits
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.operations import rotary
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

TOKENS = 16
# As a share of an operation's largest output. Summing in another order gives about 1e-6.
TOLERANCE = 5e-4
_GELU_TOLERANCE = 2e-5  # its exact and tanh forms differ by less than TOLERANCE


def require_runnable(description: Description) -> None:
    """Raise an error if the reference forward pass does not implement a block or a setting."""
    arch = description.arch
    if not isinstance(arch, Decoder):
        advice = f" {Unsupported.ADVICE}" if isinstance(arch, Unsupported) else ""
        raise CkptflowError(
            f"verify=logits covers the decoder families, and this is a {arch.TITLE}. "
            f"Use verify=exact.{advice}"
        )
    implemented_settings = set(decoder.SETTINGS)
    missing_blocks = [block.__name__ for block in arch.family.outer_blocks]
    for block in arch.family.blocks:
        if reference := BY_BLOCK.get(block):
            implemented_settings.update(reference.settings or block.setting_types())
        else:
            missing_blocks.append(block.__name__)
    if unsupported := missing_blocks or arch.without(VISION).settings_beyond(implemented_settings):
        raise CkptflowError(
            f"verify=logits cannot run {' or '.join(unsupported)}. Use verify=exact."
        )


def open_model(
    checkpoint: Checkpoint, reader: Reader, dtype: str = "keep", tick: Tick = no_tick
) -> StoredModel:
    """Return a checkpoint's weights for the reference forward pass, to be read as ``dtype``."""
    require_runnable(checkpoint.description)
    is_megatron = LAYOUTS[checkpoint.description.layout].group == "megatron"
    return (MegatronModel if is_megatron else StoredModel)(checkpoint, dtype, reader, tick)


def forward(model: StoredModel, tokens: Array, positions: Array) -> Array:
    """Return the logits of one sequence."""
    forward_pass = ForwardPass(model, tokens, positions)
    hidden = decoder.run(forward_pass.text_operations(), forward_pass.embed())
    return forward_pass.logits(hidden[0])


def with_tensors(checkpoint: Checkpoint, logical: dict[str, Tensor]) -> Checkpoint:
    """Return the checkpoint as it would be with these logical tensors, in Hugging Face's order.

    Only the stored tensors that are made of these are replaced. A mistake in the layout's table
    cancels out here if they were read through that table, and so still shows in the logits.
    """
    description = checkpoint.description
    layout, arch = LAYOUTS[description.layout], description.stored_arch
    if layout.rotary_order(arch) == "pairs":
        heads = {name: size for name, size in arch.rotary_tensors().items() if name in logical}
        logical = logical | {name: rotary(logical[name], heads[name], False) for name in heads}
    stored = {rank: dict(tensors) for rank, tensors in checkpoint.stored.items()}
    for entry in layout.entries(arch, description.options):
        if entry.name in logical and entry.key in stored.get(entry.rank, {}):
            stored[entry.rank][entry.key] = build_stored(entry, logical)
    return replace(checkpoint, stored=stored)


def check_logits(
    source: Checkpoint,
    output: Checkpoint,
    dtype: str,
    tick: Tick = no_tick,
    unquantised: Checkpoint | None = None,
) -> Logits:
    """Run source and output on the same tokens, and return how far their logits are apart.

    Raise an error at the first operation on which they differ. For that comparison the source is
    cast to ``dtype``, and rounded as the output's layout rounds. A quantised output would differ
    at once, so ``unquantised`` stands in for it there. It has the weights that were encoded.
    """
    with Reader() as reader, np.errstate(all="ignore"):
        source_model = open_model(source, reader, dtype, tick)
        output_model = open_model(unquantised or output, reader, "keep", tick)
        source_model.rounds_like = output_model
        tokens, positions = _make_inputs(source_model.arch)
        source_logits, output_logits = _compare(
            ForwardPass(source_model, tokens, positions),
            ForwardPass(output_model, tokens, positions),
        )
        # The figures must include the cost of rounding, so run the source again without it.
        layout_may_round = any(
            BY_BLOCK[block].rounds_by_layout for block in source_model.arch.family.blocks
        )
        layouts = {(model.layout, model.stack) for model in (source_model, output_model)}
        if dtype != "keep" or (layout_may_round and len(layouts) > 1):
            source_logits = forward(open_model(source, reader, "keep", tick), tokens, positions)
        if unquantised:
            output_logits = forward(open_model(output, reader, "keep", tick), tokens, positions)
        ran = list(source_model.arch.components)
        return Logits(
            components=ran,
            not_run=[name for name in output.description.arch.components if name not in ran],
            largest=float(np.abs(source_logits).max()),
            max_difference=float(np.abs(source_logits - output_logits).max()),
            same_top_token=float(np.mean(source_logits.argmax(-1) == output_logits.argmax(-1))),
        )


def _make_inputs(arch: Decoder) -> tuple[Array, Array]:
    """Return the tokens and their positions."""
    random = np.random.default_rng(0)
    tokens = np.append(random.integers(arch.vocab_size, size=TOKENS - 2), [0, arch.vocab_size - 1])
    # Spread over the whole context: a wrong RoPE scaling shows only at a distance.
    positions = np.geomspace(1, max(arch.context_length, TOKENS), TOKENS).astype(int)
    positions = np.maximum(positions - 1, np.arange(TOKENS))
    if arch.learned_positions:  # their table may have fewer than TOKENS rows
        positions = positions % arch.context_length
    return tokens, positions


def _compare(source: ForwardPass, output: ForwardPass) -> tuple[Array, Array]:
    """Return the logits of both, or raise an error at the first operation on which they differ."""
    has_gelu = source.model.arch.settings["mlp_activation"].startswith("gelu")

    def run_both(
        references: Iterable[Operation], operations: Iterable[Operation], x: Array, y: Array
    ) -> tuple[Array, Array]:
        """Run the source's operations on ``x`` and the output's on ``y``, and return both results.

        Each of the output's operations is also run on ``x``, and compared with the source's on
        that same input.
        """
        for reference, operation in zip(references, operations, strict=True):
            for expected_probe, probe in zip(reference.probes, operation.probes, strict=True):
                _require_close(probe.name, expected_probe.function(x), probe.function(x), TOLERANCE)
            expected = reference.function(x)
            on_x, on_y = np.split(operation.function(np.concatenate([x, y])), 2)
            is_gelu = has_gelu and operation.name.endswith("MLP")
            _require_close(
                operation.name, expected, on_x, _GELU_TOLERANCE if is_gelu else TOLERANCE
            )
            if operation.is_residual:
                x, y = x + expected, y + on_y
            else:
                x, y = expected, on_y
        return x, y

    x, y = source.embed(), output.embed()
    _require_close("the embedding", x, y, TOLERANCE)
    x, y = run_both(source.text_operations(), output.text_operations(), x, y)
    heads = [Operation("the head", source.logits)], [Operation("the head", output.logits)]
    source_logits, output_logits = run_both(*heads, x, y)
    if source.model.arch.mtp_layers:  # the output may have the base's
        run_both(source.mtp_operations(), output.mtp_operations(), x, y)
    return source_logits[0], output_logits[0]  # the batch has one sequence


def _require_close(name: str, expected: Array, found: Array, tolerance: float) -> None:
    if not np.isfinite(expected).all():
        raise CkptflowError(
            f"The source itself gives inf or NaN at {name}, so logits prove nothing. "
            "To convert it all the same, use verify=exact."
        )
    gap, scale = np.abs(expected - found).max(), np.abs(expected).max()
    if not gap <= tolerance * scale:  # written so that a NaN fails too
        raise VerificationError(
            f"Verification failed: the forward passes first differ at {name}, by {gap:.3g} "
            f"where values reach {scale:.3g}."
        )
