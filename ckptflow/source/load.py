"""Reads a source's headers and configs into a checkpoint."""

import json
from pathlib import Path

from msgspec.structs import replace

from ckptflow.errors import CkptflowError, OtherBaseError
from ckptflow.families import Decoder, Opaque
from ckptflow.families.base import Facts
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.base import Found, Layout, PaddedVocabulary
from ckptflow.layouts.unsupported import refuse_placeholders, refuse_special_tensors
from ckptflow.model import RECORD, Cargo, Checkpoint, Description
from ckptflow.request import Source
from ckptflow.source import cargo, facts, side_files, vocabulary
from ckptflow.source.base_model import NO_BASE, Base, base_from_checkpoint, base_from_config
from ckptflow.source.facts import Statements
from ckptflow.source.locate import Location, locate
from ckptflow.source.record import Record, read_record
from ckptflow.source.tokenizers import Tokenizer, Tokens
from ckptflow.source.vocabulary import Size, Vocabulary

_WRITTEN_OPAQUE = "it was converted as a model of no known family"


def load(location: Location, source: Source) -> Checkpoint:
    try:
        return _load(location, source, _base_of(location, source))
    except OtherBaseError as error:
        if source.base:
            raise
        # The source only led to that folder, so it may hold anything by now.
        checkpoint = _load(location, source, NO_BASE)
        warnings = [*checkpoint.about.warnings, f"Its config was passed over: {error}"]
        return replace(checkpoint, about=replace(checkpoint.about, warnings=warnings))


def load_output(location: Location, whole_record: bool) -> Checkpoint:
    """An output of ours, for verification: as it was written, and from its layout's own config.

    Unless ``whole_record``, ckptflow.json gives only the facts that the layout cannot state, so it
    cannot cover for a config that was written wrongly.
    """
    layout, record = LAYOUTS[location.layout], _record_of(location)
    recorded = record.architecture
    trusted = {n: value for n, value in recorded.items() if whole_record or n in layout.remembers}
    found = _read(location, trusted, NO_BASE, opaque=record.family == Opaque.family())
    if found.vocabulary and found.vocabulary.stated_size:
        found.facts["vocab_size"] = found.vocabulary.stated_size
    # The rest may contradict the config, but not stand in for it.
    recorded = {n: value for n, value in recorded.items() if n in trusted or n in found.facts}
    about = _describe(location, found, Statements(recorded, {}, {}, ""))
    return Checkpoint(about, found.stored)


def _load(location: Location, source: Source, base: Base) -> Checkpoint:
    record, around, path = _record_of(location), location.surroundings, location.path
    found = _read(location, base.facts | source.facts | record.architecture, base, source.opaque)
    refuse_special_tensors(found.stored, path)
    from_deepspeed = any(name.endswith("model_states.pt") for name in location.weights)
    refuse_placeholders(found.stored, path, from_deepspeed)
    _require_same_family(found, base, source, path)
    recorded = record.architecture if record.family == found.family.family() else {}
    said = Statements(recorded, source.facts, base.facts, base.name, record.random_weights)
    tokenizer = Tokenizer(around.side_files)
    trimmed = None
    if found.vocabulary:
        trimmed = _vocabulary(found.vocabulary, said, location, tokenizer)
        said = _without_vocabulary(said)
    if trimmed:
        found.facts["vocab_size"] = trimmed.size
    about = _describe(location, found, said)
    is_hf = LAYOUTS[location.layout].source == "hf"
    own_config = found.hf_config if is_hf else record.hf_config or found.hf_config
    carried, warnings = cargo.gather(about.arch, own_config, base, around, tokenizer)
    has_tokenizer = side_files.has_vocabulary(carried.side_files)
    if isinstance(about.arch, Decoder) and not has_tokenizer and not record.random_weights:
        warnings.append("No tokenizer was found. Set source.tokenizer to bring one along.")
    about = replace(
        about,
        cargo=replace(carried, extras=found.extras, random_weights=record.random_weights),
        unknown_settings=found.unknown_settings + ([] if own_config else base.unknown_settings),
        notes=about.notes + _borrowings(location, source, base),
        warnings=about.warnings + warnings,
    )
    if trimmed:
        about = replace(
            about,
            origins=about.origins | {"vocab_size": trimmed.origin},
            unproven_vocab_size=trimmed.unproven,
            notes=about.notes + trimmed.notes,
            warnings=about.warnings + trimmed.warnings,
        )
    return Checkpoint(about, found.stored)


def _record_of(location: Location) -> Record:
    record = read_record(Path(location.root))
    # Otherwise it came with other weights in the same folder.
    return record if record.layout == location.layout else Record()


def _base_of(location: Location, source: Source) -> Base:
    if not (folder := location.surroundings.base):
        return NO_BASE
    name = "source.base" if source.base else str(Path(folder, hf.CONFIG))
    if Path(folder, hf.CONFIG).is_file():
        return base_from_config(Path(folder, hf.CONFIG), name)
    base = Source(path=source.base or folder, facts=source.facts)
    try:
        return base_from_checkpoint(load(locate(base), base).about, name)
    except CkptflowError as error:
        raise CkptflowError(
            f"source.base has no {hf.CONFIG}, and as a checkpoint: {error}"
        ) from None


