"""Reads and writes settings in other programs' configs, whose values may be of any type."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from ckptflow.base.errors import CkptflowError
from ckptflow.model.settings import CountOrZero, Settings, SizeOrZero
from ckptflow.storage import Place

T = TypeVar("T")
Config = Mapping[str, Any]
_TYPE_NAMES = {dict: "a mapping", list: "a list", int: "a whole number", str: "text"}


class ConfigMapping(NamedTuple):
    """Settings that config.json does not store as one key each."""

    settings: tuple[str, ...]
    keys: tuple[str, ...]
    read: Callable[[Config], Settings]
    write: Callable[[Settings], dict[str, Any]]
    must_be_equal: bool = False  # one key sets all of the settings, so they cannot differ


def pick_settings(config: Config, keys: Mapping[str, str]) -> Settings:
    """Return the settings that a config has, given the config's key for each."""
    return {name: config[key] for name, key in keys.items() if config.get(key) is not None}


def as_config(settings: Settings, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return settings under a config's keys, given the config's key for each."""
    return {key: settings[name] for name, key in keys.items()}


def config_value(
    config: Config, key: str, expected: Any, default: Any = None, where: str = "config.json"
) -> Any:
    """Return a key's value, or raise an error unless it is of the expected type."""
    value = default if config.get(key) is None else config[key]
    if type(value) is float and value.is_integer():  # some JSON writers give every number a point
        value = int(value)
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise CkptflowError(f"{where} has an impossible {key} ({error}).") from None


def read_size(config: Config, key: str) -> int:
    """Return a size, or 0 if the key is absent."""
    return int(config_value(config, key, SizeOrZero, 0))


def read_count(config: Config, key: str, default: int = 0) -> int:
    return int(config_value(config, key, CountOrZero, default))


def get_typed(config: Config, key: str, expected: type[T], where: Place | str) -> T:
    """Return a key's value, or raise an error unless its type is ``expected``.

    A key that is absent, false or empty gives the type's empty value, such as 0 or []. ``where``
    names the config in the error.
    """
    value = config.get(key)
    if not is_enabled(value):
        return expected()
    if expected is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if expected is list and isinstance(value, tuple):
        value = list(value)
    if type(value) is not expected:
        found = format_setting(key, value)
        raise CkptflowError(f"{where} has {found}; expected {_TYPE_NAMES[expected]}.")
    return value


def is_enabled(value: object) -> bool:
    return value not in (None, False, "", [], (), {})


def format_setting(key: object, value: object) -> str:
    """Return ``key=value`` for a message, cut short whatever the file holds."""
    scalars = str | int | float | None
    listed = value if isinstance(value, list | tuple) else [value]
    if len(listed) > 16 or not all(isinstance(each, scalars) for each in listed):
        value = "..."
    return f"{key!s:.80}={value!s:.60}"
