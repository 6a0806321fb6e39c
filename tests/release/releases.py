"""The code of each release, from the git history."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

from tests.flows.harness import ROOT

COMMITS = {
    "0.1.0": "7b656e331d40107fa71e059f4f23bacb05c4911b",
    "0.2.0": "f054bf238f12c4548d99f501dcab419965f3f60d",
}
_CONVERT = """
import ast, sys, ckptflow
assert ckptflow.__file__.startswith(sys.argv[1]) and ckptflow.__version__ == sys.argv[2]
for call in ast.literal_eval(sys.argv[3]):
    ckptflow.convert(**call)
"""


class Release(NamedTuple):
    version: str
    code: Path

    def convert(self, *calls):
        """Have the release run ``ckptflow.convert(**call)`` for each call."""
        plain = [{k: str(v) if isinstance(v, Path) else v for k, v in c.items()} for c in calls]
        command = [sys.executable, "-c", _CONVERT, self.code, self.version, repr(plain)]
        subprocess.run(command, cwd=self.code, check=True)


def check_out(version, folder):
    archive = subprocess.run(["git", "archive", COMMITS[version]], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"These tests need the whole git history: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return Release(version, folder)
