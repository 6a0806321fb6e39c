"""``source.treat_as=TYPE``: reads a model as a supported architecture that has another name."""

from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.registry import FAMILIES
from ckptflow.layouts.checkpoint import Description
from ckptflow.layouts.hf import class_names, decoder_config, multimodal_config
from ckptflow.source.sidecar import Sidecar

Config = dict[str, Any]


def translate_config(config: Config, model_type: str, sidecar: Sidecar) -> tuple[Config, Config]:
    """Return the config relabelled as a supported model type, and its original class keys.

    The class keys are model_type, architectures and auto_map. ``model_type`` is the user's
    source.treat_as, if any. An output of ckptflow needs none, since its ckptflow.json records the
    choice. If nothing has to change, the second value is empty.
    """
    own_class = class_names.get_class_keys(config)
    if not model_type and own_class and own_class == sidecar.original_class:
        model_type = str(sidecar.architecture.get("model_type"))
    if model_type not in FAMILIES or not config or _is_supported(config):
        return config, {}
    return class_names.with_family_class(config, FAMILIES[model_type]), own_class


def _is_supported(config: Config) -> bool:
    try:
        decoder_config.read(multimodal_config.text_config(config))
    except UnsupportedError:
        return False
    return True


def require_model_type(description: Description, model_type: str) -> None:
    """Raise an error unless the source was read as the type that the user asked for."""
    arch = description.arch
    if isinstance(arch, Decoder) and arch.model_type == model_type:
        return
    problem = description.unsupported_reason or (
        f"it reads as a {arch.settings.get('model_type', arch.TITLE)}"
    )
    raise CkptflowError(
        f"{description.path} cannot be treated as a {model_type}: {problem}. Check source.treat_as."
    )


def record_assumptions(description: Description, original_class: Config) -> Description:
    """Record that source.treat_as assumes the model to compute what the supported type does.

    ``original_class`` has the config's own model_type, architectures and auto_map. They are kept so
    that a conversion back to Hugging Face can restore them.
    """
    arch = description.arch
    if not original_class or not isinstance(arch, Decoder):
        return description
    name = class_names.get_class_name(original_class)
    if original_class.get("auto_map"):
        name = f"the remote code of {name}"
    assumption = f"that {name} computes what transformers' {arch.model_type} does"
    # The model's own class may use any key that the family does not know.
    unknown = [replace(each, may_change_outputs=True) for each in description.unknown_settings]
    return replace(
        description,
        attachments=replace(description.attachments, original_class=original_class),
        class_assumptions=[assumption, *description.class_assumptions],
        unknown_settings=unknown,
    )
