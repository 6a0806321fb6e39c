"""What a person finds on a run's page in the Prefect UI."""

import base64
import re
import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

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

_MOST_ROWS, _LONGEST_WORD = 600, 60
_SECONDS_BETWEEN_UPDATES, _SECONDS_BETWEEN_LINES = 2, 10


def _sent(call: Callable[..., Any], *arguments: object) -> Any:
    with meter.if_recorded():
        return None if meter.history_is_lost.is_set() else call(*arguments)
    return None


def _markdown(text: str, key: str, description: str) -> None:
    _sent(artifacts.create_markdown_artifact, text, key, description)


class ProgressRecord:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total = label, total
        self._id = _sent(
            artifacts.create_progress_artifact, 0, f"{label}-progress", f"Progress of {label}"
        )
        self._started = self._updated = self._told = time.monotonic()

    def update(self, done: int, reused: int) -> None:
        now, percent = time.monotonic(), 100 * done // self._total
        if self._id and now - self._updated > _SECONDS_BETWEEN_UPDATES:
            _sent(artifacts.update_progress_artifact, self._id, percent)
            self._updated = now
        if now - self._told > _SECONDS_BETWEEN_LINES and reused < done < self._total:
            left = (now - self._started) * (self._total - done) / (done - reused)
            logs.tell(f"{self._label}: {percent}% of {show_size(self._total)}, {left:.0f} s left")
            self._told = now

    def end(self) -> None:
        if self._id:
            _sent(artifacts.update_progress_artifact, self._id, 100)
        seconds = time.monotonic() - self._started
        logs.tell(f"{self._label}: {show_size(self._total)} in {seconds:.1f} s")


def code(text: str) -> str:
    """Markdown that shows any text as it is."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def listing(rows: list[list[str]]) -> str:
    """A head, and the rest under it. The UI lets a wide table run under its side panel."""
    items = ["  \n  ".join(code(cell) for cell in row if cell) for row in rows[:_MOST_ROWS]]
    more = f"\n\nAnd {len(rows) - _MOST_ROWS:,} more." if len(rows) > _MOST_ROWS else ""
    return "".join(f"- {item}\n" for item in items) + more


def _labelled(lines: words.Lines) -> str:
    return "".join(f"- **{label}** {_fitted(text)}\n" for label, text in lines[:_MOST_ROWS])


def _fitted(text: str) -> str:
    """A long path cannot wrap, so it gets a block, which scrolls."""
    if max(map(len, text.split()), default=0) <= _LONGEST_WORD:
        return code(text)
    fence = "```" + "`" * text.count("`")
    return f"\n  {fence}\n  {printable(text)}\n  {fence}"


def _keys_by_kind(description: Description) -> dict[str, str]:
    keys: dict[str, str] = {}
    for entry in LAYOUTS[description.layout].entries(description.arch, description.options):
        for kind in {name_pattern(part.name) for part in entry.boxes} - keys.keys():
            keys[kind] = name_pattern(re.sub(r"^model\d*/", "", entry.key))
    return keys


def describe_plan(plan: Plan) -> None:
    before, after = _keys_by_kind(plan.source), _keys_by_kind(plan.output)
    shapes = plan.source.arch.shapes()
    example = {name_pattern(name): shape for name, shape in shapes.items()}
    rows = [
        [
            f"{kind} {list(example[kind])} x{count}",
            f"from {before[kind]}",
            f"to {after[kind]}" if kind in after else "left out",
        ]
        for kind, count in Counter(map(name_pattern, shapes)).items()
    ]
    layouts = f"{plan.source.layout} to {plan.output.layout}"
    _markdown(listing(rows), "name-mapping", f"Each kind of tensor, from {layouts}")
    url = f"data:image/svg+xml;base64,{base64.b64encode(rank_picture(plan).encode()).decode()}"
    _sent(artifacts.create_image_artifact, url, "ranks", "How the model lies over the files")


def describe_lines(lines: words.Lines, description: str) -> None:
    _markdown(_labelled([*lines, ("Host", socket.gethostname())]), "summary", description)


def describe_result(folder: Place, manifest: Manifest, up_to_date: bool) -> None:
    describe_lines(words.summary(folder, manifest, up_to_date, str), "Summary and launch flags")
    if up_to_date:
        return
    files = [[f"{n}, {show_size(f.stamp.size)}", f.sha256] for n, f in manifest.files.items()]
    _markdown(listing(files), "files", "Sizes and SHA-256")
    if manifest.verification.level != "none":
        _markdown(_labelled(words.verification(manifest)), "verification", "What was proven")


def describe_batch(rows: list[list[str]]) -> None:
    jobs = [
        [f"{source} to {target}", f"{result} ({time})", to]
        for source, target, result, time, to in rows
    ]
    host = _labelled([("Host", socket.gethostname())])
    _markdown(f"{host}\n---\n\n{listing(jobs)}", "batch", "The result of each job")
