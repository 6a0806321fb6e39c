"""Limits BLAS to one thread. Next to ours, its spinning threads made merging six times slower."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock, _limit = threading.Lock(), ExitStack()
_users = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last user lifts it."""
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
