"""The result of each job, and its forms as a status, summary lines, a table row and JSON."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptflow.base import errors
from ckptflow.base.text import printable
from ckptflow.base.threads import cores
from ckptflow.conversion import Conversion, Outcome
from ckptflow.report import words
from ckptflow.report.hashing_tip import suggest_blake3
from ckptflow.source.locate import Locator
from ckptflow.storage import short_path
from conf.schema import HooksConfig
from flows.cli import labels, terminal

_TABLE_HEADER = ["Source", "Target", "Result", "Time", "Output"]


def error_document(error: BaseException) -> dict[str, Any]:
    """Return the ``error`` object of the ``--json`` output."""
    if isinstance(error, errors.CkptflowError):
        kind, retryable = error.kind, error.retryable
    elif isinstance(error, KeyboardInterrupt):
        kind, retryable = errors.StoppedError.kind, True
    else:
        kind, retryable = (
            "system" if isinstance(error, OSError) else "bug",
            errors.is_retryable(error),
        )
    return {"kind": kind, "retryable": retryable, "message": terminal.format_error(error)}


@dataclass(eq=False)
class Result:
    """A job's config, and how it ended: with an outcome, a plan, an error, or a reason to wait."""

    config: dict[str, Any]
    match: str = ""  # the part of the source's path that a batch's glob matched
    outcome: Outcome | None = None
    plan: words.Lines | None = None
    files: dict[str, int] | None = None  # the file sizes of a dry run's plan
    error: BaseException | None = None
    waiting: str = ""  # why the job cannot run yet
    gone: bool = False  # its trainer deleted the step
    output: str | None = None
    link: str | None = None  # to its run in the UI
    log: Path | None = None
    started: float = field(default_factory=time.monotonic)
    seconds: float = 0
    locator: Locator = field(default_factory=Locator)
    hooks: HooksConfig = field(init=False)
    hooks_ran: bool = False

    def __post_init__(self) -> None:
        # Prefect and the manifest store the config, and a hook's arguments may hold secrets.
        self.hooks = HooksConfig(**self.config.get("hooks", {}))
        self.config = {
            key: self.config[key] for key in self.config if key not in ("hooks", "newest")
        }

    def record_plan(self, conversion: Conversion) -> None:
        plan, free = conversion.plan, conversion.destination.free_bytes()
        workers = self.config["runner"]["workers"] or cores()
        self.plan = words.dry_run(plan, conversion.folder, free, conversion.launch_flags, workers)
        self.files, self.output = plan.sizes, str(conversion.folder)

    def restart(self) -> None:
        """Restart the job's timer, and forget its source's files, which may have changed."""
        self.started, self.locator = time.monotonic(), Locator()

    def ended(self) -> "Result":
        """Record the job's duration and output path, and return the result itself."""
        self.seconds = time.monotonic() - self.started
        if self.outcome:
            self.output = str(self.outcome.path)
        return self

    @property
    def verdict(self) -> str | None:
        return self.outcome.manifest.verification.verdict if self.outcome else None

    @property
    def has_ended(self) -> bool:
        return bool(self.outcome or self.plan or self.error or self.waiting or self.gone)

    @property
    def status(self) -> str:
        if self.outcome and not self.error:
            return "up to date" if self.outcome.up_to_date else "converted"
        if self.error:
            return "failed"
        if self.gone:
            return "gone"
        return "planned" if self.plan else "waiting"

    def show(self) -> None:
        if self.outcome:
            log_note = f"; log in {short_path(self.log)}" if self.log else ""
            link = [("Run", self.link)] if self.link else []
            duration = ("Time", f"{self.seconds:.1f} s{log_note}")
            lines, runner = [*words.summary(*self.outcome), *link, duration], self.config["runner"]
            if not self.outcome.up_to_date and not runner["address"]:  # it hashed on this CPU
                hashing_cores = min(runner["workers"] or cores(), cores())
                lines += suggest_blake3(self.outcome.manifest, self.seconds, hashing_cores)
            terminal.print_lines(lines)
        elif self.plan:
            terminal.print_lines(self.plan)
            terminal.print_text("Dry run: nothing was written.")
        if self.error:
            terminal.fail(self.error, self.log)

    def table_row(self, whole_path: bool = False) -> list[str]:
        """Return the job's source, target, result, time and output, as cells of the final table."""
        text = self.waiting or self.status
        if self.status == "failed" and self.error:
            text = "FAILED: " + terminal.format_error(self.error).partition("\n")[0]
        elif self.status == "converted" or self.verdict == "unverified":
            # A new output shows only its verdict. An up-to-date one adds it only if unverified.
            text = f"{text}, {self.verdict}".removeprefix("converted, ")
        if self.outcome and self.outcome.manifest.non_finite:
            text += ", with NaN or inf"
        output = self.output or ""
        if output and not whole_path:
            output = short_path(output)
        source, target = labels.source(self.config, self.match), labels.target(self.config)
        return [source, target, text, f"{self.seconds:.1f} s", output]

    def to_json(self) -> dict[str, Any]:
        source = self.config["source"]["path"] or self.config["model"]["name"] or ""
        return {
            "status": self.status,
            "verdict": self.verdict,
            "source": printable(source),
            "output": self.output,
            "seconds": round(self.seconds, 2),
            "error": error_document(self.error) if self.status == "failed" and self.error else None,
            "waiting": self.waiting or None,
            "files": self.files,
            "run_url": self.link,
            "log": printable(str(self.log)) if self.log else None,
            "manifest": self.outcome.manifest if self.outcome else None,
        }


def summarise_statuses(results: list[Result]) -> str:
    """Return a count of the results by status, such as "1 converted, 2 up to date"."""
    counts = Counter(
        "stopped" if isinstance(result.error, errors.StoppedError) else result.status
        for result in results
    )
    order = ("failed", "converted", "up to date", "planned", "waiting", "gone", "stopped")
    text = ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
    unverified = sum(result.verdict == "unverified" for result in results)
    return f"{text} ({unverified} unverified)" if unverified else text


def print_final_report(results: list[Result], several: bool = True) -> int:
    """Print the closing table or the JSON document, and return the exit status.

    With ``several`` false there is one job: no table is printed, and the document is that job's.
    """
    documents = [result.to_json() for result in results] if terminal.mode.json else []
    failures = [each["error"] for each in documents if each["error"]]
    if several:
        summary = summarise_statuses(results)
        terminal.print_text(summary)
        terminal.print_table(_TABLE_HEADER, [result.table_row() for result in results])
        retryable = any(each["retryable"] for each in failures)
        error = {"kind": "jobs", "retryable": retryable, "message": summary}
        documents = [{"summary": summary, "error": error if failures else None, "jobs": documents}]
    elif results[0].status in ("waiting", "gone"):  # a script must not go on as if it had an output
        return _report_not_ready(results[0])
    if documents:
        terminal.answer(documents[0])
    return int(any(result.status == "failed" for result in results))


def _report_not_ready(result: Result) -> int:
    state = "was deleted while it was being read" if result.gone else f"is {result.waiting}"
    error = errors.NotReadyError(
        f"The step of {labels.source(result.config)} {state}. Run again later."
    )
    terminal.fail(error)
    terminal.answer(result.to_json() | {"error": error_document(error)})
    return 1
