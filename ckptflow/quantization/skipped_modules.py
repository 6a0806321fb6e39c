"""Checks a quantization_config's lists of modules against the tensors that are quantised.

Loaders go by the lists and not by the tensors, so where the two disagree they compute another
model than the decoded one.
"""

import re
from collections.abc import Collection
from typing import Any

from ckptflow.adapters.keys import HEAD, Tensors, normalise_key
from ckptflow.adapters.module_groups import (
    DECODER,
    MTP,
    PROJECTION,
    find_component,
    find_group,
    get_text_config,
)
from ckptflow.adapters.patterns import Patterns
from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.model.config import config_value

Config = dict[str, Any]
_LITERAL, _CLASS = re.compile(r"[\w.]*"), re.compile(r"[A-Z]\w*")
_LAYER_OR_EXPERT_NUMBER = re.compile(r"\.\d+\.")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# transformers matches a pattern from the start of a name to the end of one of its words.
_UP_TO_A_DOT = r"(?:{})(?:(?<=\.)|(?=\.|$))"


def _list_names(key: str, is_loose: bool) -> list[str]:
    """Return the names of a tensor's module: in the file, and in a loaded transformers model.

    ``is_loose`` adds its names in other classes and releases. A match on those may allow a tensor,
    but must never refuse one: "re:.*gate" means Mixtral's router, though it also matches w1 renamed
    to gate_proj.
    """
    fused = _FUSED_EXPERTS.fullmatch(key)
    module = key.removesuffix(".weight")
    names = [fused[1] if fused else module]  # fused experts are one module, "*.experts"
    if normalise_key(key) == HEAD:
        return [module, "lm_head"]
    if module.startswith("language_model.model."):
        names.append(names[0].replace("language_model.model.", "model.language_model."))
    elif not module.startswith("model."):
        names.append(f"model.{names[0]}")
    if not is_loose:
        return names
    parent, _, leaf = normalise_key(module).rpartition(".")
    unprefixed = [normalise_key(module), f"{parent}.{_MIXTRAL_NAMES.get(leaf, leaf)}"]
    if fused:
        projection = fused[2].removesuffix("_up")  # "gate" or "down", as in an unfused expert
        unprefixed += [parent, f"{parent}.0.{projection}_proj"]
    return names + [
        prefix + name for prefix in ("model.", "model.language_model.") for name in unprefixed
    ]


class _CompressedSelection:
    """A module list of compressed-tensors: whole names, patterns after "re:", and classes."""

    def __init__(self, entries: list[str], patterns: Patterns) -> None:
        self._patterns = patterns
        self._expressions = [
            entry.removeprefix("re:") for entry in entries if entry.startswith("re:")
        ]
        self._names = {*entries, *map(normalise_key, entries)}
        # Files record no module classes, so what these entries select cannot be told.
        self.other_classes = set(filter(_CLASS.fullmatch, entries)) - {"Linear", "Embedding"}

    def selects(self, key: str, is_loose: bool = False) -> bool:
        """Return whether the list selects the tensor's module, by name, pattern or class.

        ``is_loose`` also tries the module's names in other model classes and releases.
        """
        names = _list_names(key, is_loose)
        is_embedding = "embed" in names[0].rpartition(".")[2] and normalise_key(key) != HEAD
        class_name = "Embedding" if is_embedding else "Linear"
        if not self._names.isdisjoint([*names, normalise_key(names[0]), class_name]):
            return True
        return any(
            self._patterns.match(pattern, name) for pattern in self._expressions for name in names
        )


