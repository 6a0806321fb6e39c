"""A model's tokenizer and config files, parsed as far as GGUF needs them."""

import json
from collections.abc import Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct

from ckptflow.base.errors import CkptflowError
from ckptflow.containers import tiktoken
from ckptflow.layouts.checkpoint import ExtraFile
from ckptflow.storage import Place
from ckptflow.storage.files import read_json, read_text

T = TypeVar("T")
MODEL, JSON, CONFIG = "tokenizer.model", "tokenizer.json", "tokenizer_config.json"
MODULES = "modules.json"


class AddedToken(Struct):
    content: str
    id: int = -1
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Template(Struct):
    name: str
    template: str


class Config(Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    tokenizer_class: str | None = None
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: list[str | AddedToken] | dict[str, str | AddedToken] | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    chat_template: str | list[Template] | None = None

    def get_token_text(self, name: str) -> str | None:
        """Return the text of a special token, given its short name, such as "bos"."""
        token: str | AddedToken | None = getattr(self, f"{name}_token")
        return token.content if isinstance(token, AddedToken) else token


class TokenizerFiles:
    def __init__(self, files: dict[str, ExtraFile]) -> None:
        self._files = files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def get_path(self, name: str) -> Place:
        return Place(self._files[name].path)

    def text(self, name: str) -> str:
        """Return a file's text: converted from tiktoken, read from its path, or made in memory."""
        file = self._files[name]
        if file.from_tiktoken:
            return tiktoken.as_json(self.get_path(name)).decode()
        if file.path and self.get_path(name).size():
            return read_text(self.get_path(name))
        return file.text

    def parse(self, name: str, kind: type[T]) -> T | None:
        """Parse a JSON file as ``kind``, or return None if it is absent."""
        if name not in self._files:
            return None
        try:
            # tokenizer.json is large, so only ``kind``'s keys are kept. modules.json is a list.
            if name in (JSON, MODULES):
                return msgspec.json.decode(self.text(name), type=kind)
            file = self._files[name]
            content = read_json(self.get_path(name)) if file.path else json.loads(file.text)
            return msgspec.convert(content, kind, str_keys=True)
        except (msgspec.DecodeError, RecursionError) as error:
            raise CkptflowError(f"{self.get_path(name)} is not as expected ({error}).") from None
