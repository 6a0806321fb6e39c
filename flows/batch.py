"""Run many conversions as one run. It goes on past a failure, and ends with a table.

  python -m flows.batch batch=demo
  python -m flows.batch batch=nightly --config-dir my_configs verify=logits

A batch is batch/NAME.yaml, built in or under --config-dir. Other keys apply to every job.
See docs/batches.md.
"""

from ckptflow.base.errors import CkptflowError
from flows.cli import batches, command, config, terminal
from flows.cli.job import job_of
from flows.convert import run_without_history, show_plan
from flows.history import recording


def batch() -> int:
    arguments = command.parse(command.parser("batch", __doc__ + config.choices_text("batch")))
    chosen = batches.read_batch(arguments.overrides, arguments.config_dir)
    if all(job["dry_run"] for job in chosen.jobs):
        failures = 0
        for resolved, reason_to_wait in batches.expand(chosen.jobs):
            try:
                if not reason_to_wait:
                    show_plan(job_of(resolved).request)
            except (CkptflowError, OSError) as error:
                terminal.fail(error)
                failures += 1
        return int(failures > 0)
    if not chosen.jobs[0]["history"]:
        return int(batches.run_all(chosen.jobs, run_without_history)[1] > 0)
    with recording.recorded_runs(chosen.name, [job["source"]["path"] or "" for job in chosen.jobs]):
        from flows.history.pipelines import convert_batch

        return int(not convert_batch(chosen.name, chosen.jobs, return_state=True).is_completed())


def main() -> None:
    command.run(batch)


if __name__ == "__main__":
    main()
