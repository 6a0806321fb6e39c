"""Run many conversions as one run. It goes on past a failure, and ends with a table.

  ckptflow batch nightly.yaml [KEY=VALUE...]
  ckptflow batch batch=demo

batch=NAME is batch/NAME.yaml, built in or under --config-dir. Other keys apply to every job.
See docs/batches.md.
"""

from flows.cli import batches, command, config, globs, results, running
from flows.cli.results import Result
from flows.history import recording


def batch() -> int:
    choices = config.choices_text(command.config_dir(), "batch")
    arguments = command.parse(command.parser("batch", __doc__ + choices))
    definition = batches.read_batch(arguments.overrides, arguments.config_dir)
    done: list[Result] = []
    if definition.jobs[0]["dry_run"] or not definition.jobs[0]["history"]:
        running.run_batch(globs.expand(definition.jobs), running.without_history, done)
        return results.print_final_report(done)
    with recording.recorded_runs(definition.jobs, definition.name):
        from flows.history.pipelines import run_batch

        run_batch(definition, done)
    return results.print_final_report(done)


def main() -> None:
    command.run(batch)


if __name__ == "__main__":
    main()
