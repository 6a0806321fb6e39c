"""Starts Prefect servers on loopback.

This module does not import Prefect, so a server can start while the command imports it.
"""

import fcntl
import http.client
import os
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from ckptflow.base.errors import CkptflowError
from ckptflow.storage import user_place
from ckptflow.storage.locks import lock_if_possible

HOST = "127.0.0.1"
UI_PORT = 4200
_STARTUP_SECONDS = 180
outlives_command = threading.Event()  # the server outlives this command, so a link to it is of use


def state_folder() -> Path:
    """Return the folder under PREFECT_HOME for ckptflow's locks, logs and password."""
    folder = (
        Path(user_place(os.environ.get("PREFECT_HOME") or "~/.prefect")).absolute() / "ckptflow"
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def persistent_server_url() -> str | None:
    """Return the API URL of a running ``ui`` or ``schedule``, or None.

    Such a command holds a lock on the file that has its URL.
    """
    with suppress(FileNotFoundError), (state_folder() / "standing-server").open() as file:
        try:
            lock_if_possible(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read() or None
    return None


def secret_file() -> Path:
    return state_folder() / "secret"


def new_secret() -> str:
    return f"ckptflow:{secrets.token_urlsafe(24)}"


def saved_secret(create: bool = False) -> str | None:
    """Return the saved password of ``auth=true``. With ``create``, make one if there is none."""
    path = secret_file()
    if create:
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "w") as file:
                file.write(new_secret())
        if path.stat().st_mode & 0o077 or not path.read_text().strip():
            raise CkptflowError(
                f"{path} is empty, or others can read it. Delete it, and run again."
            )
    return path.read_text().strip() if path.is_file() else None


class Server:
    """A Prefect server in a child process.

    With a port it is persistent and serves the UI. Without one it is temporary, for this command.
    """

    def __init__(self, port: int | None, secret: str | None) -> None:
        self.secret = secret
        self._log = state_folder() / ("server.log" if port else "temporary-server.log")
        self._url_file: IO[str] | None = None
        try:
            # Bound here and handed over, so the address is known at once and cannot be taken.
            listener = socket.create_server((HOST, port or 0))
        except OSError as error:
            raise CkptflowError(
                f"Cannot use port {port} ({os.strerror(error.errno or 0)}). Set port=N."
            ) from None
        self._port, self._persistent = listener.getsockname()[1], bool(port)
        self.url = f"http://{HOST}:{self._port}/api"
        settings = {
            "PREFECT_API_URL": self.url,
            "PREFECT_SERVER_API_PORT": str(self._port),
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # By default any web page that the user opens could call the API.
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": self.url.removesuffix("/api"),
            # By default the UI is unpacked into site-packages, which may be read-only.
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(state_folder() / "ui"),
        }
        if secret:
            settings |= dict.fromkeys(
                ("PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING"), secret
            )
        if self._persistent:  # storing task runs one by one would double the server's work
            settings["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE"] = "100"
            settings["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL"] = "1"
        program = Path(__file__).with_name("server_process.py")
        arguments = [listener.fileno(), state_folder() / "startup.lock", int(self._persistent)]
        with listener, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", program, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | settings,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # it must outlive Ctrl-C long enough to record it
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._url_file:
            self._url_file.close()
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def failure_error(self) -> CkptflowError:
        return CkptflowError(f"The Prefect server stopped or did not start. See {self._log}.")

    def wait_until_up(self) -> None:
        """Wait for an answer. The request stays queued until the server takes it, or dies."""
        connection = http.client.HTTPConnection(HOST, self._port, timeout=_STARTUP_SECONDS)
        try:
            connection.request("GET", "/api/health")
            connection.getresponse()
        except (OSError, http.client.HTTPException):
            raise self.failure_error() from None
        finally:
            connection.close()
        if self._persistent:
            self._publish_url()

    def _publish_url(self) -> None:
        """Write the URL to a locked file, where other commands find it."""
        path = state_folder() / "standing-server"
        temporary_path = path.with_suffix(f".{os.getpid()}")
        self._url_file = temporary_path.open("w")
        lock_if_possible(self._url_file.fileno())
        self._url_file.write(self.url)
        self._url_file.flush()
        temporary_path.rename(path)
