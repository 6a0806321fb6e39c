"""A version that any edit of the code changes, for results that are kept between runs."""

from functools import cache
from pathlib import Path

from ckptflow.base.encoding import digest_of


@cache
def engine_version() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*"))
    return digest_of([file.read_bytes() for file in files if file.suffix in (".py", ".txt")])
