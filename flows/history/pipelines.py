"""The Prefect flows. They live apart from the commands, which must answer without Prefect."""

import re
from collections import Counter
from typing import Any

from prefect import State, flow, tags
from prefect.states import Completed, Failed

from ckptflow import conversion
from ckptflow.conversion import Outcome
from flows.cli import batches, terminal
from flows.cli.job import job_of
from flows.history import runs
from tasks import artifacts
from tasks.runner import PrefectRunner, task_runner


@flow(name="convert", persist_result=False)
def convert(config: dict[str, Any]) -> Outcome:
    """Convert one checkpoint, verify it, and publish it."""
    job = job_of(config)
    runner = PrefectRunner(job.runner, terminal.Progress, terminal.note)
    with runs.tracked(runner.started):
        outcome = conversion.convert(job.request, runner, artifacts.describe_plan)
        if outcome.up_to_date:
            runner.show_as_cached("save", "checksum", "verify")
        artifacts.describe_result(*outcome)
    return outcome


def run_job(config: dict[str, Any]) -> Outcome | BaseException:
    """Run the flow, named and tagged by model and target. A failure is returned, not raised."""
    # Prefect formats a run's name as a template, and bans some characters in names and tags.
    name, target = (re.sub(r"[^\w.=+ -]", "_", label)[:100] for label in batches.labels(config))
    configured = convert.with_options(
        flow_run_name=f"{name} to {target}", task_runner=task_runner(config["runner"])
    )
    with tags(f"model:{name}", f"target:{target}"):
        return configured(config, return_state=True).result(raise_on_failure=False)


@flow(name="batch", flow_run_name="batch {name}", persist_result=False)
def convert_batch(name: str, jobs: list[dict[str, Any]]) -> State[Any]:
    """Run each job as a subflow, and go on past failures."""
    with runs.tracked(Counter()):
        rows, failures = batches.run_all(jobs, run_job)
        artifacts.describe_batch(batches.HEADER, rows)
    message = f"{failures} of {len(rows)} jobs failed."
    return Failed(message=message) if failures else Completed(message=message)
