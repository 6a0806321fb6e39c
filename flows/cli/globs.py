"""Expands the globs in a batch's source paths into one job for each match."""

import copy
import glob
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

from ckptflow.base.errors import CkptflowError
from ckptflow.conversion import ITERATION
from ckptflow.layouts.hf.shards import natural_order
from ckptflow.source import hub
from ckptflow.storage import Place, user_place
from ckptflow.storage.place import require_utf8
from ckptflow.stores import readiness, runs
from flows.cli import labels
from flows.cli.config import Resolved
from flows.cli.job import as_a_name
from flows.cli.live_steps import STILL_WRITTEN
from flows.cli.results import Result

_NAME_PLACEHOLDER = "{name}"


def _is_glob(job: Resolved) -> bool:
    """Return whether source.path has wildcards, and is not a Hub name or an existing local path."""
    path = job["source"]["path"] or ""
    if not glob.has_magic(path) or path.startswith(hub.SCHEME):
        return False
    return user_place(path).is_remote or not user_place(path).exists()


def require_distinct_outputs(job: Resolved) -> None:
    """Refuse a glob whose matches would all be written to the same output path."""
    output = job["output"]["path"] or _NAME_PLACEHOLDER
    if _is_glob(job) and _NAME_PLACEHOLDER not in output and ITERATION not in output:
        raise CkptflowError(
            f"with a glob, output.path needs {_NAME_PLACEHOLDER}, which stands for each match, "
            f"or {ITERATION}."
        )


def _find_matches(pattern: Place, fixed_parts: int) -> list[Place]:
    """Return the paths that match a pattern, whose first ``fixed_parts`` parts have no wildcard."""
    if pattern.is_local:
        return sorted(map(Place, glob.glob(str(pattern))))  # noqa: PTH207 (it may be absolute)
    if fixed_parts < 2:
        raise CkptflowError(f"{pattern} has a glob in the name of its bucket.")
    pattern.storage.forget()
    top = Place(*pattern.parts[:fixed_parts])
    top.iterdir()  # this raises if listing is not permitted
    return top.glob("/".join(pattern.parts[fixed_parts:]))


def expand(jobs: list[Resolved]) -> Iterator[Result]:
    """Yield a pending Result for each job, or for each match of a glob in its source path.

    A glob is listed only once the jobs before it have been consumed. A Result is already final if
    its source must be waited for, or cannot be listed.
    """
    for job in map(copy.deepcopy, jobs):
        if not _is_glob(job):
            output = job["output"]["path"] or ""
            if _NAME_PLACEHOLDER in output:
                job["output"]["path"] = output.replace(
                    _NAME_PLACEHOLDER, as_a_name(labels.model(job))
                )
            yield Result(job)
            continue
        pattern = user_place(job["source"]["path"])
        fixed_parts = next(
            index for index, part in enumerate(pattern.parts) if glob.has_magic(part)
        )
        try:
            matches = _find_matches(pattern, fixed_parts)
        except CkptflowError as error:
            yield Result(job, error=error)
            continue
        if not matches:
            yield Result(job, waiting="no match yet")
        in_order = sorted(matches, key=_order_of_training)
        for match in _keep_newest(in_order, job["newest"]) if job["newest"] else in_order:
            yield _job_for_match(job, match, fixed_parts)


def _order_of_training(match: Place) -> tuple[int, list[str]]:
    """Sort by the number of the step or, in a name that no trainer gives, by the last number."""
    step = runs.find_step_at(match)
    numbers = re.findall(r"\d{1,18}", (step or match).name)
    return int(numbers[-1]) if numbers else 0, natural_order(str(match))


def _must_wait(match: Place) -> bool:
    # A broken tracker file, or a step that is being deleted, is left to that step's job.
    with suppress(CkptflowError, FileNotFoundError):
        return readiness.is_unfinished(match)
    return False


def _keep_newest(matches: list[Place], newest: int) -> list[Place]:
    """Return the last few finished steps, and any that are still being written after them."""
    finished = (match for match in reversed(matches) if not _must_wait(match))
    kept = list(itertools.islice(finished, newest))
    return matches[matches.index(kept[-1]) :] if kept else matches[-newest:]


def _job_for_match(job: Resolved, match: Place, fixed_parts: int) -> Result:
    """Return the pending Result for one match of a glob, with its source and output paths set.

    ``fixed_parts`` is the number of leading path parts in the glob that have no wildcard.
    """
    result = Result(copy.deepcopy(job), "/".join(match.parts[fixed_parts:]))
    try:
        require_utf8(match)
    except CkptflowError as error:
        return Result(job, error=error)
    model_name = as_a_name(job["model"]["name"] or Place(*match.parts[:fixed_parts]).resolve().name)
    match_name = as_a_name(result.match)
    default_output = Place(job["output"]["root"], model_name, match_name, labels.target(job))
    output = (job["output"]["path"] or "").replace(_NAME_PLACEHOLDER, match_name)
    result.config["source"]["path"] = str(match)
    result.config["output"]["path"] = output or str(default_output)
    result.waiting = STILL_WRITTEN if _must_wait(match) else ""
    return result
