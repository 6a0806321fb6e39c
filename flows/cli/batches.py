"""Reads batch files: their jobs and their schedule."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ckptflow.base.errors import CkptflowError
from ckptflow.output.settings import make_target
from ckptflow.storage import Place, user_place
from ckptflow.storage.files import read_yaml
from flows.cli import config, globs
from flows.cli.config import Resolved
from flows.cli.job import runner_of

RawJobs = list[dict[str, Any]]
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Batch(NamedTuple):
    name: str
    path: Path
    # These two are shown in Prefect, so they have no hooks.
    raw_jobs: RawJobs  # as the file has them
    overrides: list[str]  # for every job
    jobs: list[Resolved]
    common_hooks: dict[str, Any]  # of a job that has none of its own
    cron: str | None
    interval: float | None  # seconds


class _StringLoader(yaml.SafeLoader):
    """A YAML loader that keeps scalars as strings, and refuses duplicate keys.

    The config schema gives each value its type later: 0001000 and 1.10 may be names of folders.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if duplicates := [key for key, count in keys.items() if count > 1]:
            raise ValueError(
                f"it has the key {duplicates[0]} twice, from line {node.start_mark.line + 1}"
            )
        return super().construct_mapping(node, deep)


def read_batch(overrides: list[str], config_dir: Path | None) -> Batch:
    """Read and validate a batch file, or that of ``batch=NAME``. Other keys are for every job."""
    overrides = config.take_paths(overrides, "batch")
    names = [each.removeprefix("batch=") for each in overrides if each.startswith("batch=")]
    if not names:
        raise CkptflowError("Name a batch: its YAML file, or batch=NAME. See --help.")
    name = names[-1]  # as with any override, the last one counts
    if name.endswith((".yaml", ".yml")) or "/" in name:
        path = Path(user_place(name)).absolute()
        if not path.is_file():
            raise CkptflowError(f"There is no batch file {name}.")
        name = path.stem
    else:
        path = config.find("batch", name, config_dir)
    content = read_yaml(Place(path), _StringLoader)
    raw_jobs: Any = content.get("jobs") if isinstance(content, dict) else None
    common_overrides = [each for each in overrides if not each.startswith("batch=")]
    has_hooks = raw_jobs and "hooks" in content
    defaults = list(to_overrides({"hooks": content["hooks"]})) if has_hooks else []
    jobs = resolve(raw_jobs, common_overrides, config_dir, str(path), defaults)
    if unknown := [str(key) for key in content if key not in ("jobs", "hooks", "cron", "interval")]:
        raise CkptflowError(
            f"{path} has the key {unknown[0]}. A batch has jobs, hooks, cron and interval."
        )
    cron, interval = content.get("cron"), content.get("interval")
    if cron and interval:
        raise CkptflowError(f"{path} has both cron and interval. Keep one.")
    for key in ("dry_run", "history"):
        if len({job[key] for job in jobs}) > 1:
            raise CkptflowError(
                f"{path}: {key} applies to a whole batch. Give it on the command line."
            )
    return Batch(
        name,
        path,
        list(map(without_hooks, raw_jobs)),
        [each for each in common_overrides if not is_hook(each)],
        jobs,
        config.compose([*defaults, *filter(is_hook, common_overrides)])["hooks"],
        cron and str(cron),
        _parse_interval(interval, path),
    )


def is_hook(override: object) -> bool:
    return bool(re.match(r"[+~]*hooks\b", str(override)))


def without_hooks(job: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in job.items() if not is_hook(key)}


def resolve(
    jobs: RawJobs,
    common_overrides: list[str],
    config_dir: Path | None,
    where: str,
    defaults: Sequence[str] = (),
) -> list[Resolved]:
    """Compose and validate the config of each job. ``where`` names the batch in errors."""
    if not (jobs and isinstance(jobs, list) and all(isinstance(job, dict) for job in jobs)):
        raise CkptflowError(f"{where} needs `jobs`: a list of mappings of convert's keys.")
    compose = config.Composer(config_dir)
    resolved = []
    for number, job in enumerate(jobs, 1):
        try:
            resolved.append(
                _validate_job(compose([*defaults, *to_overrides(job), *common_overrides]))
            )
        except CkptflowError as error:
            raise CkptflowError(f"{where}, job {number}: {error}") from None
    return resolved


def _format_list_item(value: object) -> str:
    """Format a list item for Hydra. Text is quoted: a glob may have brackets, commas and spaces."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value)


def to_overrides(job: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    """Yield a Hydra override, KEY=VALUE, for each value in a nested mapping."""
    for key, value in job.items():
        if isinstance(value, dict):
            yield from to_overrides(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield f"{prefix}{key}=[{','.join(map(_format_list_item, value))}]"
        else:
            yield f"{prefix}{key}={'null' if value is None else value}"


def _validate_job(job: Resolved) -> Resolved:
    make_target(**job["target"])
    runner_of(job["runner"])
    if job["newest"] is not None and job["newest"] < 1:
        raise CkptflowError("newest must be 1 or more.")
    globs.require_distinct_outputs(job)
    return job


def _parse_interval(interval: object, path: Path) -> float | None:
    """Return an interval such as "6h" in seconds."""
    if interval is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(interval))
    amount, unit = match.groups() if match else ("0", "")
    if not float(amount):
        raise CkptflowError(f"{path}: interval is seconds, or a number with s, m, h or d.")
    return float(amount) * _SECONDS_PER_UNIT[unit]
