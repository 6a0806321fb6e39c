"""The ``load`` step: reads a source as its architecture or, where it must, with its own keys."""

from msgspec.structs import replace

from ckptflow.base.errors import (
    CkptflowError,
    ImpossibleSettingsError,
    is_retryable,
    join_first_few,
)
from ckptflow.compat import source_keys
from ckptflow.families import Decoder, Unsupported
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.layouts.hf.sharded import Sharded
from ckptflow.source import from_base
from ckptflow.source.completeness import check_completeness
from ckptflow.source.computed import read_base_quantization
from ckptflow.source.coverage import account_for_files
from ckptflow.source.describe import describe_source, read_own_sidecar
from ckptflow.source.locate import Locator, SourceFiles
from ckptflow.source.rename import extra_keys, rename
from ckptflow.source.settings import RAW, Source


def load(source: Source, locator: Locator | None = None) -> Checkpoint:
    """Read headers and configs, and resolve the architecture."""
    locator = locator or Locator()
    located, source = locator.find_files(source), locator.with_default_base(source)
    if source.from_base:
        checkpoint = from_base.add_components(describe_source(located, source), located, source)
    elif source.treat_as == RAW:
        checkpoint = _load_raw(located, source, "source.treat_as=raw")
    elif _was_copied_as_it_is(located) and not (source.resharding or source.is_amended):
        checkpoint = _open_copied_output(located, source)
    else:
        checkpoint = _load_and_check(located, source)
    if source.quantize == "base":
        checkpoint = checkpoint.described_with(base_quantization=read_base_quantization(source))
    return account_for_files(checkpoint, located, source)


def load_with_architecture(source: Source, locator: Locator | None = None) -> Checkpoint:
    """Load a source as its architecture, even if a conversion re-shards it with its own keys."""
    return load(replace(source, keep_source_keys=False, resharding=False), locator)


def _was_copied_as_it_is(located: SourceFiles) -> bool:
    """Return whether the source is an output that ckptflow wrote with its own source's keys."""
    return read_own_sidecar(located).category == Unsupported.category


def _load_raw(located: SourceFiles, source: Source, reason: str) -> Checkpoint:
    """Load the tensors under their own keys, and check nothing."""
    if LAYOUTS[located.layout].group != "hf":
        raise CkptflowError(
            f"source.treat_as=raw copies tensors under Hugging Face's names, and {located.path} "
            f"is in the {located.layout} layout. Leave it out."
        )
    checkpoint = describe_source(located, replace(source, keep_source_keys=True))
    return checkpoint.described_with(unsupported_reason=reason, completeness_unchecked=reason)


def _open_copied_output(located: SourceFiles, source: Source) -> Checkpoint:
    """Open an output that was written with no architecture check, even if it fails that check.

    This is for inspecting and comparing it. Converting an incomplete model is still refused.
    """
    try:
        checkpoint = _load_and_check(located, source)
        rename(checkpoint)  # raises an error if a tensor is missing or has a wrong shape
    except CkptflowError as error:
        if is_retryable(error):
            raise
        checkpoint = _load_raw(located, source, "it does not match its config")
        return checkpoint.described_with(warnings=[*checkpoint.description.warnings, str(error)])
    return checkpoint


def _load_and_check(located: SourceFiles, source: Source) -> Checkpoint:
    """Return a checkpoint that is complete, or that says that its completeness was not checked."""
    may_keep_keys = source_keys.may_keep_keys(located, source)
    try:
        checkpoint = describe_source(located, source)
    except ImpossibleSettingsError as error:
        if not may_keep_keys or source.is_amended:
            raise
        # The settings that decide the tensors' keys and shapes are then checked on their own.
        reason = str(error).rstrip(".")
        return _load_with_source_keys(located, source, reason, [f"Its config is copied. {reason}."])
    if isinstance(checkpoint.description.arch, Unsupported):
        return check_completeness(checkpoint)
    if checkpoint.description.attachments.original_class:  # its tensors must match exactly
        return checkpoint
    if may_keep_keys and not source.is_amended and (extra := extra_keys(checkpoint)):
        reason = f"its config has no place for {join_first_few(extra)}"
        return _load_with_source_keys(located, source, reason, [])
    if not source.resharding or LAYOUTS[located.layout].group != "hf":
        return checkpoint
    keeps_keys = (
        may_keep_keys
        and not source.override  # which needs the config to be rewritten
        and (_was_copied_as_it_is(located) or source_keys.would_be_renamed(checkpoint))
    )
    if keeps_keys or _keeps_keys_of_vision_model(checkpoint):
        return _reshard_with_source_keys(located, source, checkpoint.description.warnings)
    return checkpoint


def _keeps_keys_of_vision_model(checkpoint: Checkpoint) -> bool:
    """Return whether it has a vision encoder, and so keeps its keys in a Hugging Face output.

    A trainer's shards get the publisher's keys instead, unless they have tensors besides those.
    """
    description = checkpoint.description
    if not isinstance(description.arch, Decoder) or VISION not in description.arch.components:
        return bool(description.vision_problem)
    return not isinstance(LAYOUTS[description.layout], Sharded) or bool(extra_keys(checkpoint))


def _reshard_with_source_keys(
    located: SourceFiles, source: Source, warnings: list[str]
) -> Checkpoint:
    """Load a supported model again, for a Hugging Face output that keeps its keys and config."""
    if source.override:
        raise CkptflowError(
            f"{located.path} has a vision encoder, so its config.json is copied as it is, and "
            "source.override cannot apply. Edit that file, or set source.skip=[vision]."
        )
    reason = "its family would write other keys"
    # model.* is ignored from here on, so keep the warnings that say where it disagrees.
    checkpoint = _load_with_source_keys(
        located, source, reason, warnings if source.settings else []
    )
    notes = [*checkpoint.description.notes, "Its keys and config stay as they are."]
    return checkpoint.described_with(notes=notes)


def _load_with_source_keys(
    located: SourceFiles, source: Source, reason: str, warnings: list[str]
) -> Checkpoint:
    """Load the tensors under their own keys, and check that the model has all that it needs."""
    checkpoint = describe_source(located, replace(source, keep_source_keys=True, settings={}))
    warnings = list(dict.fromkeys(warnings + checkpoint.description.warnings))
    checkpoint = checkpoint.described_with(unsupported_reason=reason, warnings=warnings)
    return check_completeness(checkpoint)
