"""Our own commands, as the benchmark runs them."""

import sys
from collections.abc import Sequence
from pathlib import Path

Command = Sequence[object]


def flows(name: str, *arguments: object) -> Command:
    return [sys.executable, "-m", f"flows.{name}", *arguments]


def convert(source: Path | str, output: Path | str, *keys: str) -> Command:
    return flows("convert", f"source.path={source}", f"output.path={output}", *keys)
