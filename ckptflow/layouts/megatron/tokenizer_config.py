"""Lets a tokenizer load from a Megatron output, which has no ``config.json``.

transformers takes the tokenizer's class from that file when ``tokenizer_config.json`` names none,
and the class supplies the special tokens. Megatron cannot read data without an end token.
"""

import hashlib
from typing import Any

import msgspec
from msgspec import Struct

from ckptflow.layouts.checkpoint import SIDECAR, ExtraFile
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, optional_json, read_text

CONFIG, JSON = "tokenizer_config.json", "tokenizer.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # it has no special tokens of its own
# The model types for which transformers chooses another class than the generic one.
CLASSES = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("gpt_neox", "olmoe"), "GPTNeoXTokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"
    ),
}


class _AddedToken(Struct):
    id: int
    content: str


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerJson(Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def make_self_contained(files: dict[str, ExtraFile]) -> dict[str, ExtraFile]:
    """Return the files, with a tokenizer_config.json that loads without a config.json.

    The tokenizer's class and, for the generic class, its EOS token are added from the model's
    config.
    """
    names = (JSON, "vocab.json", "tokenizer.model")
    vocabulary = next((files[name] for name in names if name in files and files[name].path), None)
    tokenizer_config = _read_object(files[CONFIG]) if CONFIG in files else {}
    if vocabulary is None or tokenizer_config is None or tokenizer_config.get("auto_map"):
        return files
    model_config = _read_model_config(Place(vocabulary.path).parent)
    added = {}
    default_class = CLASSES.get(str(model_config.get("model_type")))
    class_name = (
        tokenizer_config.get("tokenizer_class")
        or model_config.get("tokenizer_class")
        or default_class
    )
    if class_name and not tokenizer_config.get("tokenizer_class"):
        added["tokenizer_class"] = class_name
    is_generic = class_name in (None, GENERIC_CLASS, "TokenizersBackend")
    if is_generic and not _has_end_token(tokenizer_config, files):
        end_token = _find_end_token(model_config, files)
        if end_token:
            added |= {"tokenizer_class": class_name or GENERIC_CLASS, "eos_token": end_token}
    if not added:
        return files
    content = json_bytes(tokenizer_config | added)
    digest = hashlib.sha256(content).hexdigest()
    return files | {CONFIG: ExtraFile(text=content.decode(), sha256=digest)}


def _read_object(file: ExtraFile) -> dict[str, Any] | None:
    """Return a copied file's JSON object, or None if it is not JSON.

    Also return None for a file that ckptflow made, since that one needs nothing added.
    """
    return optional_json(Place(file.path)) if file.path else None


def _read_model_config(folder: Place) -> dict[str, Any]:
    """Read the config beside the tokenizer. An output of ckptflow may keep it in ckptflow.json."""
    if config := optional_json(folder / "config.json"):
        text_config = config.get("text_config")
        return (text_config if isinstance(text_config, dict) else {}) | config
    sidecar = optional_json(folder / SIDECAR) or {}
    parts = (sidecar.get("architecture"), sidecar.get("hf_config"), sidecar.get("original_class"))
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def _has_end_token(tokenizer_config: dict[str, Any], files: dict[str, ExtraFile]) -> bool:
    legacy = _read_object(files.get("special_tokens_map.json", ExtraFile())) or {}
    return bool(tokenizer_config.get("eos_token") or legacy.get("eos_token"))


def _find_end_token(model_config: dict[str, Any], files: dict[str, ExtraFile]) -> str | None:
    """Return the text of the model's first end token, if tokenizer.json has that id."""
    ids = model_config.get("eos_token_id")
    end_id = ids[0] if isinstance(ids, list) and ids else ids
    if end_id is None or JSON not in files or not files[JSON].path or files[JSON].from_tiktoken:
        return None
    path = Place(files[JSON].path)
    if not path.size():
        return None
    try:
        parsed = msgspec.json.decode(read_text(path), type=_TokenizerJson)
    except (msgspec.DecodeError, RecursionError):  # the model's remote code may still read it
        return None
    vocab = parsed.model.vocab
    by_text = vocab if isinstance(vocab, dict) else {text: n for n, (text, _) in enumerate(vocab)}
    by_text |= {token.content: token.id for token in parsed.added_tokens}
    return next((text for text, id_ in by_text.items() if id_ == end_id), None)
