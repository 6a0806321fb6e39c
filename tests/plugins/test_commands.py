"""Plugins in the commands: from a config folder, and installed in a fresh environment."""

import subprocess
import sys

import pytest
import torch

from tests import models
from tests.flows.harness import ROOT, SMALL_SLABS, Shell, eventually, manifest, sums
from tests.plugins import common


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, tmp_path / "prefect")


@pytest.mark.flows
def test_every_command_has_the_plugins_of_the_config_folder(shell, llama, tmp_path):
    common.rename_class(llama)
    conf = common.write(tmp_path, my_models=common.RENAMED)
    (conf / "batch").mkdir()
    (conf / "batch/mine.yaml").write_text("jobs: [{source.path: llama, output.path: batched}]")
    job = ("source.path=llama", "target=megatron_tp2", "verify=logits", "history=false")
    assert "docs/plugins.md" in shell.error("convert", *job)

    def run(*arguments):
        return shell.run(*arguments, "--config-dir", conf).stdout

    assert "verified" in run("convert", *job, "output.path=out")
    assert "mine, 4 layers" in run("inspect", "out")
    run("verify", "out")
    assert "bit-identical, assuming that the plugin my_models" in run("diff", "llama", "out")
    assert "the same bytes" in run("replay", "out", "output.path=again", "history=false")
    run("batch", "batch=mine", "history=false")
    assert list(manifest(tmp_path / "batched")["plugins"]) == ["my_models"]
    run("sample", "model=tiny", "model.model_type=mine")
    assert "mine, 4 layers" in run("inspect", "checkpoints/tiny")
    shell.run("verify", "out", CKPTFLOW_CONFIG_DIR=str(conf))
    for command, status in (("verify", 2), ("inspect", 2), ("replay", 1)):
        assert "the plugin 'my_models'" in shell.error(command, "out", status=status)


@pytest.mark.flows
def test_dask_and_the_cache_with_a_block_from_the_config_folder(shell, llama, tmp_path):
    common.taper(llama)
    conf = common.write(tmp_path, mine=common.TAPERED)
    job = ("convert", "source.path=llama", "--config-dir", conf, SMALL_SLABS)
    job += ("model.ffn_sizes=[168,120,72,24]",)
    shell.run(*job, "output.path=dask", "runner=dask", "runner.workers=1")
    shell.run(*job, "output.path=cached")
    assert sums(tmp_path / "dask") == sums(tmp_path / "cached")
    # What was cached for one version of a plugin is not used for another.
    common.write(tmp_path, mine=common.TAPERED.replace("MineForCausalLM", "MINEForCausalLM"))
    shell.run(*job, "output.path=edited")
    assert manifest(tmp_path / "edited")["plugins"] != manifest(tmp_path / "dask")["plugins"]


@pytest.mark.flows
def test_a_scheduled_run_has_the_plugins_of_the_config_folder(shell, llama, tmp_path):
    common.rename_class(llama)
    conf = common.write(tmp_path, my_models=common.RENAMED)
    (conf / "batch").mkdir()
    job = "{source.path: llama, target: megatron_tp2, output.path: out}"
    (conf / "batch/mine.yaml").write_text(f"jobs: [{job}]")
    shell.env["PREFECT_RUNNER_POLL_FREQUENCY"] = "1"
    with shell.serving("schedule", "batch=mine", "--config-dir", conf) as history:
        (deployment,) = eventually(lambda: history.ask("deployments"))
        path = f"deployments/{deployment['id']}/create_flow_run"
        history.send("POST", path, parameters={}).raise_for_status()
        eventually((tmp_path / "out/conversion.json").exists)
    assert list(manifest(tmp_path / "out")["plugins"]) == ["my_models"]


@pytest.mark.install
def test_apertus_in_a_fresh_environment(shell, apertus, tmp_path):
    del shell.env["PYTHONPATH"]

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=shell.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "env")
    pip = (tmp_path / "env/bin/python", "-m", "pip", "install", "--quiet")
    run(*pip, "--constraint", ROOT / "constraints.txt", ROOT, common.EXAMPLE)
    convert = (tmp_path / "env/bin/ckptflow", "convert", "verify=logits")
    split = ("target=megatron", "target.tp=2", "target.pp=2")
    run(*convert, f"source.path={apertus}", *split, "output.path=megatron")
    run(*convert, "source.path=megatron", "output.path=back")
    record = manifest(tmp_path / "megatron")
    assert record["verification"]["level"] == "logits"
    assert record["plugins"]["apertus"].startswith("0.1.0+")
    assert torch.equal(models.logits(tmp_path / "back"), models.logits(apertus))
    run(tmp_path / "env/bin/python", "-c", "import ckptflow; assert ckptflow.verify('megatron')")
