"""Assigns layers to pipeline stages."""

import re

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.checkpoint import Options

_MAX_LAYOUT_LENGTH = 2 * limits.REPEATS


def count_stage_layers(layers: int, options: Options) -> tuple[int, ...]:
    """Return the layer count of each virtual stage in running order, by Megatron's own rule.

    Chunk v of pipeline rank p is stage ``v * pp + p``.
    """
    pp, vpp = options.pp, options.vpp
    requested = {0: options.first_stage_layers, pp - 1: options.last_stage_layers}
    uneven = options.first_stage_layers or options.last_stage_layers
    if pp == 1 and (vpp > 1 or uneven):
        raise CkptflowError("target.vpp and uneven stages need target.pp of 2 or more.")
    fixed = {rank: count for rank, count in requested.items() if count}
    remaining_layers = layers - sum(fixed.values())
    other_ranks = pp - len(fixed)
    if other_ranks:
        divides_evenly = remaining_layers > 0 and remaining_layers % other_ranks == 0
    else:
        divides_evenly = remaining_layers == 0
    if not divides_evenly:
        if uneven:
            raise CkptflowError(
                f"Of {layers} layers, the first and last stages leave {remaining_layers}, which "
                f"the other {other_ranks} stages cannot share evenly. Change "
                "target.first_stage_layers or target.last_stage_layers."
            )
        valid = ", ".join(str(size) for size in range(1, layers + 1) if layers % size == 0)
        raise CkptflowError(
            f"target.pp={pp} does not divide the {layers} layers. Valid sizes: {valid}. "
            "For others, set target.first_stage_layers and target.last_stage_layers, or "
            "target.pipeline."
        )
    counts = [fixed.get(rank) or remaining_layers // other_ranks for rank in range(pp)]
    if any(count % vpp for count in counts):
        valid = ", ".join(
            str(size) for size in range(1, layers) if not any(count % size for count in counts)
        )
        raise CkptflowError(
            f"target.vpp={vpp} does not divide the stages' {counts} layers. Valid sizes: {valid}."
        )
    return tuple(count // vpp for count in counts) * vpp


def routes(counts: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return each layer's virtual stage, and its index within that stage."""
    return [(stage, local) for stage, count in enumerate(counts) for local in range(count)]


def with_stages(options: Options, layers: int, mtp_layers: int) -> Options:
    """Return the options with each stage's layer count, from the sizes or a layout string."""
    if options.pipeline is None:
        return replace(options, stage_layers=count_stage_layers(layers, options))
    stages = _expand_layout(options.pipeline).split("|")
    vpp, remainder = divmod(len(stages), options.pp)
    mtp_stages = [number for number, stage in enumerate(stages) if "m" in stage]
    problem = None
    # In Megatron's layout string, E is the embedding, t a layer, m an MTP layer and L the loss.
    if "".join(stages) != "E" + "t" * layers + "m" * mtp_layers + "L":
        problem = f"must have E, {layers} times t, {mtp_layers} times m, and L, in that order"
    elif "E" not in stages[0] or "L" not in stages[-1]:
        problem = "must begin with E and end with L"
    elif remainder or options.vpp not in (1, vpp) or (vpp > 1 and options.pp == 1):
        problem = f"has {len(stages)} stages, which must be target.pp x target.vpp"
    elif len(mtp_stages) > 1 or any(
        _is_too_early_for_mtp(stage, vpp, options.pp) for stage in mtp_stages
    ):
        problem = "must have every m on one stage: the last of a rank, and not of the first rank"
    elif options.first_stage_layers or options.last_stage_layers:
        problem = "takes the place of target.first_stage_layers and target.last_stage_layers"
    if problem:
        raise CkptflowError(f"target.pipeline={options.pipeline:.200} {problem}.")
    counts = tuple(stage.count("t") for stage in stages)
    mtp_stage = mtp_stages[0] if mtp_stages and mtp_stages[0] != len(stages) - 1 else None
    return replace(options, vpp=vpp, stage_layers=counts, mtp_stage=mtp_stage)


def _is_too_early_for_mtp(stage: int, vpp: int, pp: int) -> bool:
    """Return whether the stage is on the first rank, or is not the last chunk of its rank."""
    return pp > 1 and stage <= (vpp - 1) * pp


def _expand_layout(layout: str) -> str:
    """Expand the repeats in a layout string as Megatron does: groups first, then letters."""

    def repeat(match: re.Match[str]) -> str:
        text, times = match[1], int(match[2])
        limits.enforce("A repeat in target.pipeline", len(text) * times, _MAX_LAYOUT_LENGTH)
        return text * times

    layout = layout.replace(",", "")
    for pattern in (r"\(([^()]+)\)\*(\d{1,9})", r"(.)\*(\d{1,9})"):
        limits.enforce("The length of target.pipeline", len(layout), _MAX_LAYOUT_LENGTH)
        layout = re.sub(pattern, repeat, layout)
    return layout
