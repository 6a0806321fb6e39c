"""The process of a Prefect server. It ends when its standard input closes.

That happens however the parent ends, SIGKILL included, so no server is ever left behind.
"""

import fcntl
import gc
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECONDS_TO_SHUT_DOWN = 1


def main() -> None:
    """Serve Prefect's API until standard input closes.

    The arguments are a listening socket's file descriptor, the path of the lock file for database
    migrations, and "1" for a persistent server or "0" for a temporary one.
    """
    descriptor, lock_path, persistent = sys.argv[1:]
    migrating = threading.Lock()
    servers: list[Any] = []

    def end_with_parent() -> None:
        sys.stdin.buffer.read()
        with migrating:  # a migration cut short would damage the history
            for server in servers:
                server.should_exit = True
                time.sleep(_SECONDS_TO_SHUT_DOWN)
            os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    gc.disable()  # imports make millions of objects and no garbage
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # Prefect's own lock on migrations covers one process only.
            with Path(lock_path).open("w") as lock:
                with suppress(OSError):  # a file system with no locks
                    fcntl.flock(lock, fcntl.LOCK_EX)
                with migrating:
                    await super().startup(sockets)
                    servers.append(self)
            gc.freeze()
            gc.enable()

    app = create_app(ephemeral=persistent == "0", final=True)
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_keep_alive=60)
    Server(config).run([socket.socket(fileno=int(descriptor))])
    os._exit(0)


if __name__ == "__main__":
    main()
