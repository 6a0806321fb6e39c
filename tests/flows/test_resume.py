import json
import signal

import psutil
import pytest

import ckptflow
from tests.flows.harness import SMALL_SLABS, eventually, is_gone, sums

pytestmark = pytest.mark.flows

JOB = ("convert", "source.path=model", "target=megatron_tp2", "output.path=out", SMALL_SLABS)
ONE_AT_A_TIME = "runner.workers=1"
MIDWAY = 70  # of some 150 writes


@pytest.fixture(scope="module")
def unbroken(hf_model, tmp_path_factory):
    return sums(
        ckptflow.convert(hf_model(), tmp_path_factory.mktemp("o") / "o", "megatron", tp=2).path
    )


def saves(history):
    states = history.states(history.latest())
    return [state for name, state in states.items() if name.startswith("save")]


def held(shell, *more):
    process = shell.start(*JOB, ONE_AT_A_TIME, *more, fault=("hold", MIDWAY))
    eventually(lambda: (shell.folder / "holding").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process


def test_kill_and_resume(shell, history, unbroken):
    shell.run(*JOB, ONE_AT_A_TIME, fault=("kill", MIDWAY), status=-signal.SIGKILL)
    killed = history.latest()["id"]
    assert not (shell.folder / "out").exists()
    assert "done by an earlier run" in shell.run(*JOB).stderr
    assert set(saves(history)) == {"Cached", "Completed"}
    assert sums(shell.folder / "out") == unbroken
    assert not list(shell.folder.glob(".out*"))
    assert next(r for r in history.flow_runs() if r["id"] == killed)["state_name"] == "Crashed"


def test_a_finished_slab_that_was_damaged_is_written_again(shell, unbroken):
    shell.run(*JOB, ONE_AT_A_TIME, fault=("kill", MIDWAY), status=-signal.SIGKILL)
    staged = next(shell.folder.glob(".out.ckptflow/staging-*/release/mp_rank_00/*.pt"))
    staged.write_bytes(bytes(staged.stat().st_size))
    shell.run(*JOB, "verify=none")
    assert sums(shell.folder / "out") == unbroken


def test_a_full_disk_keeps_the_earlier_checkpoint(shell, history, unbroken):
    earlier = sums(ckptflow.convert(shell.folder / "model", shell.folder / "out", "meta").path)
    job = (*JOB, "output.overwrite=true")
    assert "No space left" in shell.error(*job, ONE_AT_A_TIME, fault=("full", MIDWAY))
    assert {task["run_count"] for task in history.of("task_runs", history.latest())} <= {0, 1}
    assert sums(shell.folder / "out") == earlier
    shell.run("verify", "out")
    shell.run(*job)
    assert set(saves(history)) == {"Cached", "Completed"}
    assert sums(shell.folder / "out") == unbroken


def test_a_kill_between_the_two_renames_loses_nothing(shell, unbroken):
    earlier = sums(ckptflow.convert(shell.folder / "model", shell.folder / "out", "meta").path)
    shell.run(*JOB, "output.overwrite=true", fault=("kill_publishing", 0), status=-signal.SIGKILL)
    assert ckptflow.convert(shell.folder / "model", shell.folder / "out", "meta").up_to_date
    assert sums(shell.folder / "out") == earlier
    shell.run(*JOB, "output.overwrite=true")
    assert sums(shell.folder / "out") == unbroken


def test_free_space_is_checked_before_writing(shell):
    size = 1 << 42  # a sparse file, larger than any test machine's disk
    entry = {"dtype": "F64", "shape": [size // 8], "data_offsets": [0, size]}
    header = json.dumps({"w": entry}).encode()
    with (shell.folder / "huge.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    assert "needs 4.4 TB" in shell.error(
        "convert", "source.path=huge.safetensors", "output.path=out"
    )
    assert not list(shell.folder.glob("*out"))
    (shell.folder / "huge.safetensors").unlink()


def test_a_passing_fault_is_retried_and_bad_input_is_not(shell, history, unbroken):
    shell.run(*JOB, "runner.retry_delay=0.1", fault=("hiccup", MIDWAY))
    history.states(history.latest())
    retried = [t["name"] for t in history.of("task_runs", history.latest()) if t["run_count"] > 1]
    assert len(retried) == 1 and retried[0].startswith("save")
    assert sums(shell.folder / "out") == unbroken

    error = shell.error("convert", "source.path=model", "source.checklist=true")
    assert "checklist.chk" in error
    assert history.states(history.latest(), "check_source")["check_source"] == "Failed"
    assert {task["run_count"] for task in history.of("task_runs", history.latest())} <= {0, 1}
    assert history.latest()["state_name"] == "Failed"


def test_two_runs_at_once_cannot_mix(shell, unbroken):
    with held(shell) as first:
        second = ("convert", "source.path=model", "output.path=out", "output.overwrite=true")
        try:
            assert "Another run is writing" in shell.error(*second)
        finally:
            (shell.folder / "go").touch()
        assert first.wait(180) == 0
    assert sums(shell.folder / "out") == unbroken


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_it_resumes(shell, history, unbroken, number):
    with held(shell) as process:
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode > 0
    stopped = history.latest()["id"]
    shell.run(*JOB)
    assert set(saves(history)) == {"Cached", "Completed"}
    assert sums(shell.folder / "out") == unbroken
    assert next(r for r in history.flow_runs() if r["id"] == stopped)["state_name"] == "Crashed"


def test_history_is_whole_without_a_standing_server_and_none_is_left_behind(alone):
    for number in (signal.SIGKILL, signal.SIGINT):
        with held(alone) as process:
            servers = psutil.Process(process.pid).children(recursive=True)
            assert servers
            process.send_signal(number)
        eventually(lambda servers=servers: all(map(is_gone, servers)))
        (alone.folder / "holding").unlink()
        (staging,) = alone.folder.glob(".out.ckptflow/staging-*")
        for file in staging.rglob("*.pt"):  # so that the next run writes as much again
            file.unlink()
    alone.run(*JOB, "output.path=whole")

    with alone.serving("ui") as history:
        whole, *stopped = history.flow_runs()
        assert [run["state_name"] for run in (whole, *stopped)] == [
            "Verified",
            "Crashed",
            "Crashed",
        ]
        for run in stopped:
            assert not {t["state_type"] for t in history.of("task_runs", run)} & {
                "PENDING",
                "RUNNING",
            }
        tasks = history.of("task_runs", whole)
        names = sorted(task["name"] for task in tasks if task["name"].startswith("save-"))
        assert names == sorted(f"save-{number + 1}" for number in range(len(names)))
        assert len(tasks) > 15 and "verify" in {task["name"] for task in tasks}
        assert {task["state_type"] for task in tasks} == {"COMPLETED"}
        assert [task["name"] for task in tasks if not any(task["task_inputs"].values())] == ["load"]
        assert any(log["message"].startswith("Verdict") for log in history.of("logs", whole))
