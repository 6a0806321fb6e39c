"""The tokenizer and other small files that travel with the weights."""

import fnmatch
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ckptflow.files import json_bytes, read_json, reject_placeholder
from ckptflow.model import SideFile
from ckptflow.paths import user_path
from ckptflow.source import tokenizers

_TOKENIZER = (
    "tokenizer*.json", "tokenizer.model*", "*.model", "*.spm", "*.tiktoken", "tekken.json",
    "vocab*.json", "vocab.txt", "merges.txt", "bpe.codes", "added_tokens.json",
    "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*.jinja",
    "generation_config.json",
)  # fmt: skip
_OTHERS = (
    "preprocessor_config.json", "processor_config.json", "normalizer.json", "LICENSE*", "NOTICE*",
    "USE_POLICY*", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
    "1_Pooling/config.json",
    # A model's own code is copied as bytes, and never imported.
    "modeling_*.py", "configuration_*.py", "tokenization_*.py",
)  # fmt: skip


def is_side_file(name: str, tokenizer_only: bool = False) -> bool:
    patterns = _TOKENIZER if tokenizer_only else _TOKENIZER + _OTHERS
    return any(
        fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
        for pattern in patterns
    )


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    names = {path.relative_to(folder).as_posix(): path for path in paths}
    return {
        n: p for n, p in names.items() if n.isprintable() and not {"\\"} & set(n) and n[0] != "."
    }


def find_side_files(root: Path, tokenizer: Path | None, look_above: bool) -> dict[str, Path]:
    found = _matching(root, _TOKENIZER)
    if tokenizer:
        given = (
            _matching(tokenizer, _TOKENIZER) if tokenizer.is_dir() else {tokenizer.name: tokenizer}
        )
        found = _matching(root, ["generation_config.json"]) | given
    elif look_above and not found:  # where LLaMA 1 and Llama 2 keep it
        found = _matching(root.parent, ["tokenizer.model"])
    return dict(sorted((_matching(root, _OTHERS) | found).items()))


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(is_side_file(name, True) and name != "generation_config.json" for name in names)


def describe(paths: dict[str, str]) -> tuple[dict[str, SideFile], dict[str, Any]]:
    """The files to write, and the token ids that a bare Meta tokenizer implies."""
    files = {}
    for name, path in paths.items():
        if Path(path).stat().st_size:
            reject_placeholder(Path(path))
        with Path(path).open("rb") as file:
            files[name] = SideFile(path, hashlib.file_digest(file, "sha256").hexdigest())
    if "tokenizer.model" not in paths or {"tokenizer.json", "tokenizer_config.json"} & set(paths):
        return files, {}
    model = Path(paths["tokenizer.model"])
    config, token_ids = tokenizers.describe_meta(model)
    files["tokenizer_config.json"] = SideFile(text=json_bytes(config).decode())
    if tokenizers.is_tiktoken(model):
        files["tokenizer.json"] = SideFile(str(model), from_tiktoken=True)
    return files, token_ids


def content(file: SideFile) -> bytes:
    if file.from_tiktoken:
        return tokenizers.tiktoken_as_json(Path(file.path))
    return Path(file.path).read_bytes() if file.path else file.text.encode()


def size(file: SideFile) -> int:
    """About right for a converted vocabulary, and exact otherwise."""
    if not file.path:
        return len(file.text)
    return Path(file.path).stat().st_size * (5 if file.from_tiktoken else 1)


def tokenizer_config(tokenizer: str | None) -> dict[str, Any]:
    """The config.json beside a tokenizer that the user named."""
    path = user_path(tokenizer or "") / "config.json"
    return read_json(path) if tokenizer and path.is_file() else {}
