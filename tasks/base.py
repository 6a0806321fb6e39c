"""What the tasks share: JSON values, cache keys of our own, and the rule for retries."""

import base64
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import msgspec
from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from zlib_ng import zlib_ng

import ckptflow
from ckptflow.base.errors import can_pass

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Packed(Generic[T]):
    """An engine value as deflated JSON, in base64.

    Prefect walks every argument of a task, which takes seconds for a large plan and no time for one
    string. A fresh result and a cached one also decode alike.
    """

    text: str

    def open(self, kind: type[T]) -> T:
        return msgspec.json.decode(zlib_ng.decompress(base64.b64decode(self.text)), type=kind)


def pack(value: T) -> Packed[T]:
    return Packed(base64.b64encode(zlib_ng.compress(msgspec.json.encode(value), 2)).decode())


@cache
def engine_version() -> str:
    """Of the code itself, so that an edit in a checkout invalidates results as an upgrade does."""
    files = sorted(
        p for p in Path(ckptflow.__file__).parent.rglob("*") if p.suffix in (".py", ".txt")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def cache_key(context: TaskRunContext, arguments: dict[str, Any]) -> str:
    """A task is given only what matters to it, and every path comes with its file's stamp."""
    inputs = msgspec.json.encode([engine_version(), arguments], order="sorted")
    return f"ckptflow-{context.task.name}-{hashlib.sha256(inputs).hexdigest()}"


def _worth_retrying(task: Any, task_run: Any, state: State[Any]) -> bool:
    error = state.result(raise_on_failure=False)
    return isinstance(error, BaseException) and can_pass(error)


def step(*, cached: bool) -> Callable[[Callable[P, T]], Task[P, T]]:
    """The number of retries and their delays come from ``runner.*``, when the task is started."""

    def declare(function: Callable[P, T]) -> Task[P, T]:
        caching: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
        if cached:
            caching = {
                "cache_key_fn": cache_key,
                "persist_result": True,
                "result_serializer": "json",
            }
        return Task(function, retry_condition_fn=_worth_retrying, **caching)

    return declare
