"""Config mappings that several families share, for settings that are not one key each."""

from collections.abc import Callable
from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.patterns import FULL, LINEAR, WINDOW, attention_type
from ckptflow.model.config import Config, ConfigMapping, config_value
from ckptflow.model.settings import Count, Settings

LayerTest = Callable[[Config, int], bool]  # given a config and a layer's number
LAYER_TYPES = {FULL: "full_attention", WINDOW: "sliding_attention", LINEAR: "linear_attention"}


def boolean_key(key: str, *names: str) -> ConfigMapping:
    """Map one boolean of config.json (false if absent) to all the settings in ``names``."""

    def read(config: Config) -> Settings:
        return dict.fromkeys(names, bool(config_value(config, key, bool | int, False)))

    return ConfigMapping(
        names, (key,), read, lambda settings: {key: settings[names[0]]}, must_be_equal=True
    )


ATTENTION_BIAS = boolean_key("attention_bias", "qkv_bias", "out_bias")


def activation_key(key: str, hf_names: dict[str, tuple[str, ...]]) -> ConfigMapping:
    """Map a key of config.json to the ``mlp_activation`` setting.

    ``hf_names`` has transformers' names for each activation. All are read, and the first is
    written.
    """

    def read(config: Config) -> Settings:
        for activation, names in hf_names.items():
            if config.get(key) in names:
                return {"mlp_activation": activation}
        raise UnsupportedError(f"{key}={config.get(key)!s:.40} is not supported")

    def write(settings: Settings) -> dict[str, Any]:
        return {key: hf_names[settings["mlp_activation"]][0]}

    return ConfigMapping(("mlp_activation",), (key,), read, write)


def layer_numbers(config: Config) -> range:
    return range(config_value(config, "num_hidden_layers", Count))


def all_but_every_nth(key: str, default: int) -> LayerTest:
    """Return a test that fails for every nth layer, where n is the key's value."""
    return lambda config, layer: (layer + 1) % config_value(config, key, Count, default) != 0


def read_attention_pattern(config: Config, letter: str, is_other_by_default: LayerTest) -> str:
    """Return a letter for each layer: FULL, or ``letter`` for the family's other kind of attention.

    The config's ``layer_types`` decides. Without that key, ``is_other_by_default`` does.
    """
    layers = layer_numbers(config)
    listed = config_value(config, "layer_types", list[str], [])
    if not listed:
        return "".join(letter if is_other_by_default(config, layer) else FULL for layer in layers)
    letters = {LAYER_TYPES[FULL]: FULL, LAYER_TYPES[letter]: letter}
    if len(listed) != len(layers) or not set(listed) <= letters.keys():
        raise UnsupportedError(f"layer_types must have {' or '.join(letters)} for each layer")
    return "".join(letters[layer_type] for layer_type in listed)


def list_layer_types(settings: Settings) -> list[str]:
    return [LAYER_TYPES[attention_type(settings, n)] for n in range(settings["num_layers"])]


def sliding_windows(
    has_window_by_default: LayerTest, *keys: str, has_switch: bool = False
) -> ConfigMapping:
    """Map ``sliding_window`` and ``layer_types``.

    Args:
        has_window_by_default: Says whether a layer has a window, if ``layer_types`` is absent.
        keys: The config keys that ``has_window_by_default`` reads.
        has_switch: Whether the window counts only with ``use_sliding_window``.
    """

    def read(config: Config) -> Settings:
        if config.get("sliding_window") and (config.get("use_sliding_window") or not has_switch):
            pattern = read_attention_pattern(config, WINDOW, has_window_by_default)
            return {"sliding_window": config["sliding_window"], "attention_pattern": pattern}
        if set(config_value(config, "layer_types", list[str], [])) - {LAYER_TYPES[FULL]}:
            raise UnsupportedError("layer_types other than full_attention need a sliding_window")
        return {"sliding_window": None, "attention_pattern": ""}

    def write(settings: Settings) -> dict[str, Any]:
        window = settings["sliding_window"]
        config = {"sliding_window": window, "layer_types": list_layer_types(settings)}
        if has_switch:
            config["use_sliding_window"] = bool(window)
        return config

    keys += ("sliding_window", "layer_types")
    if has_switch:
        keys += ("use_sliding_window",)
    return ConfigMapping(("sliding_window", "attention_pattern"), keys, read, write)
