"""Prefect servers of our own, on loopback. Prefect is not imported, so both can start at once."""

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
keeps_running = threading.Event()  # the server outlives this command, so a link to it is of use


def state_folder() -> Path:
    folder = (
        Path(user_place(os.environ.get("PREFECT_HOME") or "~/.prefect")).absolute() / "ckptflow"
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def standing_url() -> str | None:
    """The API of a running ``ui`` or ``schedule``, which locks the file that names it."""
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


def kept_secret(make: bool = False) -> str | None:
    """The password of ``auth=true``."""
    path = secret_file()
    if make:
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
    """With a port, a standing server and its UI; without, a temporary one for this command."""

    def __init__(self, port: int | None, secret: str | None) -> None:
        self.secret = secret
        self._log = state_folder() / ("server.log" if port else "temporary-server.log")
        self._announcement: IO[str] | None = None
        try:
            # Bound here and handed over, so the address is known at once and cannot be taken.
            listener = socket.create_server((HOST, port or 0))
        except OSError as error:
            raise CkptflowError(
                f"Cannot use port {port} ({os.strerror(error.errno or 0)}). Set port=N."
            ) from None
        self._port, self._standing = listener.getsockname()[1], bool(port)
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
        if self._standing:  # storing task runs one by one would double the server's work
            settings["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE"] = "100"
            settings["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL"] = "1"
        program = Path(__file__).with_name("server_process.py")
        arguments = [listener.fileno(), state_folder() / "startup.lock", int(self._standing)]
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
        if self._announcement:
            self._announcement.close()
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def alive(self) -> bool:
        return self._process.poll() is None

    def failure(self) -> CkptflowError:
        return CkptflowError(f"The Prefect server stopped or did not start. See {self._log}.")

    def wait_until_up(self) -> None:
        """The request waits in the socket's queue until the server takes it, or dies."""
        connection = http.client.HTTPConnection(HOST, self._port, timeout=_STARTUP_SECONDS)
        try:
            connection.request("GET", "/api/health")
            connection.getresponse()
        except (OSError, http.client.HTTPException):
            raise self.failure() from None
        finally:
            connection.close()
        if self._standing:
            self._announce()

    def _announce(self) -> None:
        path = state_folder() / "standing-server"
        unseen = path.with_suffix(f".{os.getpid()}")
        self._announcement = unseen.open("w")
        lock_if_possible(self._announcement.fileno())
        self._announcement.write(self.url)
        self._announcement.flush()
        unseen.rename(path)
