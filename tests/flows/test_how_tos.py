"""The manual's commands, run as they are written. A block marked ``console`` is not run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

import ckptflow
from tests import models, support, vision_models
from tests.flows.harness import ROOT, Shell, manifest
from tests.plugins.common import rename_class
from tests.source import computed_files
from tests.storage.conftest import relay, s3_port

__all__ = ["relay", "s3_port"]
SIZES = {"intermediate_size": 64, "num_hidden_layers": 2, "hidden_size": 96}  # which quantise


def follow(shell, page, first_block=0):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / page).read_text())
    return run_script(shell, "".join(blocks[first_block:]))


def run_script(shell, script):
    path = os.pathsep.join(
        [str(shell.folder / "bin"), str(Path(sys.executable).parent), os.defpath]
    )
    done = subprocess.run(
        ["bash", "-exc", script],
        cwd=shell.folder,
        env=shell.env | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def users_files(tmp_path_factory):
    """The folders that the how-tos name, with tiny models in them."""
    home = tmp_path_factory.mktemp("user")
    llama = models.save_tokenizer(models.save("llama", home / "models/llama", **SIZES))
    moe = models.decoder("qwen3_moe", moe_intermediate_size=64).bfloat16()
    moe.save_pretrained(home / "models/qwen3-moe")
    models.save_tokenizer(home / "models/qwen3-moe")
    vision_models.save("qwen3_vl", home / "models/qwen3-vl")
    rename_class(shutil.copytree(llama, home / "models/mine"))
    (home / "adapters").mkdir()
    computed_files.adapter(llama, home / "adapters/chat")
    ckptflow.convert(llama, home / "runs/megatron", "megatron", tp=2, iteration=10)
    for step in (20, 100, 200, 300):
        folder = home / f"runs/sft/checkpoint-{step}"
        models.decoder("llama", seed=step, **SIZES).save_pretrained(folder)
        save_gguf_tokenizer(folder)
        (folder / "trainer_state.json").write_text("{}")
    shutil.copytree(ROOT / "examples/nightly", home / "examples/nightly")
    return home


def save_gguf_tokenizer(folder):
    """Byte-level BPE, which llama.cpp has a rule for."""
    inner = tokenizers.ByteLevelBPETokenizer({chr(65 + n): n for n in range(26)}, [])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    fast.save_pretrained(folder)
    return folder


@pytest.fixture
def user(users_files, tmp_path, prefect_home, history):
    return Shell(shutil.copytree(users_files, tmp_path / "user"), prefect_home)


@pytest.mark.flows
def test_the_readme_and_export(user):
    assert "bit-identical" in follow(user, "README.md", first_block=1)
    shutil.rmtree(user.folder / "exports")
    follow(user, "docs/how-to/export.md")
    assert manifest(user.folder / "exports/sft")["source"]["iteration"] == 300
    assert len(manifest(user.folder / "exports/mean")["computed"]["averaged"]) == 3
    support.assert_same_model(user.folder / "exports/pretrained", user.folder / "models/llama")


@pytest.mark.flows
def test_train(user):
    assert follow(user, "docs/how-to/train.md").count("Launch with") == 5


@pytest.mark.flows
def test_lora(user):
    assert "The adapter changed these tensors." in follow(user, "docs/how-to/lora.md")
    assert ckptflow.diff(user.folder / "exports/chat", user.folder / "start/chat").same


@pytest.mark.flows
def test_quantise(user):
    assert follow(user, "docs/how-to/quantise.md").count("with a relative error") == 4
    assert ckptflow.diff(user.folder / "releases/int4", user.folder / "exports/int4").same


@pytest.mark.flows
def test_vision(user):
    follow(user, "docs/how-to/vision.md")
    assert ckptflow.diff(user.folder / "models/qwen3-vl", user.folder / "exports/whole").same


@pytest.mark.flows
def test_own_architecture(user):
    follow(user, "docs/how-to/own-architecture.md")
    assert "MineForCausalLM" in (user.folder / "exports/mine/config.json").read_text()


@pytest.mark.flows
def test_nightly_and_its_slurm_script(user):
    page = "docs/how-to/nightly.md"
    assert (ROOT / "examples/nightly/nightly.yaml").read_text() in (ROOT / page).read_text()
    (user.folder / "bin").mkdir()
    for name in ("lm_eval", "hf", "sbatch"):
        (user.folder / "bin" / name).write_text(f'#!/bin/sh\necho "$@" >> {name}.calls\n')
        (user.folder / "bin" / name).chmod(0o755)
    follow(user, page)
    assert str((user.folder / "exports/latest").readlink()) == "checkpoint-300"
    shutil.copytree(*(user.folder / f"runs/sft/checkpoint-{step}" for step in (20, 400)))
    run_script(user, "bash examples/nightly/export.sbatch")
    assert str((user.folder / "exports/latest").readlink()) == "checkpoint-400"
    for name in ("lm_eval", "hf"):
        calls = (user.folder / f"{name}.calls").read_text()
        assert re.findall(r"checkpoint-(\d+)\n", calls) == ["100", "200", "300", "400"]
    assert "export.sbatch" in (user.folder / "sbatch.calls").read_text()


@pytest.mark.s3
@pytest.mark.parametrize("s3_port", ["minio"], indirect=True)
def test_s3(relay, user):
    assert "intact" in follow(user, "docs/how-to/s3.md")


@pytest.mark.training
def test_the_tutorial(tmp_path):
    shown = follow(Shell(tmp_path, tmp_path / "prefect"), "docs/tutorial.md")
    before, after = map(float, re.search(r"loss went from (\S+) to (\S+)\.", shown).groups())
    assert after < before and "Training changed the weights." in shown
    assert models.load_strictly(tmp_path / "outputs/trained").config.num_hidden_layers == 30
    shutil.rmtree(tmp_path / "outputs")
