"""For ``source.treat_as``: swaps the class that a config.json names for a supported one."""

from ckptflow.families.family import Family
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.hf import decoder_config
from ckptflow.layouts.hf.decoder_config import read_all_settings
from ckptflow.layouts.hf.rope import Config
from ckptflow.model.config import get_typed

_CLASS_KEYS = ("model_type", "architectures", "auto_map")


def get_class_keys(config: Config) -> Config:
    """Return the keys that tell transformers which class to build."""
    return {key: config[key] for key in _CLASS_KEYS if key in config}


def _without_class_keys(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in _CLASS_KEYS}


def get_class_name(config: Config) -> str:
    """Return the name of the config's class or, if it has none, its model_type."""
    names = get_typed(config, "architectures", list, decoder_config.CONFIG)
    name = names[0] if names else config.get("model_type", "the model")
    return f"{name!s:.80}"


def with_family_class(config: Config, family: Family) -> Config:
    """Return the config with the family's class in place of its own, and no remote code.

    The new class has the same kind of head: language model, sequence or token classifier.
    """
    own_name, name = get_class_name(config), family.hf_class
    for head in ("Sequence", "Token"):
        suffix = f"For{head}Classification"
        if own_name.endswith(suffix):
            name = decoder_config.class_stem(family) + suffix
    return _without_class_keys(config) | {"model_type": family.model_type, "architectures": [name]}


def with_original_class(config: Config, original_class: Config, family: Family) -> Config | None:
    """Undo ``with_family_class``. Return None if the model no longer has that class's head."""
    if with_family_class(original_class, family)["architectures"] != config["architectures"]:
        return None
    return _without_class_keys(config) | original_class


def without_added_keys(config: Config, source: Config) -> Config:
    """Drop the keys that the ``source`` config lacks, unless that changes a setting.

    ckptflow wrote those keys with the family's defaults, and the model's own class may have other
    defaults.
    """
    kept = {key: value for key, value in config.items() if key in source or key in TOKEN_IDS}
    return kept if source and read_all_settings(kept) == read_all_settings(config) else config
