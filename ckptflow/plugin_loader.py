"""Loads plugins: installed packages, and the files under ``plugins/`` in a config folder.

Only the user decides what is loaded. A plugin's name in a checkpoint or a manifest is mere text.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType

from ckptflow.base.encoding import digest_of
from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.checks.reference.registry import BY_BLOCK, FamilyKeys, Reference, register_references
from ckptflow.families.family import Family
from ckptflow.families.registry import PLUGIN_VERSIONS, register_families
from ckptflow.families.validation import list_mistakes

ENTRY_POINT_GROUP = "ckptflow.plugins"
_loaded_from: dict[str, str] = {}  # plugin name -> its entry point or its file
_lock = threading.RLock()


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What a plugin adds. Its blocks are those that its families list."""

    families: Sequence[Family]
    references: Sequence[Reference | FamilyKeys] = ()  # for verify=logits


def load_plugins(config_dir: str | os.PathLike[str] | None = None) -> dict[str, str]:
    """Load the installed plugins, and those in ``config_dir/plugins``, each once in a process.

    Return the version of every plugin that is loaded, by name.
    """
    if config_dir and not Path(config_dir).is_dir():
        raise CkptflowError(
            f"The config folder {config_dir} is not there. "
            "Check --config-dir and CKPTFLOW_CONFIG_DIR."
        )
    with _lock:
        for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
            _load_once(entry_point.name, entry_point.value, partial(_import_package, entry_point))
        files = sorted(Path(config_dir).resolve().glob("plugins/[!._]*.py")) if config_dir else []
        for path in files:
            _load_once(path.stem, str(path), partial(_run_file, path))
        return dict(PLUGIN_VERSIONS)


def _load_once(name: str, origin: str, load: Callable[[], tuple[object, str]]) -> None:
    """Register the plugin that ``load`` returns, with the version that it returns."""
    if name in _loaded_from:
        if _loaded_from[name] != origin:
            raise CkptflowError(
                f"Two plugins are called {name}: {_loaded_from[name]} and {origin}. Remove one."
            )
        return
    try:
        plugin, version = load()
    except Exception as error:  # a plugin is any code at all
        raise CkptflowError(
            f"The plugin {name} ({origin}) cannot be loaded: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(plugin, Plugin):
        raise CkptflowError(
            f"The plugin {name} ({origin}) must define PLUGIN = Plugin(...). See docs/plugins.md."
        )
    _register(name, plugin)
    _loaded_from[name], PLUGIN_VERSIONS[name] = origin, version


def _register(name: str, plugin: Plugin) -> None:
    """Add a plugin's families and references. It may not change how other models are verified."""
    if mistakes := [text for family in plugin.families for text in list_mistakes(family)]:
        raise CkptflowError(f"The plugin {name} has mistakes.{bullets(mistakes)}")
    model_types = {family.model_type for family in plugin.families}
    for each in plugin.references:
        if isinstance(each, Reference) and each.block in BY_BLOCK:
            raise CkptflowError(
                f"The plugin {name} has a Reference for {each.block.__name__}, which has one "
                "already. Subclass the block."
            )
        if isinstance(each, FamilyKeys) and not model_types.issuperset(each.model_types):
            raise CkptflowError(f"The plugin {name} has FamilyKeys for a family that it lacks.")
    register_families(replace(family, plugin=name) for family in plugin.families)
    register_references(plugin.references)


def _import_package(entry_point: metadata.EntryPoint) -> tuple[object, str]:
    """Return the plugin, and a version that also changes with each edit to an editable install."""
    plugin = entry_point.load()
    module_file = Path(sys.modules[entry_point.module].__file__ or "")
    is_in_package = module_file.with_name("__init__.py").is_file()
    files = sorted(module_file.parent.rglob("*.py")) if is_in_package else [module_file]
    release = entry_point.dist.version if entry_point.dist else "0"
    return plugin, f"{release}+{_digest_code([file.read_bytes() for file in files])}"


def _run_file(path: Path) -> tuple[object, str]:
    """Return the file's plugin, and the digest of the very code that ran as its version."""
    code = path.read_bytes()
    module = ModuleType(f"ckptflow_plugin_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their annotations up there
    exec(compile(code, path, "exec"), module.__dict__)
    return getattr(module, "PLUGIN", None), _digest_code([code])


def _digest_code(files: list[bytes]) -> str:
    return digest_of(files)[:12]
