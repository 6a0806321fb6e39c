"""Reads a source's headers and configs, with those of its base model and its tokenizer."""

import json
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, OtherBaseError, is_retryable
from ckptflow.families import Decoder, Unsupported
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.base import ParsedFiles, existing
from ckptflow.layouts.checkpoint import Checkpoint, Description
from ckptflow.layouts.hf import adapter
from ckptflow.layouts.hf.decoder_names import Tensors
from ckptflow.layouts.hf.repairs import repair
from ckptflow.layouts.unsupported import refuse_placeholders, refuse_special_tensors
from ckptflow.model.architecture import Architecture
from ckptflow.model.settings import Settings
from ckptflow.source import attachments, skip, treat_as, vision
from ckptflow.source.base_model import NO_BASE, Base, base_from_checkpoint, base_from_config
from ckptflow.source.computed import WeightRewriter
from ckptflow.source.description import resolve_description, resolve_with_vocabulary
from ckptflow.source.locate import SourceFiles, locate
from ckptflow.source.resolve import OutsideSettings
from ckptflow.source.settings import RAW, Source
from ckptflow.source.sidecar import Sidecar, read_sidecar, require_plugin
from ckptflow.source.trained_ids import prefer_trained_ids
from ckptflow.storage import Place
from ckptflow.tokenizers import extra_files
from ckptflow.tokenizers.tokenizer import Tokenizer

Config = dict[str, Any]
_WRITTEN_AS_UNSUPPORTED = "it was converted as a model of an unsupported architecture"


def describe_source(located: SourceFiles, source: Source) -> Checkpoint:
    """Read a source, with the help of its base model if it has one."""
    try:
        checkpoint = _describe_with_base(located, source, _read_base(located, source))
    except OtherBaseError as error:
        if source.base:
            raise
        # The source only names that folder, which may have another model in it by now.
        checkpoint = _describe_with_base(located, source, NO_BASE)
        warnings = [*checkpoint.description.warnings, f"Its config was skipped: {error}"]
        checkpoint = checkpoint.described_with(warnings=warnings)
    if source.assumed_model_type and not source.keep_source_keys:
        treat_as.require_model_type(checkpoint.description, source.assumed_model_type)
    return checkpoint


def describe_written_output(
    located: SourceFiles, whole_sidecar: bool, decoded_to: str
) -> Checkpoint:
    """Read an output of ckptflow in order to verify it, from its layout's own config.

    The sidecar, ckptflow.json, gives only the settings that the layout cannot store, so it cannot
    hide a config that was written wrongly. With ``whole_sidecar``, it gives all of its settings.
    Quantised weights are decoded to the dtype ``decoded_to``.
    """
    layout, sidecar = LAYOUTS[located.layout], read_own_sidecar(located)
    require_plugin(sidecar, located.path)
    trusted = {
        name: value
        for name, value in sidecar.architecture.items()
        if whole_sidecar or name in layout.sidecar_settings
    }

    rewriter = WeightRewriter(
        located, Source(path=located.path, dequantize=True, target_dtype=decoded_to)
    )

    def translate_class(saved: Tensors, config: Config) -> tuple[Tensors, Config]:
        if sidecar.quantize:
            saved, config = rewriter(saved, config)
        translated, _original_class = treat_as.translate_config(config, "", sidecar)
        return saved, translated

    has_source_keys = sidecar.category == Unsupported.category
    parsed = _read_files(located, trusted, NO_BASE, has_source_keys, translate_class)
    rewriter.round_decoded(parsed)
    if parsed.vocabulary and parsed.vocabulary.recorded_size:
        parsed.settings["vocab_size"] = parsed.vocabulary.recorded_size
    # The other recorded settings are compared with the config, and never replace it.
    recorded = {
        name: value
        for name, value in sidecar.architecture.items()
        if name in trusted or name in parsed.settings
    }
    description = resolve_description(located, parsed, OutsideSettings(recorded=recorded))
    return Checkpoint(description, parsed.stored, replicas=parsed.replicas)


class _HfPreparation:
    """Turns the tensors and config that were saved into those to read, and records what it did."""

    def __init__(self, located: SourceFiles, source: Source, base: Base, sidecar: Sidecar) -> None:
        self._source, self._base, self._sidecar = source, base, sidecar
        self.rewriter = WeightRewriter(located, source)
        self.original_config: Config = {}
        self.original_class: Config = {}

    def __call__(self, saved: Tensors, config: Config) -> tuple[Tensors, Config]:
        """Return tensors and config after dequantising, merging, repairs and source.treat_as."""
        source = self._source
        self.original_config = dict(config or (self._base.whole_config if source.base else {}))
        saved, config = self.rewriter(saved, config)
        if source.treat_as == RAW:
            return saved, config
        saved, config = repair(saved, config, self.rewriter.notes)
        if not source.keep_source_keys:
            config, self.original_class = treat_as.translate_config(
                config, source.assumed_model_type, self._sidecar
            )
        return saved, config


