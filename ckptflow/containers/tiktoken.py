"""Llama 3's tokenizer.model, a tiktoken vocabulary, as transformers loads it."""

import base64
import json
from typing import Any

from ckptflow.containers.base import damaged
from ckptflow.storage import Place
from ckptflow.storage.files import read_text

LLAMA3_RANKS = 128000
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Llama 3's 256 special tokens follow the file's last rank, and are not in the file.
SPECIAL_COUNT = 256
_SPECIAL_TOKEN_NAMES = {
    0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id",
    7: "end_header_id", 8: "eom_id", 9: "eot_id", 10: "python_tag",
}  # fmt: skip
_BOS, _EOS = "<|begin_of_text|>", "<|end_of_text|>"
CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": _BOS,
    "eos_token": _EOS,
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def read_ranks(path: Place) -> dict[bytes, int]:
    """Map each token's bytes to its id, which tiktoken calls its rank (its merge priority)."""
    lines = [line.split() for line in read_text(path).splitlines() if line]
    try:
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise damaged(path, "tokenizer", str(error)) from None


def token_ids(ranks: int) -> dict[str, Any]:
    """Return Llama 3's BOS and EOS ids. ``ranks`` is the number of tokens in the file.

    Instruct models stop at the end of a message or a chat turn; base models never emit those.
    """
    end_of_text, end_of_message, end_of_turn = ranks + 1, ranks + 8, ranks + 9
    return {"bos_token_id": ranks, "eos_token_id": [end_of_text, end_of_message, end_of_turn]}


def as_json(path: Place) -> bytes:
    """Convert the file to a tokenizer.json. transformers' converter would import torch."""
    ranks = read_ranks(path)
    # GPT-2's byte-level alphabet: printable bytes stand for themselves, and the rest move past 255.
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    alphabet = {byte: 256 + number for number, byte in enumerate(hidden)}

    def encode_token(token: bytes) -> str:
        return token.decode("latin-1").translate(alphabet)

    # tiktoken stores no merges. Each split of a token into two other tokens is one.
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        candidates = sorted(
            (ranks[left], ranks[right], left, right)
            for left, right in halves
            if left in ranks and right in ranks
        )
        merges += [
            f"{encode_token(left)} {encode_token(right)}" for _, _, left, right in candidates
        ]
    reserved = (f"reserved_special_token_{number}" for number in range(SPECIAL_COUNT))
    flags_off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = []
    for number in range(SPECIAL_COUNT):
        name = _SPECIAL_TOKEN_NAMES.get(number) or next(reserved)
        special.append(
            {"id": len(ranks) + number, "content": f"<|{name}|>", "special": True} | flags_off
        )
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    byte_level["use_regex"] = False
    split = {"type": "Split", "pattern": {"Regex": SPLIT}, "behavior": "Isolated", "invert": False}

    def template_with_bos(sequence: str, type_id: int) -> list[dict[str, Any]]:
        return [
            {"SpecialToken": {"id": _BOS, "type_id": type_id}},
            {"Sequence": {"id": sequence, "type_id": type_id}},
        ]

    tokenizer = {
        "version": "1.0",
        "added_tokens": special,
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template_with_bos("A", 0),
            "pair": template_with_bos("A", 0) + template_with_bos("B", 1),
            "special_tokens": {_BOS: {"id": _BOS, "ids": [len(ranks)], "tokens": [_BOS]}},
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {encode_token(token): rank for token, rank in ranks.items()},
            "merges": merges,
        },
    }
    return json.dumps(tokenizer, ensure_ascii=False).encode()
