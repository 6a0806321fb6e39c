"""Decides whether a source's vision encoder is a part of its architecture, and says why if not."""

from collections.abc import Callable

from msgspec.structs import replace

from ckptflow.base.errors import ImpossibleSettingsError, join_first_few
from ckptflow.families import Decoder
from ckptflow.families.registry import find_vision_family
from ckptflow.families.vision_family import VISION, VISION_SETTINGS
from ckptflow.layouts.base import Layout, ParsedFiles
from ckptflow.layouts.checkpoint import Description, UnknownSetting
from ckptflow.layouts.hf.multimodal_config import VISION_CONFIG
from ckptflow.layouts.megatron import stacks
from ckptflow.source import skip
from ckptflow.source.resolve import OutsideSettings
from ckptflow.tensors.recipes import Tensor


def resolve_with_vision(
    layout: Layout,
    parsed: ParsedFiles,
    outside: OutsideSettings,
    resolve: Callable[[OutsideSettings], Description],
) -> tuple[Description, dict[str, Tensor]]:
    """Return the description from ``resolve``, and the tensors of an encoder that it leaves out.

    A vision encoder that nothing describes can still be inspected, compared and copied under its
    own keys. Its ``vision_problem`` stops any other conversion.
    """
    if parsed.architecture_class is not Decoder:
        return resolve(outside), {}
    problem = ""
    if parsed.components.get(VISION):
        problem = _find_problem(layout, parsed, outside)
        try:
            if not problem:
                return resolve(outside), {}
        except ImpossibleSettingsError as error:  # if the text model is at fault, it recurs below
            problem = str(error).rstrip(".")
    tensors = skip.take_component(parsed, VISION)
    for name in VISION_SETTINGS:
        parsed.settings.pop(name, None)
    return replace(resolve(outside.without(*VISION_SETTINGS)), vision_problem=problem), tensors


def _find_problem(layout: Layout, parsed: ParsedFiles, outside: OutsideSettings) -> str:
    settings = outside.base | outside.given | outside.recorded | parsed.settings | outside.override
    family = find_vision_family(settings.get("vision_type"))
    if family is None:
        return "Nothing records its config. Set source.base to the model that it was trained from"
    keys = [key for _, key in parsed.components[VISION]]
    if not layout.recognizes_vision_encoder(family, parsed.options, keys):
        example = join_first_few(keys, 1)
        return f"No supported stack stores that of a {family.model_type} as {example}"
    return ""


def is_of_vision_encoder(setting: UnknownSetting) -> bool:
    return setting.text.startswith((f"{VISION_CONFIG}.", "audio_config."))


def warn_of_ignored_settings(description: Description) -> list[str]:
    """Warn of each setting that a vision-language model has, and that its stack did not compute."""
    arch, stack = description.arch, description.options.stack
    if not isinstance(arch, Decoder) or not arch.vision_family or stack not in stacks.STACKS:
        return []
    return [
        f"{stacks.STACKS[stack].title} ignores {each.name}={arch.settings[each.name]}, which the "
        f"output keeps. If the model was trained there, set source.override.{each.name}="
        f"{each.value_in_stack(arch.settings)}."
        for each in stacks.get_support(arch, stack).list_ignored(arch.settings)
        if not each.overrides(arch.settings)
    ]
