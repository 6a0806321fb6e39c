"""Merges the settings from a source's files, its base and the user into one architecture."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, ImpossibleSettingsError, OtherBaseError, bullets
from ckptflow.families import Unsupported
from ckptflow.families.clip import VISION_ENCODER_ONLY, Clip
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import SIDECAR, missing_settings_message
from ckptflow.model.architecture import Architecture
from ckptflow.model.rope import SCALING_SETTINGS
from ckptflow.model.settings import Settings

FROM_MODEL_KEYS, FROM_OVERRIDE = "model.*", "source.override"
# These say nothing about the weights themselves, so training or a user may change them.
_CHANGEABLE = ("context_length",)
# A sample may have fewer layers than its preset.
_DEPEND_ON_DEPTH = (
    "num_layers", "dense_layers", "dense_ffn_size", "attention_pattern", "mlp_pattern",
)  # fmt: skip
_GUESSED_WITHOUT_WARNING = ("model_type", "tied_embeddings")


class OutsideSettings(Struct, frozen=True, kw_only=True):
    """The settings that come from elsewhere than the layout's own files."""

    recorded: Settings = {}  # in ckptflow.json
    given: Settings = {}  # by a preset or model.*
    base: Settings = {}
    base_name: str = ""
    override: Settings = {}  # by source.override, which outranks the files
    is_sample: bool = False

    def without(self, *names: str) -> "OutsideSettings":
        """Return these with some settings removed, except from ``override``."""

        def remove(settings: Settings) -> Settings:
            return {name: value for name, value in settings.items() if name not in names}

        return replace(
            self, recorded=remove(self.recorded), given=remove(self.given), base=remove(self.base)
        )


class ResolvedSettings(NamedTuple):
    """An architecture, and the fields of ``Description`` that say how it was arrived at."""

    arch: Any
    origins: dict[str, str]
    assumed: list[str]
    missing_settings: list[str]
    assumptions_by_setting: dict[str, str]
    warnings: list[str]


class _MergedSettings:
    """Settings, added from the most trusted origin to the least. The first value for each wins."""

    def __init__(self, architecture: type[Architecture], path: str) -> None:
        self.architecture, self.path = architecture, path
        self.settings: Settings = {}
        self.origins: dict[str, str] = {}

    def add(self, settings: Settings, origin: str) -> dict[str, str]:
        """Add the settings that have no value yet, and record ``origin`` as where they came from.

        ``origin`` is the name that messages use, such as ``config.json`` or the config keys
        ``model.*``. Return a message, by setting name, for each one that conflicts with an earlier
        value. One from ``source.override`` is no conflict: it is there to contradict the files.
        """
        settings = check_types(self.architecture, settings, self.path)
        settings = self.architecture.normalize_settings(settings)
        rope_type = self.settings.get("rope_type")
        if rope_type and settings.get("rope_type", rope_type) != rope_type:
            # The factors of one kind of RoPE scaling mean nothing for another.
            settings = {name: settings[name] for name in settings if name not in SCALING_SETTINGS}
        disagreements = {}
        for name, value in settings.items():
            if name not in self.settings:
                self.settings[name], self.origins[name] = value, origin
            elif self.settings[name] != value and self.origins[name] != FROM_OVERRIDE:
                first = f"model.{name}" if self.origins[name] == FROM_MODEL_KEYS else "the files"
                second = f"model.{name}" if origin == FROM_MODEL_KEYS else origin
                disagreements[name] = (
                    f"{name} is {self.settings[name]!r} in {first} and {value!r} in {second}"
                )
        return disagreements

    def only_unset(self, settings: Settings) -> Settings:
        """Return those of the settings that have no value yet."""
        return {name: value for name, value in settings.items() if name not in self.settings}

    def is_size(self, name: str) -> bool:
        """Return whether a setting decides the number or the shapes of tensors."""
        is_other_number = name in (*_CHANGEABLE, "sliding_window") or name.endswith("_token_id")
        return type(self.settings[name]) is int and not is_other_number


