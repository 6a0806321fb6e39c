"""Resolves an architecture from all that speaks of it, and keeps where each fact came from."""

from typing import Any, NamedTuple

import msgspec

from ckptflow.base.errors import CkptflowError, ImpossibleSettingsError, OtherBaseError, bullets
from ckptflow.families import Unsupported
from ckptflow.families.clip import VISION_ENCODER_ONLY, Clip
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import SIDECAR, missing_settings_message
from ckptflow.model.architecture import Architecture
from ckptflow.model.rope import SCALING_SETTINGS
from ckptflow.model.settings import Settings

GIVEN, OVERRIDE = "model.*", "source.override"
# Facts that say nothing about the weights themselves, so training or a user may change them.
_FREE = ("context_length",)
_BY_DEPTH = ("num_layers", "dense_layers", "dense_ffn_size", "attention_pattern", "mlp_pattern")
_QUIET_DEFAULTS = ("model_type", "tied_embeddings")


class Statements(NamedTuple):
    """What is said of a source from outside its layout's own files."""

    recorded: Settings  # in ckptflow.json
    given: Settings  # by a preset or model.*
    base: Settings
    base_name: str
    sample: bool = False
    override: Settings = {}  # noqa: RUF012 (by source.override, which outranks the files)


class ResolvedSettings(NamedTuple):
    arch: Any
    origins: dict[str, str]
    assumed: list[str]
    missing_settings: list[str]
    assumptions_by_setting: dict[str, str]
    warnings: list[str]


class _Ledger:
    """Facts in the order of their authority: the first to state one holds."""

    def __init__(self, family: type[Architecture], path: str) -> None:
        self.family, self.path = family, path
        self.settings: Settings = {}
        self.origins: dict[str, str] = {}

    def add(self, settings: Settings, origin: str) -> dict[str, str]:
        """Take those that are still open. Return, in words, each that is already otherwise."""
        settings = self.family.normalize_settings(typed(self.family, settings, self.path))
        held = self.settings.get("rope_type")
        if (
            held and settings.get("rope_type", held) != held
        ):  # its numbers do not fit another scaling
            settings = {
                name: value for name, value in settings.items() if name not in SCALING_SETTINGS
            }
        disagreements = {}
        for name, value in settings.items():
            if name not in self.settings:
                self.settings[name], self.origins[name] = value, origin
            elif self.settings[name] != value and self.origins[name] != OVERRIDE:
                disagreements[name] = (
                    f"{name} is {self.settings[name]!r} in {self._place(name)} and {value!r} in "
                    + (f"model.{name}" if origin == GIVEN else origin)
                )
        return disagreements

    def still_open(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if name not in self.settings}

    def _place(self, name: str) -> str:
        return f"model.{name}" if self.origins[name] == GIVEN else "the files"

    def is_size(self, name: str) -> bool:
        return type(self.settings[name]) is int and name not in (*_FREE, "sliding_window")


def resolve_settings(parsed: ParsedFiles, said: Statements, path: str) -> ResolvedSettings:
    family = parsed.architecture_class
    if family is Unsupported:
        if said.given or said.override:
            raise CkptflowError(
                f"{path} is of no known family ({parsed.unsupported_reason}), so model=, model.* and "
                "source.override do not apply. Leave them out."
            )
        return ResolvedSettings(build(family, parsed.settings, path), {}, [], [], {}, [])
    ledger = _Ledger(family, path)
    warnings = _add_statements(ledger, parsed, said)
    assumptions_by_setting = family.assumptions_about(ledger.settings) | ledger.still_open(
        parsed.assumptions_by_setting
    )
    guesses = ledger.still_open(parsed.defaults)
    for name, value in guesses.items():
        if name not in _QUIET_DEFAULTS:
            warnings.append(
                f"The files do not state {name}; took {value}. Set model.{name} if that is wrong."
            )
        if name not in (*_QUIET_DEFAULTS, *_FREE):
            assumptions_by_setting[name] = f"{name}={value}"
    ledger.add(guesses, "assumed")
    placeholders = family.placeholders_for(ledger.settings) | parsed.placeholders
    missing_settings = list(ledger.still_open(placeholders))
    arch = build(
        family, placeholders | ledger.settings, path, missing_settings, assumptions_by_setting
    )
    _require_overrides_applied(arch, said.override, path)
    origins = dict.fromkeys(family.setting_types(), "implied") | dict.fromkeys(
        assumptions_by_setting, "assumed"
    )
    origins |= dict.fromkeys(missing_settings, "unknown") | ledger.origins
    assumed = [*guesses, *ledger.still_open({"model_type": None})]
    origins = {name: origins[name] for name in arch.settings}
    return ResolvedSettings(
        arch, origins, assumed, missing_settings, assumptions_by_setting, warnings
    )


def _add_statements(ledger: _Ledger, parsed: ParsedFiles, said: Statements) -> list[str]:
    """All that is stated or implied, the most trusted first. Returns the warnings."""
    _add_overrides(ledger, said.override)
    ledger.add(parsed.settings, parsed.config)
    ledger.add(parsed.measured, "the tensors")  # where they disagree, ``rename`` names the tensor
    _add_recorded(ledger, said.recorded)
    warnings = _add_given(ledger, said)
    # A run's sequence length stands in for the context length only if the base has none.
    ledger.add({n: v for n, v in parsed.implied.items() if n not in _FREE}, "implied")
    warnings += _add_base(ledger, said)
    ledger.add(parsed.implied, "implied")
    _require_rope_type(ledger)
    return warnings


