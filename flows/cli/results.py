"""What became of each job: in a word, as lines, as a table, and as JSON."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptflow.base import errors
from ckptflow.base.text import printable
from ckptflow.conversion import Conversion, Outcome
from ckptflow.report import words
from ckptflow.storage import short_path
from flows.cli import labels, terminal

HEADER = ["Source", "Target", "Result", "Time", "Output"]
_KINDS: dict[type[BaseException], str] = {
    errors.VerificationError: "verification",
    errors.TransientError: "transient",
    errors.BusyError: "busy",
    errors.StoppedError: "stopped",
    KeyboardInterrupt: "stopped",
    errors.CkptflowError: "input",
    OSError: "system",
}


def error_document(error: BaseException) -> dict[str, Any]:
    kind = next((name for cls, name in _KINDS.items() if isinstance(error, cls)), "bug")
    retryable = kind in ("busy", "stopped") or errors.is_retryable(error)
    return {"kind": kind, "retryable": retryable, "message": terminal.message_of(error)}


@dataclass(eq=False)
class Result:
    """It ends with one of an outcome, a plan, an error, or a reason to wait."""

    config: dict[str, Any]
    match: str = ""  # of a glob
    outcome: Outcome | None = None
    plan: words.Lines | None = None
    files: dict[str, int] | None = None  # of a plan
    error: BaseException | None = None
    waiting: str = ""
    output: str | None = None
    link: str | None = None  # to its run in the UI
    log: Path | None = None
    started: float = field(default_factory=time.monotonic)
    seconds: float = 0

    def planned(self, conversion: Conversion) -> None:
        plan, free = conversion.plan, conversion.destination.free_bytes()
        self.plan = words.dry_run(plan, conversion.folder, free, conversion.launch_flags)
        self.files, self.output = plan.sizes, str(conversion.folder)

    def restart(self) -> None:
        self.started = time.monotonic()

    def ended(self) -> "Result":
        self.seconds = time.monotonic() - self.started
        self.output = str(self.outcome.path) if self.outcome else self.output
        return self

    @property
    def verdict(self) -> str | None:
        return self.outcome.manifest.verification.verdict if self.outcome else None

    @property
    def status(self) -> str:
        if self.outcome:
            return "up to date" if self.outcome.up_to_date else "converted"
        return "failed" if self.error else "planned" if self.plan else "waiting"

    def show(self) -> None:
        if self.outcome:
            where = f"; log in {short_path(self.log)}" if self.log else ""
            link = [("Run", self.link)] if self.link else []
            terminal.show(
                [*words.summary(*self.outcome), *link, ("Time", f"{self.seconds:.1f} s{where}")]
            )
        elif self.plan:
            terminal.show(self.plan)
            terminal.say("Dry run: nothing was written.")
        elif self.error:
            terminal.fail(self.error, self.log)

    def row(self, whole_path: bool = False) -> list[str]:
        text = self.waiting or self.status
        if self.status == "failed" and self.error:
            text = "FAILED: " + terminal.message_of(self.error).partition("\n")[0]
        elif self.status == "converted" or self.verdict == "unverified":
            text = f"{text}, {self.verdict}".removeprefix("converted, ")
        output = self.output if whole_path or not self.output else short_path(self.output)
        source, target = labels.source(self.config, self.match), labels.target(self.config)
        return [source, target, text, f"{self.seconds:.1f} s", output or ""]

    def document(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "verdict": self.verdict,
            "source": printable(
                self.config["source"]["path"] or self.config["model"]["name"] or ""
            ),
            "output": self.output,
            "seconds": round(self.seconds, 2),
            "error": error_document(self.error) if self.status == "failed" and self.error else None,
            "waiting": self.waiting or None,
            "files": self.files,
            "run_url": self.link,
            "log": printable(str(self.log)) if self.log else None,
            "manifest": self.outcome.manifest if self.outcome else None,
        }


def tally(results: list[Result]) -> str:
    """Such as "1 converted, 2 up to date"."""
    counts = Counter(result.status for result in results)
    order = ("failed", "converted", "up to date", "planned", "waiting")
    text = ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
    unverified = sum(result.verdict == "unverified" for result in results)
    return f"{text} ({unverified} unverified)" if unverified else text


def conclude(results: list[Result], several: bool = True) -> int:
    """Print what comes last, and give the exit status."""
    documents = [result.document() for result in results] if terminal.mode.json else []
    failures = [each["error"] for each in documents if each["error"]]
    if several:
        terminal.say(tally(results))
        terminal.show_table(HEADER, [result.row() for result in results])
        retryable = any(each["retryable"] for each in failures)
        error = {"kind": "jobs", "retryable": retryable, "message": tally(results)}
        documents = [
            {"summary": tally(results), "error": error if failures else None, "jobs": documents}
        ]
    if documents:
        terminal.answer(documents[0])
    return int(any(result.status == "failed" for result in results))
