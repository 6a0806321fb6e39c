"""Results on standard output; progress and errors on standard error. No text is markup."""

import errno
import json
import shutil
import sys
import textwrap
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import msgspec

from ckptflow.base.errors import BULLET, CkptflowError
from ckptflow.base.runner import Tick
from ckptflow.base.text import printable, printable_message
from ckptflow.base.units import show_size
from ckptflow.report.words import Lines
from ckptflow.storage import short_path

_SECONDS_BETWEEN_LINES = 10
_COLOURS = {"Verdict": "1", "Warning": "33", "Cause": "33", "Error:": "1;31"}


def _styled(label: str, width: int, stream: TextIO) -> str:
    colour = _COLOURS.get(label) if stream.isatty() else None
    return f"\x1b[{colour}m{label:{width}}\x1b[0m" if colour else f"{label:{width}}"


@dataclass
class _Mode:
    json: bool = False
    quiet: bool = False
    answered: bool = False  # the one JSON document is out

    @property
    def in_words(self) -> bool:
        return not (self.json or self.quiet)


mode = _Mode()


def answer(document: dict[str, Any]) -> None:
    """Under ``--json``. msgspec turns inf and NaN into null, which every parser takes."""
    if mode.json and not mode.answered:
        mode.answered = True
        print(json.dumps(msgspec.json.decode(msgspec.json.encode(document)), indent=2), flush=True)


def say(text: str) -> None:
    if mode.in_words:
        print(printable(text), flush=True)


def note(text: str) -> None:
    if not mode.quiet:
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """Even under ``--quiet``."""
    print(_styled("Warning", 8, sys.stderr) + printable(text), file=sys.stderr, flush=True)


def show(lines: Lines) -> None:
    if not mode.in_words:
        return
    width = max(len(label) for label, _ in lines) + 2
    room = max(shutil.get_terminal_size().columns - width, 40)
    for label, text in lines:
        parts = [printable(text)]
        if sys.stdout.isatty() and not label.endswith(" with"):  # those are copied as one line
            parts = textwrap.wrap(parts[0], room, break_long_words=False, break_on_hyphens=False)
        print(_styled(label, width, sys.stdout) + ("\n" + " " * width).join(parts), flush=True)


def show_table(header: list[str], rows: list[list[str]]) -> None:
    cells = [header, *([textwrap.shorten(c, 90) if " " in c else c for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip())


def message_of(error: BaseException, log: Path | None = None) -> str:
    text = str(error)
    if isinstance(error, OSError):
        text = f"{error.strerror or error}."
        if error.filename:
            text = f"{error.filename}: {text}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            text += " Free some space and run the same command: what was finished is kept."
    elif isinstance(error, KeyboardInterrupt):
        text = "Stopped. The same command goes on from here."
    elif not isinstance(error, CkptflowError):
        text = "".join(traceback.format_exception_only(error)).strip()
        text += f"{BULLET}This is a fault in ckptflow, not in your files."
        text += f" The traceback is in {short_path(log)}." if log else ""
    return printable_message(text)


def fail(error: BaseException, log: Path | None = None) -> None:
    print(_styled("Error:", 7, sys.stderr) + message_of(error, log), file=sys.stderr, flush=True)


class Progress:
    """A bar with bytes, speed and time left on a terminal; a plain line now and then elsewhere."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, max(total, 1), 0
        self._started = self._printed = time.monotonic()
        self._lock = threading.Lock()
        self._bar: Any = None
        self._closed = False

    def __enter__(self) -> Tick:
        if sys.stderr.isatty() and not mode.quiet:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn(f"{self._label:8}"),
                progress.BarColumn(),
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=console.Console(stderr=True),
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=self._total)
            self._bar.start()
        return self.advance

    def __exit__(self, failure: object, *_: object) -> None:
        self._closed = True
        if not failure:
            self.update(self._total, final=True)
        if self._bar:
            self._bar.stop()

    def advance(self, nbytes: int) -> None:
        """A tick for the engine's threads, which also ends them once the command is over."""
        if self._closed:
            raise KeyboardInterrupt
        with self._lock:
            self.update(self._done + nbytes)

    def update(self, done: int, final: bool = False) -> None:
        self._done, now = min(done, self._total), time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=self._done)
        elif final or now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed, speed = now, self._done / max(now - self._started, 1e-3)
            left = (self._total - self._done) / max(speed, 1)
            ending = f"in {now - self._started:.1f} s" if final else f"{left:.0f} s left"
            amount = f"{show_size(self._done)} of {show_size(self._total)}"
            note(f"{self._label}: {amount}, {show_size(speed)}/s, {ending}")
