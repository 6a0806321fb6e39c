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


class Standing(NamedTuple):
    """How to start a server that has the UI, if there is none."""

    port: int | None
    auth: bool


@contextmanager
def recorded_runs(
    configs: list[dict[str, Any]],
    name: str = "",
    standing: Standing | None = None,
    patience: float = _SECONDS_TO_STOP,
) -> Iterator[Path]:
    """Record runs at PREFECT_API_URL, else at the running UI, else at a server of our own."""
    log = _log_path(name or labels.model(configs[0]), configs)
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    url = os.environ.get("PREFECT_API_URL") or servers.standing_url()
    _stop_on_signals(patience)
    with ExitStack() as stack:
        server = None
        if not url and not standing:  # before Prefect is imported, since each takes seconds
            server = stack.enter_context(servers.Server(None, servers.new_secret()))
        if in_profile := _import_prefect():
            stack.close()
            url, server = in_profile, None
        elif standing and not url:
            secret = servers.kept_secret(make=True) if standing.auth else None
            server = stack.enter_context(servers.Server(standing.port or servers.UI_PORT, secret))
        if server:
            server.wait_until_up()
            url = server.url
        if standing or not server:
            servers.keeps_running.set()
        assert url
        stack.enter_context(access.using(url, server.secret if server else _secret_for(url)))
        _log_to(log)
        from flows.history import runs

        access.require_access(url)
        runs.close_abandoned()
        try:
            yield log
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            terminal.note(terminal.message_of(KeyboardInterrupt()))
            runs.close_abandoned()
            raise KeyboardInterrupt from None
        with meter.if_recorded():
            if server and not standing and not meter.history_is_lost.is_set():
                runs.wait_until_recorded()
        if meter.history_is_lost.is_set():
            terminal.warn(f"The Prefect server at {url} went silent, so the history lacks the end.")
        elif server:
            _flush()


def _secret_for(url: str) -> str | None:
    """The kept one goes only to our own server, and never in place of the user's."""
    is_ours = url == servers.standing_url() and "PREFECT_API_AUTH_STRING" not in os.environ
    return servers.kept_secret() if is_ours else None


def _import_prefect() -> str | None:
    """Returns the API that Prefect's own settings name: by environment, profile or file."""
    gc.disable()  # imports make millions of objects and no garbage
    from prefect.settings import get_current_settings

    import flows.history.pipelines  # noqa: F401

    gc.freeze()
    gc.enable()
    return get_current_settings().api.url


def _flush() -> None:
    """Logs and events are sent in the background, and the server is about to go."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all()
    EventsWorker.drain_all()


def _stop_on_signals(patience: float) -> None:
    """Tasks stop at their next block. One stuck in a sync or a back-off is not waited for."""

    def give_up(status: int) -> None:
        terminal.answer({"error": results.error_document(KeyboardInterrupt())})
        os._exit(status)

    def stop(number: int, _: FrameType | None) -> None:
        meter.interrupted.set()
        meter.stop.set()
        deadline = threading.Timer(patience, give_up, [128 + number])
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def _log_path(name: str, configs: list[dict[str, Any]]) -> Path:
    """Under output.root, unless that is in a source or a bucket, or cannot be written."""
    root = user_place(configs[0]["output"]["root"]).resolve()
    sources = {config["source"][key] for config in configs for key in ("path", "base")}
    inside = any((root / "logs").is_relative_to(user_place(s).resolve()) for s in sources if s)
    folder = Path(root, "logs")
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if inside or not root.is_local or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        folder = servers.state_folder() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", name)[:60]
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{stem}-{os.getpid()}.log"


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.origin = getattr(record, "task_run_name", None) or record.name
        return "\n    ".join(map(printable, super().format(record).split("\n")))


def _log_to(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(origin)s: %(message)s"))
    logging.raiseExceptions = False  # on a full disk, the run's own error is the one to see
    logging.captureWarnings(True)
    logging.getLogger().addHandler(handler)
    logging.getLogger("prefect._internal").handlers = [handler]
