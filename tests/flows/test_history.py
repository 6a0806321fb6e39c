"""What the history says of each run, and what its buttons do."""

import json
import os
import re
import socket
import stat
import subprocess
import sys

import httpx
import psutil
import pytest

from flows.cli import batches
from tests import support
from tests.flows.harness import eventually, free_port, sums
from tests.flows.test_batches import save_iteration, write_batch
from tests.flows.test_resume import JOB, MIDWAY, held, saves
from tests.source.test_hub import serving

pytestmark = pytest.mark.flows


def artifacts_of(history, run):
    return {each["key"]: each["data"] for each in history.of("artifacts", run)}


def test_each_attempt_is_there_with_its_reason(shell, history):
    shell.run("convert", "source.path=model", "output.path=taken")
    (shell.folder / "cut.safetensors").write_bytes(
        (shell.folder / "model/model.safetensors").read_bytes()[:9000]
    )
    attempts = {
        "Valid sizes": "source.path=model target=megatron target.tp=7",
        "does not exist": "source.path=nowhere",
        "cut-off": "source.path=cut.safetensors",
        "different conversion": "source.path=model target=meta output.path=taken",
        "no weights for": "model=llama13b",
    }
    for reason, keys in attempts.items():
        assert shell.error("convert", *keys.split()).count(reason) == 1
        run = history.latest()
        assert run["state_name"] == "Failed" and reason in run["state"]["message"]
        assert reason in history.story(run) and "Traceback" not in history.story(run)
        assert reason in max(shell.folder.glob("outputs/logs/*")).read_text()


def test_a_mistake_shows_before_the_server_is_asked(alone):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/api"
        with alone.start("convert", "source.path=nowhere", PREFECT_API_URL=url) as process:
            assert "does not exist" in process.stderr.readline()
            silent.close()
            assert "not in the history" in process.communicate(timeout=120)[1]
    assert process.returncode == 1


def test_the_verdict_is_the_state_and_a_tag(shell, history):
    job = ("convert", "source.path=model", "output.path=out")
    expected = [
        ("verify=none", "Unverified", "verdict:unverified"),
        ("verify=none", "Up to date, unverified", "verdict:unverified"),
        ("verify=exact", "Up to date", "verdict:verified"),
    ]
    for level, state, tag in expected:
        shell.run(*job, level)
        run = history.latest()
        assert (run["state_type"], run["state_name"]) == ("COMPLETED", state) and tag in run["tags"]
        if level == "verify=none":
            assert "verify" not in history.states(
                run, "checksum" if "Up" in state else "checksum-1"
            )
            assert "verification" not in artifacts_of(history, run)


def test_the_log_tells_the_story_and_paths_are_whole(shell, history):
    shell.run(*JOB, "runner.workers=1", fault=("kill", MIDWAY), status=-9)
    shell.run(*JOB)
    story, folder = history.story(run := history.latest()), shell.folder
    order = [
        f"Read {folder}/model",
        "Plan: megatron, TP 2",
        "save: ",
        "earlier run",
        "Verdict: verified",
    ]
    assert re.search("(?s)" + ".*".join(map(re.escape, order)), story), story
    assert story.count("Finished in state") == 1
    artifacts = artifacts_of(history, run)
    assert f"{folder}/out" in artifacts["summary"] and socket.gethostname() in artifacts["summary"]
    assert artifacts["save-progress"] == 100


def test_progress_is_in_whole_percents_with_the_time_left(shell, history):
    shell.run(*JOB, fault=("talkative", 0))
    assert re.search(r"save: \d+% of [\d.]+ MB, \d+ s left", history.story(history.latest()))


def test_names_tell_runs_apart_and_a_tag_gathers_a_runs_exports(shell, history):
    for step in ("expA/checkpoint-5", "expB/checkpoint-5", "expB/checkpoint-9"):
        (shell.folder / step).parent.mkdir(exist_ok=True)
        (shell.folder / step).symlink_to(shell.folder / "model")
    batch = write_batch(shell, "jobs: [{source.path: exp*/checkpoint-*}]")
    shell.run(
        "convert", "source.path=expB/checkpoint-9", "output.path=outputs/x/expB/checkpoint-9/hf"
    )
    shell.run("batch", *batch, "output.path=outputs/x/{name}/hf")
    *subflows, parent, alone = history.flow_runs()[:5]
    assert parent["state_name"] == "2 converted, 1 up to date"
    assert [run["name"] for run in subflows[::-1]] == [
        f"{step} to hf" for step in ("expA:checkpoint-5", "expB:checkpoint-5", "expB:checkpoint-9")
    ]
    assert ["run:expB" in run["tags"] for run in (*subflows, alone)] == [True, True, False, True]
    shell.run("sample", "model=tiny", "output.path=exp/iter_0000100")
    shell.run("convert", "model=tiny", "source.path=exp/iter_0000100")
    assert history.latest()["name"] == "exp:iter_0000100 to hf"
    save_iteration(shell, 300)
    shell.run("convert", "source.path=run")
    assert history.latest()["name"] == "run at 300 to hf"


