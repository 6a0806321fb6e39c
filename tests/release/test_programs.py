"""Programs, configs and histories from the time of each release."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.flows.harness import ROOT, manifest

pytestmark = pytest.mark.flows

# Uses every name of docs/python.md, and prints what a caller could see.
PROGRAM = """
import json, sys
import ckptflow

source, folder = sys.argv[1:]
opened = ckptflow.open_checkpoint(source, model={"num_heads": 12})
done = ckptflow.convert(
    source, f"{folder}/a", "megatron", model={"num_layers": 4}, tokenizer=None,
    replica_tolerance=0.01, checklist=False, verify="logits", overwrite=True,
    tp=2, pp=2, vpp=1, ep=1, first_stage_layers=1, last_stage_layers=3, norms="local",
    dtype="bfloat16",
)
meta = ckptflow.convert(source=source, output=f"{folder}/b", target="meta", tp=2,
                        embedding_split="width")
ckptflow.convert(meta.path, f"{folder}/c", max_shard_size="1MB")
path, up_to_date, record = ckptflow.convert(meta.path, f"{folder}/c", "hf", max_shard_size="1MB")
difference = ckptflow.diff(a=source, b=done.path, model=None)
try:
    ckptflow.convert(source, f"{folder}/d", "megatron", tp=5)
except ckptflow.CkptflowError:
    refused = True
for varying in ("created", "versions", "files", "launch_flags", "notes", "warnings"):
    done.manifest[varying] = type(done.manifest[varying]).__name__
done.manifest.pop("working_folder", None)  # each release runs in its own
del done.manifest["verification"]["logits"]["max_difference"]
print(json.dumps({
    "opened": [opened.layout, opened.family, opened.shapes, opened.fingerprint()],
    "architecture": opened.architecture,
    "tensor": opened.tensor("layers.0.q").sum().item(),
    "converted": [done.path.name, done.up_to_date, path.name, up_to_date, refused],
    "manifest": done.manifest,
    "diff": [difference.same, difference.compared, difference.fields, difference.causes],
    "tensors": [[t.name, t.description, t.max_difference] for t in difference.tensors],
    "version": type(ckptflow.__version__).__name__,
}))
"""
RESOLVED_CONFIGS = """
import json
try:
    from flows.cli import config, job
except ImportError:  # in 0.1.0
    from flows.support import config, job
overrides = [f"{group}={name}" for group in config.GROUPS for name in config.choices(group)]
resolved = {each: config.compose(["source.path=exp", each]) for each in overrides}
print(json.dumps({each: [c, job.default_output(c)] for each, c in resolved.items()}))
"""


def printed(code, program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=code, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_still_there(then, now, place="the result"):
    """Keys may be added; nothing that was there may change."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{place} has lost {key}"
            assert_still_there(value, now[key], f"{place}.{key}")
    elif place.endswith(".revision"):  # which says what release wrote a manifest
        assert now >= then, place
    elif isinstance(then, list):
        for number, (before, after) in enumerate(zip(then, now, strict=True)):
            assert_still_there(before, after, f"{place}[{number}]")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), place


def test_a_program_written_for_the_python_api(release, hf_model, tmp_path):
    then = printed(release.code, PROGRAM, hf_model(), tmp_path / "then")
    assert_still_there(then, printed(ROOT, PROGRAM, hf_model(), tmp_path / "now"))


def test_every_key_default_preset_and_default_path(release):
    assert_still_there(printed(release.code, RESOLVED_CONFIGS), printed(ROOT, RESOLVED_CONFIGS))


def test_commands_configs_and_history(release, shells, hf_model):
    then, now = shells
    shutil.copytree(hf_model(), now.folder / "model")
    (now.folder / "mine/target").mkdir(parents=True)
    (now.folder / "mine/target/cluster.yaml").write_text("layout: megatron\ntp: 2\npp: 2\n")
    (now.folder / "mine/batch").mkdir()
    jobs = "jobs:\n- {source.path: model, target: cluster}\n- {model: tiny, target: meta}\n"
    (now.folder / "mine/batch/nightly.yaml").write_text(jobs)
    then.run("sample", "model=tiny")
    then.run("batch", "batch=nightly", "--config-dir", "mine")
    output = "outputs/model/megatron_tp2_pp2"
    described = [json.loads(shell.run("inspect", output, "--json").stdout) for shell in shells]
    assert set(described[0].pop("targets")) <= set(described[1]["targets"])
    assert_still_there(described[0] | {"notes": described[1]["notes"]}, described[1])
    with now.serving("ui") as history:
        stored = {run["id"] for run in history.flow_runs()}
        table = now.run("batch", "batch=nightly", "--config-dir", "mine").stdout
        assert table.partition("Result")[2].count("up to date") == 2
        assert len(stored) == 3
        assert stored < {run["id"] for run in history.flow_runs()}
    assert manifest(now.folder / output)["versions"]["ckptflow"] == release.version
    assert "intact" in now.run("verify", output).stdout
    assert "same model" in now.run("diff", "model", output).stdout
    now.run("diff", "model", "checkpoints/tiny", status=1)
    now.run("verify", "model", status=2)
