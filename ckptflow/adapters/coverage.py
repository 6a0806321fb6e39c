"""Checks that an adapter has tensors for what its config selects, and for nothing else.

peft skips tensors that the config does not select, and makes new ones for those that the file
lacks. Either way one of the two files is not as the trainer left it, so both cases are refused.
"""

import re
from collections.abc import Iterator
from typing import Any

from ckptflow.adapters.keys import HEAD, Adapter, Tensors, normalise_key
from ckptflow.adapters.lora import STACKED_PROJECTIONS, TRAINABLE_TOKENS
from ckptflow.adapters.module_groups import (
    DECODER,
    EXPERTS,
    MTP,
    PROJECTION,
    ROUTERS,
    find_component,
    find_group,
)
from ckptflow.adapters.patterns import Patterns
from ckptflow.adapters.settings import AdapterSettings
from ckptflow.adapters.targets import Targets, find_tied_key, list_suffixes
from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.model.config import format_setting

_STACK = re.compile(r"(.*\.experts)\.(?:(gate_up_proj|down_proj)|0\.(\w+)\.weight)")
_STACK_BY_PROJECTION = {
    name: stack for stack, parts in STACKED_PROJECTIONS.items() for names in parts for name in names
}
# Old files have these buffers, which no model saves any more.
_STALE_BUFFER = re.compile(r".*\.(inv_freq|masked_bias|attn\.bias|attention\.bias)")
_TASKS_WITH_A_HEAD = ("", "CAUSAL_LM", "SEQ_2_SEQ_LM")
_OLD_MOE, _NEW_MOE = ".block_sparse_moe.", ".mlp."


