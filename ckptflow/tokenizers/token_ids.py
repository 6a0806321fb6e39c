"""The token ids of an output's configs, so that generation stops where the model means it to."""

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
    own: Config,
    others: list[Config],
    generation: Config | None,
    tokenizer: Tokenizer,
    foreign: bool,
    vocab_size: int,
) -> TokenIds:
    """The source's own config decides, then ``others`` in turn, then the tokenizer.

    A ``foreign`` tokenizer is one from outside the source's folder, which may not fit its config.
    """
    if own.get(EOS) is not None and not foreign:
        return TokenIds({}, None, [])
    tokens = tokenizer.tokens
    lent = next((_ids_in(config) for config in others if config.get(EOS) is not None), {})
    found = dict(tokens.ids)
    # transformers needs the padding id to have a row, and freezes that row in training.
    pad = found.pop("pad_token_id", vocab_size)
    if pad < vocab_size and pad not in (found.get("bos_token_id"), *as_list(found.get(EOS))):
        found["pad_token_id"] = pad
    if own.get(EOS) is not None:
        stops = as_list((generation or {}).get(EOS)) or as_list(own[EOS])
        return TokenIds({}, None, _unheeded(found, stops))
    ids = {key: id_ for key, id_ in (lent or found).items() if key == EOS or key not in own}
    if EOS not in ids:
        warning = "No config or tokenizer names an end token, so generation may not stop."
        return TokenIds(ids, None, [warning] if tokens.size else [])
    if generation is None:
        return TokenIds(ids, None, _unheeded(found, as_list(ids[EOS])))
    stops = as_list(generation.get(EOS))
    if missing := [id_ for id_ in as_list(ids[EOS]) if id_ not in stops]:
        warning = f"Added the end token {missing[0]} to generation_config.json, which lacked it."
        return TokenIds(ids, generation | {EOS: stops + missing}, [warning])
    return TokenIds(ids, None, _unheeded(found, stops))


def _ids_in(config: Config) -> Config:
    return {key: config[key] for key in TOKEN_IDS if key in config}


def as_list(ids: Any) -> list[Any]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _unheeded(tokenizer_ids: Config, stops: list[Any]) -> list[str]:
    ends = as_list(tokenizer_ids.get(EOS))
    if not ends or ends[0] in stops:
        return []
    return [f"The tokenizer ends a text with token {ends[0]}, but the config stops at {stops}."]
