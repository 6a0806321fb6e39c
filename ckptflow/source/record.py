"""ckptflow.json: what an output's own config files have no place for."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ckptflow.errors import CkptflowError
from ckptflow.families.base import Facts
from ckptflow.files import json_bytes, read_json
from ckptflow.model import RECORD, Description, facts_of

FORMAT_VERSION = 1
T = TypeVar("T")


class Record(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    layout: str = ""
    family: str = ""
    architecture: Facts = {}
    hf_config: dict[str, Any] = {}
    random_weights: bool = False


def read_versioned(path: Path, kind: type[T]) -> T:
    """One of our own JSON files. Keys that this version does not know are passed over."""
    content = read_json(path)
    version = content.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CkptflowError(f"{path} has format_version {version}. Upgrade ckptflow to read it.")
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise CkptflowError(f"{path} is not as ckptflow wrote it: {error}.") from None


def read_record(root: Path) -> Record:
    return read_versioned(root / RECORD, Record) if (root / RECORD).is_file() else Record()


def record_bytes(about: Description) -> bytes:
    facts = {name: v for name, v in facts_of(about.arch).items() if name not in about.unstated}
    record = Record(
        layout=about.layout,
        family=about.arch.family(),
        architecture=facts,
        hf_config=about.cargo.hf_config,
        random_weights=about.cargo.random_weights,
    )
    return json_bytes(msgspec.to_builtins(record))
