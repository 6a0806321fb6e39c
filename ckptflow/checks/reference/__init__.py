"""The reference forward pass of ``verify=logits``, on the tensors as each layout stores them.

Keys and arithmetic are written out again here on purpose. Nothing comes from the blocks' mappings,
so a mistake in a mapping cannot repeat itself here. Each module lists its own ``REFERENCES``.
"""

import importlib
import pkgutil

from ckptflow.checks.reference.registry import register_references

for _module in pkgutil.iter_modules(__path__):
    _imported = importlib.import_module(f"{__name__}.{_module.name}")
    register_references(getattr(_imported, "REFERENCES", ()))
