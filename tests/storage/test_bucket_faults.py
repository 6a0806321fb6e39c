"""Kills, bad replies, a replaced source, two writers and wrong settings."""

import itertools
import threading
import time
from types import SimpleNamespace

import pytest

import ckptflow
from ckptflow import CkptflowError
from ckptflow.base.errors import TransientError, VerificationError
from ckptflow.storage import lease, remote
from ckptflow.storage.s3 import parts
from tests import support
from tests.flows.harness import ROOT, Shell, sums
from tests.flows.test_history import assert_retried_and_failed
from tests.storage.servers import KEY_ID, SECRET

pytestmark = pytest.mark.s3
TP2 = ("target=megatron_tp2", "runner.slab_size=12MB")
SHORT_LEASE = ("short_lease", 2)
TRACKER = "latest_checkpointed_iteration.txt"


def nth(number, matches, then):
    """Meddles with the request of that number among those that match."""
    count = itertools.count(1)
    return lambda request: then(request) if matches(request) and next(count) == number else None


def assert_whole_and_tidy(bucket, expected, tmp_path):
    fetched = bucket.download("out", tmp_path / "fetched")
    assert sums(fetched) == sums(expected)
    assert support.verify_folder(fetched)[1] == []  # which also finds any other file
    assert not bucket.open_uploads()


def is_copy(request):
    return any(name.lower() == "x-amz-copy-source" for name in request.headers)


KILLS = {
    "beginning uploads": (2, lambda r: r.method == "POST" and "uploads" in r.query),
    "saving": (3, lambda r: r.sends_a_part),
    "completing": (2, lambda r: r.method == "POST" and "uploadId" in r.query),
    "verifying": (
        3,
        lambda r: r.method == "GET" and "/staging-" in r.key and r.key.endswith(".pt"),
    ),
    "deleting the old": (1, lambda r: r.method == "DELETE" and r.key.endswith("SHA256SUMS")),
    "copying": (2, is_copy),
    "before the marker": (1, lambda r: r.method == "PUT" and r.key.endswith(f"out/{TRACKER}")),
    "clearing up": (2, lambda r: r.method == "DELETE" and "/staging-" in r.key),
}


@pytest.mark.parametrize("moment", KILLS)
def test_a_killed_run_goes_on(bucket, relay, shell, large, large_at_tp2, llama, tmp_path, moment):
    ckptflow.convert(llama, bucket / "out", "megatron")
    old = bucket.keys("out")
    job = ("convert", f"source.path={bucket.upload(large, 'in')}", f"output.path={bucket / 'out'}")
    job += (*TP2, "output.overwrite=true")
    with shell.start(*job) as process:
        relay.meddle = nth(*KILLS[moment], lambda _: process.kill() or 500)
        process.communicate(timeout=300)
    assert process.returncode == -9
    visible = [key for key in bucket.keys("out") if not key.startswith(".")]
    if TRACKER in visible:  # then a consumer would load it
        assert visible == old or bucket.get("out/SHA256SUMS").decode() == sums(large_at_tp2)
        assert support.verify_folder(bucket / "out")[1] == []
    relay.seen.clear()
    again = shell.run(*job, fault=SHORT_LEASE)
    assert "verified" in again.stdout
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)
    if moment not in ("beginning uploads", "saving"):
        assert relay.bytes_read(f"{bucket.name}/in/") < 1 << 20


def test_parts_that_are_gone_are_sent_again(bucket, relay, shell, large, large_at_tp2, tmp_path):
    job = ("convert", f"source.path={large}", f"output.path={bucket / 'out'}", *TP2)
    with shell.start(*job) as process:
        relay.meddle = nth(
            1, KILLS["completing"][1], lambda _: time.sleep(2) or process.kill() or 500
        )
        process.communicate(timeout=300)
    (upload, *_) = bucket.open_uploads()
    bucket.client.abort_multipart_upload(
        Bucket="models", Key=upload["Key"], UploadId=upload["UploadId"]
    )
    shell.run(*job, fault=SHORT_LEASE)
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)


def test_another_conversion_clears_what_a_failed_one_left(
    bucket, relay, large, llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    relay.meddle = nth(3, lambda request: request.sends_a_part, lambda _: 503)
    with pytest.raises(TransientError, match="same command"):
        ckptflow.convert(large, bucket / "out")
    assert bucket.open_uploads()
    ckptflow.convert(llama, bucket / "out")
    assert_whole_and_tidy(bucket, support.convert(llama, tmp_path, "hf"), tmp_path)


@pytest.mark.parametrize("moment", ["beginning uploads", "completing"])
def test_an_upload_whose_reply_is_lost_is_not_left_open(
    bucket, relay, large, large_at_tp2, tmp_path, monkeypatch, moment
):
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: None))
    lost = set()

    def lose_the_first_for_each_key(request):
        if KILLS[moment][1](request) and request.key not in lost:
            lost.add(request.key)
            return "lost"
        return None

    relay.meddle = lose_the_first_for_each_key
    ckptflow.convert(large, bucket / "out", "megatron", tp=2)
    assert {"/staging-" in key for key in lost} == {True, False}  # staged, and published
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)


