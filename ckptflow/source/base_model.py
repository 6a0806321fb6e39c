"""The settings and config of the model that a source was trained from."""

from typing import Any

from msgspec import Struct

from ckptflow.base.errors import UnsupportedError
from ckptflow.families import Unsupported
from ckptflow.layouts import hf
from ckptflow.layouts.checkpoint import Description, UnknownSetting
from ckptflow.model.settings import Settings
from ckptflow.quantization.dequantize import without_quantisation
from ckptflow.source.sidecar import Sidecar
from ckptflow.source.treat_as import translate_config
from ckptflow.storage import Place
from ckptflow.storage.files import read_json


class Base(Struct, frozen=True, kw_only=True):
    name: str = ""  # for messages
    category: str = ""  # of its architecture
    settings: Settings = {}
    hf_config: dict[str, Any] = {}  # the keys of its config.json that are no settings
    whole_config: dict[str, Any] = {}
    text_config: dict[str, Any] = {}  # the same, or a multimodal model's text config
    original_class: dict[str, Any] = {}  # as in ``Attachments``
    unknown_settings: list[UnknownSetting] = []
    unsupported_reason: str = ""


NO_BASE = Base()


def base_from_config(path: Place, name: str, treat_as: str = "") -> Base:
    """Read a base model's config.json. Its weights are not needed, and may be absent or quantised.

    ``name`` is for messages. ``treat_as`` is the supported model_type to read the config as, if
    any.
    """
    whole_config = without_quantisation(read_json(path))
    config, original_class = translate_config(whole_config, treat_as, Sidecar())
    try:
        read_model = hf.choose_reader(config, {})
        parsed = read_model(config, {}, {})  # from the config alone, with no tensors
    except UnsupportedError as reason:
        return Base(
            name=name,
            category=Unsupported.category,
            hf_config=whole_config,
            whole_config=whole_config,
            unsupported_reason=str(reason),
        )
    return Base(
        name=name,
        category=parsed.architecture_class.category,
        settings=parsed.implied | parsed.settings,
        hf_config=parsed.hf_config,
        whole_config=whole_config,
        text_config=parsed.whole_config,
        original_class=original_class,
        unknown_settings=parsed.unknown_settings,
    )


def base_from_checkpoint(description: Description, name: str) -> Base:
    """Build a base from a checkpoint with no config.json, leaving out the guessed settings."""
    settings = {
        setting: value
        for setting, value in description.arch.settings.items()
        if description.origins.get(setting) not in ("assumed", "unknown")
    }
    return Base(
        name=name,
        category=description.arch.category,
        settings=settings,
        hf_config=description.attachments.hf_config,
        original_class=description.attachments.original_class,
        unknown_settings=description.unknown_settings,
        unsupported_reason=description.unsupported_reason,
    )