def _describe_with_base(located: SourceFiles, source: Source, base: Base) -> Checkpoint:
    """Read the source's headers and configs, taking what they lack from the base model."""
    sidecar, path = read_own_sidecar(located), located.path
    if source.treat_as != RAW:
        require_plugin(sidecar, path)
    preparation = _HfPreparation(located, source, base, sidecar)
    outside_values = base.settings | source.settings | sidecar.architecture | source.override
    parsed = _read_files(located, outside_values, base, source.keep_source_keys, preparation)
    rewriter = preparation.rewriter
    rewriter.round_decoded(parsed)
    parsed.notes += rewriter.notes
    refuse_special_tensors(parsed.stored, path)
    from_deepspeed = any(name.endswith("model_states.pt") for name in located.weights)
    refuse_placeholders(parsed.stored, path, from_deepspeed)
    _require_same_category(parsed, base, source, path)

    outside = _collect_outside_settings(parsed, source, base, sidecar)
    if rewriter.done.base:  # an adapter was merged, and it may have untied the head
        outside = outside.without("tied_embeddings")
    skipped = skip.remove_components(parsed, source.skip, path)
    tokenizer = Tokenizer(located.surroundings.extra_files)
    description, undescribed = vision.resolve_with_vision(
        LAYOUTS[located.layout],
        parsed,
        outside,
        lambda settings: resolve_with_vocabulary(located, parsed, settings, tokenizer),
    )
    description = _add_attachments(description, located, parsed, base, sidecar, tokenizer)
    # With no config.json of its own, a model has the class of the config that stands in for it.
    inherited_class = {} if parsed.whole_config else sidecar.original_class or base.original_class
    description = treat_as.record_assumptions(
        description, preparation.original_class or inherited_class
    )
    warnings = _warn_of_unmerged_adapter(located, rewriter)
    warnings += _warn_of_absent_components(description, parsed, source, base)
    warnings += vision.warn_of_ignored_settings(description)
    description = replace(
        description,
        files=located.weights | rewriter.files,
        computed=rewriter.done,
        original_config_text=json.dumps(preparation.original_config),
        skipped=skipped,
        notes=description.notes + _notes_on_other_folders(located, source, base, sidecar),
        warnings=description.warnings + warnings,
    )
    return Checkpoint(description, parsed.stored, undescribed, parsed.renamed, parsed.replicas)


def _collect_outside_settings(
    parsed: ParsedFiles, source: Source, base: Base, sidecar: Sidecar
) -> OutsideSettings:
    """Collect the settings from ckptflow.json, the user and the base model."""
    sidecar_applies = sidecar.category == parsed.architecture_class.category
    outside = OutsideSettings(
        recorded=sidecar.architecture if sidecar_applies else {},
        given=source.settings,
        base=base.settings,
        base_name=base.name,
        override=source.override,
        is_sample=sidecar.random_weights,
    )
    if "mtp" in source.skip:
        return outside.without("mtp_layers", "mtp_repeats_vocabulary")
    return outside


def _add_attachments(
    description: Description,
    located: SourceFiles,
    parsed: ParsedFiles,
    base: Base,
    sidecar: Sidecar,
    tokenizer: Tokenizer,
) -> Description:
    """Add the tokenizer files and config keys that go with the weights, the base's included."""
    arch, surroundings = description.arch, located.surroundings
    is_hf = LAYOUTS[located.layout].group == "hf"
    own_config = parsed.hf_config if is_hf else sidecar.hf_config or parsed.hf_config
    gathered, warnings = attachments.gather_attachments(
        arch, own_config, base, surroundings, tokenizer
    )
    has_own_config = bool(hf.read_config(Place(located.root)) if is_hf else own_config)
    if base.name and not has_own_config:
        gathered, id_warnings = prefer_trained_ids(gathered, arch, surroundings, tokenizer)
        warnings += id_warnings
    # own_config has only the keys that are not architecture settings, and whole_config has all.
    whole_config = parsed.whole_config if is_hf else sidecar.whole_config
    if not own_config and not whole_config and base.category == arch.category:
        whole_config = base.text_config
    around_text = _choose_multimodal_config(arch, parsed, base, is_hf)
    unknown = parsed.unknown_settings + ([] if own_config else base.unknown_settings)
    if VISION not in arch.components:
        unknown = [each for each in unknown if not vision.is_of_vision_encoder(each)]
    has_tokenizer = extra_files.has_vocabulary(gathered.extra_files)
    if isinstance(arch, Decoder) and not has_tokenizer and not sidecar.random_weights:
        warnings.append("No tokenizer was found. Set source.tokenizer to bring one along.")
    return replace(
        description,
        attachments=replace(
            gathered,
            whole_config_text=json.dumps(whole_config),
            multimodal_config_text=json.dumps(around_text),
            extras=parsed.extras,
            random_weights=sidecar.random_weights,
        ),
        unknown_settings=unknown,
        warnings=description.warnings + warnings,
    )


