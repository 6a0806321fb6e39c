"""Serve the run history in the Prefect UI, on this machine only.

  python -m flows.ui [port=4200]

Conversions use this server while it runs, and so start several seconds sooner.
"""

import time

from ckptflow.base.errors import CkptflowError
from flows.cli import command, terminal
from flows.history import recording, servers

_SECONDS_BETWEEN_SWEEPS = 5


def ui() -> int:
    port, others = command.take_port(command.parse(command.parser("ui", __doc__)).overrides)
    if others:
        raise CkptflowError(f"ui takes only port=N, not {others[0]}.")
    if running := servers.standing_url():
        raise CkptflowError(f"The UI is already running at {running.removesuffix('/api')}.")
    with servers.Server(port or servers.UI_PORT) as server, recording.using(server.url):
        server.wait_until_up()
        recording.require_access(server.url)
        from flows.history import runs

        runs.close_abandoned()
        terminal.say(f"The run history is at {recording.ui_url()}. Ctrl-C stops it.")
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
