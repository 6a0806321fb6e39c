"""Creates the artifacts on a run's page in the Prefect UI."""

import base64
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, Self

from msgspec.structs import replace
from prefect import artifacts

from ckptflow.base.text import printable
from ckptflow.base.units import show_size
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Description
from ckptflow.model.architecture import name_pattern
from ckptflow.output.manifest import Manifest
from ckptflow.output.plan import Plan
from ckptflow.report import words
from ckptflow.report.rank_picture import rank_picture
from ckptflow.storage import Place
from tasks import logs, meter

_MAX_ROWS = 600
_MAX_INLINE_WORD_LENGTH = 60
_SECONDS_BETWEEN_UPDATES = 2
_SECONDS_BETWEEN_LINES = 10


def _call_server(call: Callable[..., Any], *arguments: object) -> Any:
    """Make a call to the Prefect server. Return None if it fails, or if the server is gone."""
    with meter.ignore_server_errors():
        return None if meter.history_is_lost.is_set() else call(*arguments)
    return None  # the call failed, and its error was suppressed


def _create_markdown(text: str, key: str, description: str) -> None:
    _call_server(artifacts.create_markdown_artifact, text, key, description)


class ProgressArtifact:
    """Shows a step's progress as a bar in the UI, and as occasional lines in the run's log.

    A thread of its own tells the server, so that no worker waits for that.
    """

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total = label, total
        self._done = self._reused = 0
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._started_at = self._logged_at = time.monotonic()
        self._id = _call_server(
            artifacts.create_progress_artifact, 0, f"{label}-progress", f"Progress of {label}"
        )
        self._thread = threading.Thread(target=copy_context().run, args=[self._report], daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._ended.set()
        if failure:
            return
        self._thread.join()
        if self._id:
            _call_server(artifacts.update_progress_artifact, self._id, 100)
        seconds = time.monotonic() - self._started_at
        logs.write(f"{self._label}: {show_size(self._total)} in {seconds:.1f} s")

    def advance(self, nbytes: int, reused: bool = False) -> None:
        """Count finished bytes, which an earlier run may have done."""
        with self._lock:
            self._done += nbytes
            self._reused += nbytes if reused else 0

    def _report(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_UPDATES):
            done, reused, now = min(self._done, self._total), self._reused, time.monotonic()
            percent = 100 * done // self._total
            if self._id:
                _call_server(artifacts.update_progress_artifact, self._id, percent)
            if now - self._logged_at > _SECONDS_BETWEEN_LINES and reused < done < self._total:
                left = (now - self._started_at) * (self._total - done) / (done - reused)
                size = show_size(self._total)
                logs.write(f"{self._label}: {percent}% of {size}, {left:.0f} s left")
                self._logged_at = now


def _inline_code(text: str) -> str:
    """Return a Markdown code span that shows any text literally."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def _format_rows(rows: list[list[str]]) -> str:
    """Return a Markdown list with an item for each row, and a line for each cell.

    It is not a table, because the UI lets a wide table run under its side panel.
    """
    items = ["  \n  ".join(_inline_code(cell) for cell in row if cell) for row in rows[:_MAX_ROWS]]
    more = f"\n\nAnd {len(rows) - _MAX_ROWS:,} more." if len(rows) > _MAX_ROWS else ""
    return "".join(f"- {item}\n" for item in items) + more


def _format_lines(lines: words.Lines) -> str:
    return "".join(f"- **{label}** {_format_value(text)}\n" for label, text in lines[:_MAX_ROWS])


def _format_value(text: str) -> str:
    """Return text as a code span, or as a scrolling block if it has a path too long to wrap."""
    if max(map(len, text.split()), default=0) <= _MAX_INLINE_WORD_LENGTH:
        return _inline_code(text)
    fence = "```" + "`" * text.count("`")
    return f"\n  {fence}\n  {printable(text)}\n  {fence}"


def _key_patterns(description: Description) -> dict[str, str]:
    """Map the name pattern of each kind of logical tensor to its key pattern in the layout."""
    keys: dict[str, str] = {}
    layout = LAYOUTS[description.layout]
    rename = layout.build_key_renamer(description.arch, description.options)
    # Every TP and EP rank has the same patterns, and listing hundreds of ranks takes seconds.
    unsplit = replace(description.options, tp=1, ep=1, etp=None)
    for entry in layout.entries_to_write(description.arch, unsplit):
        kinds = {name_pattern(part.name) for part in entry.boxes if not part.filler}
        for kind in kinds - keys.keys():
            # Drop the prefix that names a virtual pipeline chunk.
            keys[kind] = name_pattern(re.sub(r"^model\d*/", "", rename(entry.key)))
    return keys


def list_name_mapping(plan: Plan) -> list[list[str]]:
    """Return a row for each kind of tensor, with its keys in the source and in the output."""
    source_keys, output_keys = _key_patterns(plan.source), _key_patterns(plan.output)
    shapes = plan.source.arch.shapes()
    shape_of_kind = {name_pattern(name): shape for name, shape in shapes.items()}
    return [
        [
            f"{kind} {list(shape_of_kind[kind])} x{count}",
            f"from {source_keys.get(kind, 'source.base')}",  # which source.from_base added
            f"to {output_keys[kind]}" if kind in output_keys else "left out",
        ]
        for kind, count in Counter(map(name_pattern, shapes)).items()
    ]


def record_plan(plan: Plan) -> None:
    """Create the artifacts for the name mapping and the picture of the ranks."""
    rows = list_name_mapping(plan)
    layouts = f"{plan.source.layout} to {plan.output.layout}"
    _create_markdown(_format_rows(rows), "name-mapping", f"Each kind of tensor, from {layouts}")
    url = f"data:image/svg+xml;base64,{base64.b64encode(rank_picture(plan).encode()).decode()}"
    # The page of an image artifact would also print this address, which is far wider than it.
    _create_markdown(f"![The ranks]({url})", "ranks", "How the model is split over the files")


def record_summary(lines: words.Lines, description: str) -> None:
    _create_markdown(
        _format_lines([*lines, ("Host", socket.gethostname())]), "summary", description
    )


def record_result(folder: Place, manifest: Manifest, up_to_date: bool) -> None:
    """Create the summary artifact and, for a new output, those for its files and verification."""
    record_summary(words.summary(folder, manifest, up_to_date, str), "Summary and launch flags")
    if up_to_date:
        return
    files = [
        [f"{name}, {show_size(file.stamp.size)}", file.hexdigest]
        for name, file in manifest.files.items()
    ]
    _create_markdown(_format_rows(files), "files", f"Sizes and checksums ({manifest.checksum})")
    if manifest.verification.level != "none":
        _create_markdown(
            _format_lines(words.verification(manifest)), "verification", "What was proven"
        )


def record_batch(rows: list[list[str]]) -> None:
    jobs = [
        [f"{source} to {target}", f"{result} ({duration})", output]
        for source, target, result, duration, output in rows
    ]
    host = _format_lines([("Host", socket.gethostname())])
    _create_markdown(f"{host}\n---\n\n{_format_rows(jobs)}", "batch", "The result of each job")
