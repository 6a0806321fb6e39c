"""Loads a source as its family or, where that would lose something, with its own keys."""

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, ImpossibleSettingsError, is_retryable, join_first_few
from ckptflow.compat.first_release import was_unsupported_in_0_1
from ckptflow.families import Unsupported
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.layouts.hf.adapter import LoraAdapter
from ckptflow.source.completeness import check_completeness
from ckptflow.source.coverage import account_for_files
from ckptflow.source.describe import describe_source, sidecar_of
from ckptflow.source.locate import SourceFiles, locate, with_default_base
from ckptflow.source.rename import extra_keys, rename
from ckptflow.source.settings import RAW, Source
from ckptflow.storage import Place

_OTHER_KEYS = "its family would write other keys"


def load(source: Source) -> Checkpoint:
    """Read headers and configs, and resolve the architecture."""
    located = locate(source)
    if located.layout == LoraAdapter.name:
        source = with_default_base(source)
    return account_for_files(_load_located(located, source), located, source)


def _load_located(located: SourceFiles, source: Source) -> Checkpoint:
    if source.treat_as == RAW:
        return _load_raw(located, source, "source.treat_as=raw")
    is_plain_copy = sidecar_of(located).family == Unsupported.category
    if is_plain_copy and not (
        source.resharding or source.settings or source.base or source.override
    ):
        return _open_plain_copy(located, source)
    return _load_checked(located, source)


def load_with_architecture(source: Source) -> Checkpoint:
    """Even if it is re-sharded under its own names."""
    return load(replace(source, keep_source_keys=False, resharding=False))


def _load_raw(located: SourceFiles, source: Source, why: str) -> Checkpoint:
    if LAYOUTS[located.layout].group != "hf":
        raise CkptflowError(
            f"source.treat_as=raw copies tensors under Hugging Face's names, and {located.path} "
            f"is in the {located.layout} layout. Leave it out."
        )
    checkpoint = describe_source(located, replace(source, keep_source_keys=True))
    described = replace(checkpoint.description, unsupported_reason=why, completeness_unchecked=why)
    return replace(checkpoint, description=described)


def _open_plain_copy(located: SourceFiles, source: Source) -> Checkpoint:
    """An output that was written with no architecture check opens as it was written.

    Only for looking at it: converting it again is refused, as for any incomplete model.
    """
    try:
        checkpoint = _load_checked(located, source)
        rename(checkpoint)
    except CkptflowError as error:
        if is_retryable(error):
            raise
        checkpoint = _load_raw(located, source, "it does not match its config")
        warnings = [*checkpoint.description.warnings, str(error)]
        return replace(checkpoint, description=replace(checkpoint.description, warnings=warnings))
    return checkpoint


def _load_checked(located: SourceFiles, source: Source) -> Checkpoint:
    """Whatever this returns is complete, or says that its completeness was not checked."""
    keeps_keys = _always_kept_its_keys(located, source)
    as_saved = not (source.settings or source.base or source.override)
    try:
        checkpoint = describe_source(located, source)
    except ImpossibleSettingsError as error:
        if not (keeps_keys and as_saved):
            raise
        # The settings that decide the tensors are then checked on their own.
        why = str(error).rstrip(".")
        return _load_with_source_keys(located, source, why, [f"Its config is copied. {why}."])
    if isinstance(checkpoint.description.arch, Unsupported):
        return check_completeness(checkpoint)
    if keeps_keys and as_saved and (extra := extra_keys(checkpoint)):
        why = f"its config has no place for {join_first_few(extra)}"
        return _load_with_source_keys(located, source, why, [])
    if not source.resharding or LAYOUTS[located.layout].group != "hf":
        return checkpoint
    kept_before = sidecar_of(located).family == Unsupported.category
    may_keep_keys = keeps_keys and not source.override  # an override needs the family's config
    if checkpoint.vision_encoder or (
        may_keep_keys and (kept_before or _has_other_keys(checkpoint))
    ):
        return _reshard_with_source_keys(located, source, checkpoint)
    return checkpoint


def _always_kept_its_keys(located: SourceFiles, source: Source) -> bool:
    """Whether every release has re-sharded this kind of model with the source's own keys."""
    if source.keep_source_keys or source.dequantize or "vision" in source.skip:
        return False
    if located.layout not in (hf.HuggingFace.name, hf.HuggingFaceBin.name):
        return False
    return was_unsupported_in_0_1(hf.read_config(Place(located.root)))


def _has_other_keys(checkpoint: Checkpoint) -> bool:
    """Whether the family's writer would rename, drop or compare any of the source's tensors."""
    description = checkpoint.description
    arch = description.arch
    entries = LAYOUTS[description.layout].entries(arch, description.options)
    written = {entry.key for entry in entries if entry.name not in arch.ties()}
    replicas = rename(checkpoint).replicas
    return bool(replicas) or checkpoint.renamed or checkpoint.stored[""].keys() != written


def _reshard_with_source_keys(
    located: SourceFiles, source: Source, as_family: Checkpoint
) -> Checkpoint:
    if source.override:
        raise CkptflowError(
            f"{located.path} has a vision encoder, so its config.json is copied as it is, and "
            "source.override cannot apply. Edit that file, or set source.skip=[vision]."
        )
    warnings = as_family.description.warnings if source.settings else []
    checkpoint = _load_with_source_keys(located, source, _OTHER_KEYS, warnings)
    notes = [*checkpoint.description.notes, "Its keys and config stay as they are."]
    return replace(checkpoint, description=replace(checkpoint.description, notes=notes))


def _load_with_source_keys(
    located: SourceFiles, source: Source, why: str, warnings: list[str]
) -> Checkpoint:
    checkpoint = describe_source(located, replace(source, keep_source_keys=True, settings={}))
    warnings = list(dict.fromkeys(warnings + checkpoint.description.warnings))
    description = replace(checkpoint.description, unsupported_reason=why, warnings=warnings)
    return check_completeness(replace(checkpoint, description=description))
