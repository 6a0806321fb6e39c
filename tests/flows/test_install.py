"""The wheel without torch, and the last commit, each work in a fresh environment."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.flows.harness import ROOT, Shell, eventually, manifest

pytestmark = pytest.mark.install
WITHOUT_TORCH = """
import ckptflow
assert ckptflow.convert("checkpoints/tiny", "from_python", quantize="fp8").manifest
for call in (
    lambda: ckptflow.open_checkpoint("checkpoints/tiny").tensor("embed"),
    lambda: ckptflow.convert("checkpoints/tiny", "never", transform=print),
    lambda: ckptflow.convert("checkpoints/tiny", "never", verify="load"),
):
    try:
        call()
    except ckptflow.CkptflowError as error:
        print(error)
"""


class Environment(Shell):
    """An empty one, outside the checkout."""

    def __init__(self, folder):
        super().__init__(folder, folder / "prefect", folder / "env/bin/python")
        del self.env["PYTHONPATH"]
        self.env["PATH"] = f"{folder}/env/bin:{self.env['PATH']}"
        self.call(sys.executable, "-m", "venv", "env")

    def call(self, *command, cwd="."):
        done = subprocess.run(
            command, cwd=self.folder / cwd, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def assert_the_main_job_runs(shell):
    folder = shell.folder
    shell.call("ckptflow", "sample", "model=tiny")
    assert "verified" in shell.run("convert", "model=tiny", "target=megatron_tp4").stdout

    (folder / "tasks.py").write_text("raise SystemExit('the wrong tasks was imported')")
    (folder / "mine/target").mkdir(parents=True)
    (folder / "mine/target/cluster.yaml").write_text("layout: megatron\ntp: 2\npp: 2\n")
    shell.call("ckptflow", "convert", "model=tiny", "target=cluster", "--config-dir", "mine")
    verification = manifest(folder / "outputs/tiny/megatron_tp2_pp2")["verification"]
    assert verification["verdict"] == "verified"
    assert "up to date" in shell.call("ckptflow", "convert", "model=tiny", "target=megatron_tp4")
    (folder / "tasks.py").unlink()


def test_the_last_commit(tmp_path):
    shell = Environment(tmp_path)
    shell.call("pip", "install", "--quiet", "-c", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}")
    assert_the_main_job_runs(shell)


def test_every_command_runs_in_the_dockerfiles_install_without_torch(tmp_path):
    shell, dockerfile = Environment(tmp_path), (ROOT / "examples/docker/Dockerfile").read_text()
    (tmp_path / "src").mkdir()
    for instruction, text in re.findall(r"(?m)^(COPY|RUN) (.*)", dockerfile):
        if instruction == "RUN":  # the second builds the wheel
            shell.call(*text.split(), cwd="src")
            continue
        *names, destination = text.split()
        for name in names:
            copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
            copy(ROOT / name, tmp_path / "src" / destination)
    shutil.rmtree(tmp_path / "src")
    assert "torch" not in shell.call("pip", "list")
    assert_the_main_job_runs(shell)

    output = "outputs/tiny/megatron_tp4"
    (tmp_path / "jobs.yaml").write_text("jobs: [{model: tiny, verify: logits, output.path: hf}]")
    with shell.serving("ui") as history:
        assert "1 converted" in shell.run("batch", "jobs.yaml").stdout
        assert "the same bytes" in shell.run("replay", output, "output.path=again").stdout
        assert history.flow_runs()
    with shell.serving("schedule", "jobs.yaml") as history:
        eventually(lambda: history.ask("deployments"))
    assert "v1:" in shell.run("inspect", output, "--fingerprint").stdout
    assert "intact" in shell.run("verify", output).stdout
    assert "bit-identical" in shell.run("diff", "hf", output).stdout
    assert shell.json("clean")["unfinished"] == {}
    assert "ckptflow" in shell.call("ckptflow", "complete")
    refusals = shell.call("python", "-c", WITHOUT_TORCH).splitlines()
    assert len(refusals) == 3 and all("torch" in line for line in refusals)
