"""What R2 and AWS are documented to do, played by the relay. Neither service is run."""

import time

import pytest

import ckptflow
from ckptflow import CkptflowError, conversion
from ckptflow.base.runner import Runner
from ckptflow.output.settings import Request, make_target
from ckptflow.source.settings import Source
from ckptflow.storage import Place, budget
from ckptflow.storage.s3 import client, uploads
from tests import support
from tests.storage import servers
from tests.storage.test_bucket_faults import assert_whole_and_tidy, is_copy

pytestmark = pytest.mark.s3
ENCRYPTION = {
    "x-amz-server-side-encryption": "aws:kms",
    "x-amz-server-side-encryption-aws-kms-key-id": "alias/models",
}


def header(request, name):
    return next((value for key, value in request.headers.items() if key.lower() == name), None)


def test_r2(bucket, relay, large, large_at_tp2, llama, tmp_path):
    written_at, throttled = {}, []

    def as_r2(request):
        if header(request, "x-amz-copy-source-if-match"):
            return 501, "NotImplemented", ""
        is_refused_anyway = header(request, "if-none-match") and request.key in written_at
        if request.method == "PUT" and not request.query and not is_refused_anyway:
            if time.monotonic() - written_at.get(request.key, -1) < 1:
                throttled.append(request.key)
                return 429, "TooManyRequests", ""
            written_at[request.key] = time.monotonic()
        return None

    ckptflow.convert(llama, bucket / "out", "megatron")
    relay.meddle = as_r2
    ckptflow.convert(large, bucket / "out", "megatron", tp=2, overwrite=True)
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)
    assert not [key for key in throttled if key.endswith("/lease")]


def test_a_store_that_cannot_copy_parts_is_refused_before_any_work(bucket, relay, large, llama):
    ckptflow.convert(llama, bucket / "out")
    before, relay.meddle = (
        bucket.keys("out"),
        lambda r: (501, "NotImplemented", "") if is_copy(r) else None,
    )
    relay.seen.clear()
    with pytest.raises(CkptflowError, match="cannot copy an object in parts"):
        ckptflow.convert(large, bucket / "out", overwrite=True)
    assert bucket.keys("out") == before and not bucket.open_uploads()
    assert not any(request.sends_a_part for request, _ in relay.seen)


def test_an_absent_key_may_be_a_403(bucket, relay, large, large_at_tp2, tmp_path):
    def as_without_list_bucket(request):
        key = request.key.removeprefix(f"{bucket.name}/out/")
        return 403 if request.method == "HEAD" and key not in bucket.keys("out") else None

    relay.meddle = as_without_list_bucket
    ckptflow.convert(large, bucket / "out", "megatron", tp=2)
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)
    assert Place(bucket / "out").storage.destination(bucket / "out").unfinished_bytes() == 0


@pytest.mark.parametrize(
    ("reply", "named", "retryable"),
    [
        ((409, "OperationAborted", ""), "busy or failing", True),
        ((403, "RequestTimeTooSkewed", ""), "clock", True),
        ((400, "KMS.ThrottlingException", ""), "busy or failing", True),
        ((403, "InvalidObjectState", ""), "is archived", False),
        ((403, "AccessDenied", "not authorized to perform: kms:Decrypt"), "kms:Decrypt", False),
        ((400, "KMS.DisabledException", ""), "KMS key", False),
        ((400, "ExpiredToken", ""), "refuses these credentials", False),
    ],
)
def test_no_refusal_of_the_read_back_costs_the_work(
    bucket, relay, llama, monkeypatch, reply, named, retryable
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    relay.meddle = lambda r: (
        reply if r.method == "GET" and r.key.endswith(support.WEIGHTS) else None
    )
    with pytest.raises(CkptflowError, match=named) as caught:
        ckptflow.convert(llama, bucket / "out")
    assert caught.value.retryable == retryable and caught.value.kind != "verification"
    relay.meddle = lambda _: None
    relay.seen.clear()
    ckptflow.convert(llama, bucket / "out")
    assert not any(request.sends_a_part for request, _ in relay.seen)


def test_a_bucket_that_demands_encryption_and_requester_pays(
    bucket, relay, large, large_at_tp2, tmp_path, monkeypatch
):
    """The servers have no KMS, so the relay takes the headers off, which are then left unsigned."""
    monkeypatch.setattr(
        "botocore.auth.SIGNED_HEADERS_BLACKLIST", ["expect", "user-agent", *ENCRYPTION]
    )

    def enforce_policy(request):
        given = {name: header(request, name) for name in ENCRYPTION}
        for key in [key for key in request.headers if key.lower() in ENCRYPTION]:
            del request.headers[key]
        creates = (request.method, list(request.query)) in (("PUT", []), ("POST", ["uploads"]))
        is_allowed = header(request, "x-amz-request-payer") and (given == ENCRYPTION) == creates
        return None if is_allowed else (403, "AccessDenied", "")

    source, relay.meddle = bucket.upload(large, "in"), enforce_policy
    for name, value in (("REQUESTER_PAYS", "true"), ("KMS_KEY_ID", "alias/models")):
        with pytest.raises(CkptflowError, match="Some buckets demand"):
            ckptflow.convert(source, bucket / "out", "megatron", tp=2)
        monkeypatch.setenv(f"CKPTFLOW_S3_{name}", value)
    ckptflow.convert(source, bucket / "out", "megatron", tp=2)
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)
    monkeypatch.setenv("CKPTFLOW_S3_ENCRYPTION", "AES256")
    assert "is not one of" in support.refusal(source, tmp_path)


def test_a_directory_bucket(s3_port, relay, large, monkeypatch):
    name = "models--usw2-az1--x-s3"
    # boto3 would address it by a host name of its own, so the test's bucket stands in for it.
    assert client.is_directory_bucket(f"s3://{name}/out")
    for module in (client, uploads):
        monkeypatch.setattr(module, "is_directory_bucket", lambda _: True)

    def as_directory_bucket(request):
        (prefix,) = request.query.get("prefix", ["/"])
        return 501 if header(request, "content-md5") or not prefix.endswith("/") else None

    relay.meddle = as_directory_bucket
    assert ckptflow.verify(ckptflow.convert(large, servers.Prefix(s3_port, "express") / "out").path)
    assert all(header(each, "x-amz-checksum-crc32") for each, _ in relay.seen if each.sends_a_part)


def test_replicas_and_crcs_take_few_requests(bucket, relay, hf_model, tmp_path):
    ranks = support.convert(hf_model("qwen3_moe"), tmp_path, "megatron", tp=2, ep=3)
    source = bucket.upload(ranks, "in")
    relay.seen.clear()
    ckptflow.convert(source, tmp_path / "out")
    assert len(relay.seen) < 25 * len(list(ranks.rglob("*.pt")))


def test_many_workers_share_one_budget(bucket, relay, large, large_at_tp2, tmp_path, monkeypatch):
    monkeypatch.setenv(budget.VARIABLE, "200MiB")
    reserved = []
    relay.meddle = lambda _: reserved.append(sum(budget._reserved.copy().values()))
    source, target = Source(path=bucket.upload(large, "in")), make_target("megatron", tp=2)
    request = Request(source=source, target=target, output=bucket / "out", slab_bytes=4 << 20)
    conversion.convert(request, Runner(16))
    assert 100 << 20 < max(reserved) <= 200 << 20 and not budget._reserved
    assert_whole_and_tidy(bucket, large_at_tp2, tmp_path)