class CompressedLists:
    """compressed-tensors' ``ignore``, and the ``targets`` of each group that quantises weights."""

    def __init__(self, settings: Config, where: str) -> None:
        self._where, patterns = where, Patterns(where)
        self._ignored = _CompressedSelection(_read_list(settings, "ignore", where), patterns)
        groups = config_value(settings, "config_groups", dict[str, dict[str, Any]], {}, where)
        self._targets = {
            name: _CompressedSelection(_read_list(group, "targets", where), patterns)
            for name, group in groups.items()
            if group.get("weights") and "targets" in group
        }
        self._groups_without_targets = [
            name for name, group in groups.items() if "targets" not in group
        ]

    def find_groups(self, key: str) -> list[str]:
        """Return the names of the config_groups that may have quantised the tensor.

        Raise an error if the config says that this tensor is not quantised.
        """
        if self._ignored.selects(key):
            raise _build_error(self._where, f"{key} is quantised, but ignore selects it", "ignore")
        groups = [
            name
            for name, targets in self._targets.items()
            if targets.other_classes or targets.selects(key, is_loose=True)
        ]
        if self._targets and not groups + self._groups_without_targets:
            finding = f"{key} is quantised, but the targets of no group select it"
            raise _build_error(self._where, finding, "targets")
        return groups + self._groups_without_targets

    def check_unquantised(self, tensors: Tensors, decoded: Collection[str], config: Config) -> None:
        """Refuse unquantised weights of linear layers that the lists say are quantised."""
        # A part with no quantised weight, such as a vision encoder, may never have been loaded by
        # the quantiser. transformers does not load MTP layers.
        quantised_parts = {find_group(key, config) for key in decoded} - {MTP} | {DECODER}
        is_tied = any(each.get("tie_word_embeddings") for each in (config, get_text_config(config)))

        def is_linear(key: str) -> bool:
            if normalise_key(key) == HEAD:
                return not is_tied
            return bool(PROJECTION.fullmatch(key.removesuffix(".weight")))

        mismatched = [
            key
            for key in _list_matrices(tensors)
            if is_linear(key)
            and find_group(key, config) in quantised_parts
            and any(each.selects(key) for each in self._targets.values())
            and not self._ignored.selects(key, is_loose=True)
        ]
        if mismatched and not self._ignored.other_classes:
            names = join_first_few(mismatched)
            finding = f"{names} is not quantised, but targets selects it and ignore does not"
            raise _build_error(self._where, finding, "ignore")


def check_skipped_modules(
    settings: Config, tensors: Tensors, decoded: Collection[str], config: Config, where: str
) -> None:
    """Raise an error if an fp8 or mxfp4 config's lists of skipped modules contradict the tensors.

    ``tensors`` are those that are not quantised, and ``decoded`` names those that were.
    """
    patterns = Patterns(where)
    all_entries = []
    for name in ("modules_to_not_convert", "ignored_layers"):
        entries = _read_list(settings, name, where)
        skipped = _SkippedModules(entries, patterns)
        all_entries += entries
        if not entries:
            continue
        mismatched = [key for key in decoded if skipped.selects(key)]
        if mismatched:
            raise _build_error(
                where, f"{join_first_few(mismatched)} is quantised, but {name} selects it", name
            )
    # Publishers leave whole kinds of layers unquantised and unlisted, but not single layers.
    # A kind is a key without its layer and expert numbers.
    quantised_kinds = {_LAYER_OR_EXPERT_NUMBER.sub(".", key) for key in decoded}
    skipped = _SkippedModules(all_entries, patterns)
    mismatched = [
        key
        for key in tensors
        if _LAYER_OR_EXPERT_NUMBER.sub(".", key) in quantised_kinds
        and find_component(key, config) != MTP
        and not skipped.selects(key, is_loose=True)
        and not any(entry in key for entry in all_entries)  # as some servers match
    ]
    if mismatched:
        finding = (
            f"{join_first_few(mismatched)} is not quantised, unlike its counterparts, and "
            "modules_to_not_convert does not select it"
        )
        raise _build_error(where, finding, "modules_to_not_convert")


class _SkippedModules:
    """A module list of transformers: each entry is a pattern for a name's start, or a suffix."""

    def __init__(self, entries: list[str], patterns: Patterns) -> None:
        self._patterns, self._entries = patterns, set(entries)
        # Lists of a thousand plain names are common, and a set finds those at no cost.
        # An entry that starts with a glob's "*" gets a dot before it, to be a valid regex.
        self._expressions = [
            f".{entry}" if entry.startswith("*") else entry
            for entry in entries
            if not _LITERAL.fullmatch(entry)
        ]

    def selects(self, key: str, is_loose: bool = False) -> bool:
        """Return whether an entry matches the start or the end of the name of the tensor's module.

        ``is_loose`` also tries the module's names in other model classes and releases.
        """
        for name in _list_names(key, is_loose):
            dots = [index for index, letter in enumerate(name) if letter == "."]
            prefixes = [name[:end] for dot in dots for end in (dot, dot + 1)]
            suffixes = [name[start:] for start in range(len(name))]
            if not self._entries.isdisjoint(prefixes + suffixes):
                return True
            if any(
                self._patterns.match(pattern, name, _UP_TO_A_DOT) for pattern in self._expressions
            ):
                return True
        return False


def _list_matrices(tensors: Tensors) -> list[str]:
    return [
        key for key, each in tensors.items() if key.endswith(".weight") and len(each.shape) == 2
    ]


def _read_list(settings: Config, key: str, where: str) -> list[str]:
    entries: list[str] = config_value(settings, key, list[str], [], where)
    return entries


def _build_error(where: str, finding: str, key: str) -> CkptflowError:
    return CkptflowError(
        f"{where}: {finding}. Restore the config.json that was saved with these weights, or "
        f"correct {key} in its quantization_config."
    )
