"""Settings: the typed values that say what a model's weights mean. Each is a ``model.*`` key."""

from dataclasses import MISSING, fields
from functools import cache, cached_property
from typing import Annotated, Any, NamedTuple, Self, get_type_hints

import msgspec
from msgspec import Meta

from ckptflow.base import limits

Settings = dict[str, Any]  # by name, as far as they are known

Size = Annotated[int, Meta(ge=1, le=limits.AXIS)]
SizeOrZero = Annotated[int, Meta(ge=0, le=limits.AXIS)]
Count = Annotated[int, Meta(ge=1, le=limits.REPEATS)]  # of layers, heads or experts
CountOrZero = Annotated[int, Meta(ge=0, le=limits.REPEATS)]
Length = Annotated[int, Meta(ge=1, le=1 << 31)]  # in tokens
Positive = Annotated[float, Meta(gt=0, le=1e30)]
PositiveOrZero = Annotated[float, Meta(ge=0, le=1e30)]
Fraction = Annotated[float, Meta(gt=0, le=1)]

NOT_A_SETTING = {"is_setting": False}  # the metadata of any other field


class _Field(NamedTuple):
    name: str
    type: Any
    default: Any

    @property
    def is_group(self) -> bool:
        return isinstance(self.type, type) and issubclass(self.type, SettingGroup)


@cache
def _setting_fields(group: Any) -> list[_Field]:
    """Return the fields of a SettingGroup dataclass that are settings or nested groups."""
    hints = get_type_hints(group, include_extras=True)
    return [
        _Field(field.name, hints[field.name], field.default)
        for field in fields(group)
        if field.metadata != NOT_A_SETTING
    ]


def _flat_fields(group: Any) -> list[_Field]:
    """Return a SettingGroup's fields, with each nested group replaced by its own fields."""
    flat = []
    for field in _setting_fields(group):
        flat += _flat_fields(field.type) if field.is_group else [field]
    return flat


def _nest(group: Any, settings: Settings) -> dict[str, Any]:
    """Arrange flat settings like the fields of a SettingGroup, with a dict for each nested one."""
    nested = {}
    for field in _setting_fields(group):
        if field.is_group:
            nested[field.name] = _nest(field.type, settings)
        elif field.name in settings:
            nested[field.name] = settings[field.name]
    return nested


class SettingGroup:
    """The base of frozen dataclasses whose fields are settings, or groups of them such as RoPE's.

    A setting's default is its neutral value: the one at which it changes nothing.
    """

    @classmethod
    def setting_types(cls) -> dict[str, Any]:
        return {field.name: field.type for field in _flat_fields(cls)}

    @classmethod
    def neutral_settings(cls) -> Settings:
        """Return the default of each setting that has one: the value at which it has no effect."""
        with_default = (field for field in _flat_fields(cls) if field.default is not MISSING)
        return {field.name: field.default for field in with_default}

    @classmethod
    def from_settings(cls, settings: Settings, **other_fields: Any) -> Self:
        """Build the group from those of the settings that are its own, checking their types."""
        return msgspec.convert(_nest(cls, settings) | other_fields, cls)

    @cached_property
    def settings(self) -> Settings:
        flat: Settings = {}
        group: type = type(self)
        for field in _setting_fields(group):
            value = getattr(self, field.name)
            flat |= value.settings if field.is_group else {field.name: value}
        return flat

    @classmethod
    def derive_settings(cls, settings: Settings) -> Settings:
        """Return the settings that follow from these, for use where nothing else gives them."""
        return {}

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        """Return the settings in one standard form, so that equal models have equal settings."""
        return settings
