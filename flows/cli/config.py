"""Composes configs with Hydra, and words its errors for the person who typed the command."""

import copy
import dataclasses
import difflib
import itertools
import math
import os
import re
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import conf
from ckptflow.base.errors import CkptflowError
from ckptflow.output.settings import SHORT_DTYPES
from ckptflow.plugin_loader import load_plugins
from ckptflow.storage import Place, user_place
from ckptflow.storage.files import read_text
from ckptflow.storage.place import require_valid_path
from conf.schema import Config, OutputConfig, Preset, list_model_keys
from flows.cli import interpolation

Resolved = dict[str, Any]
BUILT_IN = Path(conf.__file__).parent
FOLDER = "CKPTFLOW_CONFIG_DIR"
GROUPS = ("model", "source", "target", "runner")
# Hydra's grammar trips over '=', ',', '~' and other scripts, so these never go through it.
_FREE_TEXT_KEYS = (
    "source.path",
    "source.tokenizer",
    "source.base",
    "target.tokenizer_model",
    "target.pipeline",
    "runner.address",
    "output.root",
    "output.path",
)
_COMMAND_KEYS = ("hooks.on_success", "hooks.on_failure")
_ENVIRONMENT_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")


def choices(group: str, folder: Path | None = BUILT_IN) -> list[str]:
    """Return the names of the YAML files of a Hydra config group, such as "target"."""
    return sorted(path.stem for path in folder.glob(f"{group}/*.yaml")) if folder else []


def choices_text(config_dir: Path | None, *groups: str) -> str:
    """Return the lines for --help that list each config group's built-in and user files."""
    lists = (
        f"{group}: {', '.join(sorted({*choices(group), *choices(group, config_dir)}))}"
        for group in groups
    )
    return "".join("\n" + textwrap.fill(text, 96, subsequent_indent="  ") for text in lists)


def model_keys_text() -> str:
    names = ", ".join([*(each.name for each in dataclasses.fields(Preset)), *list_model_keys()])
    return "\n" + textwrap.fill(f"model.KEY: {names}", 96, subsequent_indent="  ")


def _split(override: str) -> tuple[str, str]:
    """Split KEY=VALUE, and drop Hydra's leading + or ++ from the key."""
    key, equals, value = override.partition("=")
    if not equals:
        hint = (
            f" For a checkpoint, write source.path={override}." if Path(override).exists() else ""
        )
        raise CkptflowError(f"{override!r} is not of the form KEY=VALUE.{hint}")
    return key.lstrip("+"), value


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _parse_command(key: str, text: str) -> list[str] | None:
    """Parse a hook's list of arguments. They may hold secrets, so no error quotes them."""
    if text in ("null", "[]"):
        return None
    try:
        arguments = yaml.load(text, yaml.BaseLoader)  # which keeps every value as text
    except (yaml.YAMLError, RecursionError):
        arguments = None
    if not isinstance(arguments, list) or not all(
        type(each) is str and "\0" not in each for each in arguments
    ):
        raise CkptflowError(
            f"{key} must be a list of arguments, such as [python,upload.py]. Quote one that has "
            "a comma or a bracket."
        )
    # Any other ${...} is left for a shell that the command may start.
    return [_ENVIRONMENT_VARIABLE.sub(_read_variable, each) for each in arguments]


def _read_variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise CkptflowError(f"A hook needs the environment variable {match[1]}, which is not set.")
    return os.environ[match[1]]


def take_paths(arguments: list[str], *keys: str) -> list[str]:
    """Give the keys, in order, to the arguments that are paths and not of the form KEY=VALUE."""
    unused, overrides = list(keys), []
    for argument in arguments:
        key, equals, _ = argument.lstrip("+").partition("=")
        looks_like_path = os.path.lexists(argument) or ("/" in key and not key.startswith("hydra/"))
        is_a_path = not equals or (looks_like_path and key not in all_keys())
        overrides.append(f"{unused.pop(0)}={argument}" if is_a_path and unused else argument)
    return overrides