def _choose_multimodal_config(
    arch: Architecture, parsed: ParsedFiles, base: Base, is_hf: bool
) -> Config:
    """Return the config to patch for a vision-language model. A run records only part of one."""
    if VISION not in arch.components:
        return {}
    own, of_base = parsed.multimodal_config, base.multimodal_config
    return (own or of_base) if is_hf else (of_base or own)


def read_own_sidecar(located: SourceFiles) -> Sidecar:
    """Read ckptflow.json, unless it belongs to weights of another layout in the same folder."""
    sidecar = read_sidecar(Place(located.root))
    return sidecar if sidecar.layout == located.layout else Sidecar()


def _read_base(located: SourceFiles, source: Source) -> Base:
    """Read the config of the model that the source was trained from, or else its checkpoint."""
    if not (folder := located.surroundings.base):
        return NO_BASE
    config_path = Place(folder, hf.CONFIG)
    name = "source.base" if source.base else str(config_path)
    if config_path.is_file():
        model_type = "" if source.keep_source_keys else source.assumed_model_type
        return base_from_config(config_path, name, model_type)
    base = Source(path=source.base or folder, settings=source.settings)
    try:
        return base_from_checkpoint(describe_source(locate(base), base).description, name)
    except CkptflowError as error:
        if is_retryable(error):
            raise
        raise CkptflowError(
            f"source.base has no {hf.CONFIG}, and as a checkpoint: {error}"
        ) from None


def _read_files(
    located: SourceFiles,
    outside_values: Settings,
    base: Base,
    keep_source_keys: bool,
    rewrite: hf.Rewrite,
) -> ParsedFiles:
    """Parse the source's config and tensor headers with its layout's reader.

    ``outside_values`` are settings from the user, the base or ckptflow.json. ``keep_source_keys``
    reads the model as an unsupported architecture. ``rewrite`` is applied to Hugging Face tensors
    and config before they are parsed.
    """
    layout, root = located.reader, Place(located.root)
    files = list(map(Place, located.weights))
    if not isinstance(layout, hf.HuggingFace):
        return layout.read(files, root, outside_values)
    config = hf.read_config(root)
    # With no config, a decoder's sizes come from its tensors. Other models need the base's config.
    if not config and (keep_source_keys or base.category != Decoder.category):
        config = base.whole_config
    unsupported_reason = _WRITTEN_AS_UNSUPPORTED if keep_source_keys else ""
    return layout.read_as(config, files, root, outside_values, unsupported_reason, rewrite)


def _require_same_category(parsed: ParsedFiles, base: Base, source: Source, path: str) -> None:
    """Raise an error if the base is another kind of model, such as a CLIP for a decoder."""
    category = parsed.architecture_class.category
    if base.category in ("", category) or category == Unsupported.category:
        return
    reason = base.unsupported_reason or f"it is a {base.category} model"
    message = f"{base.name} cannot give the settings of {path}: {reason}."
    if base.unsupported_reason:
        message += f" {Unsupported.ADVICE}"
    # After an OtherBaseError the caller may retry with no base. That is wrong for a run that does
    # not record its RoPE, say, since it took those settings from the base's config.
    own_settings = parsed.settings | source.settings
    is_self_contained = (
        "rope_type" in own_settings and own_settings.keys() >= parsed.assumptions_by_setting.keys()
    )
    raise OtherBaseError(message) if is_self_contained else CkptflowError(message)


def _notes_on_other_folders(
    located: SourceFiles, source: Source, base: Base, sidecar: Sidecar
) -> list[str]:
    """Return notes on what was taken from folders that the user did not name."""
    notes = []
    is_own_config = bool(sidecar.layout) and located.surroundings.base == located.root
    if base.name and not source.base and not is_own_config:
        notes.append(f"Took the settings that the source lacks from {base.name}.")
    if located.surroundings.tokenizer and not source.tokenizer and not source.base:
        notes.append(f"Took the tokenizer from {located.surroundings.tokenizer}.")
    return notes


def _warn_of_absent_components(
    description: Description, parsed: ParsedFiles, source: Source, base: Base
) -> list[str]:
    """Warn of each component that the source lacks, although its base or its config has it."""
    if not isinstance(description.arch, Decoder):
        return []
    owners = {VISION: "Its config"} if parsed.multimodal_config else {}
    owners |= dict.fromkeys(base.components, "Its base")
    accounted_for = {*description.arch.components, *source.skip, *source.from_base}
    if description.vision_problem:
        accounted_for.add(VISION)
    return [
        f"{owner} has {skip.DISPLAY_NAMES[name]}, which the source lacks, and so will the output. "
        f"To take it from source.base, set source.from_base=[{name}]."
        for name, owner in owners.items()
        if name not in accounted_for
    ]


def _warn_of_unmerged_adapter(located: SourceFiles, rewriter: WeightRewriter) -> list[str]:
    adapter_files = existing(Place(located.root), *adapter.WEIGHTS)
    if not adapter_files or rewriter.done.base:
        return []
    return [
        f"{adapter_files[0].name} lies beside the weights, and was not merged into them. To merge "
        f"it, set source.path={adapter_files[0]} and source.base={located.root}."
    ]
