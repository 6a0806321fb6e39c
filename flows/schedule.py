"""Serve a batch as a Prefect deployment: on its cron or interval, and from the UI's Run button.

  python -m flows.schedule batch=nightly --config-dir my_configs [port=4200] [auth=true]

It starts the local server and UI if there is none, and runs until it is stopped. Whoever can
reach the server can run code as you: on a shared machine, set auth=true.
"""

import os
from pathlib import Path

from ckptflow.base.errors import CkptflowError
from flows.cli import batches, command, config, terminal
from flows.history import access, recording
from flows.history.recording import Standing


def schedule() -> int:
    choices = config.choices_text(command.config_dir(), "batch")
    arguments = command.parse(command.parser("schedule", __doc__ + choices, reports=False))
    port, auth, overrides = command.take_server_keys(arguments.overrides)
    chosen = batches.read_batch(overrides, arguments.config_dir)
    if not chosen.jobs[0]["history"]:
        raise CkptflowError("schedule needs Prefect, so it cannot run with history=false.")
    # Each firing is a new process, which must find our packages before a tasks.py of the user's.
    search = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(search)}
    if arguments.config_dir:
        os.environ[config.FOLDER] = str(arguments.config_dir)
    with recording.recorded_runs(chosen.jobs, chosen.name, Standing(port, auth), patience=10):
        from prefect import serve
        from prefect.types.entrypoint import EntrypointType

        from flows.history.pipelines import convert_batch, parameters_of

        try:
            deployment = convert_batch.to_deployment(
                chosen.name,
                cron=chosen.cron,
                interval=chosen.interval,
                parameters=parameters_of(chosen),
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        except ValueError:
            raise CkptflowError(
                f"The batch {chosen.name} has a cron or a name that Prefect refuses. "
                "A cron is five fields, such as '0 3 * * *'."
            ) from None
        when = f"at cron '{chosen.cron}' (UTC)" if chosen.cron else "when run from the UI"
        when = f"every {chosen.interval:g} s" if chosen.interval else when
        terminal.say(f"Serving {chosen.name} {when}. UI: {access.ui_url()}/runs. Ctrl-C stops it.")
        access.say_who_can_reach(auth, "and run code as you")
        serve(deployment, limit=1, print_starting_message=False)  # type: ignore[arg-type]
    return 0


def main() -> None:
    command.run(schedule)


if __name__ == "__main__":
    main()
