"""Stand-ins for packages that a trainer imports and that saving a checkpoint never calls."""

import sys
import types
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock


def _attribute(name):
    if name == "__version__":
        return "99"
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {}) if name[0].isupper() else MagicMock()


class _Finder:
    def __init__(self, packages):
        self.packages, self.faked = packages, []

    def find_spec(self, name, *_):
        wanted = name.partition(".")[0] in self.packages
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = _attribute
        self.faked.append(module.__name__)


@contextmanager
def faked(*packages):
    finder = _Finder(packages)
    sys.meta_path.append(finder)  # last, so that a real package wins
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in finder.faked:  # or another library would take it for installed
            del sys.modules[name]