@pytest.mark.parametrize("action", ["cancelled", "deleted"])
def test_cancelling_or_deleting_a_run_stops_it(shell, history, action):
    with held(shell) as process:
        path = f"flow_runs/{history.latest()['id']}"
        if action == "deleted":
            history.send("DELETE", path)
        else:
            history.send("POST", f"{path}/set_state", state={"type": "CANCELLING"})
        error = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and f"was {action} in Prefect" in error
    assert "Traceback" not in error and not (shell.folder / "out").exists()
    if action == "cancelled":
        assert history.latest()["state_name"] == "Cancelled"
    shell.run(*JOB)
    assert "Cached" in saves(history)


def test_losing_the_server_does_not_lose_the_work(alone, tmp_path):
    with held(
        alone, "--multirun", "target=megatron_tp2,meta", "output.path=${target.layout}"
    ) as process:
        for server in psutil.Process(process.pid).children():
            server.kill()
        (alone.folder / "go").touch()
        out, error = process.communicate(timeout=120)
    assert process.returncode == 0 and "2 converted" in out, error
    assert "went silent" in error and "Traceback" not in error
    assert sums(alone.folder / "meta") == sums(
        support.convert(alone.folder / "model", tmp_path, "meta")
    )


def test_a_link_is_right_for_prefects_cloud(alone):
    api = "https://api.prefect.cloud/api/accounts/A/workspaces/W"
    program = "from flows.history import access; print(access.ui_url())"
    command = [alone.python, "-c", program]  # which sends no request
    shown = subprocess.check_output(command, env=alone.env | {"PREFECT_API_URL": api}, text=True)
    assert shown == "https://app.prefect.cloud/account/A/workspace/W\n"


def status_of(url, **options):
    return httpx.post(f"{url}/api/flows/count", timeout=60, trust_env=False, **options).status_code


def test_a_temporary_server_has_a_secret(alone):
    with held(alone) as process:
        (server,) = psutil.Process(process.pid).children()
        try:
            assert status_of(server.environ()["PREFECT_API_URL"].removesuffix("/api")) == 401
            assert "ckptflow:" not in " ".join(server.cmdline())
        finally:
            (alone.folder / "go").touch()
        process.communicate(timeout=120)
    assert process.returncode == 0


def test_auth_makes_and_keeps_a_secret_that_other_commands_use(alone):
    file = alone.home / "ckptflow/secret"
    with alone.serving("ui", "auth=true") as history:
        secret = file.read_text()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert status_of(history.url) == 401
        assert status_of(history.url, auth=tuple(secret.split(":"))) == 200
        done = alone.run("convert", "source.path=model")
        assert history.url in done.stdout and secret not in done.stdout + done.stderr
    batch = write_batch(alone, "interval: 2s\njobs: [{source.path: model, output.path: served}]")
    with alone.serving("schedule", *batch, "auth=true") as history:
        eventually((alone.folder / "served").exists)
        assert status_of(history.url) == 401 and file.read_text() == secret
    with alone.serving("ui") as history:
        assert "Every user of this machine" in history.process.stderr.readline()
        assert "no password" in alone.error("schedule", *batch, "auth=true")
    file.chmod(0o644)
    assert "others can read it" in alone.error("ui", "auth=true", f"port={free_port()}")


def test_a_batch_is_passed_as_it_is_written(shell, history, tmp_path):
    jobs = [{"source.path": f"none/{number}-*", "target": "meta"} for number in range(600)]
    assert (
        shell.json("batch", *write_batch(shell, json.dumps({"jobs": jobs})))["summary"]
        == "600 waiting"
    )
    assert history.latest()["parameters"]["jobs"] == jobs
    jobs = [{"source.path": "none/*" + "x" * 200}] * 3000
    assert (
        "3000 waiting" in shell.run("batch", *write_batch(shell, json.dumps({"jobs": jobs}))).stdout
    )


