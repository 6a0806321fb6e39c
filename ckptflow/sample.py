"""Seeded random weights of a real model's shapes, written by the same streaming engine."""

from pathlib import Path

import xxhash

from ckptflow import conversion
from ckptflow.base.errors import CkptflowError
from ckptflow.checks import published
from ckptflow.families.base import Architecture, Facts
from ckptflow.families.variants import VARIANTS
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Attachments, Description, Model
from ckptflow.output.destination import Destination
from ckptflow.output.manifest import Manifest
from ckptflow.output.plan import Plan, split
from ckptflow.output.settings import Request, Target
from ckptflow.source.facts import build
from ckptflow.source.settings import Source
from ckptflow.tensors.recipes import Noise, Shape, Tensor
from ckptflow.tensors.stream import Tick, no_tick


def plan_sample(facts: Facts, target: Target, seed: int = 0) -> Plan:
    """``target.dtype`` is the dtype of the weights."""
    layout = LAYOUTS[target.layout]
    fitting: list[type[Architecture]] = [
        family for family in layout.families if set(facts) <= set(family.__struct_fields__)
    ]
    if not fitting:
        raise CkptflowError(f"No family in the {layout.name} layout has {', '.join(facts)}.")
    if variant := VARIANTS.get(facts.get("model_type", "")):
        facts = {"qkv_bias": variant.qkv_bias, "qk_norm": variant.qk_norm} | facts
    arch = build(fitting[0], facts, "the preset")
    ties = arch.ties()
    tensors = {
        name: _noise(ties.get(name, name), shape, target.dtype, seed)
        for name, shape in arch.shapes().items()
    }
    attachments = Attachments(random_weights=True)
    description = Description(
        path=f"seed {seed}", layout="random", arch=arch, attachments=attachments
    )
    return split(Model(description, tensors, layout.rotary), target)


def _noise(name: str, shape: Shape, dtype: str, seed: int) -> Tensor:
    """Scaled so that activations stay near 1, and every tensor matters to the logits."""
    mean, deviation = (1.0, 0.1) if name.endswith("norm") else (0.0, 0.1)
    if len(shape) == 2:
        deviation = shape[1] ** -0.5
    return Noise(dtype, shape, xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()), mean, deviation)


def write_sample(
    plan: Plan, target: Target, output: str, overwrite: bool, tick: Tick = no_tick
) -> tuple[Path, Manifest]:
    """An earlier sample is replaced; real weights never are, unless we converted them and may."""
    destination = Destination(output)
    destination.require_usable(plan.source)
    with destination.locked():
        earlier = published.require_only_ours(destination.path)
        if earlier and earlier.source.layout != "random" and not overwrite:
            raise CkptflowError(
                f"{destination.path} holds a conversion. Set output.overwrite=true to replace it "
                "with random weights, or choose another output.path."
            )
        staging = destination.stage(plan)
        receipts, files = conversion.write(plan, staging, tick)
        request = Request(
            source=Source(path=plan.source.path), target=target, output=output, overwrite=overwrite
        )
        return destination.path, conversion.publish(
            request, plan, destination, staging, files, conversion.UNVERIFIED, receipts, {}
        )
