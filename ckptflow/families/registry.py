"""The decoder families and blocks that are known, built-in or from plugins, and their settings."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from ckptflow.base.errors import CkptflowError
from ckptflow.blocks import COMMON_BLOCKS
from ckptflow.blocks.patterns import LayerPattern
from ckptflow.families.family import Family
from ckptflow.families.vision_family import VisionFamily
from ckptflow.model.block import Block
from ckptflow.model.settings import Settings

FAMILIES: dict[str, Family] = {}  # by model_type
VISION_FAMILIES: dict[str, VisionFamily] = {}
PLUGIN_VERSIONS: dict[str, str] = {}  # of those that are loaded, by name


class SettingTable(NamedTuple):
    types: dict[str, Any]
    neutral: Settings


def register_families(families: Iterable[Family]) -> None:
    """Add families and their blocks.

    A plugin's family replaces a built-in one, so that the plugin outlives a release that adds it.
    """
    added = dict(FAMILIES)
    for family in families:
        earlier = added.get(family.model_type)
        if earlier and earlier.plugin:
            raise CkptflowError(
                f"The plugins {earlier.plugin} and {family.plugin} both add the model_type "
                f"{family.model_type}. Remove one."
            )
        added[family.model_type] = family
    combine_settings(setting_groups(added.values()))  # refuses a clash before anything changes
    FAMILIES.update(added)


def find_family(model_type: object) -> Family | None:
    """Return the family of a text model, or the one whose ``multimodal_type`` this is."""
    multimodal = {each.multimodal_type: each for each in FAMILIES.values() if each.multimodal_type}
    return (multimodal | FAMILIES).get(str(model_type))


def find_vision_family(model_type: object) -> VisionFamily | None:
    """Return the vision-language family of this name, unless a plugin has taken the name."""
    return None if str(model_type) in FAMILIES else VISION_FAMILIES.get(str(model_type))


def block_classes(families: Iterable[Family] | None = None) -> tuple[type[Block], ...]:
    """Return the common blocks, and then the others that these families (or any) have."""
    families = FAMILIES.values() if families is None else families
    own = (block for family in families for block in family.all_blocks)
    return tuple(dict.fromkeys((*COMMON_BLOCKS, *own)))


def setting_groups(families: Iterable[Family] | None = None) -> tuple[Any, ...]:
    """Return the SettingGroup classes of these families, or of all."""
    return (*block_classes(families), LayerPattern)


@cache
def combine_settings(groups: tuple[Any, ...]) -> SettingTable:
    """Return the type and the default of every setting of these SettingGroup classes."""
    combined = SettingTable({}, {})
    for group in groups:
        for name, own_type in group.setting_types().items():
            earlier_type = combined.types.setdefault(name, own_type)
            if earlier_type != own_type:
                combined.types[name] = _combine_choices(name, earlier_type, own_type, group)
        for name, value in group.neutral_settings().items():
            combined.neutral.setdefault(name, value)
    return combined


def _combine_choices(name: str, earlier_type: Any, own_type: Any, group: type) -> Any:
    """Return a Literal with the choices of both types. Refuse types that are not Literals.

    This lets a block (``group``) add choices to an existing setting, such as the activation.
    """
    if get_origin(earlier_type) is not Literal or get_origin(own_type) is not Literal:
        raise CkptflowError(
            f"{group.__name__} gives the setting {name} another type than an earlier block does. "
            "Give it that type, or another name."
        )
    return Literal[get_args(earlier_type) + get_args(own_type)]
