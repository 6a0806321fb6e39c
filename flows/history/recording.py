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
from typing import Any, NamedTuple

from ckptflow.base.text import printable
from ckptflow.storage import user_place
from flows.cli import labels, results, terminal
from flows.history import access, servers
from tasks import meter

_SECONDS_TO_STOP = 1.8


class PersistentServer(NamedTuple):
    """The options for starting a server with the UI, if none is running."""

    port: int | None
    auth: bool


@contextmanager
def recorded_runs(
    configs: list[dict[str, Any]],
    name: str = "",
    persistent: PersistentServer | None = None,
    stop_timeout: float = _SECONDS_TO_STOP,
) -> Iterator[Path]:
    """Record runs on a Prefect server while the block runs, and yield the path of the log file.

    The server is the one at PREFECT_API_URL, or else that of a running UI, or else a new one, which
    serves the UI too if ``persistent`` is given. ``configs`` and ``name`` decide the log's path.
    After a signal, tasks have ``stop_timeout`` seconds to stop.
    """
    log = _choose_log_path(name or labels.model_or_folder(configs[0]), configs)
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    url = os.environ.get("PREFECT_API_URL") or servers.persistent_server_url()
    _stop_on_signals(stop_timeout)
    with ExitStack() as stack:
        server = None
        if not url and not persistent:  # before Prefect is imported, since each takes seconds
            server = stack.enter_context(servers.Server(None, servers.new_secret()))
        if configured_url := _import_prefect():
            stack.close()  # a configured server is used, so stop the one just started, if any
            url, server = configured_url, None
        elif persistent and not url:
            secret = servers.saved_secret(create=True) if persistent.auth else None
            server = stack.enter_context(servers.Server(persistent.port or servers.UI_PORT, secret))
        if server:
            server.wait_until_up()
            url = server.url
        if persistent or not server:
            servers.outlives_command.set()
        assert url
        stack.enter_context(access.use_server(url, server.secret if server else _find_secret(url)))
        _log_to_file(log)
        from flows.history import runs

        access.require_access(url)
        runs.close_abandoned()
        try:
            yield log
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            # What is left is an interruption, such as Ctrl-C.
            terminal.print_note(terminal.format_error(KeyboardInterrupt()))
            runs.close_abandoned()
            raise KeyboardInterrupt from None
        with meter.ignore_server_errors():
            if server and not persistent and not meter.history_is_lost.is_set():
                runs.wait_until_recorded()
        if meter.history_is_lost.is_set():
            terminal.warn(f"The Prefect server at {url} went silent, so the history lacks the end.")
        elif server:
            _flush_logs_and_events()


def _find_secret(url: str) -> str | None:
    """Return the saved password, only for our own server and only if the user has set none."""
    is_ours = url == servers.persistent_server_url() and "PREFECT_API_AUTH_STRING" not in os.environ
    return servers.saved_secret() if is_ours else None


def _import_prefect() -> str | None:
    """Import Prefect, and return the API URL that its environment, profile or files set."""
    gc.disable()  # imports make millions of objects and no garbage
    from prefect.settings import get_current_settings

    import flows.history.pipelines  # noqa: F401

    gc.freeze()
    gc.enable()
    return get_current_settings().api.url


def _flush_logs_and_events() -> None:
    """Send the logs and events that are queued in the background, before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all()
    EventsWorker.drain_all()


def _stop_on_signals(stop_timeout: float) -> None:
    """Make a signal stop the tasks at their next tick, and exit anyway after ``stop_timeout``.

    The timeout is for a task that is stuck in a sync or a back-off.
    """

    def force_exit(status: int) -> None:
        terminal.answer({"error": results.error_document(KeyboardInterrupt())})
        os._exit(status)

    def stop(number: int, _: FrameType | None) -> None:
        meter.interrupted.set()
        meter.stop.set()
        deadline = threading.Timer(stop_timeout, force_exit, [128 + number])
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def _choose_log_path(name: str, configs: list[dict[str, Any]]) -> Path:
    """Return a new log path under output.root, or else under PREFECT_HOME.

    output.root is not used if it is in a source or a bucket, or cannot be written.
    """
    root = user_place(configs[0]["output"]["root"]).resolve()
    sources = {config["source"][key] for config in configs for key in ("path", "base")}
    in_a_source = any(
        (root / "logs").is_relative_to(user_place(source).resolve()) for source in sources if source
    )
    folder = Path(root, "logs")
    nearest_existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    is_writable = (
        root.is_local and nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)
    )
    if in_a_source or not is_writable:
        folder = servers.state_folder() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", name)[:60]
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{stem}-{os.getpid()}.log"


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.origin = getattr(record, "task_run_name", None) or record.name
        return "\n    ".join(map(printable, super().format(record).split("\n")))


def _log_to_file(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(origin)s: %(message)s"))
    logging.raiseExceptions = False  # on a full disk, the run's own error is the one to see
    logging.captureWarnings(True)
    logging.getLogger().addHandler(handler)
    logging.getLogger("prefect._internal").handlers = [handler]
