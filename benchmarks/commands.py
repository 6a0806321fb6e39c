"""Our own commands, as the benchmark runs them."""

import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
Command = Sequence[object]


def flows(name: str, *arguments: object) -> Command:
    return [sys.executable, "-m", f"flows.{name}", *arguments]


def convert(source: Path | str, output: Path | str, *keys: str) -> Command:
    return flows("convert", f"source.path={source}", f"output.path={output}", *keys)


@contextmanager
def standing_server() -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = list(map(str, flows("ui", f"port={port}")))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline(), "the server did not start"
        try:
            yield
        finally:
            process.terminate()
