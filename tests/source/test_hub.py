"""The Hub's faults, played by a server on loopback, and dry runs against the real one."""

import errno
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest

from ckptflow.base.errors import CkptflowError, can_pass
from ckptflow.source import hub
from ckptflow.source.settings import Source

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("status", "passing"), [(429, True), (503, True), (None, True), (404, False), (401, False)]
)
def test_only_faults_that_can_pass_are_retried(monkeypatch, status, passing):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if status:  # otherwise the connection just closes
                self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        with pytest.raises(CkptflowError, match="hf://org/name") as raised:
            hub.fetch(Source(path="hf://org/name"))
        server.shutdown()
    assert can_pass(raised.value) == passing


def test_disk_faults_that_can_pass():
    codes = (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.ENOENT, errno.EACCES)
    assert [can_pass(OSError(code, "")) for code in codes] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("flows.convert model=smollm2_135m dry_run=true", "269.1 MB  model.safetensors"),
        ("flows.inspect hf://HuggingFaceTB/SmolLM2-135M-Instruct", "134,515,008 parameters"),
    ],
)
def test_a_dry_run_and_inspect_download_no_weights(tmp_path, arguments, expected):
    command = [sys.executable, "-m", *arguments.split()]
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert expected in done.stdout, done.stderr
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))
