"""Measuring commands, and setting the page cache that they start from."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Measurement(NamedTuple):
    seconds: float
    peak_mib: float  # of the largest process that the command waited for, or its own


def measure(command: Sequence[object], status: int = 0) -> Measurement:
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        _, code, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(code)
        if process.returncode != status:
            output.seek(0)
            raise SystemExit(f"{command} ended with {process.returncode}:\n{output.read()[-3000:]}")
    return Measurement(seconds, usage.ru_maxrss / 1024)


def _files(folder: Path) -> Iterable[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def load_into_cache(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in _files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def drop_from_cache(folder: Path) -> None:
    os.sync()
    for path in _files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    """By this process, through system calls."""
    return int(Path("/proc/self/io").read_text().split()[1])
