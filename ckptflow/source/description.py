"""Builds a description from a layout's parsed files and the settings from elsewhere."""

import json

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import Layout, ParsedFiles
from ckptflow.layouts.checkpoint import Attachments, Description
from ckptflow.model.architecture import Architecture
from ckptflow.source.locate import SourceFiles
from ckptflow.source.resolve import OutsideSettings, resolve_settings
from ckptflow.source.vocabulary_size import resolve_vocabulary
from ckptflow.storage import Place
from ckptflow.stores import runs
from ckptflow.tokenizers.tokenizer import Tokenizer


def resolve_with_vocabulary(
    located: SourceFiles, parsed: ParsedFiles, outside: OutsideSettings, tokenizer: Tokenizer
) -> Description:
    """Resolve the description, with a padded vocabulary trimmed to its true size."""
    if not parsed.vocabulary:
        return resolve_description(located, parsed, outside)
    if "vocab_size" in outside.override:
        raise CkptflowError(
            f"{located.path} has a padded vocabulary, so source.override.vocab_size could cut off "
            "trained rows. Set model.vocab_size, which is checked against them."
        )
    trimmed = resolve_vocabulary(parsed.vocabulary, outside, located, tokenizer)
    outside = outside.without("vocab_size")
    if not trimmed:
        return resolve_description(located, parsed, outside)
    parsed.settings["vocab_size"] = trimmed.size
    description = resolve_description(located, parsed, outside)
    return replace(
        description,
        origins=description.origins | {"vocab_size": trimmed.origin},
        unproven_vocab_size=trimmed.unproven,
        notes=description.notes + trimmed.notes,
        warnings=description.warnings + trimmed.warnings,
    )


def resolve_description(
    located: SourceFiles, parsed: ParsedFiles, outside: OutsideSettings
) -> Description:
    """Merge the files' settings with those from outside, and build the source's description."""
    resolved = resolve_settings(parsed, outside, located.path)
    step = runs.find_step_of_weights(Place(next(iter(located.weights))))
    warnings = resolved.warnings
    if outside.override.keys().isdisjoint(parsed.doubtful_settings):
        warnings = [*warnings, *parsed.doubtful_settings.values()]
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
        class_assumptions=_list_plugin_assumptions(resolved.arch),
        padding_multiples=parsed.vocabulary.multiples if parsed.vocabulary else [],
        unsupported_reason=parsed.unsupported_reason,
        notes=list(dict.fromkeys(located.notes + parsed.notes)),
        warnings=warnings,
    )
    _require_possible_split(description, LAYOUTS[located.layout])
    return description


def _list_plugin_assumptions(arch: Architecture) -> list[str]:
    """Return what every check relies on for a plugin's family: none runs the model's own class."""
    if not isinstance(arch, Decoder) or not arch.family.plugin:
        return []
    return [f"that the plugin {arch.family.plugin} describes {arch.family.hf_class} correctly"]


def _require_possible_split(description: Description, layout: Layout) -> None:
    """Raise an error if the model could not have been padded and split as its files are."""
    arch, options = description.arch, description.options
    if isinstance(arch, Decoder) and arch.vocab_size > (options.padded_vocab or arch.vocab_size):
        raise CkptflowError(
            f"{description.path} has {options.padded_vocab} embedding rows, fewer than its "
            f"vocabulary of {arch.vocab_size}. Check model.vocab_size."
        )
    can_check_tp = options.tp > 1 and "num_heads" not in description.missing_settings
    if can_check_tp and (problem := layout.tp_problem(arch, options)):
        raise CkptflowError(f"{description.path} is split {options.tp} ways, which {problem}.")
    if problem := layout.ep_problem(arch, options):
        raise CkptflowError(f"{description.path} has {options.ep} expert ranks, which {problem}.")
