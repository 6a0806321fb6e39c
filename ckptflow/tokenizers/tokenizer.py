"""Reads a tokenizer's size and special tokens from its files, without running remote code."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from ckptflow.base.errors import CkptflowError, is_retryable
from ckptflow.containers import sentencepiece, tiktoken
from ckptflow.layouts.checkpoint import ExtraFile
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json, read_text

T = TypeVar("T")
MODEL, JSON, CONFIG = "tokenizer.model", "tokenizer.json", "tokenizer_config.json"
_VERSIONED = re.compile(r"tokenizer\.model\.v\w+")  # Mistral's


class _AddedToken(Struct):
    content: str
    id: int = -1


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerJson(Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


class _Config(Struct):
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] = {}


class _TekkenConfig(Struct):
    default_vocab_size: int


class _TekkenToken(Struct):
    rank: int
    token_str: str


class _Tekken(Struct):
    config: _TekkenConfig
    special_tokens: list[_TekkenToken] | None = None


class Tokens(NamedTuple):
    size: int | None  # one more than the highest id
    ids: dict[str, Any]  # under config.json's keys
    at_least: int = 0  # a lower bound from the added tokens, where the size is unknown


class Tokenizer:
    """A tokenizer's files, which are parsed only when first needed."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = {name: Place(path) for name, path in files.items()}
        versioned = sorted(filter(_VERSIONED.fullmatch, files))
        self._model_file = self._files.get(MODEL)
        if not self._model_file and versioned:
            self._model_file = self._files[versioned[-1]]
        self.warnings: list[str] = []

    @cached_property
    def tokens(self) -> Tokens:
        try:
            return self._read_tokens()
        except CkptflowError as error:  # the files are still copied, and remote code may read them
            if is_retryable(error):
                raise
            self.warnings.append(f"The tokenizer's size and special tokens are unknown: {error}")
            return Tokens(None, {})

    def _read_tokens(self) -> Tokens:
        """Return the size and special ids, from the vocabulary file and the tokenizer's configs."""
        vocabulary, from_main_file = self._read_vocabulary()
        added = self._parse_file("added_tokens.json", dict[str, int]) or {}
        configs = [self._parse_file(name, _Config) for name in ("special_tokens_map.json", CONFIG)]
        special_texts: dict[str, str] = {}
        for config in filter(None, configs):
            added |= {token.content: id_ for id_, token in config.added_tokens_decoder.items()}
            for name in ("bos_token", "eos_token", "pad_token"):
                if token := getattr(config, name):
                    special_texts[f"{name}_id"] = token if isinstance(token, str) else token.content
        vocabulary |= added
        ids = from_main_file.ids | {
            key: vocabulary[text] for key, text in special_texts.items() if text in vocabulary
        }
        if from_main_file.size is None:
            return Tokens(None, ids, max(added.values(), default=-1) + 1)
        # transformers gives the next ids to special tokens that the vocabulary lacks.
        appended = len(set(special_texts.values()) - vocabulary.keys()) if vocabulary else 0
        return Tokens(max(from_main_file.size, max(added.values(), default=0) + 1) + appended, ids)

    def _read_vocabulary(self) -> tuple[dict[str, int], Tokens]:
        """Return the ids by token text, and the size and special ids from the main file alone."""
        vocabulary: dict[str, int] = {}
        ids: dict[str, Any] = {}
        if parsed := self._parse_file(JSON, _TokenizerJson):
            listed = parsed.model.vocab
            if isinstance(listed, list):
                listed = {text: id_ for id_, (text, _) in enumerate(listed)}
            vocabulary = listed | {token.content: token.id for token in parsed.added_tokens}
        elif self._model_file and sentencepiece.is_sentencepiece(self._model_file):
            proto = sentencepiece.read(self._model_file)
            vocabulary = {piece.piece: id_ for id_, piece in enumerate(proto.pieces)}
            ids = {
                "bos_token_id": proto.trainer_spec.bos_id,
                "eos_token_id": proto.trainer_spec.eos_id,
            }
            ids = {key: id_ for key, id_ in ids.items() if id_ >= 0}
        elif self._model_file and self._tiktoken_size == tiktoken.LLAMA3_RANKS:
            return {}, Tokens(
                self._tiktoken_size + tiktoken.SPECIAL_COUNT,
                tiktoken.token_ids(self._tiktoken_size),
            )
        elif tekken := self._parse_file("tekken.json", _Tekken):
            special_ids = {"<s>": 1, "</s>": 2}
            special_ids |= {token.token_str: token.rank for token in tekken.special_tokens or ()}
            ids = {"bos_token_id": special_ids["<s>"], "eos_token_id": special_ids["</s>"]}
            return {}, Tokens(tekken.config.default_vocab_size, ids)
        else:
            vocabulary = self._parse_file("vocab.json", dict[str, int]) or {}
        size = max(vocabulary.values()) + 1 if vocabulary else None
        return vocabulary, Tokens(size, ids)

    def _parse_file(self, name: str, kind: type[T]) -> T | None:
        """Parse a file, or return None if it is absent.

        Only the keys in ``kind`` are kept, so the merges of a large tokenizer cost no memory.
        """
        if name not in self._files:
            return None
        try:
            if kind is _Config:  # which may hold Infinity
                return msgspec.convert(read_json(self._files[name]), kind, str_keys=True)
            return msgspec.json.decode(read_text(self._files[name]), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise CkptflowError(f"{self._files[name]} is not as expected ({error}).") from None

    @cached_property
    def _tiktoken_size(self) -> int:
        """The number of tokens in a tiktoken vocabulary."""
        assert self._model_file
        return len(tiktoken.read_ranks(self._model_file))

    def declarations(self, vocab_size: int) -> dict[str, ExtraFile]:
        """Return the files to add so that transformers can load a bare tokenizer.model.

        ``vocab_size`` is the model's. Add a warning if no such files can be made.
        """
        if JSON in self._files:
            return {}
        if not self._model_file:
            if "tekken.json" in self._files and CONFIG not in self._files:
                self.warnings.append("transformers loads tekken.json only with mistral-common.")
            return {}
        files = {}
        if MODEL not in self._files:
            files[MODEL] = ExtraFile(str(self._model_file), renamed=True)
        if CONFIG in self._files:
            return files
        if sentencepiece.is_sentencepiece(self._model_file):
            generated = self._build_sentencepiece_files(self._model_file)
        else:
            generated = self._build_tiktoken_files(self._model_file, vocab_size)
        return files | generated if generated else {}

    def _build_tiktoken_files(self, path: Place, vocab_size: int) -> dict[str, ExtraFile]:
        """Return tokenizer.json and its config for a tiktoken vocabulary like Llama 3's."""
        count = self._tiktoken_size + tiktoken.SPECIAL_COUNT
        if self._tiktoken_size != tiktoken.LLAMA3_RANKS and count != vocab_size:
            return self._warn_unloadable(path, "is a tiktoken vocabulary, but not Llama 3's")
        # This overwrites the cached property, which can count only a vocabulary of Llama 3's size.
        self.tokens = Tokens(count, tiktoken.token_ids(self._tiktoken_size))
        return {
            CONFIG: _build_json_file(tiktoken.CONFIG),
            JSON: ExtraFile(str(path), from_tiktoken=True),
        }

    def _build_sentencepiece_files(self, path: Place) -> dict[str, ExtraFile]:
        """Return a tokenizer_config.json that loads a SentencePiece model as a LlamaTokenizer."""
        try:
            proto = sentencepiece.read(path)
        except CkptflowError as error:
            if is_retryable(error):
                raise
            return self._warn_unloadable(path, "is no tokenizer that ckptflow can read")
        trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
        if not sentencepiece.is_like_llamas(proto):
            return self._warn_unloadable(
                path, "is a SentencePiece model that splits text unlike Llama's"
            )
        config: dict[str, Any] = {"tokenizer_class": "LlamaTokenizer", "legacy": True}
        config["add_bos_token"] = trainer.bos_id >= 0
        for name in ("bos", "eos", "unk"):
            id_ = getattr(trainer, f"{name}_id")
            is_valid = 0 <= id_ < len(proto.pieces)
            config[f"{name}_token"] = proto.pieces[id_].piece if is_valid else None
        if not normalizer.add_dummy_prefix:
            config["add_prefix_space"] = False
        return {CONFIG: _build_json_file(config)}

    def _warn_unloadable(self, path: Place, why: str) -> dict[str, ExtraFile]:
        """Warn that transformers will not load the tokenizer, and return no files."""
        self.warnings.append(
            f"{path.name} {why}. It is copied, but transformers will not load it rightly as it is. "
            "Set source.tokenizer to a folder with its tokenizer.json."
        )
        return {}


def _build_json_file(config: Mapping[str, Any]) -> ExtraFile:
    return ExtraFile(text=json_bytes(config).decode())
