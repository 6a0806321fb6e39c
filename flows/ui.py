"""Serve the run history in the Prefect UI, on this machine only.

  python -m flows.ui [port=4200] [auth=true]

Conversions use this server while it runs, and so start several seconds sooner.
With auth=true it asks for a password, which only you can read and your other commands use.
"""

import time

from ckptflow.base.errors import CkptflowError
from flows.cli import command, terminal
from flows.history import access, servers

_SECONDS_BETWEEN_CLEANUPS = 5


def ui() -> int:
    arguments = command.parse(command.parser("ui", __doc__, reports=False))
    port, auth, other_keys = command.take_server_keys(arguments.overrides)
    if other_keys:
        raise CkptflowError(f"ui takes only port=N and auth=true, not {other_keys[0]}.")
    if running := servers.persistent_server_url():
        raise CkptflowError(f"The UI is already running at {running.removesuffix('/api')}.")
    secret = servers.saved_secret(create=True) if auth else None
    with (
        servers.Server(port or servers.UI_PORT, secret) as server,
        access.use_server(server.url, secret),
    ):
        server.wait_until_up()
        access.require_access(server.url)
        from flows.history import runs

        runs.close_abandoned()
        terminal.print_text(f"The run history is at {access.ui_url()}/runs. Ctrl-C stops it.")
        access.report_server_access(auth, "and read or change the history")
        try:
            while server.is_alive():
                time.sleep(_SECONDS_BETWEEN_CLEANUPS)
                runs.close_abandoned()
        except KeyboardInterrupt:
            return 0
        raise server.failure_error()


def main() -> None:
    command.run(ui)


if __name__ == "__main__":
    main()
