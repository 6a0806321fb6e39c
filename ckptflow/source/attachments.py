"""Gathers what travels with a source's weights."""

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
_NEARLY_ALL = 0.9


def config_beside_tokenizer(around: Surroundings) -> Config:
    return optional_json(Place(around.tokenizer, CONFIG)) or {} if around.tokenizer else {}


def gather(
    arch: Any, own_config: Config, base: Base, around: Surroundings, tokenizer: Tokenizer
) -> tuple[Attachments, list[str]]:
    """The side files and the config keys that are no facts, and warnings about them."""
    files = {
        name: extra_files.described(name, Place(path)) for name, path in around.extra_files.items()
    }
    for name, file in files.items():
        if around.named and Place(file.path).is_relative_to(around.named):
            files[name] = replace(file, named=True)
    for name, file in tokenizer.declarations(getattr(arch, "vocab_size", 0)).items():
        files[name] = replace(file, sha256=_sha256_in(files, file)) if name == MODEL else file
    config, warnings = dict(own_config), extra_files.placeholders_among(files)
    if isinstance(arch, Decoder):
        lent = {key: value for key, value in base.hf_config.items() if key not in TOKEN_IDS}
        config = (lent if base.family == arch.category and not own_config else {}) | config
        warnings += _add_token_ids(config, files, base, around, tokenizer, arch.vocab_size)
        if around.tokenizer:
            warnings += _misfit(tokenizer.tokens.size, arch.vocab_size)
    elif not config and not isinstance(arch, Unsupported) and base.family == arch.category:
        config = base.hf_config
    attachments = Attachments(
        extra_files=files, not_copied=around.not_copied, hf_config_text=json.dumps(config)
    )
    return attachments, warnings + tokenizer.warnings


def _sha256_in(files: dict[str, ExtraFile], copy: ExtraFile) -> str:
    return next(file.sha256 for file in files.values() if file.path == copy.path)


def _add_token_ids(
    config: Config,
    files: dict[str, ExtraFile],
    base: Base,
    around: Surroundings,
    tokenizer: Tokenizer,
    vocab_size: int,
) -> list[str]:
    generation = optional_json(Place(files[GENERATION].path)) if GENERATION in files else None
    # A tokenizer from elsewhere than the base knows better than the base where a text ends.
    from_base = (
        around.tokenizer in (None, around.base) or "eos_token_id" not in tokenizer.tokens.ids
    )
    others = [config_beside_tokenizer(around)]
    if from_base:
        others += [base.hf_config, generation or {}]
    ids = token_ids(config, others, generation, tokenizer, bool(around.tokenizer), vocab_size)
    config |= ids.config
    if ids.generation:
        files[GENERATION] = ExtraFile(text=json_bytes(ids.generation).decode())
    return ids.warnings


def _misfit(tokens: int | None, vocab_size: int) -> list[str]:
    if tokens is None or _NEARLY_ALL * vocab_size <= tokens <= vocab_size:
        return []
    return [
        f"The tokenizer has {tokens:,} tokens and the model {vocab_size:,}, so it may be another "
        "model's. Check source.tokenizer."
    ]
