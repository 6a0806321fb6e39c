"""The tokenizer, its special tokens and the chat template, as GGUF's keys."""

from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.containers.gguf import Value
from ckptflow.layouts.checkpoint import Attachments, Options
from ckptflow.layouts.gguf import vocabulary
from ckptflow.layouts.gguf.tokenizer_files import CONFIG, AddedToken, Config, TokenizerFiles
from ckptflow.layouts.gguf.tokenizer_settings import apply_settings
from ckptflow.layouts.gguf.vocabulary import CONTROL, NO_TOKENIZER, UNUSED, USER_DEFINED, Vocabulary

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_GGUF_TOKEN_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_EXTRA_STOP_KEYS = ("eot_token_id", "eom_token_id")
_TEMPLATES_FOLDER = "additional_chat_templates/"


class Described(NamedTuple):
    keys: dict[str, Value]
    warnings: list[str]


def token_ids(keys: dict[str, Any]) -> dict[str, int]:
    """Return a GGUF file's BOS and EOS ids under config.json's names."""
    names = ("bos_token_id", "eos_token_id")
    ids = {name: keys.get(_PREFIX + name) for name in names}
    return {name: id_ for name, id_ in ids.items() if type(id_) is int}


def describe(attachments: Attachments, vocab_size: int, options: Options) -> Described:
    """Return the GGUF keys for the model's tokenizer and chat templates, with warnings."""
    files, pre_tokenizer = TokenizerFiles(attachments.extra_files), options.tokenizer_pre
    vocab = (
        None if pre_tokenizer == NO_TOKENIZER else vocabulary.read_vocabulary(files, pre_tokenizer)
    )
    if vocab is None:
        warning = "The file has no tokenizer, so llama.cpp can run it only on token ids."
        return Described({_PREFIX + "model": "none"}, [warning])
    config = files.parse(CONFIG, Config) or Config()
    special_tokens_map = files.parse("special_tokens_map.json", Config) or Config()
    warnings = vocab.warnings + _add_tokens(vocab, files, config)
    warnings += apply_settings(vocab, config, special_tokens_map)
    tokens, types = _list_tokens_and_types(vocab, vocab_size)
    keys: dict[str, Value] = {"tokens": tokens, "token_type": types, **vocab.keys}
    if vocab.scores:
        keys["scores"] = [vocab.scores.get(id_, -1e9) for id_ in range(vocab_size)]
    configs = (config, special_tokens_map)
    special_ids, more_warnings = _find_special_ids(
        vocab, files, configs, attachments.hf_config, tokens
    )
    keys |= special_ids
    for end in ("bos", "eos"):  # a token with no id cannot be added to each text
        if keys[f"add_{end}_token"] and f"{end}_token_id" not in keys:
            keys[f"add_{end}_token"] = False
            if getattr(config, f"add_{end}_token"):
                warnings.append(f"No {end}_token is known, so the file has add_{end}_token=false.")
    prefixed = {_PREFIX + key: value for key, value in keys.items()}
    warnings = list(dict.fromkeys(warnings + more_warnings))
    return Described(prefixed | _build_template_keys(files, config), warnings)


def _add_tokens(vocab: Vocabulary, files: TokenizerFiles, config: Config) -> list[str]:
    """Put the added tokens of all the files into the vocabulary, and return the warnings."""
    listed = files.parse("added_tokens.json", dict[str, int]) or {}
    added = {id_: AddedToken(text) for text, id_ in listed.items()}
    added |= config.added_tokens_decoder | vocab.added
    for id_, token in added.items():
        if vocab.tokens.get(id_, token.content) != token.content:
            raise CkptflowError(
                f"The tokenizer's files disagree on token {id_}. Check source.tokenizer."
            )
        vocab.tokens[id_] = token.content
        if vocab.types.get(id_) != vocabulary.UNKNOWN:
            vocab.types[id_] = CONTROL if token.special else USER_DEFINED
    space_sensitive = [
        token.content
        for token in added.values()
        if token.lstrip or token.rstrip or token.single_word
    ]
    if space_sensitive:
        listed_tokens = join_first_few(space_sensitive)
        return [
            f"llama.cpp does not heed the spaces around {listed_tokens}, as the tokenizer does."
        ]
    return []


