import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

# Before Prefect or transformers is imported by any test.
os.environ |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import pytest

from ckptflow import steps
from tests import models
from tests.flows.harness import ROOT

RELEASE = "7b656e331d40107fa71e059f4f23bacb05c4911b"  # 0.1.0


@pytest.fixture(scope="session")
def hf_model(tmp_path_factory):
    """``hf_model("qwen3")`` is that tiny model's shared folder: copy it before changing it."""
    folders = {}

    def folder(name="llama"):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp("hf") / name
            models.save(name, folders[name])
        return folders[name]

    return folder


@pytest.fixture(scope="session")
def release_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"These tests need the whole git history: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def in_release(release_code):
    """``in_release(calls)`` has the release run ``convert(**call)`` for each."""
    program = """
import ast, sys, ckptflow
assert ckptflow.__version__ == "0.1.0" and ckptflow.__file__.startswith(sys.argv[1])
for call in ast.literal_eval(sys.argv[2]):
    ckptflow.convert(**call)
"""

    def convert(*calls):
        plain = [{k: str(v) if hasattr(v, "parent") else v for k, v in c.items()} for c in calls]
        command = [sys.executable, "-c", program, release_code, repr(plain)]
        subprocess.run(command, cwd=release_code, check=True)

    return convert


@pytest.fixture
def llama(hf_model, tmp_path):
    """A tiny Llama that the test may change."""
    return shutil.copytree(hf_model(), tmp_path / "llama")


@pytest.fixture
def after_writing(monkeypatch):
    """``after_writing(f)`` has ``f(staging)`` called between the writing and the verification."""
    seal = steps.seal

    def arrange(meddle):
        def seal_then_meddle(plan, model, receipts, staging, tick):
            seal(plan, model, receipts, staging, tick)
            meddle(Path(staging))

        monkeypatch.setattr(steps, "seal", seal_then_meddle)

    return arrange
