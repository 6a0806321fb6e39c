"""The settings and config of the model that a source was trained from."""

from typing import Any

from msgspec import Struct

from ckptflow.base.errors import UnsupportedError, suppress_bad_input
from ckptflow.containers.state_dict import read_state_dict
from ckptflow.families import Unsupported
from ckptflow.families.decoder import MTP
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import hf
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.checkpoint import Description, UnknownSetting
from ckptflow.layouts.hf import decoder_config, decoder_names, multimodal_names, shards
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
    multimodal_config: dict[str, Any] = {}
    components: tuple[str, ...] = ()  # that it has, of those that source.from_base can name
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
        multimodal_config=parsed.multimodal_config,
        components=_list_components(parsed, path.parent),
        original_class=original_class,
        unknown_settings=parsed.unknown_settings,
    )


def _list_components(parsed: ParsedFiles, folder: Place) -> tuple[str, ...]:
    """Return the optional components that a base's config gives, unless its weights lack them."""
    counted = {
        VISION: bool(parsed.multimodal_config),
        MTP: any(parsed.whole_config.get(key) for key in decoder_config.MTP_KEYS),
    }
    keys = _list_saved_keys(folder) if any(counted.values()) else []
    if keys:  # transformers saves no MTP layer, and still counts it
        counted[MTP] &= bool(decoder_names.mtp_keys(keys, parsed.settings.get("num_layers")))
        counted[VISION] &= bool(multimodal_names.list_vision_keys(keys))
    return tuple(name for name, is_there in counted.items() if is_there)


def _list_saved_keys(folder: Place) -> list[str]:
    """Return the keys in a base's safetensors, or [] if those are not at hand."""
    index, single = folder / hf.HuggingFace().index_name, folder / "model.safetensors"
    with suppress_bad_input():  # its weights are not needed, and may be Git LFS pointers
        if index.is_file():
            return list(shards.weight_map(index))
        if single.is_file():
            return list(read_state_dict(single, []))
    return []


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
        multimodal_config=description.attachments.multimodal_config,
        components=tuple(name for name in (VISION, MTP) if name in description.arch.components),
        original_class=description.attachments.original_class,
        unknown_settings=description.unknown_settings,
        unsupported_reason=description.unsupported_reason,
    )