def _list_tokens_and_types(vocab: Vocabulary, vocab_size: int) -> tuple[list[str], list[int]]:
    """Return each id's text and type. llama.cpp needs a distinct token for each embedding row."""
    if not all(0 <= id_ < vocab_size for id_ in vocab.tokens):
        raise CkptflowError(
            f"The tokenizer has ids up to {max(vocab.tokens):,}, and the model {vocab_size:,} "
            "rows. Check source.tokenizer."
        )
    ids = range(vocab_size)
    tokens = [vocab.tokens.get(id_) or f"[PAD{id_}]" for id_ in ids]
    if len(set(tokens)) != len(tokens):
        raise CkptflowError("The tokenizer has one text under two ids, which llama.cpp refuses.")
    types = [
        vocab.types.get(id_, vocabulary.NORMAL) if vocab.tokens.get(id_) else UNUSED for id_ in ids
    ]
    return tokens, types


def _find_special_ids(
    vocab: Vocabulary,
    files: TokenizerFiles,
    configs: tuple[Config, Config],
    hf_config: dict[str, Any],
    tokens: list[str],
) -> tuple[dict[str, Value], list[str]]:
    """Return the keys of the special tokens' ids, and the warnings.

    An id comes from the tokenizer's configs, else the model's config, else the vocabulary's file.
    """

    def list_ids(section: dict[str, Any], key: str) -> list[int]:
        """Return the valid ids under a key, whose value may be one id or a list."""
        listed = section[key] if isinstance(section.get(key), list) else [section.get(key)]
        return [id_ for id_ in listed if type(id_) is int and 0 <= id_ < len(tokens)]

    config, special_tokens_map = configs
    ids: dict[str, int] = {}
    for name, gguf_name in _GGUF_TOKEN_NAMES.items():
        text = config.get_token_text(name) or special_tokens_map.get_token_text(name)
        from_config = [tokens.index(text)] if text in tokens else []
        candidates = [
            *from_config,
            *list_ids(hf_config, f"{name}_token_id"),
            *list_ids(vocab.ids, name),
        ]
        if candidates:
            ids[f"{gguf_name}_token_id"] = candidates[0]
    generation = files.parse("generation_config.json", dict[str, Any]) or {}
    stop_ids = list_ids(generation, "eos_token_id") or list_ids(hf_config, "eos_token_id")
    stop_ids = list(dict.fromkeys(list_ids(ids, "eos_token_id") + stop_ids))
    ids |= {f"{name}_token_id": id_ for name, id_ in vocab.always_added.items()}
    # The first stop token is EOS, unless there is one already. GGUF has keys for two more.
    if stop_ids:
        ids.setdefault("eos_token_id", stop_ids[0])
    stop_ids = [id_ for id_ in stop_ids if id_ != ids["eos_token_id"]]
    ids |= dict(zip(_EXTRA_STOP_KEYS, stop_ids, strict=False))
    warnings = []
    if "eos_token_id" not in ids:
        warnings.append("No end token is known, so llama.cpp will stop at one of its own choice.")
    if dropped := stop_ids[len(_EXTRA_STOP_KEYS) :]:
        warnings.append(f"GGUF has no key for the further end tokens {dropped}.")
    return dict(ids), warnings


def _build_template_keys(files: TokenizerFiles, config: Config) -> dict[str, Value]:
    """Return the keys of the chat templates. A .jinja file overrides the config's template."""
    configured = config.chat_template
    if not configured:
        configured = (files.parse("chat_template.json", Config) or config).chat_template
    if isinstance(configured, str):
        templates = {"default": configured}
    else:
        templates = {each.name: each.template for each in configured or ()}
    for name in files:
        if name == "chat_template.jinja":
            templates["default"] = files.text(name)
        elif name.startswith(_TEMPLATES_FOLDER):
            template_name = name.removeprefix(_TEMPLATES_FOLDER).removesuffix(".jinja")
            templates[template_name] = files.text(name)
    keys: dict[str, Value] = {_TEMPLATE: templates.pop("default")} if "default" in templates else {}
    keys |= {f"{_TEMPLATE}.{name}": template for name, template in templates.items()}
    if templates:
        keys[f"{_TEMPLATE}s"] = list(templates)
    return keys
