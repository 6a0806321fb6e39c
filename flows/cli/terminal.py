"""Prints results to standard output, and progress and errors to standard error.

No text is interpreted as markup.
"""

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
from ckptflow.families.registry import PLUGIN_VERSIONS
from ckptflow.report.words import Lines
from ckptflow.storage import short_path

_SECONDS_BETWEEN_LINES = 10
_COLOURS = {"Verdict": "1", "Warning": "33", "Cause": "33", "Error:": "1;31"}


def _format_label(label: str, width: int, stream: TextIO) -> str:
    """Pad a label to a width, and colour it if the stream is a terminal."""
    colour = _COLOURS.get(label) if stream.isatty() else None
    return f"\x1b[{colour}m{label:{width}}\x1b[0m" if colour else f"{label:{width}}"


@dataclass
class _Mode:
    json: bool = False
    quiet: bool = False
    json_printed: bool = False  # a command prints only one JSON document

    @property
    def prints_text(self) -> bool:
        return not (self.json or self.quiet)


mode = _Mode()


def answer(document: dict[str, Any]) -> None:
    """Print the command's JSON document, if ``--json`` was given and none was printed yet."""
    if mode.json and not mode.json_printed:
        mode.json_printed = True
        print(format_json(document), flush=True)


def format_json(document: dict[str, Any]) -> str:
    """msgspec turns inf and NaN into null, so that every parser accepts the text."""
    return json.dumps(msgspec.json.decode(msgspec.json.encode(document)), indent=2)


def print_text(text: str) -> None:
    """Print a result to standard output, except under ``--json`` or ``--quiet``."""
    if mode.prints_text:
        print(printable(text), flush=True)


def print_note(text: str) -> None:
    """Print a line to standard error, except under ``--quiet``."""
    if not mode.quiet:
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """Print a warning to standard error, even under ``--quiet``."""
    print(_format_label("Warning", 8, sys.stderr) + printable(text), file=sys.stderr, flush=True)


def print_lines(lines: Lines) -> None:
    """Print labelled lines in two columns, except under ``--json`` or ``--quiet``."""
    if not mode.prints_text:
        return
    width = max(len(label) for label, _ in lines) + 2
    text_width = max(shutil.get_terminal_size().columns - width, 40)
    for label, text in lines:
        parts = [printable(text)]
        is_command = label.endswith(" with")  # such as "Launch with": it is copied as one line
        if sys.stdout.isatty() and not is_command:
            parts = textwrap.wrap(
                parts[0], text_width, break_long_words=False, break_on_hyphens=False
            )
        print(
            _format_label(label, width, sys.stdout) + ("\n" + " " * width).join(parts), flush=True
        )


def print_table(header: list[str], rows: list[list[str]]) -> None:
    cells = [header]
    for row in rows:
        cells.append([textwrap.shorten(cell, 90) if " " in cell else cell for cell in row])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print_text("  ".join(padded).rstrip())


def format_error(error: BaseException, log: Path | None = None) -> str:
    """Return the message to show a user for any exception."""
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
        plugins = f" or in a plugin ({', '.join(PLUGIN_VERSIONS)})" if PLUGIN_VERSIONS else ""
        text += f"{BULLET}This is a fault in ckptflow{plugins}, not in your files."
        text += f" The traceback is in {short_path(log)}." if log else ""
    return printable_message(text)


def fail(error: BaseException, log: Path | None = None) -> None:
    """Print an error to standard error."""
    print(
        _format_label("Error:", 7, sys.stderr) + format_error(error, log),
        file=sys.stderr,
        flush=True,
    )


class Progress:
    """Shows a progress bar on a terminal, and an occasional plain line elsewhere."""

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
        """Add progress from an engine thread, or stop that thread if the command is over."""
        if self._closed:
            raise KeyboardInterrupt
        with self._lock:
            self.update(self._done + nbytes)

    def update(self, done: int, final: bool = False) -> None:
        self._done, now = min(done, self._total), time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=self._done)
        elif final or now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            speed = self._done / max(now - self._started, 1e-3)
            seconds_left = (self._total - self._done) / max(speed, 1)
            ending = f"in {now - self._started:.1f} s" if final else f"{seconds_left:.0f} s left"
            amount = f"{show_size(self._done)} of {show_size(self._total)}"
            print_note(f"{self._label}: {amount}, {show_size(speed)}/s, {ending}")
