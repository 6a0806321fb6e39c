"""Makes a Prefect task of each step of the engine: its cache key, its retries, its result."""

import base64
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, get_type_hints

import msgspec
from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import Cancelled, Completed
from prefect.transactions import get_transaction
from zlib_ng import zlib_ng

from ckptflow import steps
from ckptflow.base.encoding import digest_of, json_pieces
from ckptflow.base.errors import CkptflowError, StoppedError, is_retryable
from ckptflow.families import ARCHITECTURES
from ckptflow.families.registry import PLUGIN_VERSIONS
from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.source.locate import Locator
from ckptflow.storage.engine_version import engine_version
from tasks import logs  # noqa: F401 (so that Dask's workers filter theirs too)

# Not fetch, since a branch may have moved; nor check_source, since checklist.chk has no stamp.
CACHED = {
    steps.load, steps.rename, steps.permute_heads, steps.split_tp, steps.checksum,
    steps.digest, steps.decode,
}  # fmt: skip
# What save did is recorded with the staged files, where any host and any runner finds it.
_RETURN_DATA = {*CACHED, steps.save}
# A larger plan takes far more memory once decoded than as it was made, sharing its repeated parts.
MAX_CACHED_WRITES = 100_000


class Call:
    """A step with its arguments. Prefect would take seconds to walk those, but not this class."""

    def __init__(
        self,
        step: Callable[..., Any],
        arguments: tuple[Any, ...],
        read: Any = None,
        begun: Future[Any] | None = None,
    ) -> None:
        self.step, self.arguments, self.read, self._begun = step, arguments, read, begun
        self.plugin_versions = dict(PLUGIN_VERSIONS)  # a Dask worker has none loaded
        # The step's result, once it has run in this process. A list, since that may be None.
        self.results: list[Any] = []

    def run(self) -> Any:
        """Run the step, or wait for the thread that began it. A retry always runs it."""
        begun, self._begun = self._begun, None
        return begun.result() if begun else self.step(*self.arguments)

    def release(self) -> None:
        """Let go of all that is large, since Prefect keeps this object until the flow ends."""
        self.arguments, self._begun, self.results = (), None, []

    def result(self, returned: str) -> Any:
        """Return the step's result, given the text that its task returned.

        That text is decoded only if it came from Prefect's cache or from a Dask worker.
        """
        results = self.results
        self.release()
        if results:
            return results[0]
        return msgspec.json.decode(
            zlib_ng.decompress(base64.b64decode(returned)),
            type=get_type_hints(self.step)["return"],
            dec_hook=_decode_architecture,
        )


def _decode_architecture(_: type, fields: dict[str, Any]) -> Any:
    """Decode the one type in a result that msgspec cannot: ``Architecture``, a base class."""
    return msgspec.convert(fields, ARCHITECTURES[fields["category"]])


def _do_not_cache() -> None:
    if transaction := get_transaction():
        transaction.write_on_commit = False


def _run(call: Call) -> str | State[Any]:
    """Run the step, and return its result in the form that is cached: deflated JSON in base64."""
    try:
        call.results = [call.run()]
    except StoppedError as error:
        _do_not_cache()  # or Prefect would take this state for the result
        return Cancelled(message=str(error))
    is_too_large = call.step is steps.split_tp and call.results[0].num_writes > MAX_CACHED_WRITES
    if is_too_large:
        _do_not_cache()
    if is_too_large or call.step not in _RETURN_DATA:
        return f"{call.step.__name__} is done"
    packer = zlib_ng.compressobj(2)
    packed = b"".join(map(packer.compress, json_pieces(call.results[0]))) + packer.flush()
    return base64.b64encode(packed).decode()


def _cache_key(_: TaskRunContext, parameters: dict[str, Call]) -> str | None:
    """Return a digest of the code, the step's arguments, and the stamps of the files it reads."""
    call = parameters["call"]
    files_read = call.read
    if call.step is steps.load:
        source, locator = call.arguments
        try:
            files_read = locator.find_files(source)
        except (CkptflowError, OSError):
            return None  # the task raises the error again, and is retried if that may help
    data = (each for each in call.arguments if not callable(each) and not isinstance(each, Locator))
    digest = digest_of(engine_version(), call.plugin_versions, files_read, *data)
    return f"ckptflow-{call.step.__name__}-{digest}"


def _worth_retrying(task: Any, task_run: Any, state: State[Any]) -> bool:
    error = state.result(raise_on_failure=False)
    return isinstance(error, BaseException) and is_retryable(error)


@cache
def task_of(step: Callable[..., Any], on_this_host: bool = True) -> Task[[Call], Any]:
    """Return the Prefect task that runs a step, with caching if the step is in ``CACHED``.

    Prefect's cache is a folder, which another host need not have.
    """
    options: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
    if step in CACHED and on_this_host:
        options = {"cache_key_fn": _cache_key, "persist_result": True, "result_serializer": "json"}
    return Task(
        _run,
        name=step.__name__,
        description=step.__doc__,
        retry_condition_fn=_worth_retrying,
        **options,
    )


def _recorded(message: str = f"Up to date, as {MANIFEST} records.") -> State[Any]:
    """Stands in the history for a task whose result the manifest or the staged work holds.

    For a finished output the manifest is the cache. Unlike Prefect's records, it outlives an
    upgrade and a new PREFECT_HOME, and it has just been checked against the disk.
    """
    return Completed(name="Cached", message=message)


recorded = Task(_recorded, cache_policy=NO_CACHE, persist_result=False)
