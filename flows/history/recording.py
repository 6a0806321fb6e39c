"""Chooses where a command's runs are recorded, and keeps Prefect's chatter in a log file."""

import gc
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

from ckptflow.base.errors import CkptflowError
from ckptflow.report.words import printable
from ckptflow.storage import user_place
from flows.cli import terminal
from flows.cli.job import OUTPUTS
from flows.history import servers
from tasks import meter

_SECONDS_TO_STOP = 1.8


@contextmanager
def using(url: str) -> Iterator[None]:
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        yield


def ui_url() -> str:
    from prefect.settings import get_current_settings

    return str(get_current_settings().api.url).removesuffix("/api") + "/v2/runs"


@contextmanager
def recorded_runs(
    name: str,
    sources: list[str],
    standing_port: int | None = None,
    patience: float = _SECONDS_TO_STOP,
) -> Iterator[Path]:
    """Record runs at PREFECT_API_URL, else at the running UI, else at a server of our own.

    That one is temporary, or with ``standing_port`` (0 for the usual one) a standing one.
    """
    log = _log_path(name, sources)
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    url = os.environ.get("PREFECT_API_URL") or servers.standing_url()
    _stop_on_signals(patience)
    with ExitStack() as stack:
        temporary = standing_port is None
        # Started before Prefect is imported, since each takes seconds.
        server = stack.enter_context(servers.Server()) if temporary and not url else None
        if in_profile := _import_prefect():
            stack.close()
            url, server = in_profile, None
        elif not url:
            server = server or stack.enter_context(servers.Server(standing_port or servers.UI_PORT))
            server.wait_until_up()
            url = server.url
        stack.enter_context(using(url))
        _log_to(log)
        from flows.history import runs

        require_access(url)
        runs.close_abandoned()
        try:
            yield log
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            terminal.note("Stopped. The same command goes on from here.")
            runs.close_abandoned()
            raise KeyboardInterrupt from None
        if server and temporary:
            runs.wait_until_recorded()
        if server:
            _flush()


def _import_prefect() -> str | None:
    """Returns the API that Prefect's own settings name: by environment, profile or file."""
    gc.disable()  # imports make millions of objects and no garbage
    from prefect.settings import get_current_settings

    import flows.history.pipelines  # noqa: F401

    gc.freeze()
    gc.enable()
    return get_current_settings().api.url


def require_access(url: str) -> None:
    from prefect import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    with get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise CkptflowError(
                f"The Prefect server at {url} does not answer. Start it, or unset PREFECT_API_URL."
            )
        try:
            client.read_flows(limit=1)  # the health check needs no password
        except PrefectHTTPStatusError as error:
            raise CkptflowError(
                f"The Prefect server at {url} refuses us (HTTP {error.response.status_code}). "
                "Check PREFECT_API_AUTH_STRING and PREFECT_API_URL."
            ) from None


def _flush() -> None:
    """Logs and events are sent in the background, and the server is about to go."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all()
    EventsWorker.drain_all()


def _stop_on_signals(patience: float) -> None:
    """Tasks stop at their next block. One stuck in a sync or a back-off is not waited for."""

    def stop(number: int, _: FrameType | None) -> None:
        meter.stop.set()
        deadline = threading.Timer(patience, os._exit, [128 + number])
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def _log_path(name: str, sources: list[str]) -> Path:
    """Under outputs/, unless that would be inside a source or cannot be written."""
    folder = (OUTPUTS / "logs").absolute()
    inside = any(folder.resolve().is_relative_to(user_place(s).resolve()) for s in sources if s)
    if inside or not os.access(OUTPUTS if OUTPUTS.exists() else ".", os.W_OK):
        folder = servers.state_folder() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", name)[:60]
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{stem}-{os.getpid()}.log"


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.origin = getattr(record, "task_run_name", None) or record.name
        return printable(super().format(record), keep="\n")


def _without_expected_tracebacks(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], CkptflowError | meter.StoppedError):
        record.exc_info = None
    return True


def _log_to(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(origin)s: %(message)s"))
    logging.raiseExceptions = False  # on a full disk, the run's own error is the one to see
    logging.captureWarnings(True)
    logging.getLogger().addHandler(handler)
    logging.getLogger("prefect._internal").handlers = [handler]
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_without_expected_tracebacks)
