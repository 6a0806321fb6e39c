from typing import Any

from prefect import State
from prefect.states import Completed

from ckptflow.layouts.checkpoint import MANIFEST
from tasks.base import step


@step(cached=False)
def recorded() -> State[Any]:
    """Stands in the history for a task whose result the published manifest holds.

    For a finished output the manifest is the cache. Unlike Prefect's records, it outlives an
    upgrade and a new PREFECT_HOME, and it has just been checked against the disk.
    """
    return Completed(name="Cached", message=f"Up to date, as {MANIFEST} records.")
