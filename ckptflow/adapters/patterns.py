"""Matches regular expressions that come from a file, at a bounded cost."""

import math
import re
import time
from typing import Any

from ckptflow.base.errors import CkptflowError

_SECONDS_IN_ALL, _SECONDS_EACH, _LONGEST = 20.0, 1.0, 10_000


class Patterns:
    """Matches one file's patterns within a shared budget of CPU time, so load does not matter."""

    def __init__(self, where: object) -> None:
        self._where, self._seconds_left = where, _SECONDS_IN_ALL
        self._compiled: dict[tuple[str, str], Any] = {}

    def match(self, pattern: str, name: str, template: str = "{}") -> Any:
        """Return ``re.match(template.format(pattern), name)``. Refuse a slow or bad pattern."""
        import regex  # unlike re, it has a timeout

        started = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if (template, pattern) not in self._compiled:
                if len(pattern) > _LONGEST or _count_repeats(pattern) > _LONGEST:
                    raise TimeoutError
                self._compiled[template, pattern] = regex.compile(template.format(pattern))
            return self._compiled[template, pattern].match(name, timeout=_SECONDS_EACH)
        except (regex.error, RecursionError, TimeoutError) as error:
            why = error if isinstance(error, regex.error) else "it may take too long"
            raise CkptflowError(
                f"{self._where} has the pattern {pattern!r:.80}, which cannot be used: {why}."
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - started

    def matches_whole(self, pattern: str, name: str) -> bool:
        return bool(self.match(pattern, name, r"(?:{})\Z"))


def _count_repeats(pattern: str) -> float:
    """Return the product of the pattern's {n} counts, an upper bound on its expanded repeats.

    Compiling expands those repeats, and the timeout covers only matching.
    """
    return math.prod(max(float(count), 1) for count in re.findall(r"{(\d+)", pattern))
