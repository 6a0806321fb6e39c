"""Mends what trainers are known to save wrongly, where the files leave no doubt of the model."""

from ckptflow.families.family import Family
from ckptflow.families.registry import FAMILIES
from ckptflow.layouts.hf import decoder_config, decoder_names
from ckptflow.layouts.hf.decoder_names import Tensors
from ckptflow.layouts.hf.rope import Config

_FSDP = "FSDP"


def repair(tensors: Tensors, config: Config, notes: list[str]) -> tuple[Tensors, Config]:
    """Return the tensors and config as transformers would have saved them, and note each change."""
    config = _without_fsdp_class(config, notes)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or config.get("architectures") != [family.hf_class]:
        return tensors, config
    if decoder_config.list_remote_classes(config) and not family.has_remote_code:
        return tensors, config
    tensors = _without_wrapper_prefix(tensors, family, notes)
    return tensors, _with_scorer_class(tensors, config, family, notes)


def _without_fsdp_class(config: Config, notes: list[str]) -> Config:
    """Return the config without "FSDP" before its class name, and note the change.

    FSDP2 subclasses the model, and transformers 4.56 saved the name of that subclass.
    """
    names = config.get("architectures")
    if not isinstance(names, list) or len(names) != 1 or not str(names[0]).startswith(_FSDP):
        return config
    name = str(names[0]).removeprefix(_FSDP)
    notes.append(f"Read the class {names[0]!s:.80}, which FSDP2 made, as {name:.80}.")
    return config | {"architectures": [name]}


def _without_wrapper_prefix(tensors: Tensors, family: Family, notes: list[str]) -> Tensors:
    """Remove a prefix that every key has, and note the change.

    A training module that has the model as an attribute puts that attribute's name before each key.
    """
    embedding = decoder_names.find_key("embed", family)
    prefixes = [key.removesuffix(embedding) for key in tensors if key.endswith(f".{embedding}")]
    if len(prefixes) != 1 or not all(key.startswith(prefixes[0]) for key in tensors):
        return tensors
    notes.append(f"Removed the prefix '{prefixes[0]}', which every key has.")
    return {key.removeprefix(prefixes[0]): tensor for key, tensor in tensors.items()}


def _with_scorer_class(
    tensors: Tensors, config: Config, family: Family, notes: list[str]
) -> Config:
    """Return the config with a classifier's class, if there is a score head and no LM head.

    verl saves a critic with the config of the language model that it was made from.
    """
    score = tensors.get("score.weight")
    head = decoder_names.find_key("head", family)
    # Only transformers' token classifiers have a bias.
    kind = "Token" if "score.bias" in tensors else "Sequence"
    if score is None or not score.shape or head in tensors or kind not in family.classifiers:
        return config
    name = f"{decoder_config.class_stem(family)}For{kind}Classification"
    notes.append(f"It has a score head and no {head}, so it was read as a {name}.")
    if decoder_config.count_labels(config) != score.shape[0]:
        config = {
            key: value for key, value in config.items() if key not in ("id2label", "label2id")
        }
        config["num_labels"] = score.shape[0]
    return config | {"architectures": [name]}