@pytest.mark.parametrize("fault", [503, 429, "cut", "lost"])
def test_every_fifth_reply_fails(bucket, relay, large, large_at_tp2, tmp_path, monkeypatch, fault):
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: None))
    count = itertools.count(1)

    def meddle(request):
        applies = request.method == "GET" or fault != "cut"
        return fault if applies and next(count) % 5 == 0 else None

    source, relay.meddle = bucket.upload(large, "in"), meddle
    ckptflow.convert(source, bucket / "out", "megatron", tp=2)
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)


@pytest.mark.parametrize(
    ("meddle", "named"),
    [(lambda _: "cut", "cut short"), (lambda _: 503, "busy or failing"), (lambda _: 403, "denies")],
)
def test_replies_that_never_mend(bucket, relay, llama, tmp_path, monkeypatch, meddle, named):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(remote, "_RETRY_PAUSES", (0, 0))
    source = bucket.upload(llama, "in")
    relay.meddle = lambda request: meddle(request) if request.key.endswith("safetensors") else None
    message = support.refusal(source, tmp_path)
    assert named in message and SECRET not in message


@pytest.mark.parametrize("moment", [2, 4])
def test_a_source_that_is_replaced_is_an_error(bucket, relay, large, moment):
    source, key = bucket.upload(large, "in"), f"in/{support.WEIGHTS}"
    other = bucket.get(key)[:-4] + bytes(4)
    relay.meddle = nth(moment, lambda r: r.key.endswith(key), lambda _: bucket.put(key, other))
    with pytest.raises(CkptflowError, match="changed while it was being read"):
        ckptflow.convert(source, bucket / "out")
    assert bucket.keys("out") == bucket.open_uploads() == []


def test_an_open_checkpoint_never_reads_a_newer_object(bucket, llama):
    source, key = bucket.upload(llama, "in"), f"in/{support.WEIGHTS}"
    opened = ckptflow.open_checkpoint(source)
    bucket.put(key, bucket.get(key)[:-4] + bytes(4))
    assert ckptflow.open_checkpoint(source).fingerprint() != support.fingerprint(llama)
    with pytest.raises(CkptflowError, match="changed while it was being read"):
        opened.tensor("head")


def test_wrong_bytes_are_never_published(bucket, llama, monkeypatch):
    ckptflow.convert(llama, bucket / "out", "meta")
    before, write = bucket.keys("out"), parts.PartWriter.write

    def zeros(self, file, data, offset):
        write(self, file, memoryview(bytes(len(data))), offset)

    monkeypatch.setattr(parts.PartWriter, "write", zeros)
    with pytest.raises(VerificationError):
        ckptflow.convert(llama, bucket / "out", overwrite=True)
    assert bucket.keys("out") == before and not bucket.open_uploads()


def test_an_object_that_arrives_while_publishing_is_kept(bucket, relay, llama, tmp_path):
    def is_config(request):
        return request.method == "PUT" and request.key.endswith("out/config.json")

    relay.meddle = nth(1, is_config, lambda _: bucket.put("out/config.json", b"mine"))
    with pytest.raises(CkptflowError, match="something else was written there"):
        ckptflow.convert(llama, bucket / "out")
    assert bucket.get("out/config.json") == b"mine"
    bucket.delete("out/config.json")
    assert ckptflow.convert(llama, bucket / "out").up_to_date
    assert_whole_and_tidy(bucket, support.convert(llama, tmp_path, "hf"), tmp_path)


def test_a_second_writer_is_refused(bucket, relay, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 6)
    holding, go = threading.Event(), threading.Event()
    relay.meddle = nth(1, lambda r: r.sends_a_part, lambda _: holding.set() or (go.wait() and None))
    first = threading.Thread(target=ckptflow.convert, args=(llama, bucket / "out"))
    first.start()
    try:
        assert holding.wait(60)
        with pytest.raises(CkptflowError, match="Another run is writing"):
            ckptflow.convert(llama, bucket / "out", "meta", overwrite=True)
    finally:
        go.set()
        first.join()
    assert_whole_and_tidy(bucket, support.convert(llama, tmp_path, "hf"), tmp_path)


