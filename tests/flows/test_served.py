"""A served batch beside a live run, and what its history says when it fails or is stopped."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests import models
from tests.flows.harness import ROOT, eventually
from tests.flows.test_hooks import assert_secret_is_nowhere, calls, hook
from tests.flows.test_resume import JOB

ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
SUSPENDED = {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_reschedule": True}}


def write_batch(shell, **content):
    (shell.folder / "nightly.yaml").write_text(json.dumps(content))
    shell.env["PREFECT_RUNNER_POLL_FREQUENCY"] = "1"
    return "nightly.yaml"


def start(history, **parameters):
    (deployment,) = eventually(lambda: history.ask("deployments"))
    path = f"deployments/{deployment['id']}/create_flow_run"
    return history.send("POST", path, parameters=parameters).raise_for_status().json()


def wait_for_state(history, run, *types):
    def reached():
        state = history.send("GET", f"flow_runs/{run['id']}").json()["state"]
        return state["type"] in (types or ENDED) and state

    return eventually(reached)


def subflows(history, run):
    """Each one's name and state, oldest first."""
    found = history.ask("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [run["id"]]}})
    return [
        (each["name"], each["state_name"])
        for each in sorted(found, key=lambda each: each["created"])
    ]


@pytest.mark.trainers
def test_a_served_batch_exports_the_steps_that_trainer_saves_and_rotates(alone):
    models.save_tokenizer(alone.folder / "model")
    export = {
        "source.path": "run/checkpoint-*",
        "output.path": "exports/{name}",
        "source.on_nan": "fail",
    }
    counter = {"source.path": "absent", "hooks.on_failure": ["sh", "-c", "echo >> batches"]}
    batch = write_batch(
        alone, interval="2s", jobs=[export | {"hooks.on_success": hook(alone)}, counter]
    )
    with alone.serving("schedule", batch) as history:
        environment = alone.env | {"PYTHONPATH": f"{ROOT}:{ROOT / '.judges/trainers'}"}
        trainer = [sys.executable, "-m", "tests.flows.trainer_run", "model"]
        subprocess.run(trainer, cwd=alone.folder, env=environment, check=True)
        assert sorted(each.name for each in alone.folder.glob("run/*")) == [
            "checkpoint-4",
            "checkpoint-5",
        ]
        eventually(lambda: any(call["output"].endswith("-5") for call in calls(alone)), 300)
        batches = (alone.folder / "batches").read_text
        so_far = batches()
        eventually(lambda: len(batches()) >= len(so_far) + 2, 300)  # one more whole batch
        runs = history.flow_runs()
        assert any("waiting" in (run["state"]["message"] or "") for run in runs)
        assert {
            run["name"]
            for run in runs
            if run["state_name"] == "Failed" and run["parent_task_run_id"]
        } == {"absent to hf"}
        assert_secret_is_nowhere(alone, history)
    exports = sorted((alone.folder / "exports").iterdir())
    assert {"checkpoint-1", "checkpoint-4", "checkpoint-5"} <= {each.name for each in exports}
    assert sorted(call["output"] for call in calls(alone)) == list(map(str, exports))
    for each in exports:
        step = alone.folder / "kept" / each.name
        models.assert_same_tensors(models.saved_tensors(each), models.saved_tensors(step))
        assert (each / "tokenizer.json").read_bytes() == (step / "tokenizer.json").read_bytes()


@pytest.mark.flows
def test_what_the_history_says_of_a_served_batch(alone):
    def save(number):
        shutil.copytree(alone.folder / "model", alone.folder / f"run/checkpoint-{number}")

    def stop_while_held(run, state):
        eventually((alone.folder / "holding").exists)
        (alone.folder / "holding").unlink()
        history.send("POST", f"flow_runs/{run['id']}/set_state", state=state, force=True)

    save(100), save(300)
    (alone.folder / "site").mkdir()
    hold = "from tests.flows import faults; faults.arrange('hold_in_step', 300)"
    (alone.folder / "site/sitecustomize.py").write_text(hold)
    alone.env["PYTHONPATH"] += os.pathsep + str(alone.folder / "site")
    job = {"source.path": "run/checkpoint-*", "output.path": "out/{name}"}
    with alone.serving(
        "schedule", write_batch(alone, jobs=[job], hooks={"on_success": hook(alone)})
    ) as history:
        # Pause, add a step that comes first, and resume.
        stop_while_held(run := start(history), SUSPENDED)
        eventually(lambda: not (alone.home / "ckptflow/running" / run["id"]).exists())
        before = [
            ("run:checkpoint-100 to hf", "Verified"),
            ("run:checkpoint-300 to hf", "Cancelled"),
        ]
        eventually(lambda: subflows(history, run) == before)
        save(20)
        (alone.folder / "go").touch()
        history.send("POST", f"flow_runs/{run['id']}/resume").raise_for_status()
        assert wait_for_state(history, run)["name"] == "2 converted, 1 up to date"
        after = zip((20, 100, 300), ("Verified", "Up to date", "Verified"), strict=True)
        assert subflows(history, run) == before + [
            (f"run:checkpoint-{n} to hf", s) for n, s in after
        ]
        assert "model:run:checkpoint-300" in history.latest()["tags"]
        assert len(calls(alone)) == 3

        # Cancel.
        (alone.folder / "go").unlink()
        shutil.rmtree(alone.folder / "out/checkpoint-300")
        stop_while_held(run := start(history), {"type": "CANCELLING"})
        assert wait_for_state(history, run)["type"] == "CANCELLED"
        story = history.story(run, "Finished in state")
        assert "2 up to date, 1 stopped" in story, story
        assert "Running()" not in story and "Traceback" not in story, story
        states = history.states(history.latest(), "save-1")
        assert states["save-1"] == "Cancelled" and "Failed" not in states.values()

        # Fail. The form may change the jobs, and not the hooks.
        run = start(history, jobs=[{"source.path": "absent"}, {"source.path": "model"}])
        assert wait_for_state(history, run)["message"] == "1 failed, 1 converted"
        story = history.story(run, "Finished in state Failed")
        assert "absent does not exist" in story and "1 failed, 1 converted" in story
        for parameters in (
            {"overrides": ["+hooks.on_success=[id]"]},
            {"jobs": [job | {"hooks": {"on_success": ["id"]}}]},
        ):
            assert (
                "cannot set hooks"
                in wait_for_state(history, start(history, **parameters))["message"]
            )
        assert "Traceback" not in history.story(run) and len(calls(alone)) == 4
        assert_secret_is_nowhere(alone, history)


@pytest.mark.flows
def test_progress_moves_within_a_checksum_task(shell, history):
    with shell.start(*JOB, "runner.slab_size=1GB", fault=("hold_hashing", 2)) as process:
        eventually((shell.folder / "holding").exists)

        def percent():
            artifacts = history.of("artifacts", history.latest())
            return next((each["data"] for each in artifacts if each["key"] == "verify-progress"), 0)

        assert 0 < eventually(percent) < 100
        tasks = history.of("task_runs", history.latest())
        assert not [
            each for each in tasks if each["name"].startswith("checksum") and each["end_time"]
        ]
        (shell.folder / "go").touch()
        assert process.wait(120) == 0
