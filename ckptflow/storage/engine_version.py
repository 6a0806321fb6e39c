"""A version that any edit of the code changes, for results that are kept between runs."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def engine_version() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.suffix in (".py", ".txt"):
            digest.update(file.read_bytes())
    return digest.hexdigest()
