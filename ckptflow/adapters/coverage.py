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

# A parameter of fused experts or, in files with a tensor per expert, a weight of expert 0.
_EXPERT_WEIGHT = re.compile(r"(.*\.experts)\.(?:(gate_up_proj|down_proj)|0\.(\w+)\.weight)")
_FUSED_NAME_BY_PROJECTION = {
    name: fused_name
    for fused_name, projections in STACKED_PROJECTIONS.items()
    for names in projections
    for name in names
}
# Old files have these buffers, which no model saves any more.
_STALE_BUFFER = re.compile(r".*\.(inv_freq|masked_bias|attn\.bias|attention\.bias)")
_TASKS_WITH_A_HEAD = ("", "CAUSAL_LM", "SEQ_2_SEQ_LM")
_OLD_MOE, _NEW_MOE = ".block_sparse_moe.", ".mlp."


class Coverage:
    """Compares an adapter's tensors with the modules of the base that its config selects.

    ``base`` must have a key for the LM head even if it is tied. ``where`` is the path of the
    adapter's config, for messages.
    """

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
        """Raise an error if the adapter has LoRA tensors for a module that its config excludes.

        ``is_tied`` says whether the base ties its LM head to the embedding.
        """
        settings, targets = self._settings, self._targets
        peft_ties_head = is_tied and find_tied_key(settings, self._where) == "target_modules"
        for module, parts in self._adapter.updates.items():
            if TRAINABLE_TOKENS in parts or targets.has_parameter(f"{module}.weight"):
                continue
            if module.removesuffix(".base_layer").endswith(".experts"):
                key = self._find_expert_exclusion(module)
            elif peft_ties_head and normalise_key(f"{module}.weight") == HEAD:
                continue  # ensure_weight_tying adapts the head along with the embedding
            else:
                key = targets.find_exclusion(module, "lora_embedding_A" in parts)
            if key:  # the config key that excludes the module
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
        """Report the base's matrices that target_modules selects and that have no LoRA tensors."""
        if not self._targets.are_configured:
            return
        adapted = {key for key, parts in self._updates.items() if TRAINABLE_TOKENS not in parts}
        adapted_leaf_names = {key.split(".")[-2] for key in adapted}
        missing = []
        for key, names in self._list_loaded_by_trainer():
            if not key.endswith(".weight") or len(self._base[key].shape) != 2:
                continue
            modules = [name.removesuffix(".weight") for name in names]
            leaf_name = modules[0].rpartition(".")[2]
            # Files record no module classes, so a linear layer is recognised by its name.
            is_linear = leaf_name in adapted_leaf_names or PROJECTION.fullmatch(modules[0])
            if normalise_key(key) in adapted or (self._targets.are_all_linear and not is_linear):
                continue
            if not any(map(self._targets.find_exclusion, modules)):
                missing.append(key)
        adapted_groups = {find_group(key, self._config) for key in adapted} | {DECODER}
        if self._settings.target_parameters and EXPERTS not in adapted_groups:
            # target_parameters adapts the fused experts, so no single expert has LoRA tensors.
            missing = [key for key in missing if find_group(key, self._config) != EXPERTS]
        self._report_missing("target_modules", missing, adapted_groups)

    def _require_targeted_parameters(self) -> None:
        """Report the parameters that target_parameters selects and that have no LoRA tensors."""
        if not self._settings.target_parameters:
            return
        targeted_by_experts_module: dict[str, set[str]] = {}
        missing = []
        for key, (name, *_) in self._list_loaded_by_trainer():
            if match := _EXPERT_WEIGHT.fullmatch(name):
                experts, fused_name, projection = match.groups()
                fused_name = fused_name or _FUSED_NAME_BY_PROJECTION.get(projection, "")
                if self._targets.has_parameter(f"{experts}.{fused_name}"):
                    targeted_by_experts_module.setdefault(experts, set()).add(fused_name)
            elif (
                self._targets.has_parameter(name)
                and find_group(key, self._config) != EXPERTS
                and normalise_key(key) not in self._updates
            ):
                missing.append(key)
        for experts, targeted in targeted_by_experts_module.items():
            # peft wraps the experts module once for each parameter that it adapts.
            wrappers = (experts, f"{experts}.base_layer")[: len(targeted)]
            per_expert_keys = {
                normalise_key(f"{experts}.0.{name}.weight") for name in _FUSED_NAME_BY_PROJECTION
            }
            if per_expert_keys.isdisjoint(self._updates):
                missing += [
                    wrapper
                    for wrapper in wrappers
                    if normalise_key(f"{wrapper}.weight") not in self._updates
                ]
        self._report_missing("target_parameters", missing)

    def _require_saved_modules(self) -> None:
        """Report the tensors that modules_to_save selects and that the adapter did not save."""
        declared = set(self._settings.modules_to_save)
        if not declared:
            return
        saved = set(map(normalise_key, self._adapter.whole))
        missing = [
            key
            for key, names in self._list_loaded_by_trainer()
            if normalise_key(key) not in saved and all(_is_inside(name, declared) for name in names)
        ]
        self._report_missing("modules_to_save", missing)

    def _require_biases(self) -> None:
        """Report the biases that the config's ``bias`` says were trained, and the adapter lacks."""
        if self._settings.bias == "none":
            return
        saved = set(map(normalise_key, self._adapter.whole))
        biases = [key for key, _ in self._list_loaded_by_trainer() if key.endswith(".bias")]
        if self._settings.bias != "all":  # only the biases of the modules with a LoRA were trained
            biases = [
                key
                for key in biases
                if normalise_key(key).removesuffix("bias") + "weight" in self._updates
            ]
        # Some releases of peft saved no biases, so only a partly saved set is an error.
        groups_with_saved_biases = {
            find_group(key, self._config) for key in biases if normalise_key(key) in saved
        }
        self._report_missing(
            "bias",
            [key for key in biases if normalise_key(key) not in saved],
            groups_with_saved_biases,
        )

    def _require_token_rows(self, is_tied: bool) -> None:
        """Report the modules that trainable_token_indices names and that have no trained rows."""
        indices = self._settings.trainable_token_indices
        trained_modules = [
            module for module, parts in self._adapter.updates.items() if TRAINABLE_TOKENS in parts
        ]
        missing = ["the embedding"] if indices and not trained_modules else []
        if isinstance(indices, dict) and trained_modules:
            found = [
                name for name in indices if any(each.endswith(name) for each in trained_modules)
            ]
            # A tied head with the embedding's indices shares its rows, which are saved once.
            shared_indices = [indices[name] for name in found if is_tied]
            missing = [
                name
                for name, token_ids in indices.items()
                if name not in found
                and not (normalise_key(f"{name}.weight") == HEAD and token_ids in shared_indices)
            ]
        self._report_missing("trainable_token_indices", missing)

    def _report_missing(
        self, setting: str, missing: list[str], required_groups: set[str] | None = None
    ) -> None:
        """Raise an error for the ``missing`` keys that ``setting`` selects, or only add a note.

        A group is a part of the model, such as the decoder, the routed experts or a vision encoder.
        Keys outside ``required_groups`` get only the note, and None requires every group.

        Exporters often shorten the config to suffixes that also fit, say, a frozen vision encoder.
        peft then starts those modules with no update, unless init_lora_weights is false.
        """
        groups = {key: find_group(key, self._config) for key in missing}
        if (
            required_groups is not None
            and setting != "bias"
            and not self._settings.init_lora_weights
        ):
            required_groups = required_groups | (set(groups.values()) - {EXPERTS, ROUTERS})
        refused = [
            key for key in missing if required_groups is None or groups[key] in required_groups
        ]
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

    def _list_loaded_by_trainer(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each key of the base that the trainer loaded, with its possible training names."""
        has_head = self._settings.task_type in _TASKS_WITH_A_HEAD
        # A class with no LM head, such as LlamaModel, has no "model." before its "layers".
        has_head &= self._prefixes.get("layers") != "layers"
        for key in self._base:
            component = find_component(key, self._config)
            if component == MTP or _STALE_BUFFER.fullmatch(key):
                continue
            if self._is_text_only and component != DECODER:
                continue
            if has_head or normalise_key(key) != HEAD:
                yield key, self._list_training_names(key)

    def _list_training_names(self, key: str) -> list[str]:
        """Return the names that a tensor of the base may have had in the trainer's model.

        The prefixes, such as "model.language_model.", depend on the class that the trainer loaded.
        ``self._prefixes`` has those seen in the adapter's own keys.
        """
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
    """Map the first level of each normalised name to its full path in training.

    For example, "model.layers.0.mlp.up_proj.weight" gives {"layers": "model.layers"}.
    """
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
