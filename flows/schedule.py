"""Serve a batch as a Prefect deployment: on its cron or interval, and from the UI's Run button.

  ckptflow schedule nightly.yaml [port=4200] [auth=true] [KEY=VALUE...]

It starts the local server and UI if there is none, and runs until it is stopped. Whoever can
reach the server can run code as you: on a shared machine, set auth=true.
"""

import os
from pathlib import Path

from ckptflow.base.errors import CkptflowError
from flows.cli import batches, command, config, terminal
from flows.history import access, recording, served
from flows.history.recording import PersistentServer


def schedule() -> int:
    choices = config.choices_text(command.config_dir(), "batch")
    arguments = command.parse(command.parser("schedule", __doc__ + choices, reports=False))
    port, auth, overrides = command.take_server_keys(arguments.overrides)
    batch = batches.read_batch(overrides, arguments.config_dir)
    if not batch.jobs[0]["history"]:
        raise CkptflowError("schedule needs Prefect, so it cannot run with history=false.")
    # Each run is a new process, which must find our packages before a tasks.py of the user's.
    python_path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(python_path)}
    if arguments.config_dir:
        os.environ[config.FOLDER] = str(arguments.config_dir)
    with (
        served.sharing(batch),
        recording.recorded_runs(
            batch.jobs, batch.name, PersistentServer(port, auth), stop_timeout=10
        ),
    ):
        from prefect import serve
        from prefect.types.entrypoint import EntrypointType

        from flows.history.pipelines import batch_parameters, convert_batch

        try:
            deployment = convert_batch.to_deployment(
                batch.name,
                cron=batch.cron,
                interval=batch.interval,
                parameters=batch_parameters(batch),
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        except ValueError:
            raise CkptflowError(
                f"The batch {batch.name} has a cron or a name that Prefect refuses. "
                "A cron is five fields, such as '0 3 * * *'."
            ) from None
        if batch.interval:
            when = f"every {batch.interval:g} s"
        elif batch.cron:
            when = f"at cron '{batch.cron}' (UTC)"
        else:
            when = "when run from the UI"
        terminal.print_text(
            f"Serving {batch.name} {when}. UI: {access.ui_url()}/runs. Ctrl-C stops it."
        )
        access.report_server_access(auth, "and run code as you")
        serve(deployment, limit=1, print_starting_message=False)  # type: ignore[arg-type]
    return 0


def main() -> None:
    command.run(schedule)


if __name__ == "__main__":
    main()
