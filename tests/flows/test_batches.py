import shutil
import subprocess
import sys

import distributed
import pytest

import ckptflow
from ckptflow.storage import Place
from ckptflow.stores.readiness import is_unfinished
from tests.flows.harness import SMALL_SLABS, eventually, free_port, sums

pytestmark = pytest.mark.flows

NIGHTLY = """
interval: 5s
jobs:
  - {source.path: "run/iter_*", target: hf, output.path: "exports/{name}"}
"""


def write_batch(shell, text, name="mine"):
    (shell.folder / "configs/batch").mkdir(parents=True, exist_ok=True)
    (shell.folder / f"configs/batch/{name}.yaml").write_text(text)
    return f"batch={name}", "--config-dir", "configs"


def save_iteration(shell, number, finished=True):
    """As training does: the rank files first, then the tracker."""
    made = ckptflow.convert(shell.folder / "model", shell.folder / "made", "megatron", tp=2).path
    shutil.copytree(made / "release", shell.folder / f"run/iter_{number:07d}")
    if finished:
        (shell.folder / "run/latest_checkpointed_iteration.txt").write_text(str(number))


def test_a_batch_goes_on_past_a_failure(shell, history):
    jobs = """
    jobs:
      - {source.path: nowhere}
      - {source.path: model, target: meta, target.tp: 2}
      - {source: {path: model}, target: megatron_dist, output: {path: dist}}
    """
    done = shell.run("batch", *write_batch(shell, jobs), status=1)
    table = done.stdout.splitlines()[-3:]
    assert "FAILED" in table[0] and "verified" in table[1] and "verified" in table[2]
    assert (shell.folder / "outputs/model/meta_tp2/consolidated.01.pth").is_file()
    *subflows, parent = history.flow_runs()[:4]
    assert (parent["name"], parent["state_name"]) == ("batch mine", "Failed")
    assert [run["state_name"] for run in subflows] == ["Verified", "Verified", "Failed"]
    assert parent["state"]["message"] == "1 failed, 2 converted"
    told = [log["message"] for log in history.of("logs", parent)]
    assert any(line.startswith("nowhere to hf: FAILED") and "not exist" in line for line in told)
    assert all(run["parent_task_run_id"] for run in subflows)


def test_a_glob_exports_each_finished_iteration_once(shell):
    batch = write_batch(shell, NIGHTLY)
    assert "no match yet" in shell.run("batch", *batch).stdout
    save_iteration(shell, 100)
    save_iteration(shell, 200, finished=False)
    table = shell.run("batch", *batch).stdout.splitlines()[-2:]
    assert "verified" in table[0] and "still being written" in table[1]
    (shell.folder / "run/latest_checkpointed_iteration.txt").write_text("200")
    table = shell.run("batch", *batch).stdout.splitlines()[-2:]
    assert "up to date" in table[0] and "verified" in table[1]
    assert ckptflow.diff(shell.folder / "model", shell.folder / "exports/iter_0000200").same


@pytest.mark.parametrize(
    ("tracker", "waits"), [(None, False), ("", True), ("release", True), ("6", True), ("7", False)]
)
def test_which_iterations_wait(tmp_path, tracker, waits):
    if tracker is not None:
        (tmp_path / "latest_checkpointed_iteration.txt").write_text(tracker)
    assert is_unfinished(Place(tmp_path, "iter_0000007")) == waits


def test_a_schedule_fires_and_picks_up_a_new_checkpoint(alone):
    save_iteration(alone, 100)
    with alone.serving("schedule", *write_batch(alone, NIGHTLY)) as history:
        eventually((alone.folder / "exports/iter_0000100").exists, 300)
        save_iteration(alone, 200)
        eventually((alone.folder / "exports/iter_0000200").exists, 300)
        (deployment,) = history.ask("deployments")
        fired = [run for run in history.flow_runs() if run["deployment_id"] == deployment["id"]]
        assert len(fired) >= 2 and all(run["auto_scheduled"] for run in fired)
    assert ckptflow.diff(alone.folder / "model", alone.folder / "exports/iter_0000200").same


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("jobs: [{target.pt: 2}]", "job 1: There is no key target.pt"),
        ("jobs: [{source.path: 'a*', output.path: out}]", "needs {name}"),
        ("job: []", "needs `jobs`"),
        ("jobs: [{model: tiny}]\ninterval: soon", "interval is seconds"),
        ("jobs: [{model: tiny}]\ncorn: x", "has the key corn"),
        ("jobs: [{", "not valid YAML"),
        ("jobs: [{model: tiny}]\njobs: [{model: gpt2}]", "the key jobs twice"),
        ("jobs: [{model: tiny, model: gpt2}]", "the key model twice"),
    ],
)
def test_a_bad_batch_is_refused_before_any_job_runs(alone, text, expected):
    assert expected in alone.error("batch", *write_batch(alone, text))
    assert not alone.home.exists()


def executed(address):
    """How many tasks each worker has run."""
    with distributed.Client(address) as client:
        return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_dask_gives_the_same_checksums_as_threads(shell, history):
    expected = sums(
        ckptflow.convert(shell.folder / "model", shell.folder / "t", "megatron", tp=4).path
    )
    job = ("convert", "source.path=model", "target=megatron_tp4", "runner=dask", SMALL_SLABS)
    port = free_port()
    address, local = f"tcp://127.0.0.1:{port}", ["--host", "127.0.0.1", "--no-dashboard"]
    local += ["--dashboard-address", "127.0.0.1:0"]
    commands = [
        ["scheduler", "--port", str(port)],
        *[["worker", address, "--nthreads", "1", "--no-nanny"]] * 2,
    ]
    logs = [shell.folder / f"dask{number}.log" for number in range(3)]
    cluster = []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                arguments = [sys.executable, "-m", "dask", *command, *local]
                cluster.append(
                    subprocess.Popen(arguments, cwd=shell.folder, env=shell.env, stderr=file)
                )
        eventually(lambda: all("Registered to" in log.read_text() for log in logs[1:]))
        shell.run(*job, f"runner.address={address}", "output.path=remote")
        assert all(executed(address).values())
    finally:
        for process in cluster:
            process.kill()
            process.wait()
    assert sums(shell.folder / "remote") == expected
    assert set(history.states(history.latest()).values()) <= {"Completed", "Cached"}

    assert (
        "Finished in state" not in shell.run(*job, "runner.workers=2", "output.path=local").stderr
    )
    assert sums(shell.folder / "local") == expected
