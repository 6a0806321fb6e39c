"""ckptflow.json: what an output's own config files have no place for."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from ckptflow.base.errors import CkptflowError, MissingPluginError
from ckptflow.families import Decoder
from ckptflow.families.registry import FAMILIES
from ckptflow.layouts import LAYOUTS, hf
from ckptflow.layouts.checkpoint import SIDECAR, Description
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json

FORMAT_VERSION = 1
T = TypeVar("T")
_WRITTEN_ONLY_IF_SET = (
    "original_class",
    "plugin",
    "quantize",
)  # so that other outputs keep their bytes


class Sidecar(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    layout: str = ""
    category: str = field(default="", name="family")
    architecture: Settings = {}
    hf_config: dict[str, Any] = {}
    whole_config: dict[str, Any] = {}  # the config.json that it came with, to be written again
    random_weights: bool = False
    original_class: dict[str, Any] = {}  # as in ``Attachments``
    plugin: str = ""  # that its family is from. It is only ever named in a message.
    quantize: str = ""  # target.quantize


def read_versioned(path: Place, struct_type: type[T]) -> T:
    """Read one of ckptflow's own JSON files. Keys that this version does not know are skipped."""
    content = read_json(path)
    version = content.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CkptflowError(f"{path} has format_version {version}. Upgrade ckptflow to read it.")
    try:
        return msgspec.convert(content, struct_type)
    except msgspec.ValidationError as error:
        raise CkptflowError(f"{path} is not as ckptflow wrote it: {error}.") from None


def read_sidecar(root: Place) -> Sidecar:
    return read_versioned(root / SIDECAR, Sidecar) if (root / SIDECAR).is_file() else Sidecar()


def require_plugin(sidecar: Sidecar, path: str) -> None:
    """Raise an error if a plugin's family wrote this output, and no plugin has that family now."""
    family = FAMILIES.get(str(sidecar.architecture.get("model_type")))
    if sidecar.plugin and not (family and family.plugin):
        raise MissingPluginError(
            f"{path} was written with the plugin {sidecar.plugin!r:.80}, which is not installed. "
            "Install it, or give the --config-dir that has it. See docs/plugins.md."
        )


def sidecar_bytes(description: Description) -> bytes:
    """Return the content of an output's ckptflow.json."""
    arch, attachments = description.arch, description.attachments
    sidecar = Sidecar(
        layout=description.layout,
        category=arch.category,
        architecture=description.known_settings,
        hf_config=attachments.hf_config,
        whole_config=_config_to_keep(description),
        random_weights=attachments.random_weights,
        original_class=attachments.original_class,
        plugin=arch.plugin,
        quantize=description.options.quantize or "",
    )
    content = msgspec.to_builtins(sidecar)
    for key in _WRITTEN_ONLY_IF_SET:
        if not content[key]:
            del content[key]
    return json_bytes(content)


def _config_to_keep(description: Description) -> dict[str, Any]:
    """Return the source's config.json, for a later conversion back to Hugging Face.

    It is patched as a Hugging Face output's would be, so that the output's bytes are the same
    whether or not the source was converted to that layout first.
    """
    if LAYOUTS[description.layout].group == "hf":  # such an output has its own config.json
        return {}
    attachments = description.attachments
    config = attachments.whole_config
    source_is_hf = description.original_config_text != "{}"
    if config and source_is_hf and isinstance(description.arch, Decoder):
        config = hf.text_output_config(description.arch, attachments)
    return {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
