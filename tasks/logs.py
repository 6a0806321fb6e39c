"""Makes a run's log tell its story, and nothing else."""

import logging

from prefect import get_run_logger

from ckptflow.base.errors import CkptflowError
from ckptflow.base.text import printable, printable_message
from ckptflow.report.words import Lines

_ROUTINE = ("Finished in state Completed", "Finished in state Cached")


def tell(text: str, level: int = logging.INFO) -> None:
    get_run_logger().log(level, "%s", printable_message(text))


def tell_lines(lines: Lines) -> None:
    for label, text in lines:
        tell(f"{label}: {printable(text)}", logging.WARNING if label == "Warning" else logging.INFO)


def _worth_telling(record: logging.LogRecord) -> bool:
    """Only a fault of ours needs a traceback."""
    record.msg, record.args = printable_message(record.getMessage()), ()
    expected = CkptflowError | OSError | KeyboardInterrupt
    if isinstance(record.exc_info, tuple) and isinstance(record.exc_info[1], expected):
        record.exc_info = None
    return not record.msg.startswith(_ROUTINE)


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_worth_telling)