def _add_overrides(ledger: _Ledger, override: Settings) -> None:
    if unknown := [name for name in override if name not in ledger.family.setting_types()]:
        raise CkptflowError(
            f"{ledger.path} holds a {ledger.family.TITLE}, which has no setting {unknown[0]:.80}. "
            "Check source.override."
        )
    ledger.add(override, OVERRIDE)


def _require_overrides_applied(arch: Architecture, override: Settings, path: str) -> None:
    """An override must not vanish, as a RoPE factor would in a model with no RoPE scaling."""
    settings = arch.settings
    for name, value in override.items():
        if settings[name] != value and name not in arch.normalize_settings(
            settings | {name: value}
        ):
            raise CkptflowError(
                f"source.override.{name}={value} has no effect on {path}, whose other settings "
                "do not use it. Override those too, or leave it out."
            )


def _add_recorded(ledger: _Ledger, recorded: Settings) -> None:
    conflicts = [text for name, text in ledger.add(recorded, SIDECAR).items() if name not in _FREE]
    if conflicts:
        raise CkptflowError(
            f"{ledger.path} disagrees with its {SIDECAR}. If you changed the model on purpose, "
            f"delete {SIDECAR}.{bullets(conflicts)}"
        )


def _add_given(ledger: _Ledger, said: Statements) -> list[str]:
    family = ledger.family
    if foreign := [name for name in said.given if name not in family.setting_types()]:
        raise CkptflowError(
            f"{ledger.path} holds a {family.TITLE}, which has no {', '.join(foreign[:4])}. "
            "Choose another preset, or model=auto."
        )
    disagreements = ledger.add(_of_the_parts_present(ledger, said.given), GIVEN)
    if said.sample:
        for name in _BY_DEPTH:
            disagreements.pop(name, None)
    disagreements.pop("mtp_layers", None)  # trainers often drop them
    if conflicts := [text for name, text in disagreements.items() if ledger.is_size(name)]:
        raise CkptflowError(
            f"{ledger.path} is not the model that the preset or model.* describes. Choose another "
            f"preset, or model=auto.{bullets(conflicts)}"
        )
    hints = {"context_length": " To change it, set target.context_length."}
    return [
        f"{text}; took the files' value.{hints.get(name, '')}"
        for name, text in disagreements.items()
    ]


def _add_base(ledger: _Ledger, said: Statements) -> list[str]:
    disagreements = ledger.add(_of_the_parts_present(ledger, said.base), said.base_name)
    # Fine-tuning may add tokens, drop MTP, or put a score head in the place of a tied one.
    untied = ["tied_embeddings"] if ledger.settings.get("num_labels") else []
    for name in (*_FREE, "vocab_size", "mtp_layers", "num_labels", *untied):
        disagreements.pop(name, None)
    if conflicts := [text for name, text in disagreements.items() if ledger.is_size(name)]:
        raise OtherBaseError(
            f"{ledger.path} was not trained from {said.base_name}: their sizes differ."
            f"{bullets(conflicts)}"
        )
    return [f"{text}; took the first." for text in disagreements.values()]


def _of_the_parts_present(ledger: _Ledger, settings: Settings) -> Settings:
    """A preset or a base describes a whole CLIP, and the files may hold the tower alone."""
    if ledger.family is Clip and not ledger.settings.get("text_num_layers"):
        return {name: value for name, value in settings.items() if name not in VISION_ENCODER_ONLY}
    return settings


def _require_rope_type(ledger: _Ledger) -> None:
    if (
        "rope_type" not in ledger.settings
        and (factor := ledger.settings.get("rope_factor", 1)) != 1
    ):
        raise CkptflowError(
            f"{ledger.path} is given a RoPE factor of {factor:g}, but no kind of scaling. "
            "Set model.rope_type to linear, llama3 or yarn."
        )


def typed(family: type[Architecture], settings: Settings, path: str) -> Settings:
    """Checked before anything is derived from them, so that an error names the fact at fault."""
    checked = dict(settings)
    for name, kind in family.setting_types().items():
        if name not in settings or (name == "sliding_window" and not settings[name]):
            continue
        value = settings[name]
        if type(value) is float and value.is_integer() and abs(value) < 1 << 53:
            value = int(value)  # some JSON writers give every number a point
        try:
            checked[name] = msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            plain = isinstance(value, str | int | float)
            shown = f"{value!r:.40}" if plain else type(value).__name__
            raise _impossible(path, f"{name} is {shown} ({error})") from None
    return checked


def _impossible(path: str, problem: str) -> CkptflowError:
    return ImpossibleSettingsError(
        f"The architecture of {path} is impossible or above the limits: {problem}. "
        "Check its config and model.*."
    )


def build(
    family: type[Architecture],
    settings: Settings,
    path: str,
    missing_settings: list[str] | None = None,
    assumptions_by_setting: dict[str, str] | None = None,
) -> Any:
    """Return the architecture with these settings, or raise an error that says what is wrong."""
    settings = family.normalize_settings(typed(family, settings, path))
    settings = typed(family, family.derive_settings(settings) | settings, path)
    if lacking := [name for name in family.required_settings(settings) if name not in settings]:
        lacking += missing_settings or []
        raise CkptflowError(missing_settings_message(path, lacking, assumptions_by_setting or {}))
    try:
        return family.from_settings(settings)
    except (ValueError, msgspec.ValidationError) as error:
        raise _impossible(path, str(error).replace("`$.", "`")) from None
