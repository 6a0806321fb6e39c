"""Keeps BLAS to one thread. Beside our own, its spinning threads made merging six times slower."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock, _limit = threading.Lock(), ExitStack()
_users = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the process's, so it is lifted only when the last thread is done."""
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    global _users
    with _lock:
        if not _users:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
