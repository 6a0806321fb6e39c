"""Serve the run history in the Prefect UI, on this machine only.

  python -m flows.ui [port=4200] [auth=true]

Conversions use this server while it runs, and so start several seconds sooner.
With auth=true it asks for a password, which only you can read and your other commands use.
"""

import time

from ckptflow.base.errors import CkptflowError
from flows.cli import command, terminal
from flows.history import access, servers

_SECONDS_BETWEEN_SWEEPS = 5


def ui() -> int:
    arguments = command.parse(command.parser("ui", __doc__, reports=False))
    port, auth, others = command.take_server_keys(arguments.overrides)
    if others:
        raise CkptflowError(f"ui takes only port=N and auth=true, not {others[0]}.")
    if running := servers.standing_url():
        raise CkptflowError(f"The UI is already running at {running.removesuffix('/api')}.")
    secret = servers.kept_secret(make=True) if auth else None
    with (
        servers.Server(port or servers.UI_PORT, secret) as server,
        access.using(server.url, secret),
    ):
        server.wait_until_up()
        access.require_access(server.url)
        from flows.history import runs

        runs.close_abandoned()
        terminal.say(f"The run history is at {access.ui_url()}/runs. Ctrl-C stops it.")
        access.say_who_can_reach(auth, "and read or change the history")
        try:
            while server.alive():
                time.sleep(_SECONDS_BETWEEN_SWEEPS)
                runs.close_abandoned()
        except KeyboardInterrupt:
            return 0
        raise server.failure()


def main() -> None:
    command.run(ui)


if __name__ == "__main__":
    main()
