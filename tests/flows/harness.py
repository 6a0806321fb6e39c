"""Runs the commands as users do: in processes of their own, against a real Prefect server."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[2]
SMALL_SLABS = "runner.slab_size=200KB"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sums(folder):
    return (folder / "SHA256SUMS").read_text()


def manifest(folder):
    return json.loads((folder / "conversion.json").read_text())


class Shell:
    def __init__(self, folder, prefect_home, python=sys.executable):
        self.folder, self.home, self.python = folder, prefect_home, python
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("PREFECT", "CKPTFLOW"))
        }
        self.env = inherited | {"PYTHONPATH": str(ROOT), "PREFECT_HOME": str(prefect_home)}

    def start(self, command, *arguments, fault=None, **env):
        """``fault`` names one in faults.py, with its argument."""
        module = ["tests.flows.faults", *fault] if fault else ["flows." + command]
        return subprocess.Popen(
            [self.python, "-m", *map(str, module), *map(str, arguments)],
            cwd=self.folder,
            env=self.env | env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def run(self, command, *arguments, status=0, **options):
        with self.start(command, *arguments, **options) as process:
            try:
                out, err = process.communicate(timeout=400)
            finally:
                process.kill()
        assert process.returncode == status, out + err
        assert "Traceback" not in out + err, out + err
        return subprocess.CompletedProcess(arguments, status, out, err)

    def json(self, command, *arguments, **options):
        return json.loads(self.run(command, *arguments, "--json", **options).stdout)

    def error(self, command, *arguments, status=1, **options):
        return self.run(command, *arguments, status=status, **options).stderr

    @contextmanager
    def serving(self, command, *arguments):
        """``ui`` or ``schedule``, from its first line until it is stopped."""
        port = free_port()
        with self.start(command, *arguments, f"port={port}") as process:
            try:
                assert f"127.0.0.1:{port}" in process.stdout.readline(), process.stderr.read()
                children = psutil.Process(process.pid).children(recursive=True)
                yield History(port, process)
            finally:
                process.terminate()
                process.communicate(timeout=60)
        eventually(lambda: all(map(is_gone, children)))


class History:
    def __init__(self, port, process):
        self.url, self.process = f"http://127.0.0.1:{port}", process

    def send(self, method, path, **body):
        url = f"{self.url}/api/{path}"

        def answered():  # a busy SQLite gives 503, which Prefect's own client retries too
            reply = httpx.request(method, url, json=body or None, timeout=60, trust_env=False)
            return reply.status_code != httpx.codes.SERVICE_UNAVAILABLE and reply

        return eventually(answered)

    def story(self, run, last="Finished"):
        """The run's log, once the server has its last line."""

        def whole():
            logs = sorted(self.of("logs", run), key=lambda log: log["timestamp"])
            return last in (text := "\n".join(log["message"] for log in logs)) and text

        return eventually(whole)

    def ask(self, kind, **query):
        return self.send("POST", f"{kind}/filter", **query).raise_for_status().json()

    def flow_runs(self):
        """Newest first."""
        runs = self.ask("flow_runs", sort="START_TIME_DESC")
        return [run for run in runs if run["start_time"]]

    def latest(self):
        return self.flow_runs()[0]

    def of(self, kind, run):
        if kind == "logs":
            return self.ask(kind, logs={"flow_run_id": {"any_": [run["id"]]}})
        return self.ask(kind, flow_runs={"id": {"any_": [run["id"]]}})

    def states(self, run, last="verify"):
        """Each task run's final state by name, once the server has stored the last of them."""

        def settled():
            runs = self.of("task_runs", run)
            ended = all(task["state_type"] not in ("PENDING", "RUNNING") for task in runs)
            states = {task["name"]: task["state_name"] for task in runs}
            return ended and last in states and states

        return eventually(settled)
