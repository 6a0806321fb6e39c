"""Tells a job that failed from one whose step its trainer is still writing, or has deleted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptflow.base.errors import (
    CkptflowError,
    IncompleteError,
    NotReadyError,
    StoppedError,
    is_retryable,
    suppress_bad_input,
)
from ckptflow.source import hub
from ckptflow.source.settings import Source
from ckptflow.storage import Place, user_place
from ckptflow.stores import readiness, runs
from flows.cli.results import Result

STILL_WRITTEN = "still being written"


@contextmanager
def watching(result: Result, source: Source) -> Iterator[Callable[[], None]]:
    """Run a job's block, and record in ``result`` if it must wait, or if its step is gone.

    Yield a check to call before reading, and again before publishing.
    """
    step = _find_step(result, source)
    if step is None:
        yield lambda: None
        return
    names_at_start = _list_files(step)
    # A step that the user named may never get its trainer's sign, as when it was copied in part.
    is_named = not result.match and user_place(source.path).resolve().is_relative_to(step.resolve())

    def require_finished() -> None:
        if readiness.is_unfinished(step) and (not is_named or _is_being_saved(step)):
            raise NotReadyError(step)
        if not readiness.has_sign(step) and _list_files(step) != names_at_start:
            raise NotReadyError(step)

    try:
        yield require_finished
    except StoppedError:
        raise
    except (CkptflowError, FileNotFoundError) as error:
        if is_retryable(error):
            raise
        step.storage.forget()
        if not step.exists():
            result.gone = True
        elif isinstance(error, NotReadyError) or _is_in_flux(step, names_at_start, error):
            result.waiting = STILL_WRITTEN
        else:
            raise


def _is_being_saved(step: Place) -> bool:
    """A run's tracker is often set back on purpose, so that is no sign here."""
    return readiness.is_fresh(step) and not readiness.is_past_tracker(step)


def _find_step(result: Result, source: Source) -> Place | None:
    """Return the step that a job reads: its path, its run's latest, or any match of a glob."""
    if source.path.startswith(hub.SCHEME):
        return None
    path = user_place(source.path)
    path.storage.forget()
    step = runs.find_step_at(path)
    if step and (result.match or step.exists()):
        return step
    with suppress_bad_input(), suppress(FileNotFoundError):  # the job raises it again
        weights = result.locator.find_weights(source).weights
        return runs.find_step_of_weights(Place(next(iter(weights)))) or (
            path if result.match else None
        )
    with suppress_bad_input(), suppress(FileNotFoundError):
        step = readiness.last_step(path) if path.is_dir() else None
    return step or (path if result.match else None)


def _list_files(step: Place) -> set[str]:
    step.storage.forget()
    with suppress(FileNotFoundError):
        return set(step.listing()) if step.is_dir() else set()
    return set()


def _is_in_flux(step: Place, names_at_start: set[str], error: Exception) -> bool:
    """Return whether an error comes of the step's being written, or being deleted."""
    if names_at_start - _list_files(step):
        return True
    is_cut_short = isinstance(error, IncompleteError | FileNotFoundError)
    return (
        is_cut_short
        and readiness.is_fresh(step)
        and not (readiness.has_sign(step) and readiness.is_newest(step))
    )
