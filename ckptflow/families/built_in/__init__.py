"""The built-in decoder families. Each module lists its own as ``FAMILIES``."""

import importlib
import pkgutil

from ckptflow.families.family import Family


def list_families() -> list[Family]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [family for name in names for family in importlib.import_module(name).FAMILIES]