def resolve_settings(parsed: ParsedFiles, outside: OutsideSettings, path: str) -> ResolvedSettings:
    """Build the architecture, and record which settings were assumed or are still unknown."""
    architecture = parsed.architecture_class
    if architecture is Unsupported:
        if outside.given or outside.override:
            raise CkptflowError(
                f"{path} has an unsupported architecture ({parsed.unsupported_reason}), so model=, "
                f"model.* and source.override do not apply. Leave them out. {Unsupported.ADVICE}"
            )
        arch = build_architecture(architecture, parsed.settings, path)
        return ResolvedSettings(arch, {}, [], [], {}, [])
    merged = _MergedSettings(architecture, path)
    warnings = _add_stated_settings(merged, parsed, outside)
    assumptions = architecture.assumptions_about(merged.settings)
    assumptions |= merged.only_unset(parsed.assumptions_by_setting)
    guesses = merged.only_unset(parsed.defaults)
    for name, value in guesses.items():
        if name not in _GUESSED_WITHOUT_WARNING:
            warnings.append(
                f"The files do not record {name}; took {value}. Set model.{name} if that is wrong."
            )
        if name not in (*_GUESSED_WITHOUT_WARNING, *_CHANGEABLE):
            assumptions[name] = f"{name}={value}"
    merged.add(guesses, "assumed")
    # Placeholders let the architecture be built although these settings are still unknown.
    placeholders = architecture.placeholders_for(merged.settings) | parsed.placeholders
    missing = list(merged.only_unset(placeholders))
    settings = placeholders | merged.settings
    arch = build_architecture(architecture, settings, path, missing, assumptions)
    _require_overrides_applied(arch, outside.override, path)

    origins = dict.fromkeys(assumptions, "assumed") | dict.fromkeys(missing, "unknown")
    origins |= merged.origins
    origins = {name: origins.get(name, "implied") for name in arch.settings}
    assumed = list(guesses) if "model_type" in merged.settings else [*guesses, "model_type"]
    return ResolvedSettings(arch, origins, assumed, missing, assumptions, warnings)


def _add_stated_settings(
    merged: _MergedSettings, parsed: ParsedFiles, outside: OutsideSettings
) -> list[str]:
    """Add every setting that is not a guess, the most trusted first. Return the warnings."""
    _add_overrides(merged, outside.override)
    merged.add(parsed.settings, parsed.config)
    merged.add(parsed.measured, "the tensors")  # where they disagree, ``rename`` reports it later
    _add_recorded(merged, outside.recorded)
    warnings = _add_given(merged, outside)
    # A run's sequence length stands in for the context length only if the base has none.
    implied = {name: value for name, value in parsed.implied.items() if name not in _CHANGEABLE}
    merged.add(implied, "implied")
    warnings += _add_base(merged, outside)
    merged.add(parsed.implied, "implied")
    _require_rope_type(merged)
    return warnings


def _add_overrides(merged: _MergedSettings, override: Settings) -> None:
    if unknown := [name for name in override if name not in merged.architecture.setting_types()]:
        raise CkptflowError(
            f"{merged.path} holds a {merged.architecture.TITLE}, which has no setting "
            f"{unknown[0]:.80}. Check source.override."
        )
    merged.add(override, FROM_OVERRIDE)


def _require_overrides_applied(arch: Architecture, override: Settings, path: str) -> None:
    """Refuse an override that changed nothing, such as a RoPE factor with no RoPE scaling."""
    for name, value in override.items():
        if arch.settings.get(name) == value:
            continue
        # normalize_settings drops the settings that the others make meaningless.
        with_override = arch.normalize_settings(arch.settings | {name: value})
        if name not in arch.settings or name not in with_override:
            raise CkptflowError(
                f"source.override.{name}={value} has no effect on {path}, whose other settings "
                "do not use it. Override those too, or leave it out."
            )


def _add_recorded(merged: _MergedSettings, recorded: Settings) -> None:
    """Add the settings in ckptflow.json, and raise an error if they conflict with the files."""
    disagreements = merged.add(recorded, SIDECAR)
    if conflicts := [text for name, text in disagreements.items() if name not in _CHANGEABLE]:
        raise CkptflowError(
            f"{merged.path} disagrees with its {SIDECAR}. If you changed the model on purpose, "
            f"delete {SIDECAR}.{bullets(conflicts)}"
        )


