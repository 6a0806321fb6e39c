"""Builds the merged model from an adapter and its base: tensors, vocabulary size and config."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ckptflow.adapters import ties
from ckptflow.adapters.coverage import Coverage
from ckptflow.adapters.keys import EMBEDDINGS, HEAD, Adapter, BaseKeys, Tensors
from ckptflow.adapters.lora import Merger
from ckptflow.adapters.module_groups import get_text_config
from ckptflow.adapters.settings import AdapterSettings, Scales
from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.operations import cast

Config = dict[str, Any]
_CLASSIFIER_SUFFIXES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
}
_LM_SUFFIXES = ("ForCausalLM", "LMHeadModel")
_MTP_COPIES = {"embed_tokens.weight": EMBEDDINGS, "shared_head.head.weight": (HEAD,)}


class Adapted(NamedTuple):
    tensors: Tensors
    config: Config
    changed: int  # the number of tensors
    notes: list[str]


def adapt(
    base: Tensors,
    config: Config,
    adapter: Adapter,
    settings: AdapterSettings,
    scales: Scales,
    dtype: str,
) -> Adapted:
    """Merge the adapter into the base, and return the new tensors and config.

    ``dtype`` is that of the merged weights, or "keep".
    """
    tensors = dict(base)
    notes: list[str] = []
    config = _add_score_head(tensors, config, adapter, settings, notes)
    tie = ties.Tie(tensors, config, settings, scales.where)
    before = dict(tensors)
    merger = Merger(tensors, config, settings, scales, dtype)
    if adapter.whole is not base:  # they are one dict if the adapter's file includes its base
        _replace_saved_tensors(merger, adapter.whole, get_text_config(config).get("vocab_size"))
    tie.share_replaced_tensor(before)
    merger.keys.refuse_repeated_modules(adapter)
    modules = set(adapter.updates)
    for module, parts in adapter.updates.items():
        merger.apply(module, parts, modules)
    notes += Coverage(before, config, adapter, settings, scales.where).check(tie.is_tied)
    changed = [key for key, tensor in tensors.items() if tensor != before[key]]
    is_untied = tie.resolve(adapter, changed)
    if is_untied:
        config = _update_config(config, tie_word_embeddings=False)
        notes.append("The adapter trained the embedding and the head apart, so they are untied.")
    _update_mtp_copies(tensors, changed)
    if size := _find_new_vocab_size(tensors, before):
        config = _update_config(config, vocab_size=size)
        notes.append(f"The adapter has a vocabulary of {size:,}.")
    return Adapted(tensors, config, sum(key in tensors for key in changed), notes)


def _update_config(config: Config, **fields: Any) -> Config:
    """Return the config with these fields set, in its text_config too if it has one."""
    text_config = get_text_config(config)
    if text_config is config:
        return config | fields
    # The outer config of a multimodal model gets a vocab_size only if it had one.
    outer = {key: value for key, value in fields.items() if key != "vocab_size" or key in config}
    return config | outer | {"text_config": text_config | fields}


def _replace_saved_tensors(merger: Merger, full_tensors: Tensors, vocab_size: object) -> None:
    """Replace the base's tensors with those that the adapter saved in full.

    Only a tensor with a row per token may change its size. ``vocab_size`` is the base's, or the
    run's if its config is beside the adapter.
    """
    for name, saved in full_tensors.items():
        key = merger.keys.find(name)
        if key is None:
            raise CkptflowError(
                f"The adapter has {name}, which matches no tensor of the base. Check source.base."
            )
        old = merger.tensors[key]
        is_vocabulary_resize = (
            len(old.shape) > 0
            and len(saved.shape) > 0
            and vocab_size in (old.shape[0], saved.shape[0])
            and saved.shape[1:] == old.shape[1:]
        )
        if saved.shape != old.shape and not is_vocabulary_resize:
            raise CkptflowError(
                f"The adapter's {name} is {list(saved.shape)}, and the base's {list(old.shape)}. "
                "Check source.base."
            )
        merger.tensors[key] = cast(saved, merger.choose_dtype(old), key)


def _update_mtp_copies(tensors: Tensors, changed: list[str]) -> None:
    """Update the copies of the embedding and the head that some files store in MTP layers."""
    keys = BaseKeys(tensors)
    # Only an MTP (multi-token prediction) layer has an eh_proj.
    mtp_prefixes = [key.removesuffix("eh_proj.weight") for key in tensors if ".eh_proj." in key]
    for copy_name, names in _MTP_COPIES.items():
        original = keys.find(*names)
        if original and original in changed:
            stored = [
                prefix + copy_name for prefix in mtp_prefixes if prefix + copy_name in tensors
            ]
            tensors.update(dict.fromkeys(stored, tensors[original]))


def _find_new_vocab_size(tensors: Tensors, before: Tensors) -> int | None:
    """Return the new vocabulary size, or None if the adapter resized no tensor."""
    resized = next((key for key in tensors if tensors[key].shape != before[key].shape), None)
    if resized is None:
        return None
    old, new = before[resized].shape[0], tensors[resized].shape[0]
    for key, tensor in tensors.items():
        if before[key].shape[:1] == (old,) and tensor.shape[0] != new:
            raise CkptflowError(
                f"The adapter gives {resized} {new:,} rows, but {key} has {tensor.shape[0]:,}. "
                "Save the adapter with save_embedding_layers=True."
            )
    return new


def _has_score_head(keys: Iterable[str]) -> bool:
    return any(word in ("score", "classifier") for key in keys for word in key.split("."))


def _add_score_head(
    tensors: Tensors, config: Config, adapter: Adapter, settings: AdapterSettings, notes: list[str]
) -> Config:
    """Replace the LM head with the adapter's score head, if any, and return the config to match.

    Reward and value models are trained in this way from a language model. ``tensors`` and ``notes``
    are changed in place.
    """
    keys = BaseKeys(tensors)
    architectures = config.get("architectures")
    score_keys = [key for key in adapter.whole if key.startswith(("score.", "classifier."))]
    base_class = (
        str(architectures[0])
        if isinstance(architectures, list) and architectures
        else "model with no class"
    )
    # peft trains a head only under its two usual names, and BART's, for one, has another.
    is_classifier = base_class.endswith(tuple(_CLASSIFIER_SUFFIXES.values()))
    has_other_head = is_classifier and not _has_score_head(tensors)
    has_head = has_other_head or _has_score_head([*adapter.whole, *adapter.updates])
    if settings.task_type in _CLASSIFIER_SUFFIXES and not has_head and adapter.whole != tensors:
        raise CkptflowError(
            f"The adapter has task_type={settings.task_type}, but no score.weight or "
            "classifier.weight. Save the adapter again or, if it was trained to predict tokens, "
            "set task_type to CAUSAL_LM."
        )
    if settings.task_type not in _CLASSIFIER_SUFFIXES or all(map(keys.find, score_keys)):
        return config  # not a classifier, or the base has the head's tensors already
    suffixes = (suffix for suffix in _LM_SUFFIXES if base_class.endswith(suffix))
    class_stem = next((base_class.removesuffix(suffix) for suffix in suffixes), None)
    score = adapter.whole.get("score.weight")
    if not (class_stem and score and score.shape):
        raise CkptflowError(
            f"The adapter adds {score_keys[0]} to a {base_class}. Only a score head on a plain "
            "language model is covered. Merge it with peft."
        )
    tensors |= {key: adapter.whole[key] for key in score_keys}
    if (head := keys.find(HEAD)) is not None:
        del tensors[head]
        notes.append(f"The adapter's score head takes the place of the base's {head}.")
    without_labels = {
        field: value for field, value in config.items() if field not in ("id2label", "label2id")
    }
    return without_labels | {
        "architectures": [class_stem + _CLASSIFIER_SUFFIXES[settings.task_type]],
        "num_labels": score.shape[0],
        "token_classification_bias": "score.bias" in tensors,
    }