def require_only(overrides: list[str], command: str, *groups: str) -> None:
    """Refuse any override whose key is outside the config groups that the command takes."""
    for key, _ in map(_split, overrides):
        if key.partition(".")[0] not in groups:
            raise CkptflowError(
                f"{command} has no key {key}. It takes {' and '.join(groups)} keys."
            )


def find(group: str, name: str, config_dir: Path | None) -> Path:
    """Return the path of a config group's YAML file, built in or under ``config_dir``.

    A user's file with the name of a built-in one is refused, since Hydra would skip it.
    """
    built_in, users = choices(group), choices(group, config_dir)
    if config_dir and name in users and name in built_in and config_dir.resolve() != BUILT_IN:
        raise CkptflowError(
            f"{config_dir / group / name}.yaml has the name of a built-in {group}. Rename your "
            "file."
        )
    if name not in built_in + users:
        hint = (
            " To run several, add --multirun." if "," in name else _suggest(name, built_in + users)
        )
        raise CkptflowError(
            f"There is no {group}={name}.{hint} Choose from: {', '.join(built_in + users)}."
        )
    return (config_dir if config_dir and name in users else BUILT_IN) / group / f"{name}.yaml"


def _suggest(word: str, candidates: list[str]) -> str:
    """Return " Did you mean ...?" with the candidate that is closest to the word, or ""."""
    close = difflib.get_close_matches(word, candidates, 1)
    if not close:
        close = [candidate for candidate in candidates if candidate.endswith(f".{word}")]
    return f" Did you mean {close[0]}?" if close else ""


@contextmanager
def _search_path(config_dir: Path | None) -> Iterator[list[str]]:
    """Yield the override that shows Hydra a copy of the user's files, with any BOM removed."""
    if config_dir is None:
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:
        for group in GROUPS:
            Path(folder, group).mkdir()
            for path in config_dir.glob(f"{group}/*.yaml"):
                text = read_text(Place(path)) if path.stat().st_size else ""
                Path(folder, group, path.name).write_text(text, encoding="utf-8")
        yield [f"hydra.searchpath=['file://{folder}']"]


def all_keys() -> list[str]:
    schema = OmegaConf.to_container(OmegaConf.structured(Config))
    assert isinstance(schema, dict)
    nested = (
        f"{group!s}.{key}"
        for group, keys in schema.items()
        if isinstance(keys, dict)
        for key in keys
    )
    overrides = (f"source.override.{name}" for name in list_model_keys())
    return [*GROUPS, "verify", "dry_run", "history", "newest", *nested, *overrides]


def compose(overrides: list[str], config_dir: Path | None = None) -> Resolved:
    return Composer(config_dir)(overrides)


