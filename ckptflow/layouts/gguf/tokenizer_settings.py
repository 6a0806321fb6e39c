"""The settings of tokenizer_config.json that transformers applies on top of the vocabulary's file.

transformers 4 and 5 differ in which they apply, so each conflict between the files gets a warning.
"""

from ckptflow.base.errors import join_first_few
from ckptflow.layouts.gguf.tokenizer_files import CONFIG, JSON, AddedToken, Config
from ckptflow.layouts.gguf.vocabulary import EXTRA_SPACE_WARNING, NORMAL, Vocabulary

# These classes rebuild the post-processor from add_bos_token and add_eos_token in transformers 4,
# and the first two the handling of spaces from legacy and add_prefix_space.
_LLAMA_CLASSES = ("Llama", "CodeLlama")
_ADDING_CLASSES = (*_LLAMA_CLASSES, "Cohere", "Gemma", "GPTNeoX")


def apply_settings(vocab: Vocabulary, config: Config, special_tokens_map: Config) -> list[str]:
    """Bring the vocabulary's keys in line with the config, and return the warnings."""
    warnings = _apply_spaces(vocab, config) + _find_unmarked_tokens(
        vocab, (config, special_tokens_map)
    )
    if vocab.knows_always_added:  # tokenizer.json says whether each text gets BOS and EOS
        for end in ("bos", "eos"):
            warnings += _apply_added_token(vocab, config, end)
    else:
        vocab.keys["add_bos_token"] = config.add_bos_token is not False
        vocab.keys["add_eos_token"] = bool(config.add_eos_token)
    return warnings


def _has_class(config: Config, prefixes: tuple[str, ...]) -> bool:
    """Return whether the tokenizer's class may begin with one of the prefixes.

    A config that names no class may get any of them, by the model's type.
    """
    return config.tokenizer_class is None or config.tokenizer_class.startswith(prefixes)


def _apply_added_token(vocab: Vocabulary, config: Config, end: str) -> list[str]:
    """Reconcile add_bos_token or add_eos_token with tokenizer.json, and return the warnings.

    ``end`` is "bos" or "eos". In the warnings, "the file" is the GGUF output.
    """
    key = f"add_{end}_token"
    added = end in vocab.always_added
    configured: bool | None = getattr(config, key)
    if configured is None:
        is_llama_class = (config.tokenizer_class or "").startswith(_LLAMA_CLASSES)
        llama_default = end == "bos"  # Llama's classes add BOS and not EOS
        if not is_llama_class or added == llama_default:
            return []
        return [
            f"{CONFIG} has no {key}, which transformers 4 takes as {_format_bool(not added)} for a "
            f"{config.tokenizer_class:.40}. The file has {key}={_format_bool(added)}, "
            f"as {JSON} says."
        ]
    if configured == added:
        return []
    conflict = f"{CONFIG} has {key}={_format_bool(configured)}, and {JSON} says the opposite."
    if not _has_class(config, _ADDING_CLASSES):
        return [
            f"{conflict} The file has {key}={_format_bool(added)}, as transformers follows "
            f"{JSON} for a {config.tokenizer_class:.40}."
        ]
    vocab.keys[key] = configured
    vocab.always_added.pop(end, None)
    return [
        f"{conflict} The file follows the first, as transformers 4 and llama.cpp's converter do; "
        "transformers 5 follows the second."
    ]


def _apply_spaces(vocab: Vocabulary, config: Config) -> list[str]:
    """Apply add_prefix_space where transformers would, and return the warnings."""
    if vocab.keys["model"] != "llama":  # GGUF's name for a SentencePiece tokenizer
        if config.add_prefix_space:
            return [f"llama.cpp puts no space before a text, despite add_prefix_space in {CONFIG}."]
        return []
    if not _has_class(config, _LLAMA_CLASSES):
        return []
    warnings = []
    if config.add_prefix_space is not None:
        if config.add_prefix_space != vocab.keys["add_space_prefix"]:
            warnings.append(
                f"{CONFIG} has add_prefix_space={_format_bool(config.add_prefix_space)}, and the "
                "vocabulary's file says the opposite. The file follows the first, as transformers "
                "does."
            )
        vocab.keys["add_space_prefix"] = config.add_prefix_space
    # transformers 5 takes legacy=false where a Llama tokenizer's config is silent.
    is_legacy = config.legacy if config.legacy is not None else config.tokenizer_class is None
    if vocab.keys["add_space_prefix"] and not is_legacy:
        warnings.append(EXTRA_SPACE_WARNING)
    return warnings


def _find_unmarked_tokens(vocab: Vocabulary, configs: tuple[Config, ...]) -> list[str]:
    """Return a warning for tokens that only a config marks as special.

    transformers never splits those, but llama.cpp goes by the token's type.
    """
    marked = {vocab.tokens[id_] for id_, kind in vocab.types.items() if kind != NORMAL}
    named: list[str | AddedToken | None] = []
    for config in configs:
        named += [config.bos_token, config.eos_token, config.unk_token, config.pad_token]
        named += config.additional_special_tokens or []
        extra = config.extra_special_tokens or []
        named += extra.values() if isinstance(extra, dict) else extra
    texts = (token.content if isinstance(token, AddedToken) else token for token in named)
    if unmarked := [text for text in dict.fromkeys(texts) if text and text not in marked]:
        return [
            f"Only the tokenizer's config makes {join_first_few(unmarked)} special, so llama.cpp "
            "may split that text into other ids. Load and save the tokenizer with transformers "
            "to mend this."
        ]
    return []


def _format_bool(flag: bool) -> str:
    return str(flag).lower()
