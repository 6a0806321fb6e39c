"""Batch files: their jobs as users write them, and their schedule."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ckptflow.base.errors import CkptflowError
from ckptflow.output.settings import make_target
from ckptflow.storage import Place
from ckptflow.storage.files import read_yaml
from flows.cli import config, globs
from flows.cli.config import Resolved
from flows.cli.job import runner_of

Written = list[dict[str, Any]]
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Batch(NamedTuple):
    name: str
    written: Written
    overrides: list[str]  # for every job
    jobs: list[Resolved]
    cron: str | None
    interval: float | None  # seconds


class _AsTyped(yaml.SafeLoader):
    """Values stay text until their key gives them a type: 0001000 and 1.10 may be folders."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if twice := [key for key, count in keys.items() if count > 1]:
            raise ValueError(
                f"it has the key {twice[0]} twice, from line {node.start_mark.line + 1}"
            )
        return super().construct_mapping(node, deep)


def read_batch(overrides: list[str], own: Path | None) -> Batch:
    names = [each.removeprefix("batch=") for each in overrides if each.startswith("batch=")]
    if not names:
        raise CkptflowError("Name a batch with batch=NAME. See --help.")
    path = config.find("batch", names[-1], own)
    content = read_yaml(Place(path), _AsTyped)
    written: Any = content.get("jobs") if isinstance(content, dict) else None
    shared = [each for each in overrides if not each.startswith("batch=")]
    jobs = resolve(written, shared, own, str(path))
    if unknown := [str(key) for key in content if key not in ("jobs", "cron", "interval")]:
        raise CkptflowError(
            f"{path} has the key {unknown[0]}. A batch has jobs, cron and interval."
        )
    cron, interval = content.get("cron"), content.get("interval")
    if cron and interval:
        raise CkptflowError(f"{path} has both cron and interval. Keep one.")
    for key in ("dry_run", "history"):
        if len({job[key] for job in jobs}) > 1:
            raise CkptflowError(
                f"{path}: {key} applies to a whole batch. Give it on the command line."
            )
    return Batch(names[-1], written, shared, jobs, cron and str(cron), _seconds(interval, path))


def resolve(jobs: Written, shared: list[str], own: Path | None, where: str) -> list[Resolved]:
    if not (jobs and isinstance(jobs, list) and all(isinstance(job, dict) for job in jobs)):
        raise CkptflowError(f"{where} needs `jobs`: a list of mappings of convert's keys.")
    compose, resolved = config.Composer(own), []
    for number, job in enumerate(jobs, 1):
        try:
            resolved.append(_checked(compose([*overrides_of(job), *shared])))
        except CkptflowError as error:
            raise CkptflowError(f"{where}, job {number}: {error}") from None
    return resolved


def _list_item(value: object) -> str:
    """Quote text, since a glob may hold brackets, commas and spaces."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value)


def overrides_of(job: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in job.items():
        if isinstance(value, dict):
            yield from overrides_of(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield f"{prefix}{key}=[{','.join(map(_list_item, value))}]"
        else:
            yield f"{prefix}{key}={'null' if value is None else value}"


def _checked(job: Resolved) -> Resolved:
    make_target(**job["target"])
    runner_of(job["runner"])
    globs.require_an_output_for_each(job)
    return job


def _seconds(interval: object, path: Path) -> float | None:
    if interval is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(interval))
    if not match or not float(match[1]):
        raise CkptflowError(f"{path}: interval is seconds, or a number with s, m, h or d.")
    return float(match[1]) * _SECONDS[match[2]]
