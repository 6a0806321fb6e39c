"""The settings of tokenizer_config.json that transformers applies on top of the vocabulary's file.

transformers 4 and 5 differ in which they apply, so each conflict between the files gets a warning.
"""

from ckptflow.base.errors import some
from ckptflow.layouts.gguf.tokenizer_files import CONFIG, JSON, AddedToken, Config
from ckptflow.layouts.gguf.vocabulary import NORMAL, SPACE_AGAIN, Vocabulary

# These classes rebuild the post-processor from add_bos_token and add_eos_token in transformers 4,
# and the first two the handling of spaces from legacy and add_prefix_space.
_LLAMA_CLASSES = ("Llama", "CodeLlama")
_ADDING_CLASSES = (*_LLAMA_CLASSES, "Cohere", "Gemma", "GPTNeoX")


def apply_settings(found: Vocabulary, config: Config, older: Config) -> list[str]:
    """Bring the vocabulary's keys in line with the config, and return the warnings."""
    warnings = _apply_spaces(found, config) + _find_unmarked_tokens(found, (config, older))
    if found.adds_are_known:
        warnings += _apply_added_token(found, config, "bos") + _apply_added_token(
            found, config, "eos"
        )
    else:
        found.keys["add_bos_token"] = config.add_bos_token is not False
        found.keys["add_eos_token"] = bool(config.add_eos_token)
    return warnings


def _has_class(config: Config, prefixes: tuple[str, ...]) -> bool:
    """A config that names no class may get any of them, by the model's type."""
    return config.tokenizer_class is None or config.tokenizer_class.startswith(prefixes)


def _apply_added_token(found: Vocabulary, config: Config, end: str) -> list[str]:
    key, added = f"add_{end}_token", end in found.always_added
    asked: bool | None = getattr(config, key)
    if asked is None:
        is_llamas = (config.tokenizer_class or "").startswith(_LLAMA_CLASSES)
        if not is_llamas or added == (end == "bos"):
            return []
        return [
            f"{CONFIG} has no {key}, which transformers 4 takes as {_show(not added)} for a "
            f"{config.tokenizer_class:.40}. The file has {key}={_show(added)}, as {JSON} says."
        ]
    if asked == added:
        return []
    conflict = f"{CONFIG} has {key}={_show(asked)}, and {JSON} says the opposite."
    if not _has_class(config, _ADDING_CLASSES):
        return [
            f"{conflict} The file has {key}={_show(added)}, as transformers follows {JSON} for a "
            f"{config.tokenizer_class:.40}."
        ]
    found.keys[key] = asked
    found.always_added.pop(end, None)
    return [
        f"{conflict} The file follows the first, as transformers 4 and llama.cpp's converter do; "
        "transformers 5 follows the second."
    ]


def _apply_spaces(found: Vocabulary, config: Config) -> list[str]:
    if found.keys["model"] != "llama":
        if config.add_prefix_space:
            return [f"llama.cpp puts no space before a text, despite add_prefix_space in {CONFIG}."]
        return []
    if not _has_class(config, _LLAMA_CLASSES):
        return []
    warnings = []
    if config.add_prefix_space is not None:
        if config.add_prefix_space != found.keys["add_space_prefix"]:
            warnings.append(
                f"{CONFIG} has add_prefix_space={_show(config.add_prefix_space)}, and the "
                "vocabulary's file says the opposite. The file follows the first, as transformers "
                "does."
            )
        found.keys["add_space_prefix"] = config.add_prefix_space
    # transformers 5 takes legacy=false where a Llama tokenizer's config is silent.
    is_legacy = config.legacy if config.legacy is not None else config.tokenizer_class is None
    if found.keys["add_space_prefix"] and not is_legacy:
        warnings.append(SPACE_AGAIN)
    return warnings


def _find_unmarked_tokens(found: Vocabulary, configs: tuple[Config, ...]) -> list[str]:
    """transformers cuts out each token that a config calls special, and llama.cpp goes by type."""
    marked = {found.tokens[id_] for id_, kind in found.types.items() if kind != NORMAL}
    named: list[str | AddedToken | None] = []
    for config in configs:
        named += [config.bos_token, config.eos_token, config.unk_token, config.pad_token]
        named += config.additional_special_tokens or []
        extra = config.extra_special_tokens or []
        named += extra.values() if isinstance(extra, dict) else extra
    texts = (token.content if isinstance(token, AddedToken) else token for token in named)
    if unmarked := [text for text in dict.fromkeys(texts) if text and text not in marked]:
        return [
            f"Only the tokenizer's config makes {some(unmarked)} special, so llama.cpp may split "
            "that text into other ids. Load and save the tokenizer with transformers to mend this."
        ]
    return []


def _show(flag: bool) -> str:
    return str(flag).lower()