def test_a_run_that_lost_its_lease_publishes_nothing(bucket, relay, llama):
    taken = "out/.ckptflow/lease"
    relay.meddle = nth(1, lambda r: r.sends_a_part, lambda _: bucket.put(taken, b"another"))
    with pytest.raises(CkptflowError, match="another took over"):
        ckptflow.convert(llama, bucket / "out")
    assert all(key.startswith(".ckptflow/") for key in bucket.keys("out"))
    assert bucket.get(taken) == b"another"


def test_a_store_that_ignores_conditions_is_refused(bucket, relay, llama):
    relay.meddle = nth(
        2, lambda r: r.method == "PUT", lambda _: bucket.delete("out/.ckptflow/lease")
    )
    with pytest.raises(CkptflowError, match="ignores conditions"):
        ckptflow.convert(llama, bucket / "out")
    assert bucket.keys("out") == []


def test_wrong_settings_are_named_and_no_secret_shows(bucket, relay, shell, history, llama):
    source, wrong = bucket.upload(llama, "in"), "another-secret-for-tests"
    job = ("convert", f"source.path={source}", f"output.path={bucket / 'out'}", "runner.retries=1")
    errors = {
        "refuses these credentials": shell.error(*job, AWS_SECRET_ACCESS_KEY=wrong),
        "InvalidAccessKeyId": shell.error(*job, AWS_ACCESS_KEY_ID="nobody"),
        "denies access": shell.error(*job, AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY=""),
        "ProfileNotFound": shell.error(*job, AWS_PROFILE="absent"),
        "no bucket s3://absent": shell.error(*job, "output.path=s3://absent/out"),
        "There is no bucket": shell.error("inspect", "s3://absent/in", status=2),
        "does not exist": shell.error(*job, f"source.path={source}-not"),
        "may not hold credentials": shell.error(*job, f"source.path=s3://a:{wrong}@models/in"),
        "gs:// is not supported": shell.error(*job, "output.path=gs://models/out"),
    }
    relay.meddle = lambda request: 503 if request.sends_a_part else None
    errors["busy or failing"] = shell.error(*job, "runner.retry_delay=0", AWS_MAX_ATTEMPTS="1")
    assert_retried_and_failed(history, "save-1", "busy or failing", tries=2)
    assert list(shell.json("clean", bucket / "")["unfinished"]) == [bucket / "out"]
    shell.run("clean", bucket / "out", "--delete")
    assert bucket.keys("out") == bucket.open_uploads() == []
    assert [named for named, text in errors.items() if named not in text] == []
    relay.meddle = lambda _: None
    shown = [*errors.values(), shell.run(*job).stdout, bucket.get("out/conversion.json").decode()]
    history.states(history.latest())
    kept = [
        *shell.folder.rglob("*.log"),
        *shell.home.glob("prefect.db*"),
        *shell.home.glob("storage/*"),
    ]
    everything = "".join(shown).encode() + b"".join(path.read_bytes() for path in kept)
    assert not [each for each in (SECRET, KEY_ID, wrong) if each.encode() in everything]


def test_the_commands_a_glob_and_dask(bucket, shell, large, large_at_tp2, llama, tmp_path):
    for step in (1, 2):
        bucket.upload(llama, f"runs/checkpoint-{step}")
    (tmp_path / "configs/batch").mkdir(parents=True)
    jobs = [
        {"source.path": "s3://absent/*"},
        {"source.path": bucket / "runs/checkpoint-*", "output.path": bucket / "exports/{name}"},
    ]
    (tmp_path / "configs/batch/all.yaml").write_text(str({"jobs": jobs}))
    done = shell.run("batch", "batch=all", "--config-dir", "configs", "target=meta", status=1)
    assert "no bucket" in done.stderr
    export = bucket / "exports/checkpoint-2"
    assert "intact" in shell.run("verify", export).stdout
    assert f"{export} (meta, iteration 2)" in shell.run("inspect", export).stdout
    assert "same model" in shell.run("diff", export, llama).stdout
    job = ("convert", f"source.path={bucket.upload(large, 'in')}", *TP2)
    planned = shell.run(*job, f"output.path={bucket / 'out'}", "dry_run=true").stdout
    assert "no local disk" in planned and bucket.keys("out") == []
    assert "outputs/in/megatron_tp2" in shell.run(*job).stdout
    shell.run(*job, f"output.path={bucket / 'out'}", "runner=dask")
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)


def test_the_oldest_boto3(bucket, large, large_at_tp2, tmp_path):
    oldest = Shell(tmp_path, tmp_path / "prefect", ROOT / ".venv-oldest/bin/python")
    paths = (f"source.path={bucket.upload(large, 'in')}", f"output.path={bucket / 'out'}")
    oldest.run("convert", *paths, *TP2, "history=false")
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)
