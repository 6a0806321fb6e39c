"""Names for a job: of its default output, and of its run in the history."""

import os
import re
from contextlib import suppress
from typing import Any

from ckptflow.base.encoding import digest_of
from ckptflow.base.errors import CkptflowError
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.hf.sharded import Sharded
from ckptflow.layouts.megatron.folders import run_folder
from ckptflow.source import hub
from ckptflow.source.locate import locate_weights
from ckptflow.source.settings import Source
from ckptflow.storage import Place, short_path
from ckptflow.stores.runs import step_around, step_holding

_FOLDERS_IN_A_NAME = 3
_SETTING_NAMES = {
    "first_stage_layers": "first",
    "last_stage_layers": "last",
    "max_shard_size": "max",
    "iteration": "iter",
    "tokenizer_model": "tokenizer",
    "tokenizer_pre": "pre",
    "context_length": "context",
    **{key: key.removesuffix("_token_id") for key in TOKEN_IDS},
    **dict.fromkeys(("norms", "embedding_split", "mtp_name", "dtype"), ""),
}
_GENERIC_FILES = ("model", "pytorch_model", "merged", "consolidated", "consolidated.00")


def model(config: dict[str, Any]) -> str:
    """The folder of the default output."""
    text = config["source"]["path"] or ""
    if config["model"]["name"] or text.startswith(hub.SCHEME):
        return str(config["model"]["name"] or text.partition("@")[0].rstrip("/").rpartition("/")[2])
    path = _absolute(text)
    with suppress(CkptflowError):  # which reading it will raise again
        return _label_of(path)
    return path.name


def _label_of(path: Place) -> str:
    if path.is_file():
        return path.parent.name if path.stem in _GENERIC_FILES else path.stem
    if path.parent.name == "snapshots":  # a Hub cache: models--org--name/snapshots/commit
        return path.parents[1].name.rpartition("--")[2]
    # Every run has a checkpoint-500, and every step an actor.
    if (step := step_around(path)) and _is_read_from_shards(path):
        return "_".join(path.parts[len(step.parts) - 2 :]).strip("/_")
    run = run_folder(path)
    return path.name if run == path else f"{run.name}_{path.name}"


def _in_a_name(key: str, value: object) -> str:
    if key == "pipeline":  # its punctuation is its meaning
        return digest_of(value)[:6]
    return re.sub(r"[^\w.]", "", str(value).replace(", ", "."))


def _is_read_from_shards(path: Place) -> bool:
    with suppress(CkptflowError):  # which reading it will raise again
        return isinstance(LAYOUTS[locate_weights(Source(path=str(path))).layout], Sharded)
    return False


def target(config: dict[str, Any]) -> str:
    """The layout with its non-default settings, so that different conversions do not collide."""
    settings = dict(config["target"])
    layout = settings.pop("layout")
    usual: dict[str, object] = dict.fromkeys(("tp", "pp", "vpp", "ep"), 1)
    usual["etp"] = settings.get("tp") or 1
    usual["norms"] = "local" if layout == "megatron_clip" else "te"
    usual["dtype"] = LAYOUTS[layout].default_dtype
    settings["dtype"] = settings.pop("dtype")  # last
    parts = [
        _SETTING_NAMES.get(key, key) + _in_a_name(key, value)
        for key, value in settings.items()
        if value not in (None, usual.get(key))
    ]
    source = config["source"]
    parts += (f"no{part}" for part in sorted(source.get("skip", [])))
    parts += (k + _in_a_name(k, value) for k, value in sorted(source.get("override", {}).items()))
    if source.get("treat_as"):
        parts.append(_in_a_name("treat_as", source["treat_as"]))
    return "_".join([layout, *parts])


def _absolute(text: str) -> Place:
    path = Place(os.path.expanduser(text))  # noqa: PTH111
    return Place(os.path.abspath(path)) if path.is_local else path  # noqa: PTH100 (links keep their names)


def _last_folders(path: Place, least: int = 0) -> str:
    parts = [part for part in Place(short_path(path)).parts if part not in ("/", "s3:")]
    return "/".join(parts[-max(least, _FOLDERS_IN_A_NAME) :]) or path.name


def source(config: dict[str, Any], match: str = "") -> str:
    """Enough of its path to tell it from the same step of another run, or from other matches."""
    text = config["source"]["path"]
    if not text or text.startswith(hub.SCHEME):
        return text.removeprefix(hub.SCHEME) if text else config["model"]["name"] or "nothing"
    return _last_folders(_absolute(text), len(Place(match).parts))


def training_run(config: dict[str, Any]) -> str:
    """The same for a run's folder and for each of its steps."""
    text = config["source"]["path"]
    if not text or text.startswith(hub.SCHEME):
        return source(config)
    path = _absolute(text)
    step = step_holding(path / "weights") or step_holding(path)
    return _last_folders(step.parent if step else path)