class Coverage:
    """Compares an adapter with its config, and with a base in which a tied head has a key."""

    def __init__(
        self,
        base: Tensors,
        config: dict[str, Any],
        adapter: Adapter,
        settings: AdapterSettings,
        where: object,
    ) -> None:
        self._base, self._config, self._where = base, config, where
        self._adapter, self._settings = adapter, settings
        has_experts = any(".experts." in key for key in base)
        model_type = str(config.get("model_type"))
        self._targets = Targets(settings, Patterns(where), model_type, has_experts)
        self._updates = {
            normalise_key(f"{name}.weight"): parts for name, parts in adapter.updates.items()
        }
        names = [*(f"{module}.weight" for module in adapter.updates), *adapter.whole]
        self._prefixes = _infer_prefixes(names)
        self._has_old_moe = any(_OLD_MOE in name for name in names)
        # Some classes load only the language model of a multimodal checkpoint.
        self._is_text_only = (
            any("language_model." in key for key in base)
            and not any("language_model." in name for name in names)
            and all(find_component(name, config) == DECODER for name in names)
        )
        self._notes: list[str] = []

    def check(self, is_tied: bool) -> list[str]:
        """Raise an error if adapter and config disagree. Return notes on what cannot be checked."""
        self._refuse_unselected_updates(is_tied)
        self._require_targeted_modules()
        self._require_targeted_parameters()
        self._require_saved_modules()
        self._require_biases()
        self._require_token_rows(is_tied)
        if self._adapter.lacking:
            raise CkptflowError(
                "The adapter lacks the trained tensors of "
                f"{join_first_few(self._adapter.lacking)}, whose frozen weights it has under "
                "peft's names. Save the adapter again."
            )
        if not self._targets.are_configured and not self._adapter.includes_base:
            self._notes.append(
                f"{self._where} has no target_modules, so the adapter was not checked for "
                "missing modules."
            )
        return self._notes

    def _refuse_unselected_updates(self, is_tied: bool) -> None:
        settings, targets = self._settings, self._targets
        ties_head = is_tied and find_tied_key(settings, self._where) == "target_modules"
        for module, parts in self._adapter.updates.items():
            if TRAINABLE_TOKENS in parts or targets.has_parameter(f"{module}.weight"):
                continue
            if module.removesuffix(".base_layer").endswith(".experts"):
                key = self._find_expert_exclusion(module)
            elif ties_head and normalise_key(f"{module}.weight") == HEAD:
                continue
            else:
                key = targets.find_exclusion(module, "lora_embedding_A" in parts)
            if key:
                raise CkptflowError(
                    f"The adapter has tensors for {module}, which peft would skip, because "
                    f"{self._where} has {format_setting(key, getattr(settings, key))}. Restore the "
                    f"config that was saved with the adapter, or correct {key}."
                )

    def _find_expert_exclusion(self, module: str) -> str | None:
        """Return the config key by which peft would skip a LoRA on fused experts, if it would.

        To adapt both matrices, peft wraps the experts twice: ``experts.base_layer`` then has the
        LoRA of gate_up_proj, and ``experts`` that of down_proj. With one wrapper, its name does not
        tell the matrix, so that case is checked while merging.
        """
        experts, targets = module.removesuffix(".base_layer"), self._targets
        if f"{experts}.base_layer" not in self._adapter.updates or not targets.are_configured:
            return None
        parameter = "down_proj" if module == experts else "gate_up_proj"
        if targets.has_parameter(f"{experts}.{parameter}"):
            return None
        # target_modules can select it too, by the name that an unfused expert's matrix has.
        unfused_names = STACKED_PROJECTIONS[parameter][0]
        if all(targets.find_exclusion(f"{experts}.{name}") for name in unfused_names):
            return "target_parameters"
        return None

    def _require_targeted_modules(self) -> None:
        if not self._targets.are_configured:
            return
        adapted = {key for key, parts in self._updates.items() if TRAINABLE_TOKENS not in parts}
        adapted_leaf_names = {key.split(".")[-2] for key in adapted}
        missing = []
        for key, names in self._list_loaded():
            if not key.endswith(".weight") or len(self._base[key].shape) != 2:
                continue
            modules = [name.removesuffix(".weight") for name in names]
            is_linear = modules[0].rpartition(".")[2] in adapted_leaf_names or PROJECTION.fullmatch(
                modules[0]
            )
            if normalise_key(key) in adapted or (self._targets.are_all_linear and not is_linear):
                continue
            if not any(map(self._targets.find_exclusion, modules)):
                missing.append(key)
        present = {find_group(key, self._config) for key in adapted} | {DECODER}
        if self._settings.target_parameters and EXPERTS not in present:  # they are adapted stacked
            missing = [key for key in missing if find_group(key, self._config) != EXPERTS]
        self._report_missing("target_modules", missing, present)

    def _require_targeted_parameters(self) -> None:
        if not self._settings.target_parameters:
            return
        stacks: dict[str, set[str]] = {}
        missing = []
        for key, (name, *_) in self._list_loaded():
            if match := _STACK.fullmatch(name):
                stack = match[2] or _STACK_BY_PROJECTION.get(match[3], "")
                if self._targets.has_parameter(f"{match[1]}.{stack}"):
                    stacks.setdefault(match[1], set()).add(stack)
            elif (
                self._targets.has_parameter(name)
                and find_group(key, self._config) != EXPERTS
                and normalise_key(key) not in self._updates
            ):
                missing.append(key)
        for experts, targeted in stacks.items():
            wrappers = (experts, f"{experts}.base_layer")[: len(targeted)]
            per_expert_keys = {
                normalise_key(f"{experts}.0.{name}.weight") for name in _STACK_BY_PROJECTION
            }
            if per_expert_keys.isdisjoint(self._updates):
                missing += [
                    w for w in wrappers if normalise_key(f"{w}.weight") not in self._updates
                ]
        self._report_missing("target_parameters", missing)

    def _require_saved_modules(self) -> None:
        declared = set(self._settings.modules_to_save)
        if not declared:
            return
        saved = set(map(normalise_key, self._adapter.whole))
        missing = [
            key
            for key, names in self._list_loaded()
            if normalise_key(key) not in saved and all(_is_inside(name, declared) for name in names)
        ]
        self._report_missing("modules_to_save", missing)

    def _require_biases(self) -> None:
        if self._settings.bias == "none":
            return
        saved = set(map(normalise_key, self._adapter.whole))
        biases = [key for key, _ in self._list_loaded() if key.endswith(".bias")]
        if self._settings.bias != "all":
            biases = [
                key
                for key in biases
                if normalise_key(key).removesuffix("bias") + "weight" in self._updates
            ]
        # Some releases of peft saved none of them.
        present = {find_group(key, self._config) for key in biases if normalise_key(key) in saved}
        self._report_missing(
            "bias", [key for key in biases if normalise_key(key) not in saved], present
        )

    def _require_token_rows(self, is_tied: bool) -> None:
        indices = self._settings.trainable_token_indices
        trained = [
            module for module, parts in self._adapter.updates.items() if TRAINABLE_TOKENS in parts
        ]
        missing = ["the embedding"] if indices and not trained else []
        if isinstance(indices, dict) and trained:
            found = [name for name in indices if any(each.endswith(name) for each in trained)]
            # A tied head with the embedding's indices shares its rows, which are saved once.
            shared = [indices[name] for name in found if is_tied]
            missing = [
                name
                for name, rows in indices.items()
                if name not in found
                and not (normalise_key(f"{name}.weight") == HEAD and rows in shared)
            ]
        self._report_missing("trainable_token_indices", missing)

    def _report_missing(
        self, setting: str, missing: list[str], present: set[str] | None = None
    ) -> None:
        """Refuse missing tensors, but only note a whole group that is not among ``present``.

        Exporters often shorten the config to suffixes that also fit, say, a frozen vision encoder.
        peft then starts those modules with no update, unless init_lora_weights is false.
        """
        groups = {key: find_group(key, self._config) for key in missing}
        if present is not None and setting != "bias" and not self._settings.init_lora_weights:
            present = present | (set(groups.values()) - {EXPERTS, ROUTERS})
        refused = [key for key in missing if present is None or groups[key] in present]
        if refused:
            raise CkptflowError(
                f"The adapter has no tensors for {join_first_few(refused)}, which {self._where} "
                f"selects with {format_setting(setting, getattr(self._settings, setting))}. Save "
                f"the adapter again or, if that was not trained, correct {setting}."
            )
        if missing:
            self._notes.append(
                f"{setting} also selects {join_first_few(missing, 2)}, but the adapter has no "
                f"such tensors in the {join_first_few(sorted(set(groups.values())))} at all. They "
                "stay as in the base."
            )

    def _list_loaded(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the base's keys that the trainer loaded, each with the names it may have had."""
        has_head = self._settings.task_type in _TASKS_WITH_A_HEAD
        has_head &= self._prefixes.get("layers") != "layers"  # as in a model class without one
        for key in self._base:
            component = find_component(key, self._config)
            if component == MTP or _STALE_BUFFER.fullmatch(key):
                continue
            if self._is_text_only and component != DECODER:
                continue
            if has_head or normalise_key(key) != HEAD:
                yield key, self._list_names(key)

    def _list_names(self, key: str) -> list[str]:
        """Return the names that a tensor of the base may have had in training."""
        name = normalise_key(key)
        if name == HEAD:
            in_wrapper = self._prefixes.get("layers", "").startswith("language_model.model.")
            as_stored = [key] if key.startswith("embed_out.") else []
            return [f"language_model.{HEAD}" if in_wrapper else HEAD, *as_stored]
        first, dot, rest = name.partition(".")
        if first in self._prefixes:
            name = self._prefixes[first] + dot + rest
        elif "layers" in self._prefixes and name.count(".") == 1:  # the embedding or the last norm
            name = self._prefixes["layers"].removesuffix("layers") + name
        elif key.startswith(("model.", "transformer.", "gpt_neox.")):
            return [key]
        else:
            return [key, f"model.{name}"]
        if self._has_old_moe and _OLD_MOE in key:
            name = name.replace(_NEW_MOE, _OLD_MOE)
        return [name]


def _infer_prefixes(names: list[str]) -> dict[str, str]:
    """Map the first level of each normalised name to the prefix that it had in training."""
    prefixes: dict[str, str] = {}
    for name in names:
        first, dot, rest = normalise_key(name).partition(".")
        prefixes.setdefault(first, name.replace(_OLD_MOE, _NEW_MOE).removesuffix(dot + rest))
    return prefixes


def _is_inside(key: str, modules: set[str]) -> bool:
    """Return whether the tensor is inside a module whose name ends with one of ``modules``."""
    parts = key.split(".")
    parents = (".".join(parts[:length]) for length in range(1, len(parts)))
    return any(not modules.isdisjoint(list_suffixes(parent)) for parent in parents)
