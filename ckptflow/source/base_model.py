"""What the model that a source was trained from says of it."""

from typing import Any, NamedTuple

from ckptflow.base.errors import UnsupportedError
from ckptflow.layouts import hf
from ckptflow.layouts.checkpoint import Description, UnknownSetting
from ckptflow.model.settings import Settings
from ckptflow.quantization.dequantize import without_quantisation
from ckptflow.storage import Place
from ckptflow.storage.files import read_json


class Base(NamedTuple):
    name: str  # for messages
    family: str
    settings: Settings
    hf_config: dict[str, Any]  # the keys that are no facts
    whole_config: dict[str, Any]
    unknown_settings: list[UnknownSetting]
    unsupported_reason: str = ""
    text_config: dict[str, Any] = {}  # noqa: RUF012 (the whole config of the model that ckptflow reads)


NO_BASE = Base("", "", {}, {}, {}, [])


def base_from_config(path: Place, name: str) -> Base:
    """Its weights are not needed, so they may be absent or quantised."""
    config = without_quantisation(read_json(path))
    try:
        found = hf.choose_reader(config, {})(config, {}, {})
    except UnsupportedError as reason:
        return Base(name, "opaque", {}, config, config, [], str(reason))
    settings = found.implied | found.settings
    family, unknown = found.architecture_class.category, found.unknown_settings
    return Base(name, family, settings, found.hf_config, config, unknown, "", found.whole_config)


def base_from_checkpoint(description: Description, name: str) -> Base:
    guessed = ("assumed", "unknown")
    settings = {
        n: v
        for n, v in description.arch.settings.items()
        if description.origins.get(n) not in guessed
    }
    family, config = description.arch.category, description.attachments.hf_config
    return Base(
        name,
        family,
        settings,
        config,
        {},
        description.unknown_settings,
        description.unsupported_reason,
    )
