"""Decoders: a list of blocks for each layer. Each other file here adds a family or a few."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
