"""The model that an adapter and its base make: saved modules, the vocabulary, and the config."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ckptflow.adapters import ties
from ckptflow.adapters.coverage import Coverage
from ckptflow.adapters.keys import EMBEDDINGS, HEAD, Adapter, BaseKeys, Tensors
from ckptflow.adapters.lora import Merger
from ckptflow.adapters.module_groups import get_text_config
from ckptflow.adapters.settings import AdapterSettings, Scales
from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.recipes import cast

Config = dict[str, Any]
_SCORERS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_PREDICTORS = ("ForCausalLM", "LMHeadModel")
_MTP_REPEATS = {"embed_tokens.weight": EMBEDDINGS, "shared_head.head.weight": (HEAD,)}


class Adapted(NamedTuple):
    tensors: Tensors
    config: Config
    changed: int
    notes: list[str]


def adapt(
    base: Tensors,
    config: Config,
    adapter: Adapter,
    settings: AdapterSettings,
    scales: Scales,
    dtype: str,
) -> Adapted:
    tensors = dict(base)
    notes: list[str] = []
    config = _with_score_head(tensors, config, adapter, settings, notes)
    tie = ties.Tie(tensors, config, settings, scales.where)
    before = dict(tensors)
    merger = Merger(tensors, config, settings, scales, dtype)
    if adapter.whole is not base:
        _replace_whole(merger, adapter.whole, get_text_config(config).get("vocab_size"))
    tie.share_what_was_replaced(before)
    merger.keys.refuse_repeated_modules(adapter)
    modules = set(adapter.updates)
    for module, parts in adapter.updates.items():
        merger.apply(module, parts, modules)
    notes += Coverage(before, config, adapter, settings, scales.where).check(tie.is_tied)
    changed = [key for key, tensor in tensors.items() if tensor != before[key]]
    if tie.is_broken_by(adapter, changed):
        config = _stating(config, tie_word_embeddings=False)
        notes.append("The adapter trained the embedding and the head apart, so they are untied.")
    _repeat_in_mtp(tensors, changed)
    if size := _new_vocabulary(tensors, before):
        config = _stating(config, vocab_size=size)
        notes.append(f"The adapter has a vocabulary of {size:,}.")
    return Adapted(tensors, config, sum(key in tensors for key in changed), notes)


def _stating(config: Config, **keys: Any) -> Config:
    if (text := get_text_config(config)) is config:
        return config | keys
    outer = {key: value for key, value in keys.items() if key != "vocab_size" or key in config}
    return config | outer | {"text_config": text | keys}


def _replace_whole(merger: Merger, whole: Tensors, vocab_size: object) -> None:
    """``vocab_size`` is the base's, or the run's if its config lies beside the adapter."""
    for name, saved in whole.items():
        if (key := merger.keys.find(name)) is None:
            raise CkptflowError(
                f"The adapter has {name}, which matches no tensor of the base. Check source.base."
            )
        old = merger.tensors[key]
        by_token = old.shape and saved.shape and vocab_size in (old.shape[0], saved.shape[0])
        if saved.shape != old.shape and not (by_token and saved.shape[1:] == old.shape[1:]):
            raise CkptflowError(
                f"The adapter's {name} is {list(saved.shape)}, and the base's {list(old.shape)}. "
                "Check source.base."
            )
        merger.tensors[key] = cast(saved, merger.dtype_for(old), key)


def _repeat_in_mtp(tensors: Tensors, changed: list[str]) -> None:
    """MTP layers use the model's own embedding and head, and some files store them again there."""
    keys = BaseKeys(tensors)
    layers = [key.removesuffix("eh_proj.weight") for key in tensors if ".eh_proj." in key]
    for repeat, names in _MTP_REPEATS.items():
        if (original := keys.find(*names)) and original in changed:
            stored = [layer + repeat for layer in layers if layer + repeat in tensors]
            tensors.update(dict.fromkeys(stored, tensors[original]))


def _new_vocabulary(tensors: Tensors, before: Tensors) -> int | None:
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


def _with_score_head(
    tensors: Tensors, config: Config, adapter: Adapter, settings: AdapterSettings, notes: list[str]
) -> Config:
    """A reward or value model that was trained from one that predicts tokens."""
    keys, named = BaseKeys(tensors), config.get("architectures")
    new = [key for key in adapter.whole if key.startswith(("score.", "classifier."))]
    base_class = str(named[0]) if isinstance(named, list) and named else "model with no class"
    # peft trains a head only under its two usual names, and BART's, for one, has another.
    keeps_its_head = base_class.endswith(tuple(_SCORERS.values())) and not _has_score_head(tensors)
    has_head = keeps_its_head or _has_score_head([*adapter.whole, *adapter.updates])
    if settings.task_type in _SCORERS and not has_head and adapter.whole != tensors:
        raise CkptflowError(
            f"The adapter has task_type={settings.task_type}, but no score.weight or "
            "classifier.weight. Save the adapter again or, if it was trained to predict tokens, "
            "set task_type to CAUSAL_LM."
        )
    if settings.task_type not in _SCORERS or all(map(keys.find, new)):
        return config
    stem = next((base_class.removesuffix(e) for e in _PREDICTORS if base_class.endswith(e)), None)
    score = adapter.whole.get("score.weight")
    if not (stem and score and score.shape):
        raise CkptflowError(
            f"The adapter adds {new[0]} to a {base_class}. Only a score head on a plain language "
            "model is covered. Merge it with peft."
        )
    tensors |= {key: adapter.whole[key] for key in new}
    if (head := keys.find(HEAD)) is not None:
        del tensors[head]
        notes.append(f"The adapter's score head takes the place of the base's {head}.")
    unlabelled = {k: v for k, v in config.items() if k not in ("id2label", "label2id")}
    return unlabelled | {
        "architectures": [stem + _SCORERS[settings.task_type]],
        "num_labels": score.shape[0],
        "token_classification_bias": "score.bias" in tensors,
    }