class Composer:
    """Composes many configs. Hydra is slow, so configs that differ only in paths share a call."""

    def __init__(self, config_dir: Path | None) -> None:
        load_plugins(config_dir)  # their settings are keys too
        ConfigStore.instance().store("schema", Config)
        self._config_dir, self._valid_keys = config_dir, all_keys()
        self._compose_cached = cache(self._compose_with_hydra)

    def __call__(self, overrides: list[str]) -> Resolved:
        """Return the config that these ``KEY=VALUE`` arguments give.

        Hydra's grammar cannot parse every path or address, so keys that take free text are set
        here, after Hydra has composed the rest.
        """
        free_text, commands, for_hydra = {}, {}, []
        for key, value in map(_split, overrides):
            if key not in self._valid_keys and not key.startswith(("hydra.", "hydra/")):
                hint = _suggest(key, self._valid_keys)
                raise CkptflowError(f"There is no key {key}.{hint} See --help.")
            if key in _FREE_TEXT_KEYS:
                free_text[key] = None if value == "null" else _unquoted(value)
            elif key in _COMMAND_KEYS:
                commands[key.removeprefix("hooks.")] = _parse_command(key, value)
            elif key.startswith("source.override."):  # Hydra needs ++ to add a key to a mapping
                for_hydra.append((f"++{key}", value))
            else:
                for_hydra.append((key, value))
        config = copy.deepcopy(self._compose_cached(tuple(for_hydra)))
        for key in _FREE_TEXT_KEYS:  # in this order, so that each may refer to those before
            if key in free_text:
                group, name = key.split(".")
                text = free_text[key]
                config[group][name] = interpolation.resolve(key, text, config) if text else text
        config["hooks"] |= commands
        if not 0 < config["hooks"]["timeout"] < math.inf:
            raise CkptflowError("hooks.timeout must be a number of seconds, above 0.")
        config["output"]["root"] = config["output"]["root"] or OutputConfig.root
        # A path may also come from a YAML file, so this checks the finished config.
        # Refuse a URL with credentials now, before Prefect stores this config with the run.
        for group, name in (key.split(".") for key in interpolation.PATHS):
            require_valid_path(config[group][name] or "")
        if isinstance(averaged := config["source"]["average"], list):
            for path in averaged:
                require_valid_path(str(path))
            if averaged and not config["source"]["path"]:
                config["source"]["path"] = str(averaged[-1])
        return config

    def _compose_with_hydra(self, overrides: tuple[tuple[str, str], ...]) -> Resolved:
        """Compose the config with Hydra, then fill in the preset's name and spell out dtypes."""
        with _search_path(self._config_dir) as search_path:
            file_by_group = {
                key: find(key, value, self._config_dir) for key, value in overrides if key in GROUPS
            }
            try:
                with hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"):
                    composed = hydra.compose(
                        "config", search_path + [f"{k}={v}" for k, v in overrides]
                    )
                    config: Any = OmegaConf.to_container(composed, resolve=True)
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
                user_files = [
                    path for path in file_by_group.values() if BUILT_IN not in path.parents
                ]
                raise CkptflowError(_explain(error, user_files)) from None
        if "model" in file_by_group and file_by_group["model"].stem != "auto":
            config["model"]["name"] = config["model"]["name"] or file_by_group["model"].stem
        for section in (config["model"], config["target"]):
            section["dtype"] = SHORT_DTYPES.get(section["dtype"], section["dtype"])
        return dict(config)


def _explain(error: BaseException, user_files: list[Path]) -> str:
    """Condense a Hydra error and its cause into one line, naming the user's config files."""
    chain = [error, error.__cause__] if error.__cause__ else [error]
    lines = [line.strip() for each in chain for line in str(each).splitlines()]
    useful = [
        line_text
        for line_text in lines
        if line_text and not line_text.startswith(("object_type", "reference_type", "See "))
    ]
    where = f" (with {', '.join(map(str, user_files))})" if user_files else ""
    return f"The config is not valid{where}: " + "; ".join(list(dict.fromkeys(useful))[:4])


def sweep(overrides: list[str]) -> list[list[str]]:
    """Return each combination of sweeps such as ``target=a,b`` or ``target.tp=range(1,3)``."""
    choices_by_key = []
    for key, value in map(_split, overrides):
        values = [value]
        if key in _FREE_TEXT_KEYS:
            # A path is not split at its commas if it is quoted or exists.
            is_one_path = _unquoted(value) != value or user_place(value).exists()
            if not is_one_path and not key.startswith(("output.", "target.pipeline")):
                # A comma inside ${...} belongs to the interpolation.
                values = re.split(r",(?![^{]*})", value) if "${" in value else value.split(",")
        elif key not in _COMMAND_KEYS:
            try:
                parsed = OverridesParser.create().parse_overrides([f"{key}={value}"])[0]
                values = (
                    list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else values
                )
            except HydraException as error:
                raise CkptflowError(_explain(error, [])) from None
        choices_by_key.append([f"{key}={each}" for each in values])
    return [list(combination) for combination in itertools.product(*choices_by_key)]
