"""Chooses the token ids of an output's configs, so that generation stops where it should."""

from typing import Any, NamedTuple

from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.tokenizers.tokenizer import Tokenizer

EOS = "eos_token_id"
Config = dict[str, Any]


class TokenIds(NamedTuple):
    config: Config  # keys to add to config.json
    generation: Config | None  # a new generation_config.json, if the source's would not stop
    warnings: list[str]


def token_ids(
    source_config: Config,
    others: list[Config],
    generation: Config | None,
    tokenizer: Tokenizer,
    is_external_tokenizer: bool,
    vocab_size: int,
) -> TokenIds:
    """Choose the bos, eos and pad ids to add to config.json, and check generation_config.json.

    The first of these with an end token decides: the source's config, the fallback configs in
    ``others``, the tokenizer. ``generation`` is generation_config.json, if there is one. An
    external tokenizer is one from outside the source's folder, which may not fit the config.
    """
    if source_config.get(EOS) is not None and not is_external_tokenizer:
        return TokenIds({}, None, [])
    tokens = tokenizer.tokens
    other_ids = next(
        (_select_token_ids(config) for config in others if config.get(EOS) is not None), {}
    )
    tokenizer_ids = dict(tokens.ids)
    # transformers needs the padding id to have a row, and freezes that row in training. So
    # keep the id only if it is inside the vocabulary and is not also the bos or eos token.
    pad = tokenizer_ids.pop("pad_token_id", vocab_size)
    bos_and_eos = (tokenizer_ids.get("bos_token_id"), *as_list(tokenizer_ids.get(EOS)))
    if pad < vocab_size and pad not in bos_and_eos:
        tokenizer_ids["pad_token_id"] = pad
    if source_config.get(EOS) is not None:
        stop_ids = as_list((generation or {}).get(EOS)) or as_list(source_config[EOS])
        return TokenIds({}, None, _check_end_token(tokenizer_ids, stop_ids))
    ids = {
        key: id_
        for key, id_ in (other_ids or tokenizer_ids).items()
        if key == EOS or key not in source_config
    }
    if EOS not in ids:
        warning = "No config or tokenizer names an end token, so generation may not stop."
        return TokenIds(ids, None, [warning] if tokens.size else [])
    if generation is None:
        return TokenIds(ids, None, _check_end_token(tokenizer_ids, as_list(ids[EOS])))
    stop_ids = as_list(generation.get(EOS))
    if missing := [id_ for id_ in as_list(ids[EOS]) if id_ not in stop_ids]:
        warning = f"Added the end token {missing[0]} to generation_config.json, which lacked it."
        return TokenIds(ids, generation | {EOS: stop_ids + missing}, [warning])
    return TokenIds(ids, None, _check_end_token(tokenizer_ids, stop_ids))


def _select_token_ids(config: Config) -> Config:
    return {key: config[key] for key in TOKEN_IDS if key in config}


def as_list(ids: Any) -> list[Any]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _check_end_token(tokenizer_ids: Config, stop_ids: list[Any]) -> list[str]:
    """Return a warning if the config does not stop at the tokenizer's end token."""
    end_ids = as_list(tokenizer_ids.get(EOS))
    if not end_ids or end_ids[0] in stop_ids:
        return []
    return [
        f"The tokenizer ends a text with token {end_ids[0]}, but the config stops at {stop_ids}."
    ]
