"""Gives a served batch's runs their hooks, past Prefect, which must neither see nor set one."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptflow.base.errors import CkptflowError
from flows.cli import batches, config

_VARIABLE = "CKPTFLOW_SERVED_BATCH"


@contextmanager
def sharing(batch: batches.Batch) -> Iterator[None]:
    """Keep the hooks in a file that only this user can read, and that each run's process finds."""
    jobs = [[raw, job["hooks"]] for raw, job in zip(batch.raw_jobs, batch.jobs, strict=True)]
    shared = {
        "name": batch.name,
        "path": str(batch.path),
        "jobs": jobs,
        "hooks": batch.common_hooks,
    }
    with tempfile.NamedTemporaryFile("w", prefix="ckptflow-batch-") as file:
        json.dump(shared, file, default=str)
        file.flush()
        os.environ[_VARIABLE] = file.name
        yield


def resolve_jobs(
    name: str, jobs: batches.RawJobs | None, overrides: list[str]
) -> list[config.Resolved]:
    """Return the jobs of a run's parameters, which come from the schedule or the UI's Run form.

    A job that is as the file had it gets its own hooks. Any other gets the batch's.
    """
    keys = [*overrides, *(key for job in jobs or [] for key in job)]
    if any(map(batches.is_hook, keys)):
        raise CkptflowError("The Run form cannot set hooks. Put them in the batch's file.")
    folder, path = os.environ.get(config.FOLDER), os.environ.get(_VARIABLE)
    config_dir = Path(folder) if folder else None
    shared = json.loads(Path(path).read_text()) if path else {}
    if jobs is None:
        is_the_served_one = shared.get("name") == name
        chosen = shared["path"] if is_the_served_one else config.find("batch", name, config_dir)
        batch = batches.read_batch([*overrides, f"batch={chosen}"], config_dir)
        jobs, resolved = batch.raw_jobs, batch.jobs
    else:
        resolved = batches.resolve(jobs, overrides, config_dir, f"The batch {name}")
    unclaimed = shared.get("jobs", [])
    for raw, job in zip(jobs, resolved, strict=True):
        index = next((index for index, (own, _) in enumerate(unclaimed) if own == raw), None)
        job["hooks"] = shared.get("hooks", {}) if index is None else unclaimed.pop(index)[1]
    return resolved
