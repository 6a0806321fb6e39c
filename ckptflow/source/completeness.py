"""Checks that a model which keeps its own keys and config has every tensor that it needs.

Such a model is copied as an unsupported architecture is. But where its ``model_type`` is supported,
the config still says which tensors there must be, whatever else it says.
"""

from msgspec.structs import replace

from ckptflow.base.errors import UnsupportedError, join_first_few
from ckptflow.containers.state_dict import strip_wrappers
from ckptflow.families.registry import find_vision_family
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import Checkpoint, Description
from ckptflow.layouts.hf.multimodal_config import read_vision_settings
from ckptflow.layouts.hf.shape_settings import shape_settings
from ckptflow.source.rename import extra_keys, rename
from ckptflow.source.resolve import OutsideSettings, resolve_settings
from ckptflow.source.vision import resolve_with_vision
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
    if unchecked := as_supported.description.completeness_unchecked:
        checkpoint = checkpoint.described_with(completeness_unchecked=unchecked)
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
    whole_config = checkpoint.description.attachments.hf_config
    config = shape_settings(whole_config, checkpoint.stored[""])
    family = find_vision_family(whole_config.get("model_type"))
    vision_settings = read_vision_settings(whole_config, family) if family else {}
    reader = hf.choose_reader(config, {})
    stored = checkpoint.stored[""]
    # An output of ckptflow stores tied weights once, and records their other names.
    ties = checkpoint.description.arch.ties()
    shared = {alias: stored[name] for alias, name in ties.items() if name in stored}
    parsed = reader(config, strip_wrappers(shared | stored, Place(path)), vision_settings)

    def describe(outside: OutsideSettings) -> Description:
        return Description(
            path=path, layout="hf", arch=resolve_settings(parsed, outside, path).arch
        )

    outside = OutsideSettings(recorded=vision_settings)
    description, undescribed = resolve_with_vision(LAYOUTS["hf"], parsed, outside, describe)
    unchecked = ""
    if undescribed:
        unchecked = "it has a vision encoder"
    elif family and VISION not in description.arch.components:
        unchecked = "its config has a vision encoder, and its files have none"
    return Checkpoint(replace(description, completeness_unchecked=unchecked), parsed.stored)
