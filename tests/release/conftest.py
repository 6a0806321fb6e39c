import io
import subprocess
import sys
import tarfile

import pytest

from tests.commands.harness import ROOT, Shell

RELEASE = "7b656e331d40107fa71e059f4f23bacb05c4911b"  # 0.1.0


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
def shells(release_code, tmp_path):
    """The release's commands and today's, in one folder and with one history."""
    then, now = (Shell(tmp_path, tmp_path / "prefect") for _ in range(2))
    then.env["PYTHONPATH"] = str(release_code)
    return then, now
