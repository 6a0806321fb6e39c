"""Batch files, and the globs in them."""

import copy
import glob
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.checks.earlier import ADVICE
from ckptflow.conversion import Outcome
from ckptflow.layouts.megatron.folders import still_being_written
from ckptflow.output.settings import make_target
from ckptflow.report import words
from ckptflow.source import hub
from ckptflow.storage import Place, short_path, user_place
from ckptflow.storage.files import read_yaml
from flows.cli import config, terminal
from flows.cli.config import Resolved
from flows.cli.job import OUTPUTS, runner_of, source_label, target_label

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NAME = "{name}"
HEADER = ["Source", "Target", "Result", "Time", "Output"]


class Batch(NamedTuple):
    name: str
    jobs: list[Resolved]
    cron: str | None
    interval: float | None  # seconds


def read_batch(overrides: list[str], own: Path | None) -> Batch:
    names = [each.removeprefix("batch=") for each in overrides if each.startswith("batch=")]
    if not names:
        raise CkptflowError("Name a batch with batch=NAME. See --help.")
    path = config.find("batch", names[-1], own)
    content = read_yaml(Place(path))
    jobs = content.get("jobs") if isinstance(content, dict) else None
    if not (jobs and isinstance(jobs, list) and all(isinstance(job, dict) for job in jobs)):
        raise CkptflowError(f"{path} needs `jobs`: a list of mappings of convert's keys.")
    if unknown := [str(key) for key in content if key not in ("jobs", "cron", "interval")]:
        raise CkptflowError(
            f"{path} has the key {unknown[0]}. A batch has jobs, cron and interval."
        )
    cron, interval = content.get("cron"), content.get("interval")
    if cron and interval:
        raise CkptflowError(f"{path} has both cron and interval. Keep one.")
    shared = [each for each in overrides if not each.startswith("batch=")]
    resolved = []
    for number, job in enumerate(jobs, 1):
        try:
            resolved.append(_checked(config.compose([*_overrides(job), *shared], own)))
        except CkptflowError as error:
            raise CkptflowError(f"{path}, job {number}: {error}") from None
    for key in ("dry_run", "history"):
        if len({job[key] for job in resolved}) > 1:
            raise CkptflowError(
                f"{path}: {key} applies to a whole batch. Give it on the command line."
            )
    return Batch(names[-1], resolved, cron and str(cron), _seconds(interval, path))


def _overrides(job: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in job.items():
        if isinstance(value, dict):
            yield from _overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={'null' if value is None else value}"


def _checked(job: Resolved) -> Resolved:
    make_target(**job["target"])
    runner_of(job["runner"])
    for path in (
        *(job["source"][key] for key in ("path", "base", "tokenizer")),
        job["output"]["path"],
    ):
        user_place(path or "")  # so that no credentials in it reach the history
    if _is_glob(job) and _NAME not in (job["output"]["path"] or _NAME):
        raise CkptflowError(f"with a glob, output.path needs {_NAME}, which stands for each match.")
    return job


def _seconds(interval: object, path: Path) -> float | None:
    if interval is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(interval))
    if not match or not float(match[1]):
        raise CkptflowError(f"{path}: interval is seconds, or a number with s, m, h or d.")
    return float(match[1]) * _SECONDS[match[2]]


def _is_glob(job: Resolved) -> bool:
    path = job["source"]["path"] or ""
    if not glob.has_magic(path) or path.startswith(hub.SCHEME):
        return False
    return user_place(path).is_remote or not user_place(path).exists()


def _matches(pattern: Place, fixed: int) -> list[Place]:
    if pattern.is_local:
        return sorted(map(Place, glob.glob(str(pattern))))  # noqa: PTH207 (it may be absolute)
    if fixed < 2:
        raise CkptflowError(f"{pattern} has a glob in the name of its bucket.")
    pattern.storage.forget()
    top = Place(*pattern.parts[:fixed])
    top.iterdir()  # which says if it may not be listed
    return top.glob("/".join(pattern.parts[fixed:]))


def expand(jobs: list[Resolved]) -> Iterator[tuple[Resolved, str]]:
    """Each job as the disk is now, and the reason if it must wait for another time."""
    for job in jobs:
        if not _is_glob(job):
            yield job, ""
            continue
        pattern = user_place(job["source"]["path"])
        fixed = next(n for n, part in enumerate(pattern.parts) if glob.has_magic(part))
        try:
            matches = _matches(pattern, fixed)
        except CkptflowError:  # as a job of its own it fails alike, and the batch goes on
            yield job, ""
            continue
        if not matches:
            yield job, "no match yet"
        for match in matches:
            one, name = copy.deepcopy(job), "/".join(match.parts[fixed:])
            owner = job["model"]["name"] or Place(*pattern.parts[:fixed]).resolve().name
            output = job["output"]["path"] or str(OUTPUTS / owner / _NAME / target_label(job))
            one["source"]["path"], one["output"]["path"] = str(match), output.replace(_NAME, name)
            try:
                waiting = still_being_written(match)
            except CkptflowError:  # a broken tracker file fails the job, and not the batch
                waiting = False
            yield one, "still being written" if waiting else ""


def labels(job: Resolved) -> tuple[str, str]:
    """What names and tags a run."""
    return source_label(job), target_label(job)


def run_all(
    jobs: list[Resolved], run_job: Callable[[Resolved], Outcome | BaseException]
) -> tuple[list[list[str]], int]:
    """Run each job, and go on past failures. Returns the rows of the table, and how many failed."""
    rows, failures = [], 0
    for resolved, reason_to_wait in expand(jobs):
        started, text, output = time.monotonic(), reason_to_wait, ""
        result = None if reason_to_wait else run_job(resolved)
        if isinstance(result, BaseException):
            terminal.fail(result)
            failures += 1
            text = "FAILED: " + str(result).partition("\n")[0]
        elif result:
            output = short_path(result.path)
            text = "up to date" if result.up_to_date else result.manifest.verification.verdict
            if not result.up_to_date or any(w.startswith(ADVICE) for w in result.manifest.warnings):
                terminal.show(words.summary(*result))
        rows.append([*labels(resolved), text, f"{time.monotonic() - started:.1f} s", output])
    terminal.show_table(HEADER, rows)
    return rows, failures
