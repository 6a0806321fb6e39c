"""Reads a source's headers and configs, and resolves them into a description."""

import json
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, OtherBaseError
from ckptflow.families import Decoder, Unsupported
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.base import Layout, PaddedVocabulary, ParsedFiles, existing
from ckptflow.layouts.checkpoint import SIDECAR, Attachments, Checkpoint, Description
from ckptflow.layouts.hf import adapter
from ckptflow.layouts.hf.decoder_names import Tensors
from ckptflow.layouts.hf.repairs import repair
from ckptflow.layouts.unsupported import refuse_placeholders, refuse_special_tensors
from ckptflow.model.settings import Settings
from ckptflow.source import attachments, resolve, skip
from ckptflow.source.base_model import NO_BASE, Base, base_from_checkpoint, base_from_config
from ckptflow.source.computed import WeightRewriter
from ckptflow.source.locate import SourceFiles, locate
from ckptflow.source.resolve import Statements
from ckptflow.source.settings import RAW, Source
from ckptflow.source.sidecar import Sidecar, read_sidecar
from ckptflow.source.trained_ids import prefer_trained_ids
from ckptflow.storage import Place
from ckptflow.stores import runs
from ckptflow.tokenizers import extra_files, vocabulary
from ckptflow.tokenizers.tokenizer import Tokenizer, Tokens
from ckptflow.tokenizers.vocabulary import Size, Vocabulary

_TOWER = "It has a vision tower. Targets other than Hugging Face's need source.skip=[vision]."
_WRITTEN_OPAQUE = "it was converted as a model of no known family"


def describe_source(located: SourceFiles, source: Source) -> Checkpoint:
    try:
        return _load(located, source, base_of(located, source))
    except OtherBaseError as error:
        if source.base:
            raise
        # The source only led to that folder, so it may hold anything by now.
        checkpoint = _load(located, source, NO_BASE)
        warnings = [*checkpoint.description.warnings, f"Its config was passed over: {error}"]
        return replace(checkpoint, description=replace(checkpoint.description, warnings=warnings))


def load_output(located: SourceFiles, whole_sidecar: bool) -> Checkpoint:
    """An output of ours, for verification: as it was written, and from its layout's own config.

    Unless ``whole_record``, ckptflow.json gives only the facts that the layout cannot state, so it
    cannot cover for a config that was written wrongly.
    """
    layout, sidecar = LAYOUTS[located.layout], sidecar_of(located)
    recorded = sidecar.architecture
    trusted = {
        n: value for n, value in recorded.items() if whole_sidecar or n in layout.sidecar_settings
    }
    parsed = _read(
        located, trusted, NO_BASE, keep_source_keys=sidecar.family == Unsupported.category
    )
    if parsed.vocabulary and parsed.vocabulary.stated_size:
        parsed.settings["vocab_size"] = parsed.vocabulary.stated_size
    # The rest may contradict the config, but not stand in for it.
    recorded = {n: value for n, value in recorded.items() if n in trusted or n in parsed.settings}
    description = _describe(located, parsed, Statements(recorded, {}, {}, ""))
    return Checkpoint(description, parsed.stored, replicas=parsed.replicas)


