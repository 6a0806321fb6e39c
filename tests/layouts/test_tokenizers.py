"""Meta's tokenizer.model becomes a tokenizer that transformers loads with the same ids."""

import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
from llama_models.llama3 import tokenizer as llama3
from transformers import AutoTokenizer

import ckptflow
from ckptflow.source.tokenizers import count_tokens
from tests.layouts import releases
from tests.layouts.common import read_json

LLAMA3_FILE = Path(llama3.__file__).with_name("tokenizer.model")
TEXTS = [
    "Hello, world! It's 2024; they'LL pay 1234567.89.",
    "def f(x):\n\treturn  x ** 2  \r\n\n\n    # done",
    "naïve café, 你好, Việt Nam, привет 🦙",
    "a",
    "",
]


def train_sentencepiece(path):
    """With Llama's settings, on made-up words."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(1, 7))) for _ in range(300)]
    lines = [" ".join(draw.choices(words, k=12)) for _ in range(300)]
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return lines


def test_sentencepiece_in_the_parent_folder(tmp_path):
    releases.release(tmp_path / "LLaMA/13B", "llama_1")
    lines = train_sentencepiece(file := tmp_path / "LLaMA/tokenizer.model")
    out = ckptflow.convert(tmp_path / "LLaMA/13B", tmp_path / "hf").path
    assert (out / "tokenizer.model").read_bytes() == file.read_bytes()
    ours, theirs = (
        AutoTokenizer.from_pretrained(out),
        sentencepiece.SentencePieceProcessor(str(file)),
    )
    for text in TEXTS + lines[:50]:
        ids = ours(text).input_ids
        assert ids == theirs.encode(text, add_bos=True)
        assert ours.decode(ids, skip_special_tokens=True) == text
    config = read_json(out / "config.json")
    assert config["bos_token_id"] == ours.bos_token_id == theirs.bos_id()
    assert config["eos_token_id"] == ours.eos_token_id == theirs.eos_id()


def test_the_real_llama_3_tokenizer(tmp_path):
    releases.release(tmp_path / "meta", "llama_3")
    shutil.copy(LLAMA3_FILE, tmp_path / "meta")
    out = ckptflow.convert(tmp_path / "meta", tmp_path / "hf").path
    ours, theirs = AutoTokenizer.from_pretrained(out), llama3.Tokenizer(LLAMA3_FILE)
    draw = random.Random(0)
    soup = [theirs.decode(draw.choices(range(128000), k=40)) for _ in range(300)]
    for text in [*TEXTS, "  leading space", Path(json.__file__).read_text(), *soup]:
        ids = ours(text).input_ids
        assert ids == theirs.encode(text, bos=True, eos=False)
        assert ours.decode(ids, skip_special_tokens=True) == text
    turn = "<|start_header_id|>user<|end_header_id|>\n\n<|python_tag|>1<|eom_id|>Hi<|eot_id|>"
    assert ours(turn).input_ids == theirs.encode(turn, bos=True, eos=False, allowed_special="all")
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_id, theirs.eos_id)
    assert read_json(out / "config.json")["eos_token_id"] == theirs.stop_tokens
    assert len(ours) == theirs.n_words
    for name in ("tokenizer.model", "tokenizer.json"):
        assert count_tokens({name: str(out / name)}) == theirs.n_words


def test_a_damaged_tokenizer_is_named(tmp_path):
    releases.release(tmp_path / "meta", "llama_3")
    (tmp_path / "meta/tokenizer.model").write_text("IQ== 0\nnot a token\n")
    with pytest.raises(ckptflow.CkptflowError, match=r"tokenizer\.model is a damaged"):
        ckptflow.convert(tmp_path / "meta", tmp_path / "hf")
