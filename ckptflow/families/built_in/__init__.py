"""The built-in text and vision-language families. Each module lists its own as ``FAMILIES``."""

import importlib
import pkgutil

from ckptflow.families.family import Family
from ckptflow.families.vision_family import VisionFamily


def list_families() -> list[Family | VisionFamily]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [family for name in names for family in importlib.import_module(name).FAMILIES]
