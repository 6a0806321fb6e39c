"""ckptflow.json: what an output's own config files have no place for."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ckptflow.base.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import SIDECAR, Description
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json

FORMAT_VERSION = 1
T = TypeVar("T")


class Sidecar(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    layout: str = ""
    family: str = ""
    architecture: Settings = {}
    hf_config: dict[str, Any] = {}
    whole_config: dict[str, Any] = {}  # the config.json that it came with, to be written again
    random_weights: bool = False


def read_versioned(path: Place, kind: type[T]) -> T:
    """One of our own JSON files. Keys that this version does not know are passed over."""
    content = read_json(path)
    version = content.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CkptflowError(f"{path} has format_version {version}. Upgrade ckptflow to read it.")
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise CkptflowError(f"{path} is not as ckptflow wrote it: {error}.") from None


def read_sidecar(root: Place) -> Sidecar:
    return read_versioned(root / SIDECAR, Sidecar) if (root / SIDECAR).is_file() else Sidecar()


def sidecar_bytes(description: Description) -> bytes:
    settings = {
        name: v
        for name, v in description.arch.settings.items()
        if name not in description.missing_settings
    }
    sidecar = Sidecar(
        layout=description.layout,
        family=description.arch.category,
        architecture=settings,
        hf_config=description.attachments.hf_config,
        whole_config=_config_to_keep(description),
        random_weights=description.attachments.random_weights,
    )
    return json_bytes(msgspec.to_builtins(sidecar))


def _config_to_keep(description: Description) -> dict[str, Any]:
    """Return the source's config.json in a form that no earlier Hugging Face output changes."""
    config = description.attachments.whole_config
    if LAYOUTS[description.layout].group == "hf":  # which has the file itself
        return {}
    if (
        config
        and isinstance(description.arch, Decoder)
        and description.original_config_text != "{}"
    ):
        config = hf.output_config(description)
    return {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