def _add_given(merged: _MergedSettings, outside: OutsideSettings) -> list[str]:
    """Add a preset and model.*. Sizes that differ are an error, and other settings a warning."""
    architecture = merged.architecture
    if unknown := [name for name in outside.given if name not in architecture.setting_types()]:
        raise CkptflowError(
            f"{merged.path} holds a {architecture.TITLE}, which has no {', '.join(unknown[:4])}. "
            "Choose another preset, or model=auto."
        )
    disagreements = merged.add(_drop_absent_text_encoder(merged, outside.given), FROM_MODEL_KEYS)
    if outside.is_sample:  # a random-weight sample may have fewer layers than its preset
        for name in _DEPEND_ON_DEPTH:
            disagreements.pop(name, None)
    disagreements.pop("mtp_layers", None)  # trainers often drop them
    if conflicts := [text for name, text in disagreements.items() if merged.is_size(name)]:
        raise CkptflowError(
            f"{merged.path} is not the model that the preset or model.* describes. Choose another "
            f"preset, or model=auto.{bullets(conflicts)}"
        )
    hints = {"context_length": " To change it, set target.context_length."}
    return [
        f"{text}; took the files' value.{hints.get(name, '')}"
        for name, text in disagreements.items()
    ]


def _add_base(merged: _MergedSettings, outside: OutsideSettings) -> list[str]:
    """Add the base's settings. Sizes that differ are an error, and other settings a warning."""
    disagreements = merged.add(_drop_absent_text_encoder(merged, outside.base), outside.base_name)
    # Fine-tuning may add tokens, drop MTP, or put a score head in the place of a tied one.
    untied = ["tied_embeddings"] if merged.settings.get("num_labels") else []
    for name in (*_CHANGEABLE, "vocab_size", "mtp_layers", "num_labels", *untied):
        disagreements.pop(name, None)
    if conflicts := [text for name, text in disagreements.items() if merged.is_size(name)]:
        raise OtherBaseError(
            f"{merged.path} was not trained from {outside.base_name}: their sizes differ."
            f"{bullets(conflicts)}"
        )
    return [f"{text}; took the first." for text in disagreements.values()]


def _drop_absent_text_encoder(merged: _MergedSettings, settings: Settings) -> Settings:
    """Drop the text settings of a whole CLIP, if the files have only its vision encoder."""
    if merged.architecture is Clip and not merged.settings.get("text_num_layers"):
        return {name: value for name, value in settings.items() if name not in VISION_ENCODER_ONLY}
    return settings


def _require_rope_type(merged: _MergedSettings) -> None:
    factor = merged.settings.get("rope_factor", 1)
    if factor != 1 and "rope_type" not in merged.settings:
        raise CkptflowError(
            f"{merged.path} is given a RoPE factor of {factor:g}, but no kind of scaling. "
            "Set model.rope_type to linear, llama3 or yarn."
        )


def check_types(architecture: type[Architecture], settings: Settings, path: str) -> Settings:
    """Return the settings converted to their types, or raise an error that names a wrong one."""
    checked = dict(settings)
    for name, expected_type in architecture.setting_types().items():
        if name not in settings or (name == "sliding_window" and not settings[name]):
            continue
        value = settings[name]
        if type(value) is float and value.is_integer() and abs(value) < 1 << 53:
            value = int(value)  # some JSON writers write 4096 as 4096.0
        try:
            checked[name] = msgspec.convert(value, expected_type)
        except msgspec.ValidationError as error:
            is_scalar = isinstance(value, str | int | float)
            shown = f"{value!r:.40}" if is_scalar else type(value).__name__
            raise _impossible_settings_error(path, f"{name} is {shown} ({error})") from None
    return checked


def _impossible_settings_error(path: str, problem: str) -> CkptflowError:
    return ImpossibleSettingsError(
        f"The architecture of {path} is impossible or above the limits: {problem}. "
        "Check its config and model.*."
    )


def build_architecture(
    architecture: type[Architecture],
    settings: Settings,
    path: str,
    missing_settings: list[str] | None = None,
    assumptions_by_setting: dict[str, str] | None = None,
) -> Any:
    """Return the architecture with these settings, or raise an error that says what is wrong.

    The last two arguments only complete the message about a required setting that is absent.
    """
    settings = architecture.normalize_settings(check_types(architecture, settings, path))
    settings = check_types(architecture, architecture.derive_settings(settings) | settings, path)
    absent = [name for name in architecture.required_settings(settings) if name not in settings]
    if absent:
        absent += missing_settings or []
        raise CkptflowError(missing_settings_message(path, absent, assumptions_by_setting or {}))
    try:
        return architecture.from_settings(settings)
    except (ValueError, msgspec.ValidationError) as error:
        # msgspec writes a field as `$.name`.
        raise _impossible_settings_error(path, str(error).replace("`$.", "`")) from None
