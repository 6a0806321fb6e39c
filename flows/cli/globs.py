"""The globs in a batch's sources."""

import copy
import glob
from collections.abc import Iterator
from contextlib import suppress

from ckptflow.base.errors import CkptflowError
from ckptflow.conversion import ITERATION
from ckptflow.layouts.megatron.folders import still_being_written
from ckptflow.source import hub
from ckptflow.storage import Place, user_place
from ckptflow.storage.place import require_utf8
from flows.cli import labels
from flows.cli.config import Resolved
from flows.cli.job import as_a_name
from flows.cli.results import Result

_NAME = "{name}"


def _is_glob(job: Resolved) -> bool:
    path = job["source"]["path"] or ""
    if not glob.has_magic(path) or path.startswith(hub.SCHEME):
        return False
    return user_place(path).is_remote or not user_place(path).exists()


def require_an_output_for_each(job: Resolved) -> None:
    output = job["output"]["path"] or _NAME
    if _is_glob(job) and _NAME not in output and ITERATION not in output:
        raise CkptflowError(
            f"with a glob, output.path needs {_NAME}, which stands for each match, or {ITERATION}."
        )


def _matches(pattern: Place, fixed: int) -> list[Place]:
    if pattern.is_local:
        return sorted(map(Place, glob.glob(str(pattern))))  # noqa: PTH207 (it may be absolute)
    if fixed < 2:
        raise CkptflowError(f"{pattern} has a glob in the name of its bucket.")
    pattern.storage.forget()
    top = Place(*pattern.parts[:fixed])
    top.iterdir()  # which says if it may not be listed
    return top.glob("/".join(pattern.parts[fixed:]))


def expand(jobs: list[Resolved]) -> Iterator[Result]:
    """Each job as the disk is now. Some have ended already: they must wait, or cannot be listed."""
    for job in map(copy.deepcopy, jobs):
        if not _is_glob(job):
            if _NAME in (output := job["output"]["path"] or ""):
                job["output"]["path"] = output.replace(_NAME, as_a_name(labels.model(job)))
            yield Result(job)
            continue
        pattern = user_place(job["source"]["path"])
        fixed = next(n for n, part in enumerate(pattern.parts) if glob.has_magic(part))
        try:
            matches = _matches(pattern, fixed)
        except CkptflowError as error:
            yield Result(job, error=error)
            continue
        if not matches:
            yield Result(job, waiting="no match yet")
        yield from (_for_match(job, match, fixed) for match in matches)


def _for_match(job: Resolved, match: Place, fixed: int) -> Result:
    result = Result(copy.deepcopy(job), "/".join(match.parts[fixed:]))
    try:
        require_utf8(match)
    except CkptflowError as error:
        return Result(job, error=error)
    owner = as_a_name(job["model"]["name"] or Place(*match.parts[:fixed]).resolve().name)
    usual = Place(job["output"]["root"], owner, as_a_name(result.match), labels.target(job))
    output = (job["output"]["path"] or "").replace(_NAME, as_a_name(result.match)) or str(usual)
    result.config["source"]["path"], result.config["output"]["path"] = str(match), output
    with suppress(CkptflowError):  # a broken tracker file fails the job, and not the batch
        result.waiting = "still being written" if still_being_written(match) else ""
    return result
