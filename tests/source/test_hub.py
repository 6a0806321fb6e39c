"""The Hub's faults, played by a server on loopback, and dry runs against the real one."""

import errno
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import huggingface_hub
import pytest

import ckptflow
from ckptflow.base.errors import CkptflowError, is_retryable
from ckptflow.source import hub
from ckptflow.source.settings import Source
from ckptflow.storage import Stamp, remote
from ckptflow.storage.hub import HubFiles, hub_errors
from tests import support
from tests.flows.harness import ROOT, Shell, manifest, sums

SMOL, COMMIT = "hf://HuggingFaceTB/SmolLM2-135M-Instruct", "0123456789" * 4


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
    assert is_retryable(raised.value) == passing


def test_disk_faults_that_can_pass():
    codes = (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.ENOENT, errno.EACCES)
    assert [is_retryable(OSError(code, "")) for code in codes] == [True, True, False, False, False]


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
    assert not list(tmp_path.rglob("*.safetensors"))


def test_smollm2_is_streamed_and_is_the_same_as_downloaded(tmp_path):
    shell, cache = Shell(tmp_path, tmp_path / "prefect"), {"HF_HUB_CACHE": str(tmp_path / "cache")}
    job = ("convert", f"source.path={SMOL}", "target=megatron", "target.tp=3", "output.path=out")
    assert "verified" in shell.run(*job, "source.stream=true", **cache).stdout
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/**/*")) < 1 << 20
    assert re.fullmatch(SMOL + "@[0-9a-f]{40}", manifest(tmp_path / "out")["source"]["hub"])
    downloaded = ckptflow.convert(SMOL, tmp_path / "downloaded", "megatron", tp=3)
    assert sums(downloaded.path) == sums(tmp_path / "out")
    assert ckptflow.convert(SMOL, downloaded.path, "megatron", tp=3, stream=True).up_to_date
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("words", "passing"),
    [
        (
            "CAS service error : Reqwest Error: HTTP status server error (503 Service Unavailable)",
            True,
        ),
        ("Task error: CAS Client Error: Request failed after 5 retries, https://a/b?signed", True),
        ("CAS service error : HTTP status client error (403 Forbidden), https://a/b?signed", False),
        ("Data processing error: CAS service error : IO Error: No space left on device", False),
    ],
)
def test_xets_errors_are_told_by_their_words(words, passing):
    with pytest.raises(CkptflowError) as raised, hub_errors("hf://org/name"):
        raise RuntimeError(words)
    assert is_retryable(raised.value) == passing and "signed" not in str(raised.value)


def test_a_fault_of_ours_is_not_blamed_on_the_hub():
    with pytest.raises(RuntimeError), hub_errors("hf://org/name"):
        raise RuntimeError("dictionary changed size during iteration")


@pytest.mark.parametrize(
    ("lost", "named"),
    [("*-00002-*", "model-00002-of-00002"), ("model*", "the weights"), ("*", "every file")],
)
def test_offline_an_incomplete_snapshot_is_named(llama, tmp_path, monkeypatch, lost, named):
    home = tmp_path / "cache/models--org--name"
    snapshot = ckptflow.convert(llama, home / "snapshots" / COMMIT, shards=2).path
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert ckptflow.diff("hf://org/name", llama).same
    for path in snapshot.glob(lost):
        path.unlink()
    assert f"offline: the cache lacks {named}" in support.refusal("hf://org/name", tmp_path)


@contextmanager
def serving(answer):
    """``answer(path, headers)`` gives a status, headers and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path, self.headers)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("heeds_ranges", [True, False])
def test_streaming_through_signed_addresses(llama, tmp_path, heeds_ranges):
    tokens = {"hub": [], "store": []}

    def the_hub(path, headers):
        tokens["hub"].append(headers["Authorization"])
        if "/resolve/" in path:
            assert f"/{COMMIT}/" in path
            return 302, {"Location": f"{store}/{path.rpartition('/')[2]}?signature"}, b""
        if f"/tree/{COMMIT}" in path:
            sizes = ({"path": p.name, "size": p.stat().st_size} for p in llama.iterdir())
            return 200, {}, json.dumps([{"type": "file", "oid": ""} | s for s in sizes]).encode()
        files = [{"rfilename": p.name} for p in llama.iterdir()]
        return 200, {}, json.dumps({"id": "org/name", "sha": COMMIT, "siblings": files}).encode()

    def the_store(path, headers):
        tokens["store"].append(headers["Authorization"])
        whole = (llama / path[1:].partition("?")[0]).read_bytes()
        start, last = map(int, re.findall(r"\d+", headers["Range"]))
        if not heeds_ranges:
            return 200, {}, whole
        stated = {"Content-Range": f"bytes {start}-{last}/{len(whole)}"}
        if start and not faults:  # an address that has expired, and then a body that is cut
            return faults.append(403) or (403, {}, b"")
        if start and faults == [403]:
            return faults.append("cut") or (
                206,
                stated | {"Content-Length": last + 1 - start},
                b"x",
            )
        return 206, stated, whole[start : last + 1]

    faults, shell = [], Shell(tmp_path, tmp_path / "prefect")
    job = ("convert", "source.path=hf://org/name", "source.stream=true", "history=false")
    with serving(the_store) as store, serving(the_hub) as address:
        env = {"HF_ENDPOINT": address, "HF_TOKEN": "a-dummy-token", "HF_HOME": str(tmp_path / "hf")}
        done = shell.run(*job, "output.path=out", status=0 if heeds_ranges else 1, **env)
    assert set(tokens["store"]) == {None} and "Bearer a-dummy-token" in tokens["hub"]
    assert "signature" not in done.stdout + done.stderr
    if heeds_ranges:
        assert faults == [403, "cut"] and ckptflow.diff(tmp_path / "out", llama).same
    else:
        assert "does not answer ranges" in done.stderr


def test_an_address_that_is_bound_to_its_range_and_a_429_with_a_wait(llama, tmp_path, monkeypatch):
    waits, statuses = [], []
    monkeypatch.setattr(remote.interrupted, "wait", waits.append)
    whole, path = (
        (llama / support.WEIGHTS).read_bytes(),
        f"hf://org/name@{COMMIT}/{support.WEIGHTS}",
    )

    def the_hub(_, headers):
        if not waits:
            return 429, {"RateLimit": '"resolvers";r=0;t=77'}, b""
        return 302, {"Location": f"{store}/file?{headers['Range']}"}, b""

    def the_store(address, headers):
        statuses.append(206 if address.endswith(headers["Range"]) else 403)
        start, last = map(int, re.findall(r"\d+", headers["Range"]))
        return statuses[-1], {"Content-Range": f"bytes {start}-{last}/*"}, whole[start : last + 1]

    with serving(the_store) as store, serving(the_hub) as address:
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_, **__: f"{address}/resolve")
        monkeypatch.setattr(HubFiles, "stamp", lambda *_: Stamp(len(whole), 0, 0))
        files = HubFiles()
        assert b"".join(files.fetch(path, COMMIT, n, n + 9) for n in range(0, 45, 9)) == whole[:45]
    assert waits == [77] and statuses == [206, 403, 206, 206, 206, 206]
