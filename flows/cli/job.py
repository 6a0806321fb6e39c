"""From a resolved config to a request for the engine, with the default source and output."""

import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ckptflow.base.encoding import digest_of
from ckptflow.base.errors import CkptflowError, one_of
from ckptflow.base.units import parse_size
from ckptflow.families.base import Facts
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.hf.sharded import Sharded
from ckptflow.layouts.megatron.folders import run_folder
from ckptflow.output.settings import Request, make_target
from ckptflow.source import hub
from ckptflow.source.locate import locate_weights
from ckptflow.source.settings import Source
from ckptflow.storage import Place, user_place
from ckptflow.stores.runs import step_around
from conf.schema import FACTS, RunnerConfig

OUTPUTS = Path("outputs")
_SETTING_NAMES = {
    "first_stage_layers": "first",
    "last_stage_layers": "last",
    "max_shard_size": "max",
    "iteration": "iter",
    "tokenizer_model": "tokenizer",
    "tokenizer_pre": "pre",
    **dict.fromkeys(("norms", "embedding_split", "mtp_name", "dtype"), ""),
}
_GENERIC_FILES = ("model", "pytorch_model", "merged", "consolidated", "consolidated.00")


class Job(NamedTuple):
    name: str
    request: Request
    runner: RunnerConfig
    dry_run: bool
    config: dict[str, Any]


def facts_in(model: dict[str, Any]) -> Facts:
    return {name: value for name, value in model.items() if name in FACTS and value is not None}


def preset_folder(name: str) -> Place:
    return user_place(os.environ.get("CKPTFLOW_CHECKPOINTS") or "checkpoints") / name


def source_label(config: dict[str, Any]) -> str:
    text = config["source"]["path"] or ""
    if config["model"]["name"] or text.startswith(hub.SCHEME):
        return str(config["model"]["name"] or text.partition("@")[0].rstrip("/").rpartition("/")[2])
    path = user_place(text)
    if path.is_local:
        path = Place(os.path.abspath(path))  # noqa: PTH100 (links keep their names)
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
    return re.sub(r"[^\w.]", "", str(value))


def _is_read_from_shards(path: Place) -> bool:
    with suppress(CkptflowError):  # which reading it will raise again
        return isinstance(LAYOUTS[locate_weights(Source(path=str(path))).layout], Sharded)
    return False


def target_label(config: dict[str, Any]) -> str:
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
    skipped = [f"no{part}" for part in sorted(config["source"].get("skip", []))]
    return "_".join([layout, *parts, *skipped])


def default_output(config: dict[str, Any]) -> str:
    return str(OUTPUTS / source_label(config) / target_label(config))


def _source_path(config: dict[str, Any]) -> str:
    name, path = config["model"]["name"], config["source"]["path"]
    if path:
        return str(path)
    if not name:
        raise CkptflowError("Say what to convert: set source.path=PATH, or model=NAME. See --help.")
    folder = preset_folder(name)
    if folder.is_dir() and any(folder.iterdir()):
        return str(folder)
    if config["model"]["hub"]:
        return str(config["model"]["hub"])
    raise CkptflowError(
        f"There are no weights for model={name}. Looked in {folder.resolve()}.\n"
        "  To use your own: add source.path=PATH, or set CKPTFLOW_CHECKPOINTS.\n"
        f"  To try it on random weights of the real shapes: python -m flows.sample model={name}"
    )


def runner_of(settings: dict[str, Any]) -> RunnerConfig:
    runner = RunnerConfig(**settings)
    one_of("runner.kind", runner.kind, ("threads", "dask"))
    if (runner.workers is not None and runner.workers < 1) or min(
        runner.retries, runner.retry_delay
    ) < 0:
        raise CkptflowError(
            "runner.workers must be 1 or more, and runner.retries and .retry_delay 0 or more."
        )
    if runner.address and runner.kind != "dask":
        raise CkptflowError("runner.address needs runner=dask.")
    if runner.kind == "dask" and not find_spec("prefect_dask"):
        raise CkptflowError(
            "runner=dask needs the dask extra: pip install '.[dask]' in a checkout."
        )
    return runner


def job_of(config: dict[str, Any]) -> Job:
    runner = runner_of(config["runner"])
    if runner.kind == "dask" and not config.get("history", True):
        raise CkptflowError("runner=dask needs Prefect, so it cannot run with history=false.")
    target = make_target(**config["target"])
    source = Source(
        **config["source"] | {"path": _source_path(config)}, facts=facts_in(config["model"])
    )
    for place in (source.path, source.tokenizer or "", source.base or ""):
        if place.startswith(hub.SCHEME):
            hub.parse(place)
    request = Request(
        source=source,
        target=target,
        output=config["output"]["path"] or default_output(config),
        overwrite=config["output"]["overwrite"],
        verify=config["verify"],
        slab_bytes=parse_size(runner.slab_size, "runner.slab_size"),
        config=config | {"model": {k: v for k, v in config["model"].items() if v is not None}},
    )
    return Job(source_label(config), request, runner, config["dry_run"], config)
