"""Seeded random weights of a real model's shapes, written by the same streaming engine."""

import xxhash

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner
from ckptflow.checks import published
from ckptflow.conversion import Conversion, Outcome
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Attachments, Description, Model
from ckptflow.model.architecture import Architecture
from ckptflow.model.block import TensorSpec
from ckptflow.model.settings import Settings
from ckptflow.output.settings import Checksum, Request, Target
from ckptflow.source.resolve import build_architecture
from ckptflow.source.settings import Source
from ckptflow.tensors.recipes import Noise, Shape, Tensor


def random_model(settings: Settings, target: Target, seed: int = 0) -> Model:
    """Return a model with these settings and seeded random weights of ``target.dtype``."""
    layout = LAYOUTS[target.layout]
    fitting_families = [
        family
        for family in layout.architectures
        if settings.keys() <= family.setting_types().keys()
    ]
    if not fitting_families:
        raise CkptflowError(f"No family in the {layout.name} layout has {', '.join(settings)}.")
    arch = build_architecture(fitting_families[0], settings, "the preset")
    ties = arch.ties()
    tensors = {
        name: _noise(arch, ties.get(name, name), spec, shape, target.dtype, seed)
        for name, spec, shape in arch.logical_tensors()
    }
    attachments = Attachments(random_weights=True)
    description = Description(
        path=f"seed {seed}", layout="random", arch=arch, attachments=attachments
    )
    return Model(description, tensors, layout.rotary_order(arch))


def _noise(
    arch: Architecture, name: str, spec: TensorSpec, shape: Shape, dtype: str, seed: int
) -> Tensor:
    """Return weights that keep activations near 1, so that every tensor matters to the logits."""
    is_centred = arch.settings.get("norm_type") == "zero_centred" and not spec.never_centred
    mean = 1.0 if name.endswith("norm") and not is_centred else 0.0
    deviation = 0.1
    if arch.keeps_float32(name):
        dtype = "float32"
    if len(shape) == 2:
        deviation = shape[1] ** -0.5
    return Noise(dtype, shape, xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()), mean, deviation)


def write_sample(
    model: Model,
    target: Target,
    output: str,
    overwrite: bool,
    runner: Runner,
    checksum: Checksum = "sha256",
) -> Outcome:
    """Write a model of random weights to ``output``.

    An earlier sample there is replaced. A conversion is replaced only with ``overwrite``, and files
    that ckptflow did not write never are.
    """
    source = Source(path=model.description.path)
    request = Request(
        source=source,
        target=target,
        output=output,
        overwrite=overwrite,
        checksum=checksum,
        verify="none",
    )
    conversion = Conversion(request, runner, model)
    with conversion.destination.locked():
        earlier = published.require_no_foreign_files(conversion.folder)
        if earlier and earlier.source.layout != "random" and not overwrite:
            raise CkptflowError(
                f"{conversion.folder} holds a conversion. Set output.overwrite=true to replace it "
                "with random weights, or choose another output.path."
            )
        return Outcome(conversion.folder, conversion.execute(), False)
