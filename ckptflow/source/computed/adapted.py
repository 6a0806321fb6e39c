"""The model that an adapter and its base make: saved modules, the tie, and the config."""

import re
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.source.computed.adapter_keys import Adapter, BaseKeys, Tensors, plain
from ckptflow.source.computed.adapter_settings import AdapterSettings, Scales
from ckptflow.source.computed.lora import TOKENS, Merger
from ckptflow.tensors.recipes import cast

Config = dict[str, Any]
_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "embed_in.weight")
_MAYBE_TIED = re.compile(r"(.*\.)?(shared|\w*embeddings?|embed_tokens|lm_head|decoder)\.weight")
_SCORERS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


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
    embedding, head = BaseKeys(tensors).find(*_EMBEDDINGS), BaseKeys(tensors).find(_HEAD)
    tied = config.get("tie_word_embeddings", head is None) and "score.weight" not in tensors
    pair = (embedding, head or _HEAD) if tied and embedding else None
    if pair:
        tensors.setdefault(pair[1], tensors[pair[0]])
    before = dict(tensors)
    merger = Merger(tensors, config, settings, scales, dtype)
    if adapter.whole is not base:
        _replace_whole(merger, adapter.whole, config)
    if pair:  # a resized matrix is still both
        shared = [k for k in pair if tensors[k] != before[k] and not _is_a_copy(k, settings)]
        for key in (key for key in pair if shared and tensors[key] == before[key]):
            tensors[key] = tensors[shared[0]]
    modules = set(adapter.updates)
    for module, parts in adapter.updates.items():
        merger.apply(module, parts, modules)
    changed = [key for key, tensor in tensors.items() if tensor != before[key]]
    if pair:
        if _retie(tensors, pair, adapter, settings):
            config = _stating(config, tie_word_embeddings=False)
            notes.append(
                "The adapter trained the embedding and the head apart, so they are untied."
            )
        elif head is None and tensors[pair[1]] == tensors[pair[0]]:
            del tensors[pair[1]]
    elif tied and not embedding and (touched := list(filter(_MAYBE_TIED.fullmatch, changed))):
        raise CkptflowError(
            f"The adapter changes {touched[0]}, which this model may tie to another tensor. "
            "Merge it with peft."
        )
    if embedding and tensors[embedding].shape != base[embedding].shape:
        config = _stating(config, vocab_size=tensors[embedding].shape[0])
        notes.append(f"The adapter has a vocabulary of {tensors[embedding].shape[0]:,}.")
    return Adapted(tensors, config, sum(key in tensors for key in changed), notes)


def _stating(config: Config, **keys: Any) -> Config:
    if isinstance(text := config.get("text_config"), dict):
        return (
            config
            | {k: v for k, v in keys.items() if k != "vocab_size"}
            | {"text_config": text | keys}
        )
    return config | keys


def _replace_whole(merger: Merger, whole: Tensors, config: Config) -> None:
    text = config.get("text_config") if isinstance(config.get("text_config"), dict) else config
    for name, saved in whole.items():
        if (key := merger.keys.find(name)) is None:
            raise CkptflowError(
                f"The adapter has {name}, which matches no tensor of the base. Check source.base."
            )
        old = merger.tensors[key]
        by_token = old.shape[:1] == ((text or {}).get("vocab_size"),) and bool(saved.shape)
        if saved.shape != old.shape and not (by_token and saved.shape[1:] == old.shape[1:]):
            raise CkptflowError(
                f"The adapter's {name} is {list(saved.shape)}, and the base's {list(old.shape)}. "
                "Check source.base."
            )
        merger.tensors[key] = cast(saved, merger.dtype_for(old), key)


def _is_a_copy(key: str, settings: AdapterSettings) -> bool:
    """peft trains a copy of each of ``modules_to_save``, which nothing else shares."""
    module = plain(key).removesuffix(".weight")
    return any(module.endswith(plain(name)) for name in settings.modules_to_save)


def _retie(
    tensors: Tensors, pair: tuple[str, str], adapter: Adapter, settings: AdapterSettings
) -> bool:
    """Give a tied pair what both computed with in training. True if that differs."""
    updates = {plain(f"{module}.weight"): parts for module, parts in adapter.updates.items()}
    saved = {plain(name) for name in adapter.whole}
    apart = [
        key
        for key in pair
        if TOKENS not in updates.get(plain(key), {TOKENS})
        or (_is_a_copy(key, settings) and plain(key) in saved)
    ]
    with_tokens = [key for key in pair if TOKENS in updates.get(plain(key), ())]
    if with_tokens and apart:
        raise CkptflowError(
            f"The adapter has trainable tokens in {with_tokens[0]}, and trains the tied {apart[0]} "
            "too. Merge it with peft."
        )
    if len(with_tokens) == 1 or (len(apart) == 1 and settings.ensure_weight_tying):
        tensors.update(dict.fromkeys(pair, tensors[(with_tokens or apart)[0]]))
        return False
    # Two copies that stay tied are compared later, as any tied pair is.
    has_lora = any(plain(key) in updates for key in apart)
    return bool(apart) and (has_lora or not settings.ensure_weight_tying)


def _with_score_head(
    tensors: Tensors, config: Config, adapter: Adapter, settings: AdapterSettings, notes: list[str]
) -> Config:
    """A reward or value model that was trained from one that predicts tokens."""
    score, named = adapter.whole.get("score.weight"), config.get("architectures")
    predicts = isinstance(named, list) and named and str(named[0]).endswith("ForCausalLM")
    if not (score and score.shape and predicts and settings.task_type in _SCORERS):
        return config
    assert isinstance(named, list)
    tensors |= {key: tensor for key, tensor in adapter.whole.items() if key.startswith("score.")}
    if (head := BaseKeys(tensors).find(_HEAD)) is not None:
        del tensors[head]
        notes.append(f"The adapter's score head takes the place of the base's {head}.")
    plain_config = {
        key: value for key, value in config.items() if key not in ("id2label", "label2id")
    }
    return plain_config | {
        "architectures": [str(named[0]).removesuffix("ForCausalLM") + _SCORERS[settings.task_type]],
        "num_labels": score.shape[0],
        "token_classification_bias": "score.bias" in tensors,
    }