def test_the_hubs_retries_and_failure(shell, history):
    with serving(lambda *_: (503, {}, b"")) as address:
        job = ("source.path=hf://org/name", "runner.retries=2", "runner.retry_delay=0")
        error = shell.json("convert", *job, status=1, HF_ENDPOINT=address)["error"]
    assert (error["kind"], error["retryable"]) == ("transient", True)
    assert_retried_and_failed(history, "fetch", "The Hub did not answer")


def assert_retried_and_failed(history, name, reason, tries=3):
    run = history.latest()
    assert history.states(run, name)[name] == "Failed"
    assert [task["run_count"] for task in history.of("task_runs", run) if task["name"] == name] == [
        tries
    ]
    assert run["state_name"] == "Failed" and reason in run["state"]["message"]
    story = history.story(run, "Finished in state Failed")
    assert story.count("will start") >= tries - 1 and "Traceback" not in story, story


def test_a_failure_on_a_dask_worker(shell, history):
    support.edit_weights(
        shell.folder / "model/model.safetensors", lambda t: t["lm_head.weight"].mul_(1e9)
    )
    shell.error(
        "convert", "source.path=model", "target.dtype=fp16", "runner=dask", "runner.workers=1"
    )
    assert_retried_and_failed(history, "save-1", "becomes inf", tries=1)


def test_a_served_batch_does_what_its_form_and_its_buttons_say(alone):
    batch = write_batch(alone, "jobs: [{source.path: model, output.path: out}]")
    (alone.folder / "site").mkdir()
    hold = "from tests.flows import faults; faults.arrange('hold', 5)"
    (alone.folder / "site/sitecustomize.py").write_text(hold)
    alone.env["PYTHONPATH"] += os.pathsep + str(alone.folder / "site")
    alone.env["PREFECT_RUNNER_POLL_FREQUENCY"] = "1"
    with alone.serving("schedule", *batch, "dry_run=true") as history:
        (deployment,) = eventually(lambda: history.ask("deployments"))
        assert deployment["parameters"]["jobs"] == [{"source.path": "model", "output.path": "out"}]

        def start(**parameters):
            path = f"deployments/{deployment['id']}/create_flow_run"
            reply = history.send("POST", path, parameters=parameters).raise_for_status()
            return f"flow_runs/{reply.json()['id']}"

        def state(run, *wanted):
            def reached():
                found = history.send("GET", run).json()["state"]
                return (
                    found["type"] in (wanted or ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"))
                    and found
                )

            return eventually(reached)

        def while_held(run, new_state):
            eventually((alone.folder / "holding").exists)
            (alone.folder / "holding").unlink()
            history.send("POST", f"{run}/set_state", state=new_state, force=True)
            eventually(lambda: history.latest()["state_type"] != "RUNNING")
            assert history.latest()["state_name"] == "Cancelled"  # the job's own run

        assert state(start())["name"] == "1 planned"
        assert "no key target.pt" in state(start(jobs=[{"target.pt": 2}]))["message"]
        while_held(run := start(overrides=[]), {"type": "CANCELLING"})
        assert state(run)["name"] == "Cancelled"
        pause = {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_reschedule": True}}
        while_held(run := start(overrides=[]), pause)
        eventually(lambda: not list(alone.home.glob("ckptflow/running/" + run.partition("/")[2])))
        assert state(run, "PAUSED", "CRASHED")["name"] == "Suspended"
        assert not (alone.folder / "out").exists()
        (alone.folder / "go").touch()
        history.send("POST", f"{run}/resume").raise_for_status()
        assert state(run)["name"] == "1 converted"


def test_a_deployment_that_the_release_stored_still_reads(release):
    package = "support" if release.version == "0.1.0" else "cli"
    program = f"import json; from flows.{package}.config import compose\n"
    program += "print(json.dumps(compose(['model=tiny', 'target=megatron_tp2'])))"
    stored = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=release.code))
    (job,) = batches.resolve([stored], [], None, "the form")
    assert (job["model"]["name"], job["model"]["num_heads"]) == (
        "tiny",
        stored["model"]["num_heads"],
    )
    assert (job["target"]["layout"], job["target"]["tp"]) == ("megatron", 2)


def test_a_large_plan_is_made_anew_and_not_cached(shell, history):
    job = ("convert", "source.path=model", "target=megatron_tp2")
    shell.run(*job, fault=("large_plan", 1))
    assert "up to date" in shell.run(*job).stdout
    states = history.states(history.latest())
    assert (states["rename"], states["split_tp"]) == ("Cached", "Completed")
