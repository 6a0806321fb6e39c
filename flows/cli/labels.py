"""Builds a job's names: those in its default output path, and that of its run in the history."""

import os
import re
from contextlib import suppress
from typing import Any

from ckptflow.base.encoding import digest_of
from ckptflow.base.errors import TransientError, suppress_bad_input
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.hf.sharded import Sharded
from ckptflow.layouts.megatron.folders import run_folder
from ckptflow.layouts.megatron.stacks import STACK_LAYOUT, STACKS
from ckptflow.source import hub
from ckptflow.source.locate import Locator
from ckptflow.source.settings import Source
from ckptflow.storage import Place, short_path
from ckptflow.stores.runs import find_enclosing_step, find_step_at

_FOLDERS_PER_NAME = 3
_SETTING_NAMES = {
    "first_stage_layers": "first",
    "last_stage_layers": "last",
    "max_shard_size": "max",
    "iteration": "iter",
    "tokenizer_model": "tokenizer",
    "tokenizer_pre": "pre",
    "context_length": "context",
    **{key: key.removesuffix("_token_id") for key in TOKEN_IDS},
    **dict.fromkeys(("stack", "norms", "embedding_split", "mtp_name", "dtype", "quantize"), ""),
}
_GENERIC_FILE_STEMS = ("model", "pytorch_model", "merged", "consolidated", "consolidated.00")


def model(config: dict[str, Any], locator: Locator | None = None) -> str:
    """Return the model's name, which is the first folder of the default output path."""
    text = config["source"]["path"] or ""
    if config["model"]["name"]:
        return str(config["model"]["name"])
    if text.startswith(hub.SCHEME):
        repository = text.partition("@")[0].rstrip("/")
        return repository.rpartition("/")[2]
    path = _absolute_path(text)
    with suppress_bad_input():  # reading the source will raise it again
        return _name_from_path(path, locator or Locator())
    return path.name


def model_or_folder(config: dict[str, Any], locator: Locator | None = None) -> str:
    """Return the model's name for a log or a tag, which must not fail as the job itself may."""
    with suppress(TransientError):
        return model(config, locator)
    return Place(config["source"]["path"]).name


def model_tag(config: dict[str, Any], locator: Locator) -> str:
    """Return the model's name in the history. A step's has its run's, since all runs share it."""
    text = config["source"]["path"] or ""
    is_step = not text.startswith(hub.SCHEME) and find_step_at(_absolute_path(text))
    return (
        source(config)
        if is_step and not config["model"]["name"]
        else model_or_folder(config, locator)
    )


def _name_from_path(path: Place, locator: Locator) -> str:
    """Return a name for the model at a path, with the run's name if it is a training step."""
    if path.is_file():
        return path.parent.name if path.stem in _GENERIC_FILE_STEMS else path.stem
    if path.parent.name == "snapshots":  # a Hub cache: models--org--name/snapshots/commit
        repository_folder = path.parents[1].name
        return repository_folder.rpartition("--")[2]
    # Names such as checkpoint-500 and actor recur in every run, so include the run's name.
    step = find_enclosing_step(path)
    if step and _is_read_from_shards(path, locator):
        # Join the names from the run's folder, which is above the step's, down to the path.
        return "_".join(path.parts[len(step.parts) - 2 :]).strip("/_")
    run = run_folder(path)
    return path.name if run == path else f"{run.name}_{path.name}"


def _format_setting(key: str, value: object) -> str:
    """Return a setting's value in a form that can be part of a folder's name."""
    if key == "pipeline":  # layout strings differ in their punctuation, which is dropped below
        return digest_of(value)[:6]
    return re.sub(r"[^\w.]", "", str(value).replace(", ", "."))


def _is_read_from_shards(path: Place, locator: Locator) -> bool:
    with suppress_bad_input():  # reading the source will raise it again
        return isinstance(LAYOUTS[locator.find_weights(Source(path=str(path))).layout], Sharded)
    return False


def target(config: dict[str, Any]) -> str:
    """Return the layout's name with its non-default settings, so that outputs do not collide."""
    settings = dict(config["target"])
    layout = settings.pop("layout")
    name = layout
    if layout == STACK_LAYOUT and settings.get("stack"):
        name = _format_setting("stack", settings.pop("stack"))
    defaults: dict[str, object] = dict.fromkeys(("tp", "pp", "vpp", "ep"), 1)
    defaults["etp"] = settings.get("tp") or 1
    defaults["norms"] = "local" if layout == "megatron_clip" else "te"
    defaults["dtype"] = LAYOUTS[STACK_LAYOUT if layout in STACKS else layout].default_dtype
    settings["dtype"] = settings.pop("dtype")  # move it to the end
    parts = [
        _SETTING_NAMES.get(key, key) + _format_setting(key, value)
        for key, value in settings.items()
        if value not in (None, defaults.get(key))
    ]
    source = config["source"]
    parts += (f"no{component}" for component in sorted(source.get("skip", [])))
    parts += (f"base{component}" for component in sorted(source.get("from_base", [])))
    for key, value in sorted(source.get("override", {}).items()):
        parts.append(key + _format_setting(key, value))
    if source.get("treat_as"):
        parts.append(_format_setting("treat_as", source["treat_as"]))
    if source.get("state_dict"):
        parts.append(_format_setting("state_dict", source["state_dict"]))
    if average := source.get("average"):
        number = len(average) if isinstance(average, list) else average
        parts.append("average" + _format_setting("average", number))
    return "_".join([name, *parts])


def _absolute_path(text: str) -> Place:
    path = Place(os.path.expanduser(text))  # noqa: PTH111
    return Place(os.path.abspath(path)) if path.is_local else path  # noqa: PTH100 (links keep their names)


def _last_folders(path: Place, at_least: int = 0) -> str:
    """Return the last few parts of a path, or the last ``at_least`` if that is more."""
    parts = [part for part in Place(short_path(path)).parts if part not in ("/", "s3:")]
    return "/".join(parts[-max(at_least, _FOLDERS_PER_NAME) :]) or path.name


def source(config: dict[str, Any], match: str = "") -> str:
    """Return enough of the source's path to tell it from other runs and other glob matches."""
    text = config["source"]["path"]
    if not text:
        return config["model"]["name"] or "nothing"
    if text.startswith(hub.SCHEME):
        return str(text.removeprefix(hub.SCHEME))
    return _last_folders(_absolute_path(text), len(Place(match).parts))


def training_run(config: dict[str, Any]) -> str:
    """Return a name that is the same for a training run's folder and for each of its steps."""
    text = config["source"]["path"]
    if not text or text.startswith(hub.SCHEME):
        return source(config)
    path = _absolute_path(text)
    step = find_step_at(path)
    return _last_folders(step.parent if step else path)
