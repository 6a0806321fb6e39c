"""Serve a batch as a Prefect deployment: on its cron or interval, and from the UI's Run button.

  python -m flows.schedule batch=nightly --config-dir my_configs [port=4200]

It starts the local server and UI if there is none, and runs until it is stopped.
"""

import os
from pathlib import Path

from ckptflow.base.errors import CkptflowError
from flows.cli import batches, command, config, terminal
from flows.history import recording


def schedule() -> int:
    arguments = command.parse(command.parser("schedule", __doc__ + config.choices_text("batch")))
    port, overrides = command.take_port(arguments.overrides)
    chosen = batches.read_batch(overrides, arguments.config_dir)
    if not chosen.jobs[0]["history"]:
        raise CkptflowError("schedule needs Prefect, so it cannot run with history=false.")
    # Each firing is a new process, which must find our packages before a tasks.py of the user's.
    search = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(search)}
    with recording.recorded_runs(chosen.name, [], standing_port=port or 0, patience=10):
        from prefect import serve
        from prefect.types.entrypoint import EntrypointType

        from flows.history.pipelines import convert_batch

        try:
            deployment = convert_batch.to_deployment(
                chosen.name,
                cron=chosen.cron,
                interval=chosen.interval,
                parameters={"name": chosen.name, "jobs": chosen.jobs},
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        except ValueError:
            raise CkptflowError(
                f"The batch {chosen.name} has a cron or a name that Prefect refuses. "
                "A cron is five fields, such as '0 3 * * *'."
            ) from None
        when = f"at cron '{chosen.cron}' (UTC)" if chosen.cron else "when run from the UI"
        when = f"every {chosen.interval:g} s" if chosen.interval else when
        terminal.say(f"Serving {chosen.name} {when}. UI: {recording.ui_url()}. Ctrl-C stops it.")
        serve(deployment, limit=1, print_starting_message=False)  # type: ignore[arg-type]
    return 0


def main() -> None:
    command.run(schedule)


if __name__ == "__main__":
    main()