def _load(located: SourceFiles, source: Source, base: Base) -> Checkpoint:
    sidecar, around, path = sidecar_of(located), located.surroundings, located.path
    known, rewriter = (
        base.settings | source.settings | sidecar.architecture,
        WeightRewriter(located, source),
    )
    original_config: dict[str, Any] = {}

    def prepare(saved: Tensors, config: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        original_config.update(config or (base.whole_config if source.base else {}))
        saved, config = rewriter(saved, config)
        return (saved, config) if source.treat_as == RAW else repair(saved, config, rewriter.notes)

    parsed = _read(located, known | source.override, base, source.keep_source_keys, prepare)
    parsed.notes += rewriter.notes
    refuse_special_tensors(parsed.stored, path)
    from_deepspeed = any(name.endswith("model_states.pt") for name in located.weights)
    refuse_placeholders(parsed.stored, path, from_deepspeed)
    _require_same_family(parsed, base, source, path)
    recorded = sidecar.architecture if sidecar.family == parsed.architecture_class.category else {}
    said = Statements(
        recorded, source.settings, base.settings, base.name, sidecar.random_weights, source.override
    )
    if rewriter.done.base:  # an adapter may untie the head
        said = _without(said, "tied_embeddings")
    vision_encoder, skipped = skip.remove_components(parsed, source.skip, path)
    if "mtp" in source.skip:
        said = _without(said, "mtp_layers", "mtp_repeats_vocabulary")
    tokenizer = Tokenizer(around.extra_files)
    trimmed = None
    if parsed.vocabulary and "vocab_size" in source.override:
        raise CkptflowError(
            f"{path} has a padded vocabulary, so source.override.vocab_size could cut off trained "
            "rows. Set model.vocab_size, which is checked against them."
        )
    if parsed.vocabulary:
        trimmed = _vocabulary(parsed.vocabulary, said, located, tokenizer)
        said = _without(said, "vocab_size")
    if trimmed:
        parsed.settings["vocab_size"] = trimmed.size
    description = _describe(located, parsed, said)
    description = _with_attachments(description, located, parsed, base, tokenizer)
    description = replace(
        description,
        files=located.weights | rewriter.files,
        computed=rewriter.done,
        original_config_text=json.dumps(original_config),
        has_vision_encoder=bool(vision_encoder),
        skipped=skipped,
        notes=description.notes
        + _borrowings(located, source, base)
        + ([_TOWER] if vision_encoder else []),
        warnings=description.warnings + _adapter_passed_over(located, rewriter),
    )
    if trimmed:
        description = replace(
            description,
            origins=description.origins | {"vocab_size": trimmed.origin},
            unproven_vocab_size=trimmed.unproven,
            notes=description.notes + trimmed.notes,
            warnings=description.warnings + trimmed.warnings,
        )
    return Checkpoint(description, parsed.stored, vision_encoder, parsed.renamed, parsed.replicas)


def _with_attachments(
    description: Description,
    located: SourceFiles,
    parsed: ParsedFiles,
    base: Base,
    tokenizer: Tokenizer,
) -> Description:
    """Add the tokenizer files and config keys that go with the weights, the base's included."""
    arch, around, sidecar = description.arch, located.surroundings, sidecar_of(located)
    is_hf = LAYOUTS[located.layout].group == "hf"
    own_config = parsed.hf_config if is_hf else sidecar.hf_config or parsed.hf_config
    carried, warnings = attachments.gather_attachments(arch, own_config, base, around, tokenizer)
    config_is_the_bases = not hf.read_config(Place(located.root)) if is_hf else not own_config
    if base.name and config_is_the_bases:
        carried, id_warnings = prefer_trained_ids(carried, arch, around, tokenizer)
        warnings += id_warnings
    whole_config = parsed.whole_config if is_hf else sidecar.whole_config
    if not own_config and not whole_config and base.family == arch.category:
        whole_config = base.text_config
    has_tokenizer = extra_files.has_vocabulary(carried.extra_files)
    if isinstance(arch, Decoder) and not has_tokenizer and not sidecar.random_weights:
        warnings.append("No tokenizer was found. Set source.tokenizer to bring one along.")
    return replace(
        description,
        attachments=replace(
            carried,
            whole_config_text=json.dumps(whole_config),
            extras=parsed.extras,
            random_weights=sidecar.random_weights,
        ),
        unknown_settings=parsed.unknown_settings + ([] if own_config else base.unknown_settings),
        warnings=description.warnings + warnings,
    )


def sidecar_of(located: SourceFiles) -> Sidecar:
    sidecar = read_sidecar(Place(located.root))
    # Otherwise it came with other weights in the same folder.
    return sidecar if sidecar.layout == located.layout else Sidecar()


def base_of(located: SourceFiles, source: Source) -> Base:
    if not (folder := located.surroundings.base):
        return NO_BASE
    name = "source.base" if source.base else str(Place(folder, hf.CONFIG))
    if Place(folder, hf.CONFIG).is_file():
        return base_from_config(Place(folder, hf.CONFIG), name)
    base = Source(path=source.base or folder, settings=source.settings)
    try:
        return base_from_checkpoint(describe_source(locate(base), base).description, name)
    except CkptflowError as error:
        raise CkptflowError(
            f"source.base has no {hf.CONFIG}, and as a checkpoint: {error}"
        ) from None


def _read(
    located: SourceFiles,
    known: Settings,
    base: Base,
    keep_source_keys: bool,
    rewrite: hf.Rewrite = hf.no_rewrite,
) -> ParsedFiles:
    layout, root = LAYOUTS[located.layout], Place(located.root)
    files = list(map(Place, located.weights))
    if not isinstance(layout, hf.HuggingFace):
        return layout.read(files, root, known)
    config = hf.read_config(root)
    # A decoder's sizes come from its tensors.
    if not config and (keep_source_keys or base.family != Decoder.category):
        config = base.whole_config
    return layout.read_as(
        config, files, root, known, _WRITTEN_OPAQUE if keep_source_keys else "", rewrite
    )


def _require_same_family(parsed: ParsedFiles, base: Base, source: Source, path: str) -> None:
    if (
        base.family in ("", parsed.architecture_class.category)
        or parsed.architecture_class is Unsupported
    ):
        return
    why = base.unsupported_reason or f"it is a {base.family} model"
    message = f"{base.name} cannot give the facts of {path}: {why}."
    # Where a run leaves its forward pass to that config, what the config says is what it computed.
    stated = parsed.settings | source.settings
    self_described = "rope_type" in stated and stated.keys() >= parsed.assumptions_by_setting.keys()
    raise OtherBaseError(message) if self_described else CkptflowError(message)


def _describe(located: SourceFiles, parsed: ParsedFiles, said: Statements) -> Description:
    resolved = resolve.resolve_settings(parsed, said, located.path)
    step = runs.find_step_of_weights(Place(next(iter(located.weights))))
    doubts = (
        parsed.doubtful_settings
        if said.override.keys().isdisjoint(parsed.doubtful_settings)
        else {}
    )
    description = Description(
        path=located.path,
        layout=located.layout,
        arch=resolved.arch,
        options=parsed.options,
        attachments=Attachments(hf_config_text=json.dumps(parsed.hf_config)),
        files=located.weights,
        iteration=runs.iteration_of(step) if step else None,
        origins=resolved.origins,
        assumed=resolved.assumed,
        missing_settings=resolved.missing_settings,
        assumptions_by_setting=resolved.assumptions_by_setting,
        padding_multiples=parsed.vocabulary.multiples if parsed.vocabulary else [],
        unsupported_reason=parsed.unsupported_reason,
        notes=list(dict.fromkeys(located.notes + parsed.notes)),
        warnings=resolved.warnings + list(doubts.values()),
    )
    _require_possible_split(description, LAYOUTS[located.layout])
    return description


def _require_possible_split(description: Description, layout: Layout) -> None:
    arch, options = description.arch, description.options
    if isinstance(arch, Decoder) and arch.vocab_size > (options.padded_vocab or arch.vocab_size):
        raise CkptflowError(
            f"{description.path} has {options.padded_vocab} embedding rows, fewer than its "
            f"vocabulary of {arch.vocab_size}. Check model.vocab_size."
        )
    checkable = options.tp > 1 and "num_heads" not in description.missing_settings
    if checkable and (problem := layout.tp_problem(arch, options)):
        raise CkptflowError(f"{description.path} is split {options.tp} ways, which {problem}.")
    if problem := layout.ep_problem(arch, options):
        raise CkptflowError(f"{description.path} has {options.ep} expert ranks, which {problem}.")


def _vocabulary(
    padded: PaddedVocabulary, said: Statements, located: SourceFiles, tokenizer: Tokenizer
) -> Vocabulary | None:
    """None if nothing says how large it is."""
    around = located.surroundings
    if "vocab_size" in said.given:
        given = resolve.typed(Decoder, said.given, located.path)["vocab_size"]
        if given > padded.rows:  # which is refused with the other impossible sizes
            return Vocabulary(given, vocabulary.GIVEN, [], [])
    configs = {
        vocabulary.GIVEN: said.given,
        SIDECAR: said.recorded,
        said.base_name: said.base,
        f"the {hf.CONFIG} beside the tokenizer": attachments.config_beside_tokenizer(around),
    }
    stated = {origin: config.get("vocab_size", 0) for origin, config in configs.items()}
    if padded.usually_unpadded and not any(stated.values()):
        stated["the tensors"] = padded.rows
    tokens, uncounted = Tokens(None, {}), False
    if not _is_our_own_padding(padded, said, located):
        tokens = tokenizer.tokens
        # A config may be from before tokens were added to a tokenizer that we cannot count.
        uncounted = tokens.size is None and extra_files.has_vocabulary(around.extra_files)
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
    return vocabulary.find_unpadded_vocabulary(padded, sizes, located.path) if sizes else None


def _fits(size: object, padded: PaddedVocabulary) -> bool:
    return isinstance(size, int | float) and 0 < size <= padded.rows and size == int(size)


def _is_our_own_padding(padded: PaddedVocabulary, said: Statements, located: SourceFiles) -> bool:
    """We padded it, nothing has trained those rows, and the tokenizer is the one we carried."""
    size = said.recorded.get("vocab_size")
    if located.surroundings.tokenizer or type(size) is not int or not _fits(size, padded):
        return False
    return vocabulary.rows_in_use(padded.matrices, padded.rows, size) == size


def _without(said: Statements, *names: str) -> Statements:
    recorded, given, base = (
        {name: value for name, value in statement.items() if name not in names}
        for statement in (said.recorded, said.given, said.base)
    )
    return said._replace(recorded=recorded, given=given, base=base)


def _borrowings(located: SourceFiles, source: Source, base: Base) -> list[str]:
    """Notes on what was taken from folders that the user did not name."""
    around, notes = located.surroundings, []
    if base.name and not source.base:
        notes.append(f"Took what the source does not state from {base.name}.")
    if around.tokenizer and not source.tokenizer and not source.base:
        notes.append(f"Took the tokenizer from {around.tokenizer}.")
    return notes


def _adapter_passed_over(located: SourceFiles, rewriter: WeightRewriter) -> list[str]:
    beside = existing(Place(located.root), *adapter.WEIGHTS)
    if not beside or rewriter.done.base:
        return []
    return [
        f"{beside[0].name} lies beside the weights, and was not merged into them. To merge it, set "
        f"source.path={beside[0]} and source.base={located.root}."
    ]
