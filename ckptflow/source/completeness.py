"""Checks that a model which keeps its own keys and config has every tensor that it needs.

Such a model is copied as an unsupported architecture is. But where its ``model_type`` is supported,
the config still says which tensors there must be, whatever else it says.
"""

from msgspec.structs import replace

from ckptflow.base.errors import UnsupportedError, join_first_few
from ckptflow.containers.state_dict import strip_wrappers
from ckptflow.layouts import hf
from ckptflow.layouts.checkpoint import Checkpoint, Description
from ckptflow.layouts.hf.shape_settings import shape_settings
from ckptflow.source import skip
from ckptflow.source.rename import extra_keys, rename
from ckptflow.source.resolve import OutsideSettings, resolve_settings
from ckptflow.storage import Place


def check_completeness(checkpoint: Checkpoint) -> Checkpoint:
    """Raise an error if a tensor that the config implies is missing or has the wrong shape.

    Otherwise return the checkpoint with a record of its extra tensors and of what was not checked.
    """
    description = checkpoint.description
    try:
        as_supported = _read_by_shapes(checkpoint)
    except UnsupportedError:
        return checkpoint.described_with(completeness_unchecked="unsupported architecture")
    extra = extra_keys(as_supported)
    unused = set(extra)
    needed = {key: tensor for key, tensor in as_supported.stored[""].items() if key not in unused}
    # Called only for its errors. "" is the only rank of an unsharded checkpoint.
    rename(replace(as_supported, stored={"": needed}))
    if as_supported.vision_encoder:
        checkpoint = checkpoint.described_with(completeness_unchecked="it has a vision encoder")
    if not extra:
        return checkpoint
    assumption = {"extra_tensors": f"that the model does not use {join_first_few(extra, 2)}"}
    warning = f"Its config has no place for {join_first_few(extra)}. They are copied as they are."
    return checkpoint.described_with(
        assumptions_by_setting=description.assumptions_by_setting | assumption,
        warnings=[*description.warnings, warning],
    )


def _read_by_shapes(checkpoint: Checkpoint) -> Checkpoint:
    """Re-read a checkpoint as a supported model, with only the settings for keys and shapes."""
    path = checkpoint.description.path
    config = shape_settings(checkpoint.description.attachments.hf_config, checkpoint.stored[""])
    reader = hf.choose_reader(config, {})
    stored = checkpoint.stored[""]
    # An output of ckptflow stores tied weights once, and records their other names.
    ties = checkpoint.description.arch.ties()
    shared = {alias: stored[name] for alias, name in ties.items() if name in stored}
    parsed = reader(config, strip_wrappers(shared | stored, Place(path)), {})
    vision_encoder = skip.remove_components(parsed, (), path).vision_encoder
    arch = resolve_settings(parsed, OutsideSettings(), path).arch
    return Checkpoint(Description(path=path, layout="hf", arch=arch), parsed.stored, vision_encoder)
