"""Facts that config.json does not state as one key each, in ways that several families share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families.base import Repeats, RepeatsOrZero, Settings, SizeOrZero
from ckptflow.families.decoder.blocks.attention import FULL, LINEAR, WINDOW

Config = Mapping[str, Any]
_LAYER_TYPES = {FULL: "full_attention", WINDOW: "sliding_attention", LINEAR: "linear_attention"}


class Spelling(NamedTuple):
    settings: tuple[str, ...]
    keys: tuple[str, ...]
    read: Callable[[Config], Settings]
    write: Callable[[Any], dict[str, Any]]  # given the architecture
    alike: bool = False  # one key sets all its facts, so they cannot differ


def config_value(
    config: Config, key: str, kind: Any, absent: Any = None, where: str = "config.json"
) -> Any:
    """A key's value, once it is known to be of that type."""
    value = absent if config.get(key) is None else config[key]
    if type(value) is float and value.is_integer():  # some JSON writers give every number a point
        value = int(value)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise CkptflowError(f"{where} has an impossible {key} ({error}).") from None


def size(config: Config, key: str) -> int:
    """0 for none."""
    return int(config_value(config, key, SizeOrZero, 0))


def layer_numbers(config: Config) -> range:
    return range(config_value(config, "num_hidden_layers", Repeats))


def switch(key: str, *settings: str) -> Spelling:
    return Spelling(
        settings,
        (key,),
        lambda config: dict.fromkeys(settings, bool(config_value(config, key, bool | int, False))),
        lambda arch: {key: getattr(arch, settings[0])},
        alike=True,
    )


ATTENTION_BIAS = switch("attention_bias", "qkv_bias", "out_bias")


def activation(key: str, **names: str) -> Spelling:
    """``names`` are transformers' for each ``mlp_activation``; the first of each is written."""

    def read(config: Config) -> Settings:
        for setting, spelt in names.items():
            if config.get(key) in spelt.split():
                return {"mlp_activation": setting}
        raise UnsupportedError(f"{key}={config.get(key)!s:.40} is not supported")

    return Spelling(
        ("mlp_activation",), (key,), read, lambda a: {key: names[a.mlp_activation].split()[0]}
    )


GELUS = {"gelu": "gelu", "gelu_tanh": "gelu_new gelu_fast gelu_pytorch_tanh"}


def _pattern(config: Config, other: str, by_default: Callable[[Config, int], bool]) -> str:
    """A letter for each layer: FULL, or the other one."""
    letters = {_LAYER_TYPES[letter]: letter for letter in (FULL, other)}
    if not (listed := config_value(config, "layer_types", list[str], [])):
        return "".join(other if by_default(config, n) else FULL for n in layer_numbers(config))
    if len(listed) != len(layer_numbers(config)) or not set(listed) <= letters.keys():
        raise UnsupportedError(f"layer_types must have {' or '.join(letters)} for each layer")
    return "".join(letters[kind] for kind in listed)


def _layer_types(arch: Any) -> list[str]:
    return [_LAYER_TYPES[arch.attention_at(number)] for number in range(arch.num_layers)]


def windows(
    by_default: Callable[[Config, int], bool], *keys: str, switched: bool = False
) -> Spelling:
    """``by_default`` says from ``keys`` whether a layer has one, if ``layer_types`` is absent."""

    def read(config: Config) -> Settings:
        if config.get("sliding_window") and (config.get("use_sliding_window") or not switched):
            pattern = _pattern(config, WINDOW, by_default)
            return {"sliding_window": config["sliding_window"], "attention_pattern": pattern}
        if set(config_value(config, "layer_types", list[str], [])) - {_LAYER_TYPES[FULL]}:
            raise UnsupportedError("layer_types other than full_attention need a sliding_window")
        return {"sliding_window": None, "attention_pattern": ""}

    def write(arch: Any) -> dict[str, Any]:
        config = {"sliding_window": arch.sliding_window, "layer_types": _layer_types(arch)}
        return config | ({"use_sliding_window": bool(arch.sliding_window)} if switched else {})

    keys += ("sliding_window", "layer_types", *(["use_sliding_window"] if switched else []))
    return Spelling(("sliding_window", "attention_pattern"), keys, read, write)


def all_but_every(key: str, usual: int) -> Callable[[Config, int], bool]:
    return lambda config, number: (number + 1) % config_value(config, key, Repeats, usual) != 0


def repeats(config: Config, key: str, usual: int = 0) -> int:
    return int(config_value(config, key, RepeatsOrZero, usual))


def _write_linear_layers(arch: Any) -> dict[str, Any]:
    """SGLang reads only the interval, so that is written wherever the layers have one."""
    layer_types = _layer_types(arch)
    full = [n + 1 for n, kind in enumerate(layer_types) if kind == _LAYER_TYPES[FULL]]
    is_regular = full and full == list(range(full[0], arch.num_layers + 1, full[0]))
    return {"layer_types": layer_types} | (
        {"full_attention_interval": full[0]} if is_regular else {}
    )


LINEAR_LAYERS = Spelling(
    ("attention_pattern",),
    ("layer_types", "full_attention_interval"),
    lambda config: {
        "attention_pattern": _pattern(config, LINEAR, all_but_every("full_attention_interval", 4))
    },
    _write_linear_layers,
)
