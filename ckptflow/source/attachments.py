"""Gathers the tokenizer files, other files and config keys that are copied with the weights."""

import json
from typing import Any

from msgspec.structs import replace

from ckptflow.families import Decoder, Unsupported
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.checkpoint import Attachments, ExtraFile
from ckptflow.layouts.hf.decoder import CONFIG
from ckptflow.source.base_model import Base
from ckptflow.source.surroundings import Surroundings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, optional_json
from ckptflow.tokenizers import extra_files
from ckptflow.tokenizers.extra_files import GENERATION
from ckptflow.tokenizers.token_ids import token_ids
from ckptflow.tokenizers.tokenizer import MODEL, Tokenizer

Config = dict[str, Any]
_MIN_TOKENIZER_FRACTION = 0.9


def config_beside_tokenizer(surroundings: Surroundings) -> Config:
    """Return the config.json in the folder that the tokenizer is taken from, or an empty config."""
    if not surroundings.tokenizer:
        return {}
    return optional_json(Place(surroundings.tokenizer, CONFIG)) or {}


def gather_attachments(
    arch: Any, own_config: Config, base: Base, surroundings: Surroundings, tokenizer: Tokenizer
) -> tuple[Attachments, list[str]]:
    """Return the files and the Hugging Face config to copy to the output, and warnings on them.

    ``own_config`` has the source's own config keys. If it is empty, the base model's are used.
    """
    files = {
        name: extra_files.hash_extra_file(name, Place(path))
        for name, path in surroundings.extra_files.items()
    }
    for name, file in files.items():
        if surroundings.explicit_tokenizer and Place(file.path).is_relative_to(
            surroundings.explicit_tokenizer
        ):
            files[name] = replace(file, named=True)  # the user named its folder
    # Add the files that transformers needs to load a bare tokenizer.model.
    for name, file in tokenizer.declarations(getattr(arch, "vocab_size", 0)).items():
        if name == MODEL:  # a copy of a versioned tokenizer.model.v*, which is hashed already
            files[name] = replace(file, sha256=_find_sha256(files, file))
        else:
            files[name] = file
    config, warnings = dict(own_config), extra_files.placeholders_among(files)
    if isinstance(arch, Decoder):
        if base.category == arch.category and not own_config:
            config = {key: value for key, value in base.hf_config.items() if key not in TOKEN_IDS}
        warnings += _add_token_ids(config, files, base, surroundings, tokenizer, arch.vocab_size)
        if surroundings.tokenizer:
            warnings += _tokenizer_size_warnings(tokenizer.tokens.size, arch.vocab_size)
    elif not config and not isinstance(arch, Unsupported) and base.category == arch.category:
        config = base.hf_config
    attachments = Attachments(
        extra_files=files, not_copied=surroundings.not_copied, hf_config_text=json.dumps(config)
    )
    return attachments, warnings + tokenizer.warnings


def _find_sha256(files: dict[str, ExtraFile], copy: ExtraFile) -> str:
    """Return the SHA-256 of the file that ``copy`` is a copy of."""
    return next(file.sha256 for file in files.values() if file.path == copy.path)


def _add_token_ids(
    config: Config,
    files: dict[str, ExtraFile],
    base: Base,
    surroundings: Surroundings,
    tokenizer: Tokenizer,
    vocab_size: int,
) -> list[str]:
    """Add the special token ids to ``config`` and ``files`` in place, and return warnings."""
    generation = optional_json(Place(files[GENERATION].path)) if GENERATION in files else None
    # If the tokenizer is not the base's and has an end token, that overrides the base's ids.
    from_base = (
        surroundings.tokenizer in (None, surroundings.base)
        or "eos_token_id" not in tokenizer.tokens.ids
    )
    fallback_configs = [config_beside_tokenizer(surroundings)]
    if from_base:
        fallback_configs += [base.hf_config, generation or {}]
    ids = token_ids(
        config, fallback_configs, generation, tokenizer, bool(surroundings.tokenizer), vocab_size
    )
    config |= ids.config
    if ids.generation:
        files[GENERATION] = ExtraFile(text=json_bytes(ids.generation).decode())
    return ids.warnings


def _tokenizer_size_warnings(tokens: int | None, vocab_size: int) -> list[str]:
    """Warn if the tokenizer is larger, or much smaller, than the model's vocabulary."""
    if tokens is None or _MIN_TOKENIZER_FRACTION * vocab_size <= tokens <= vocab_size:
        return []
    return [
        f"The tokenizer has {tokens:,} tokens and the model {vocab_size:,}, so it may be another "
        "model's. Check source.tokenizer."
    ]