def _read(location: Location, known: Facts, base: Base, opaque: bool) -> Found:
    layout, root = LAYOUTS[location.layout], Path(location.root)
    files = list(map(Path, location.weights))
    if not isinstance(layout, hf.HuggingFace):
        return layout.read(files, root, known)
    config = hf.read_config(root)
    if not config and base.family != Decoder.family():  # a decoder's sizes come from its tensors
        config = base.whole_config
    return layout.read_as(config, files, root, known, _WRITTEN_OPAQUE if opaque else "")


def _require_same_family(found: Found, base: Base, source: Source, path: str) -> None:
    if base.family in ("", found.family.family()) or found.family is Opaque:
        return
    why = base.no_family or f"it is a {base.family} model"
    message = f"{base.name} cannot give the facts of {path}: {why}."
    # Where a run leaves its forward pass to that config, what the config says is what it computed.
    stated = found.facts | source.facts
    self_described = "rope_type" in stated and stated.keys() >= found.granted.keys()
    raise OtherBaseError(message) if self_described else CkptflowError(message)


def _describe(location: Location, found: Found, said: Statements) -> Description:
    settled = facts.settle(found, said, location.path)
    about = Description(
        path=location.path,
        layout=location.layout,
        arch=settled.arch,
        options=found.options,
        cargo=Cargo(hf_config_text=json.dumps(found.hf_config)),
        files=location.weights,
        origins=settled.origins,
        assumed=settled.assumed,
        unstated=settled.unstated,
        granted=settled.granted,
        padding_multiples=found.vocabulary.multiples if found.vocabulary else [],
        no_family=found.no_family,
        notes=list(dict.fromkeys(location.notes + found.notes)),
        warnings=settled.warnings,
    )
    _require_possible_split(about, LAYOUTS[location.layout])
    return about


def _require_possible_split(about: Description, layout: Layout) -> None:
    arch, options = about.arch, about.options
    if isinstance(arch, Decoder) and arch.vocab_size > (options.padded_vocab or arch.vocab_size):
        raise CkptflowError(
            f"{about.path} has {options.padded_vocab} embedding rows, fewer than its "
            f"vocabulary of {arch.vocab_size}. Check model.vocab_size."
        )
    checkable = options.tp > 1 and "num_heads" not in about.unstated
    if checkable and (problem := layout.tp_problem(arch, options)):
        raise CkptflowError(f"{about.path} is split {options.tp} ways, which {problem}.")
    if problem := layout.ep_problem(arch, options):
        raise CkptflowError(f"{about.path} has {options.ep} expert ranks, which {problem}.")


def _vocabulary(
    padded: PaddedVocabulary, said: Statements, location: Location, tokenizer: Tokenizer
) -> Vocabulary | None:
    """None if nothing says how large it is."""
    around = location.surroundings
    if "vocab_size" in said.given:
        given = facts.typed(Decoder, said.given, location.path)["vocab_size"]
        if given > padded.rows:  # which is refused with the other impossible sizes
            return Vocabulary(given, vocabulary.GIVEN, [], [])
    configs = {
        vocabulary.GIVEN: said.given,
        RECORD: said.recorded,
        said.base_name: said.base,
        f"the {hf.CONFIG} beside the tokenizer": cargo.config_beside_tokenizer(around),
    }
    stated = {origin: config.get("vocab_size", 0) for origin, config in configs.items()}
    if padded.usually_unpadded and not any(stated.values()):
        stated["the tensors"] = padded.rows
    tokens, uncounted = Tokens(None, {}), False
    if not _is_our_own_padding(padded, said, location):
        tokens = tokenizer.tokens
        # A config may be from before tokens were added to a tokenizer that we cannot count.
        uncounted = tokens.size is None and side_files.has_vocabulary(around.side_files)
    sizes = [
        Size(int(size), origin, origin == vocabulary.GIVEN or not uncounted)
        for origin, size in stated.items()
        if _fits(size, padded)
    ]
    sizes += [
        size
        for size in (
            Size(padded.stated_size or 0, vocabulary.ARGS, padded.stated_reliably),
            Size(tokens.size or tokens.at_least, "the tokenizer", tokens.size is not None),
        )
        if _fits(size.tokens, padded)
    ]
    return vocabulary.true_vocabulary(padded, sizes, location.path) if sizes else None


def _fits(size: object, padded: PaddedVocabulary) -> bool:
    return isinstance(size, int | float) and 0 < size <= padded.rows and size == int(size)


def _is_our_own_padding(padded: PaddedVocabulary, said: Statements, location: Location) -> bool:
    """We padded it, nothing has trained those rows, and the tokenizer is the one we carried."""
    size = said.recorded.get("vocab_size")
    if location.surroundings.tokenizer or type(size) is not int or not _fits(size, padded):
        return False
    return vocabulary.rows_in_use(padded.matrices, padded.rows, size) == size


def _without_vocabulary(said: Statements) -> Statements:
    recorded, given, base = (
        {name: value for name, value in statement.items() if name != "vocab_size"}
        for statement in (said.recorded, said.given, said.base)
    )
    return said._replace(recorded=recorded, given=given, base=base)


def _borrowings(location: Location, source: Source, base: Base) -> list[str]:
    """Notes on what was taken from folders that the user did not name."""
    around, notes = location.surroundings, []
    if base.name and not source.base:
        notes.append(f"Took what the source does not state from {base.name}.")
    if around.tokenizer and not source.tokenizer and not source.base:
        notes.append(f"Took the tokenizer from {around.tokenizer}.")
    return notes
