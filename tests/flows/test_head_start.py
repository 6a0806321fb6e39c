"""A large conversion begins before Prefect is ready. The ``early`` faults make any model large."""

import signal
from contextlib import contextmanager

import pytest

import ckptflow
from tests import support
from tests.flows.harness import SMALL_SLABS, eventually, free_port, sums

pytestmark = pytest.mark.flows

JOB = ("convert", "source.path=model", "target=megatron_tp2", "output.path=out", SMALL_SLABS)
JOB += ("runner.workers=1", "runner.retry_delay=0")
MIDWAY = 70


def assert_is_right(shell):
    plain = ckptflow.convert(shell.folder / "model", shell.folder / "plain", "megatron", tp=2)
    assert sums(shell.folder / "out") == sums(plain.path)
    assert support.verify_folder(shell.folder / "out")[1] == []
    assert not list(shell.folder.glob(".out*"))


@contextmanager
def start_and_hold(shell):
    """The first thread waits in a write, and the flow has taken over the slabs after that one."""
    with shell.start(*JOB, fault=("early_hold", MIDWAY)) as process:
        try:
            assert "was begun while Prefect was starting" in process.stderr.readline()
            eventually((shell.folder / "holding").exists)
            yield process
        finally:
            process.kill()


def test_the_flow_takes_over_and_has_every_task(shell, history):
    with start_and_hold(shell) as process:
        assert "nother" in shell.error(*JOB, "history=false")
        (shell.folder / "go").touch()
        _, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert "earlier run" not in err
    assert_is_right(shell)
    states = history.states(history.latest())
    assert {name.partition("-")[0] for name in states} >= {
        "load", "rename", "permute_heads", "split_tp", "stage", "check_source", "save", "seal",
        "reopen", "checksum", "verify",
    }  # fmt: skip
    assert {state for name, state in states.items() if name.startswith("save")} == {"Completed"}


def test_a_write_that_failed_before_the_flow_is_retried_in_it(shell, history):
    shell.run(*JOB, fault=("early_hiccup", 2))
    assert_is_right(shell)
    history.states(history.latest())
    tasks = history.of("task_runs", history.latest())
    assert [task["name"] for task in tasks if task["run_count"] == 2] == ["save-1"]


def test_a_stopped_run_is_resumed(shell, history):
    with start_and_hold(shell) as process:
        run = history.latest()
        eventually(lambda: any("save" in task["name"] for task in history.of("task_runs", run)))
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert not (shell.folder / "out").exists()
    assert "done by an earlier run" in shell.run(*JOB, "history=false").stderr
    assert_is_right(shell)


def test_nothing_is_published_if_the_server_does_not_answer(shell):
    url = f"http://127.0.0.1:{free_port()}/api"
    assert "does not answer" in shell.error(*JOB, fault=("early", 0), PREFECT_API_URL=url)
    assert not list(shell.folder.glob("*out")) + list(shell.folder.glob(".out*"))
