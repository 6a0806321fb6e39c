"""From a resolved config to a request for the engine, with the default source and output."""

import os
from importlib.util import find_spec
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError, bullets, one_of
from ckptflow.base.units import parse_size
from ckptflow.conversion import ITERATION
from ckptflow.model.settings import Settings
from ckptflow.output.settings import Request, make_target
from ckptflow.source import hub
from ckptflow.source.locate import Locator
from ckptflow.source.settings import Source
from ckptflow.storage import Place, user_place
from conf.schema import RunnerConfig, list_model_keys
from flows.cli import labels


class Job(NamedTuple):
    request: Request
    runner: RunnerConfig
    dry_run: bool
    config: dict[str, Any]


def model_settings_in(model: dict[str, Any]) -> Settings:
    """Return the settings that a resolved ``model`` group gives."""
    keys = list_model_keys()
    return {name: value for name, value in model.items() if name in keys and value is not None}


def preset_folder(name: str) -> Place:
    return user_place(os.environ.get("CKPTFLOW_CHECKPOINTS") or "checkpoints") / name


def as_a_name(text: str) -> str:
    """Return text that is safe in output.path, where a literal {iteration} would be filled in."""
    return text.replace(ITERATION, "(iteration)")


def default_output(config: dict[str, Any], locator: Locator | None = None) -> str:
    names = as_a_name(labels.model(config, locator)), labels.target(config)
    return str(Place(config["output"]["root"], *names))


def _source_path(config: dict[str, Any]) -> str:
    """Return source.path, or else the model preset's local folder, or else its Hub name."""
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
    ways = (
        "To use your own: add source.path=PATH, or set CKPTFLOW_CHECKPOINTS.",
        f"To try it on random weights of the real shapes: python -m flows.sample model={name}",
    )
    raise CkptflowError(
        f"There are no weights for model={name}. Looked in {folder.resolve()}.{bullets(ways)}"
    )


def runner_of(settings: dict[str, Any]) -> RunnerConfig:
    """Check the ``runner.*`` keys, and return them as a RunnerConfig."""
    runner = RunnerConfig(**settings)
    one_of("runner.kind", runner.kind, ("threads", "dask"))
    too_few_workers = runner.workers is not None and runner.workers < 1
    if too_few_workers or min(runner.retries, runner.retry_delay, runner.worker_timeout) < 0:
        raise CkptflowError(
            "runner.workers must be 1 or more, and runner.retries, .retry_delay and "
            ".worker_timeout 0 or more."
        )
    if runner.address and runner.kind != "dask":
        raise CkptflowError("runner.address needs runner=dask.")
    if runner.kind == "dask" and not find_spec("prefect_dask"):
        raise CkptflowError(
            "runner=dask needs the dask extra: pip install '.[dask]' in a checkout."
        )
    return runner


def job_of(config: dict[str, Any], locator: Locator | None = None) -> Job:
    """Check a resolved config, and turn it into a request."""
    locator = locator or Locator()
    runner = runner_of(config["runner"])
    if runner.kind == "dask" and not config.get("history", True):
        raise CkptflowError("runner=dask needs Prefect, so it cannot run with history=false.")
    target = make_target(**config["target"])
    source = Source(
        **config["source"] | {"path": _source_path(config)},
        settings=model_settings_in(config["model"]),
    )
    for place in (source.path, source.tokenizer or "", source.base or ""):
        if place.startswith(hub.SCHEME):
            hub.parse(place)
    request = Request(
        source=source,
        target=target,
        output=config["output"]["path"] or default_output(config, locator),
        overwrite=config["output"]["overwrite"],
        checksum=config["output"]["checksum"],
        verify=config["verify"],
        slab_bytes=parse_size(runner.slab_size, "runner.slab_size"),
        config=config | {"model": {k: v for k, v in config["model"].items() if v is not None}},
        locator=locator,
    )
    return Job(request, runner, config["dry_run"], config)
