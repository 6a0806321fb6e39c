"""Checks a Dask cluster's workers before they get work, and notices when none is left."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

from prefect.context import FlowRunContext

from ckptflow.base.errors import AccessError, CkptflowError, TransientError, bullets, is_final
from ckptflow.base.version import __version__
from ckptflow.families.registry import PLUGIN_VERSIONS
from ckptflow.plugin_loader import load_plugins
from ckptflow.storage import Place, Stamp
from ckptflow.storage.engine_version import engine_version
from ckptflow.storage.s3.client import VARIABLES
from ckptflow.storage.staging import records_folder
from tasks import meter

_POLL_SECONDS = 1


def describe_installation() -> dict[str, str]:
    """Return what a worker must have in common with the command."""
    variables = {name: os.environ.get(name) or "unset" for name in VARIABLES}
    return {"ckptflow": f"{__version__} ({engine_version()[:8]})"} | variables


def find_problem(
    expected: dict[str, str], plugins: dict[str, str], files: dict[str, Stamp], staging: str
) -> str:
    """Say, on a worker, why it cannot do this conversion. Return "" if it can."""
    uses_s3 = any(path.startswith("s3://") for path in (*files, staging))
    for name, value in describe_installation().items():
        if value != expected.get(name) and (uses_s3 or name not in VARIABLES):
            return f"has {name} {value}, where the command has {expected.get(name)}"
    # Workers only move bytes, so they need no plugin. Another version shows another environment.
    for name, version in load_plugins().items():
        if plugins.get(name, version) != version:
            return f"has the plugin {name} {version}, where the command has {plugins[name]}"
    for folder in {Place(path).parent for path in (*files, staging)}:
        folder.storage.forget()
    for path, stamp in files.items():
        Place(path).parent.cache_listing()
        if not Place(path).is_file():
            return f"cannot see {path}"
        if Place(path).stamp() != stamp:
            return f"has another file at {path}"
    if not (Place(staging).is_dir() or Place(records_folder(staging)).is_dir()):
        return f"cannot see {staging}"
    return ""


class Cluster:
    """The workers of the current flow's Dask task runner."""

    def __init__(self, timeout: float, note: Callable[[str], None]) -> None:
        self._timeout, self._note = timeout, note
        self._needs: tuple[dict[str, Stamp], str] | None = None
        self._empty_since: float | None = None
        self.submitted: list[Any] = []  # Dask's futures

    @property
    def _client(self) -> Any:
        context: Any = FlowRunContext.get()
        return context.task_runner.client

    def _count_workers(self) -> int:
        with suppress(OSError, AttributeError):  # the scheduler is gone too
            return len(self._client.nthreads())
        return 0

    def _poll(self) -> bool:
        """Return whether there is a worker. Raise once there has been none for too long."""
        if self._count_workers():
            self._empty_since = None
            return True
        if self._empty_since is None:
            self._empty_since = time.monotonic()
            self._note(
                f"The Dask cluster has no worker. Waiting up to {self._timeout:g} s for one."
            )
        if time.monotonic() - self._empty_since > self._timeout:
            raise TransientError(
                f"The Dask cluster has had no worker for runner.worker_timeout={self._timeout:g} "
                "s. Start one, and run the same command: what was finished is kept."
            )
        return False

    def require_access(self, files: dict[str, Stamp], staging: str) -> None:
        """Wait for a worker, and raise an error that names each one that cannot do the work."""
        self._needs = files, staging
        while not self._poll():
            time.sleep(_POLL_SECONDS)
            meter.tick(0)
        self._check_workers(files, staging)

    def _check_workers(self, files: dict[str, Stamp], staging: str) -> None:
        arguments = describe_installation(), dict(PLUGIN_VERSIONS), files, staging
        if find_problem(*arguments):  # here too, so it is the files that changed
            return
        answers = self._client.run(find_problem, *arguments, on_error="return")
        if transient := [each for each in answers.values() if isinstance(each, TransientError)]:
            raise transient[0]
        problems = [
            f"{worker} {answer if isinstance(answer, str) else _describe_failure(answer)}"
            for worker, answer in sorted(answers.items())
            if answer
        ]
        if problems:
            raise AccessError(
                "Some Dask workers cannot do this conversion. Mend or stop them, and run the same "
                f"command: what was finished is kept.{bullets(problems)}"
            )

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run a block that waits for tasks. Cancel them if no worker is left for too long."""
        from distributed import KilledWorker

        ended, errors = threading.Event(), list[CkptflowError]()

        def watch() -> None:
            try:
                while not ended.wait(_POLL_SECONDS):
                    if not self._poll():
                        meter.tick(0)
            except CkptflowError as error:
                errors.append(error)
                for future in list(self.submitted):
                    future.cancel()

        threading.Thread(target=copy_context().run, args=[watch], daemon=True).start()
        try:
            yield
        except (CancelledError, KilledWorker):
            lost = "The Dask cluster lost a task. Run the same command: what was finished is kept."
            raise (errors[0] if errors else TransientError(lost)) from None
        except (CkptflowError, OSError) as error:
            if is_final(error) and self._needs:  # a worker that joined later may be the cause
                self._check_workers(*self._needs)
            raise
        finally:
            ended.set()
            self.submitted.clear()


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, ImportError | AttributeError):
        return "has no ckptflow, or another version of it"
    return f"fails: {error}"
