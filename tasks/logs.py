"""Writes to a Prefect run's log, and filters routine lines and needless tracebacks out of it."""

import logging

from prefect import get_run_logger
from prefect.exceptions import CancelledRun, FailedRun

from ckptflow.base.errors import CkptflowError
from ckptflow.base.text import printable, printable_message
from ckptflow.report.words import Lines

_ROUTINE_PREFIXES = ("Finished in state Completed", "Finished in state Cached")


def write(text: str, level: int = logging.INFO) -> None:
    get_run_logger().log(level, "%s", printable_message(text))


def write_lines(lines: Lines) -> None:
    for label, text in lines:
        write(
            f"{label}: {printable(text)}", logging.WARNING if label == "Warning" else logging.INFO
        )


def _filter_record(record: logging.LogRecord) -> bool:
    """Sanitise a log record, and return whether to keep it. Only a bug keeps its traceback."""
    record.msg, record.args = printable_message(record.getMessage()), ()
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    if isinstance(error, FailedRun | CancelledRun):  # which only repeats a served run's final state
        return False
    if isinstance(error, CkptflowError | OSError | KeyboardInterrupt):
        record.exc_info = None
    return not record.msg.startswith(_ROUTINE_PREFIXES)


for _name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_filter_record)
