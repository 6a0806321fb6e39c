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
from ckptflow.tokenizers.tokenizer import Tokenizer
from tests import support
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


def train_sentencepiece(path, **changes):
    """With Llama's settings, on made-up words."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(1, 7))) for _ in range(300)]
    lines = [" ".join(draw.choices(words, k=12)) for _ in range(300)]
    settings = {
        "model_type": "bpe",
        "vocab_size": 400,
        "byte_fallback": True,
        "split_digits": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, minloglevel=2, **settings | changes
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
        assert Tokenizer({name: str(out / name)}).tokens.size == theirs.n_words


def test_a_damaged_tokenizer_is_named(tmp_path):
    releases.release(tmp_path / "meta", "llama_3")
    (tmp_path / "meta/tokenizer.model").write_text("IQ== 0\nnot a token\n")
    with pytest.raises(ckptflow.CkptflowError, match=r"tokenizer\.model is a damaged"):
        ckptflow.convert(tmp_path / "meta", tmp_path / "hf")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tokenizer.model.v3", {"control_symbols": ["[INST]", "[/INST]"]}),
        ("tokenizer.model", {"unk_id": 2, "bos_id": 0, "eos_id": 1, "eos_piece": "<|end|>"}),
        ("tokenizer.model", {"add_dummy_prefix": False}),
    ],
)
def test_sentencepiece_is_declared_with_its_own_ids(hf_model, tmp_path, name, changes):
    source = support.as_foreign(
        ckptflow.convert(hf_model("mistral"), tmp_path / "in", "mistral").path
    )
    (source / "generation_config.json").unlink()
    lines = train_sentencepiece(source / name, **changes)
    out = ckptflow.convert(source, tmp_path / "hf").path
    ours = AutoTokenizer.from_pretrained(out)
    theirs = sentencepiece.SentencePieceProcessor(str(source / name))
    for text in TEXTS + lines[:50]:
        assert ours(text).input_ids == theirs.encode(text, add_bos=True)
    for symbol in changes.get("control_symbols", ()):
        assert ours(symbol).input_ids == [theirs.bos_id(), theirs.piece_to_id(symbol)]
    assert read_json(out / "config.json")["eos_token_id"] == ours.eos_token_id == theirs.eos_id()
    again = ckptflow.convert(source, tmp_path / "mistral", "mistral").path
    assert [path.name for path in again.glob("tokenizer.model*")] == [name]


@pytest.mark.parametrize(
    ("write", "warning"),
    [
        (lambda path: train_sentencepiece(path, model_type="unigram", vocab_size=330), "unlike"),
        (lambda path: train_sentencepiece(path, normalization_rule_name="nmt_nfkc"), "unlike"),
        (lambda path: path.write_text("IQ== 0\nIg== 1\n"), "not Llama 3's"),
        (lambda path: path.write_bytes(b"\n\xff\xff"), "no tokenizer that ckptflow can read"),
    ],
)
def test_a_tokenizer_that_is_not_llamas_is_not_declared_as_one(tmp_path, write, warning):
    releases.release(tmp_path / "meta", "llama_3")
    write(tmp_path / "meta/tokenizer.model")
    done = ckptflow.convert(tmp_path / "meta", tmp_path / "hf")
    assert [path.name for path in done.path.glob("tokenizer*")] == ["tokenizer.model"]
    assert warning in str(done.manifest["warnings"])
