"""Loads a source: as its family, or where that would lose something, under its own names."""

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Opaque
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import Checkpoint, Model
from ckptflow.source.describe import sidecar_of, with_its_base
from ckptflow.source.locate import SourceFiles, locate, with_default_base
from ckptflow.source.rename import rename
from ckptflow.source.settings import Source
from ckptflow.storage import Place

_OTHER_KEYS = "its family would write other keys"


def load(source: Source) -> Checkpoint:
    """Read headers and configs, and resolve the architecture."""
    source = with_default_base(source)
    located = locate(source)
    if _was_opaque_at_first(located, source):
        return _whatever_its_family_says(located, source)
    checkpoint = with_its_base(located, source)
    if source.resharding and checkpoint.tower and LAYOUTS[located.layout].source == "hf":
        return _resharded(located, source, checkpoint)
    return checkpoint


def _whatever_its_family_says(located: SourceFiles, source: Source) -> Checkpoint:
    """What 0.1.0 read as opaque is still read, and still re-sharded whole."""
    try:
        checkpoint = with_its_base(located, source)
        model = rename(checkpoint)
    except CkptflowError as error:
        if source.facts or source.base:  # then it is those that are meant to fit
            raise
        why = str(error).rstrip(".")
        warning = f"Read under its own names, and not as its family. {why}."
        return _under_its_own_names(located, source, why, [warning], [])
    if isinstance(checkpoint.description.arch, Opaque):
        return checkpoint
    was_opaque = sidecar_of(located).family == Opaque.family
    if source.resharding and (was_opaque or not _is_written_as_it_is(checkpoint, model)):
        return _resharded(located, source, checkpoint)
    return checkpoint


def load_as_its_family(source: Source) -> Checkpoint:
    """Even if it is re-sharded under its own names."""
    return load(replace(source, opaque=False, resharding=False))


def _was_opaque_at_first(located: SourceFiles, source: Source) -> bool:
    if source.opaque or source.dequantize or "vision" in source.skip:
        return False
    if located.layout not in (hf.HuggingFace.name, hf.HuggingFaceBin.name):
        return False
    return hf.decoder.was_opaque(hf.read_config(Place(located.root)))


def _is_written_as_it_is(checkpoint: Checkpoint, model: Model) -> bool:
    description = checkpoint.description
    if checkpoint.tower or checkpoint.renamed or model.replicas:
        return False
    arch = description.arch
    entries = LAYOUTS[description.layout].entries(arch, description.options)
    return checkpoint.stored[""].keys() == {e.key for e in entries if e.name not in arch.ties()}


def _resharded(located: SourceFiles, source: Source, as_its_family: Checkpoint) -> Checkpoint:
    note = "Its keys and config stay as they are, so it counts as a model of no known family."
    warnings = as_its_family.description.warnings if source.facts else []
    return _under_its_own_names(located, source, _OTHER_KEYS, warnings, [note])


def _under_its_own_names(
    located: SourceFiles, source: Source, why: str, warnings: list[str], notes: list[str]
) -> Checkpoint:
    checkpoint = with_its_base(located, replace(source, opaque=True, facts={}))
    description = replace(
        checkpoint.description,
        no_family=why,
        warnings=list(dict.fromkeys(warnings + checkpoint.description.warnings)),
        notes=checkpoint.description.notes + notes,
    )
    return replace(checkpoint, description=description)
