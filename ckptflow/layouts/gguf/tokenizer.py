"""The tokenizer, its special tokens and the chat template, as GGUF's keys."""

from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError, some
from ckptflow.containers.gguf import Value
from ckptflow.layouts.checkpoint import Attachments, Options
from ckptflow.layouts.gguf import vocabulary
from ckptflow.layouts.gguf.tokenizer_files import CONFIG, AddedToken, Config, TokenizerFiles
from ckptflow.layouts.gguf.tokenizer_settings import apply_settings
from ckptflow.layouts.gguf.vocabulary import CONTROL, NO_TOKENIZER, UNUSED, USER_DEFINED, Vocabulary

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_FURTHER_STOPS = ("eot_token_id", "eom_token_id")
_TEMPLATES_FOLDER = "additional_chat_templates/"


class Described(NamedTuple):
    keys: dict[str, Value]
    warnings: list[str]


def token_ids(keys: dict[str, Any]) -> dict[str, int]:
    """Under config.json's names."""
    ids = {f"{n}_token_id": keys.get(f"{_PREFIX}{_SPECIAL[n]}_token_id") for n in ("bos", "eos")}
    return {name: id_ for name, id_ in ids.items() if type(id_) is int}


def describe(attachments: Attachments, vocab_size: int, options: Options) -> Described:
    files, pre = TokenizerFiles(attachments.extra_files), options.tokenizer_pre
    found = None if pre == NO_TOKENIZER else vocabulary.read(files, pre)
    if found is None:
        warning = "The file has no tokenizer, so llama.cpp can run it only on token ids."
        return Described({_PREFIX + "model": "none"}, [warning])
    config = files.parsed(CONFIG, Config) or Config()
    older = files.parsed("special_tokens_map.json", Config) or Config()
    warnings = found.warnings + _add_tokens(found, files, config)
    warnings += apply_settings(found, config, older)
    tokens, types = _by_id(found, vocab_size)
    keys: dict[str, Value] = {"tokens": tokens, "token_type": types, **found.keys}
    if found.scores:
        keys["scores"] = [found.scores.get(id_, -1e9) for id_ in range(vocab_size)]
    configs = (config, older)
    special, more_warnings = _special_ids(found, files, configs, attachments.hf_config, tokens)
    keys |= special
    for end in ("bos", "eos"):
        if keys[f"add_{end}_token"] and f"{end}_token_id" not in keys:
            keys[f"add_{end}_token"] = False
            if getattr(config, f"add_{end}_token"):
                warnings.append(f"No {end}_token is known, so the file has add_{end}_token=false.")
    prefixed = {_PREFIX + key: value for key, value in keys.items()}
    warnings = list(dict.fromkeys(warnings + more_warnings))
    return Described(prefixed | _templates(files, config), warnings)


def _add_tokens(found: Vocabulary, files: TokenizerFiles, config: Config) -> list[str]:
    listed = files.parsed("added_tokens.json", dict[str, int]) or {}
    added = {id_: AddedToken(text) for text, id_ in listed.items()}
    added |= config.added_tokens_decoder | found.added
    for id_, token in added.items():
        if found.tokens.get(id_, token.content) != token.content:
            raise CkptflowError(
                f"The tokenizer's files disagree on token {id_}. Check source.tokenizer."
            )
        found.tokens[id_] = token.content
        if found.types.get(id_) != vocabulary.UNKNOWN:
            found.types[id_] = CONTROL if token.special else USER_DEFINED
    if fussy := [t.content for t in added.values() if t.lstrip or t.rstrip or t.single_word]:
        return [f"llama.cpp does not heed the spaces around {some(fussy)}, as the tokenizer does."]
    return []


def _by_id(found: Vocabulary, vocab_size: int) -> tuple[list[str], list[int]]:
    """llama.cpp wants a token of its own for each row of the embedding."""
    if not all(0 <= id_ < vocab_size for id_ in found.tokens):
        raise CkptflowError(
            f"The tokenizer has ids up to {max(found.tokens):,}, and the model {vocab_size:,} "
            "rows. Check source.tokenizer."
        )
    ids = range(vocab_size)
    tokens = [found.tokens.get(id_) or f"[PAD{id_}]" for id_ in ids]
    if len(set(tokens)) != len(tokens):
        raise CkptflowError("The tokenizer has one text under two ids, which llama.cpp refuses.")
    types = [found.types.get(n, vocabulary.NORMAL) if found.tokens.get(n) else UNUSED for n in ids]
    return tokens, types


def _special_ids(
    found: Vocabulary,
    files: TokenizerFiles,
    configs: tuple[Config, Config],
    hf_config: dict[str, Any],
    tokens: list[str],
) -> tuple[dict[str, Value], list[str]]:
    def ids_in(holder: dict[str, Any], key: str) -> list[int]:
        listed = holder[key] if isinstance(holder.get(key), list) else [holder.get(key)]
        return [id_ for id_ in listed if type(id_) is int and 0 <= id_ < len(tokens)]

    config, older = configs
    ids: dict[str, int] = {}
    for name, its_name in _SPECIAL.items():
        text = config.text_of(name) or older.text_of(name)
        named = [tokens.index(text)] if text in tokens else []
        for id_ in [*named, *ids_in(hf_config, f"{name}_token_id"), *ids_in(found.ids, name)][:1]:
            ids[f"{its_name}_token_id"] = id_
    generation = files.parsed("generation_config.json", dict[str, Any]) or {}
    stops = ids_in(generation, "eos_token_id") or ids_in(hf_config, "eos_token_id")
    stops = list(dict.fromkeys(ids_in(ids, "eos_token_id") + stops))
    ids |= {f"{name}_token_id": id_ for name, id_ in found.always_added.items()}
    stops = [id_ for id_ in stops if id_ != ids.setdefault("eos_token_id", id_)]
    ids |= dict(zip(_FURTHER_STOPS, stops, strict=False))
    warnings = []
    if "eos_token_id" not in ids:
        warnings.append("No end token is known, so llama.cpp will stop at one of its own choice.")
    if unheeded := stops[len(_FURTHER_STOPS) :]:
        warnings.append(f"GGUF has no key for the further end tokens {unheeded}.")
    return dict(ids), warnings


def _templates(files: TokenizerFiles, config: Config) -> dict[str, Value]:
    stated = (
        config.chat_template or (files.parsed("chat_template.json", Config) or config).chat_template
    )
    named = (
        {"default": stated}
        if isinstance(stated, str)
        else {t.name: t.template for t in stated or ()}
    )
    for name in files:
        if name == "chat_template.jinja":
            named["default"] = files.text(name)
        elif name.startswith(_TEMPLATES_FOLDER):
            named[name.removeprefix(_TEMPLATES_FOLDER).removesuffix(".jinja")] = files.text(name)
    keys: dict[str, Value] = {_TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {f"{_TEMPLATE}.{name}": template for name, template in named.items()}
    return keys | ({f"{_TEMPLATE}s": list(named)} if named else {})
