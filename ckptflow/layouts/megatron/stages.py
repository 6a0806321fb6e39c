"""Which layers each pipeline stage holds."""

from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.checkpoint import Options


def stage_layers(layers: int, options: Options) -> tuple[int, ...]:
    """The layer count of each virtual stage in running order, by Megatron's own rule.

    Chunk v of pipeline rank p is stage ``v * pp + p``.
    """
    pp, vpp = options.pp, options.vpp
    given = {0: options.first_stage_layers, pp - 1: options.last_stage_layers}
    uneven = options.first_stage_layers or options.last_stage_layers
    if pp == 1 and (vpp > 1 or uneven):
        raise CkptflowError("target.vpp and uneven stages need target.pp of 2 or more.")
    fixed = {rank: count for rank, count in given.items() if count}
    rest, others = layers - sum(fixed.values()), pp - len(fixed)
    if (rest <= 0 or rest % others) if others else rest:
        if uneven:
            raise CkptflowError(
                f"Of {layers} layers, the first and last stages leave {rest}, which the other "
                f"{others} stages cannot share evenly. Change target.first_stage_layers or "
                "target.last_stage_layers."
            )
        valid = ", ".join(str(n) for n in range(1, layers + 1) if layers % n == 0)
        raise CkptflowError(
            f"target.pp={pp} does not divide the {layers} layers. Valid sizes: {valid}. "
            "For others, set target.first_stage_layers and target.last_stage_layers."
        )
    counts = [fixed.get(rank) or rest // others for rank in range(pp)]
    if any(count % vpp for count in counts):
        valid = ", ".join(str(n) for n in range(1, layers) if not any(c % n for c in counts))
        raise CkptflowError(
            f"target.vpp={vpp} does not divide the stages' {counts} layers. Valid sizes: {valid}."
        )
    return tuple(count // vpp for count in counts) * vpp


def routes(counts: tuple[int, ...]) -> list[tuple[int, int]]:
    """For each layer of the model: its virtual stage, and its number there."""
    return [(stage, local) for stage, count in enumerate(counts) for local in range(count)]
