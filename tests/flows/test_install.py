"""The wheel, and the last commit, each work in a fresh environment outside the checkout."""

import subprocess
import sys

import pytest

from tests.flows.harness import ROOT, Shell, manifest

pytestmark = pytest.mark.install


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_runs_the_main_job(tmp_path, kind):
    env = Shell(tmp_path, tmp_path / "prefect").env
    del env["PYTHONPATH"]

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    requirement = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "env")
    python, script = tmp_path / "env/bin/python", tmp_path / "env/bin/ckptflow"
    run(python, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt", requirement)

    run(script, "sample", "model=tiny")
    assert "verified" in run(python, "-m", "flows.convert", "model=tiny", "target=megatron_tp4")

    (tmp_path / "tasks.py").write_text("raise SystemExit('the wrong tasks was imported')")
    (tmp_path / "mine/target").mkdir(parents=True)
    (tmp_path / "mine/target/cluster.yaml").write_text("layout: megatron\ntp: 2\npp: 2\n")
    run(script, "convert", "model=tiny", "target=cluster", "--config-dir", "mine")
    assert (
        manifest(tmp_path / "outputs/tiny/megatron_tp2_pp2")["verification"]["verdict"]
        == "verified"
    )
    assert "up to date" in run(script, "convert", "model=tiny", "target=megatron_tp4")
