"""Which modules and parameters an adapter's config selects, by peft's rules."""

import re

from ckptflow.adapters.keys import HEAD, normalise_key
from ckptflow.adapters.patterns import Patterns
from ckptflow.adapters.settings import AdapterSettings

# What peft adapts when target_modules is null.
DEFAULT_TARGETS = {
    **dict.fromkeys(
        ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "opt"),
        ("q_proj", "v_proj"),
    ),
    **dict.fromkeys(("gpt_neox", "falcon", "bloom"), ("query_key_value",)),
    "gpt2": ("c_attn",),
}
# peft shortens a list of this many names to suffixes, which layers_to_transform then filters.
_SHORTENED_FROM = 20
_TIED_NAMES = ("embed_tokens", "lm_head")
_LAYER = re.compile(r".*?\.[^.]*\.(?P<layer>\d{1,9})\.")
_LAYER_TEMPLATE = r"(?:^|.*?\.){}\.(?P<layer>\d{{1,9}})\."


def list_suffixes(name: str) -> list[str]:
    """Return the name, and what follows each of its dots."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def find_tied_key(settings: AdapterSettings, where: object) -> str | None:
    """Return the setting that names the embedding or the LM head, if ensure_weight_tying is on.

    That is "modules_to_save" or "target_modules", and peft then ties what it trains for the two. It
    saves no record of what it tied, and it recognises the pair only by Llama's names. ``where`` is
    the config's path, for messages.
    """
    if not settings.ensure_weight_tying:
        return None
    for key in ("modules_to_save", "target_modules"):
        configured = getattr(settings, key) or []
        if isinstance(configured, str):
            if any(Patterns(where).matches_whole(configured, name) for name in _TIED_NAMES):
                return key
        elif any(name.rpartition(".")[2] in _TIED_NAMES for name in configured):
            return key
    return None


class Targets:
    """Applies peft's selection rules to module names as they are in the adapter's file."""

    def __init__(
        self, settings: AdapterSettings, patterns: Patterns, model_type: str, has_experts: bool
    ) -> None:
        self._settings, self._patterns = settings, patterns
        configured = settings.target_modules
        if configured is None and settings.has_every_field:
            configured = list(DEFAULT_TARGETS.get(model_type, ()))
        self.are_configured = configured is not None
        self.are_all_linear = isinstance(configured, str) and configured.lower() == "all-linear"
        self._targets = _as_pattern_or_names(configured or [])
        self._excluded = _as_pattern_or_names(settings.exclude_modules)
        self._parameters = frozenset(settings.target_parameters)
        layers = settings.layers_to_transform
        self._layers = frozenset([layers] if isinstance(layers, int) else layers)
        # For a model with experts, peft turns a regular expression into a list of suffixes.
        self._filters_patterns = has_experts or self.are_all_linear

    def find_exclusion(self, module: str, is_embedding: bool = False) -> str | None:
        """Return the config key that keeps peft from adapting the module, if there is one."""
        if self._matches(self._excluded, module):
            return "exclude_modules"
        for saved in self._settings.modules_to_save:
            if self._patterns.match(saved, module, r"(^|.*\.){}($|\..*)"):
                return "modules_to_save"
        if self.are_all_linear:
            if is_embedding or normalise_key(f"{module}.weight") == HEAD:
                return "target_modules"
        elif self.are_configured and not self._matches(self._targets, module):
            return "target_modules"
        if (
            self._is_subject_to_layer_filter(module)
            and self._find_layer(module) not in self._layers
        ):
            if self._fails_layers_pattern(module):
                return "layers_pattern"
            return "layers_to_transform"
        return None

    def has_parameter(self, parameter: str) -> bool:
        """Return whether target_parameters selects the parameter."""
        return self._matches(self._parameters, parameter)

    def _matches(self, selection: str | frozenset[str], name: str) -> bool:
        """Return whether a regex matches the name, or a set has one of the name's suffixes."""
        if isinstance(selection, str):
            return self._patterns.matches_whole(selection, name)
        return not selection.isdisjoint(list_suffixes(name))

    def _is_subject_to_layer_filter(self, module: str) -> bool:
        """Return whether layers_to_transform applies to the module."""
        if not self._layers:
            return False
        if isinstance(self._targets, str):
            return self._filters_patterns
        # A module that is listed by its full name is exempt, unless peft shortened the list.
        return module not in self._targets or len(self._targets) >= _SHORTENED_FROM

    def _fails_layers_pattern(self, module: str) -> bool:
        return bool(self._settings.layers_pattern) and self._find_layer(module) is None

    def _find_layer(self, module: str) -> int | None:
        """Return the layer number in a module's name, going by layers_pattern if that is set."""
        configured = self._settings.layers_pattern
        if configured:
            patterns = [configured] if isinstance(configured, str) else configured
            match = None
            for pattern in patterns:
                match = self._patterns.match(pattern, module, _LAYER_TEMPLATE)
                if match:
                    break
        else:
            match = _LAYER.match(module)
        return int(match["layer"]) if match and match["layer"] else None


def _as_pattern_or_names(configured: str | list[str]) -> str | frozenset[str]:
    """Return a non-empty string as it is, for peft reads it as a regex, or else a set of names."""
    return configured if configured and isinstance(configured, str) else frozenset(configured)
