"""A scheduler and workers in processes of their own, each with its own folder and home."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.flows.harness import eventually, free_port
from tests.storage.test_bucket_faults import TP2, assert_whole_and_tidy, nth

pytestmark = [pytest.mark.s3, pytest.mark.parametrize("s3_port", ["minio"], indirect=True)]
ON_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def test_workers_that_share_no_disk_go_wrong_die_and_return(
    bucket, relay, shell, large, large_at_tp2, tmp_path
):
    port = free_port()
    address, elsewhere = f"tcp://127.0.0.1:{port}", tmp_path / "elsewhere"

    def start(name, *command, **variables):
        (home := elsewhere / name).mkdir(parents=True)
        own = {"HOME": str(home), "PREFECT_HOME": str(home / "prefect"), "TMPDIR": str(home)}
        log = stack.enter_context((home / "log").open("w"))
        arguments = [sys.executable, "-m", "dask", *command, *ON_LOOPBACK]
        process = subprocess.Popen(arguments, cwd=home, env=shell.env | own | variables, stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def start_worker(name, **variables):
        process = start(name, "worker", address, "--nthreads", "1", "--no-nanny", **variables)
        eventually(lambda: "Registered to" in (elsewhere / name / "log").read_text())
        return process

    paths = (f"source.path={bucket.upload(large, 'in')}", f"output.path={bucket / 'out'}")
    job = (
        "convert",
        *paths,
        *TP2,
        "runner=dask",
        f"runner.address={address}",
        "runner.worker_timeout=4",
    )
    with ExitStack() as stack:
        start("scheduler", "scheduler", "--port", str(port))
        first = start_worker("first")
        relay.meddle = nth(1, lambda r: "/slab-2-" in r.key, lambda _: first.kill())
        lost = shell.run(*job, "--json", status=1)
        assert (
            "has no worker. Waiting up to 4 s" in lost.stderr and '"retryable": true' in lost.stdout
        )
        kept = bucket.keys("out")
        assert any("/slab-" in key for key in kept)

        start_worker("second")
        wrong = start_worker("wrong", AWS_ACCESS_KEY_ID="nobody")
        error = shell.error(*job)
        assert error.count("tcp://") == 1 and "InvalidAccessKeyId" in error
        assert set(kept) <= set(bucket.keys("out"))

        wrong.terminate()
        wrong.wait()
        start_worker("third")
        cached = set(shell.home.glob("storage/ckptflow-checksum*"))
        assert "done by an earlier run" in shell.run(*job).stderr
        assert set(shell.home.glob("storage/ckptflow-checksum*")) == cached  # no worker wrote there
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)
