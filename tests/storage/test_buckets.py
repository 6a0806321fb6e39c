"""From and to a real S3 server: the same bytes as on a disk, in few requests."""

import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint

import ckptflow
from ckptflow import CkptflowError
from ckptflow.storage.s3 import parts, uploads
from ckptflow.tensors import prefetch
from tests import models, support
from tests.flows.harness import sums
from tests.layouts.megatron import judge
from tests.layouts.megatron.judge import TOKENS, Split
from tests.source import computed_files
from tests.stores.common import copied, only
from tests.stores.test_broken_ranks import EVEN

pytestmark = pytest.mark.s3


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in paths if p.name != "conversion.json"
    }


def size_of(folder):
    return sum(map(len, files_in(folder).values()))


def assert_as_on_disk(bucket, tmp_path, source, remote, target="hf", **settings):
    """Returns the download."""
    on_disk = ckptflow.convert(source, tmp_path / "on disk", target, **settings)
    done = ckptflow.convert(remote, bucket / "out", target, **settings)
    assert done.path == bucket / "out"
    assert done.manifest["verification"] == on_disk.manifest["verification"]
    fetched = bucket.download("out", tmp_path / "fetched")
    assert files_in(fetched) == files_in(on_disk.path)
    assert not bucket.open_uploads()
    return fetched


@pytest.mark.parametrize("target", support.TARGETS)
def test_every_layout_is_written_and_read(bucket, relay, tmp_path, target):
    model_settings, layout, settings = support.TARGETS[target]
    source = support.write_sample(tmp_path / "source", model_settings, layout)
    remote = bucket.upload(source, "in")
    fetched = assert_as_on_disk(bucket, tmp_path, source, remote, target, **settings)
    assert support.verify_folder(fetched)[1] == support.verify_folder(bucket / "out")[1] == []
    assert ckptflow.diff(bucket / "out", fetched).same
    relay.seen.clear()
    assert ckptflow.convert(remote, bucket / "out", target, **settings).up_to_date
    assert all(each.key.endswith("/lease") for each, _ in relay.seen if each.method == "PUT")
    assert bucket.keys("out") == sorted([*files_in(fetched), "conversion.json"])


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("hf", {"shards": 2}),
        ("hf_bin", {"dtype": "bfloat16"}),
        ("meta", {"tp": 2}),
        ("mindspore", {}),
        ("megatron", {"tp": 2}),
        ("megatron_dist", {}),
    ],
)
def test_files_of_many_parts(bucket, relay, large, tmp_path, target, settings):
    remote = bucket.upload(large, "in")
    fetched = assert_as_on_disk(bucket, tmp_path, large, remote, target, **settings)
    assert relay.bytes_read(f"{bucket.name}/in/") < 1.05 * size_of(large)
    staged = [n for each, n in relay.seen if each.method == "GET" and "/staging-" in each.key]
    fragments = [n for each, n in relay.seen if each.method == "GET" and ".fragments/" in each.key]
    assert sum(staged) - sum(fragments) < 1.05 * size_of(fetched)  # read back once
    if target.startswith("megatron"):
        (outputs,) = judge.run(Split(tp=2), [judge.logits_job(large, fetched)])
        assert judge.distance(outputs, models.logits(large, TOKENS)) < 1e-4
    elif target.startswith("hf"):
        tolerance = 0.5 if settings.get("dtype") else 0
        torch.testing.assert_close(
            models.logits(fetched), models.logits(large), atol=tolerance, rtol=0
        )
    for archive in fetched.glob("*.pth"):
        assert zipfile.ZipFile(archive).testzip() is None
    relay.seen.clear()
    back = ckptflow.convert(bucket / "out", tmp_path / "back").path
    assert sums(back) == sums(ckptflow.convert(fetched, tmp_path / "back on disk").path)
    assert relay.bytes_read(f"{bucket.name}/out/") < 1.35 * size_of(fetched)


@pytest.mark.parametrize(("target", "choice"), [("hf", "fp8"), ("hf", "int4"), ("gguf", "q8_0")])
def test_a_quantised_average(bucket, large, tmp_path, target, choice):
    run = tmp_path / "run"
    for step in ("step-1", "step-2"):
        shutil.copytree(large, run / step)
    remote = bucket.upload(run, "in")
    assert_as_on_disk(bucket, tmp_path, run, remote, target, quantize=choice, average=2)


def test_little_memory_and_small_copies_give_the_same_bytes(
    bucket, relay, large, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "HELD_BYTES", 3 << 20)
    monkeypatch.setattr(prefetch, "ROUND_BYTES", 1 << 10)
    monkeypatch.setattr(uploads, "_COPY_PART_BYTES", 7 << 20)
    assert_as_on_disk(bucket, tmp_path, large, bucket.upload(large, "in"), "megatron", tp=2)
    assert sum(".fragments/" in each.key for each, _ in relay.seen if each.method == "PUT") > 10


def test_a_large_side_file(bucket, llama, tmp_path):
    (llama / "LICENSE").write_bytes(bytes(range(1, 256)) * 70_000)
    (llama / "NOTICE").touch()
    assert_as_on_disk(bucket, tmp_path, llama, bucket.upload(llama, "in"))


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "deepseek_v3_mtp", "qwen3_next"])
def test_families_whose_tensors_are_rearranged(bucket, hf_model, tmp_path, name):
    remote = bucket.upload(hf_model(name), "in")
    assert_as_on_disk(bucket, tmp_path, hf_model(name), remote, "megatron_dist", verify="logits")


@pytest.mark.parametrize("kind", ["dcp", "dcp-safetensors", "ranks", "ranks-fsdp1"])
def test_shards_that_torch_wrote(bucket, made, tmp_path, kind):
    run = made(kind)
    remote, base = bucket.upload(run.ckpt, "run"), bucket.upload(run.base, "base")
    out = ckptflow.convert(remote, tmp_path / "out", base=base).path
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(run.hf))


def test_an_adapter_on_a_quantised_base(bucket, llama, tmp_path):
    base = computed_files.int4(llama, tmp_path / "base")
    adapter = computed_files.adapter(llama, tmp_path / "adapter", use_dora=True)
    remote = {"base": bucket.upload(base, "base"), "dequantize": True}
    out = ckptflow.convert(bucket.upload(adapter, "adapter"), tmp_path / "out", **remote).path
    assert sums(out) == sums(
        ckptflow.convert(adapter, tmp_path / "local", base=base, dequantize=True).path
    )


def deep(folder, layers, kind):
    """Each matrix is larger than one read of headers, and torch writes the zips."""
    sizes = {"hidden_size": 192, "head_dim": 16, "intermediate_size": 96, "num_key_value_heads": 12}
    model = models.decoder("llama", num_hidden_layers=layers, **sizes)
    model.save_pretrained(folder)
    if kind != "safetensors":
        (folder / support.WEIGHTS).unlink()
    if kind == "zip":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    if kind == "distcp":
        torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id=folder, no_dist=True)
    return folder


@pytest.mark.parametrize("kind", ["safetensors", "zip", "distcp"])
def test_headers_cost_no_request_for_each_tensor(bucket, relay, tmp_path, kind):
    counts = []
    for layers in (2, 20):
        remote = bucket.upload(deep(tmp_path / str(layers), layers, kind), str(layers))
        relay.seen.clear()
        assert len(ckptflow.open_checkpoint(remote).shapes) == 9 * layers + 3
        counts.append(len(relay.seen))
    assert counts[1] <= counts[0] + 6 < 35
    relay.seen.clear()
    ckptflow.convert(remote, tmp_path / "out")
    assert len(relay.seen) < 60
    assert ckptflow.diff(tmp_path / "out", tmp_path / "20").same


@pytest.mark.parametrize("kind", ["zip", "distcp"])
@pytest.mark.parametrize("where", ["header", "weights"])
def test_what_was_predicted_is_confirmed(bucket, tmp_path, kind, where):
    source = deep(tmp_path / "in", 3, kind)
    stored = support.read(source)[1].tensors["layers.2.up"]
    with open(stored.path, "rb") as file:  # noqa: PTH123
        header = file.read(stored.offset).rindex(b"PK\3\4")
    support.overwrite(stored.path, header + 28 if where == "header" else stored.offset, b"\xff")
    expected = "unexpected header" if where == "header" else "do not match their CRC"
    assert expected in support.refusal(bucket.upload(source, "in"), tmp_path)


def test_one_ranks_file_in_anothers_place_is_seen_there_too(bucket, made, tmp_path):
    source = copied(run := made("trainer", **EVEN), tmp_path)
    shutil.copy(*(only(source, f"pytorch_model_fsdp_0/__{n}_0.distcp") for n in (1, 2)))
    assert "same weights" in support.refusal(bucket.upload(source, "in"), tmp_path, base=run.base)


def test_a_tree_too_large_for_one_listing(bucket, llama, tmp_path, request):
    remote = bucket.upload(llama, "in")
    for number in range(1001):
        bucket.put(f"in/logs/{number}", b"")
    if request.node.callspec.params["s3_port"] != "minio":  # which refuses such a key
        bucket.put("in/odd//name", b"")
    done = ckptflow.convert(remote, tmp_path / "out")
    assert "logs/" in done.manifest["left_behind"]
    assert ckptflow.diff(f"{remote}/{support.WEIGHTS}", done.path).same


def test_a_strangers_object_and_upload_are_never_touched(bucket, llama):
    ckptflow.convert(llama, bucket / "out", "meta")
    key = f"{bucket.name}/out/{support.WEIGHTS}"
    theirs = bucket.client.create_multipart_upload(Bucket="models", Key=key)["UploadId"]
    bucket.put("out/notes.txt", b"mine")
    bucket.put("out2/notes.txt", b"mine")
    before = bucket.keys("out")
    with pytest.raises(CkptflowError, match=r"notes\.txt.*never replaced"):
        ckptflow.convert(llama, bucket / "out", overwrite=True)
    assert bucket.keys("out") == before
    bucket.delete("out/notes.txt")
    with pytest.raises(CkptflowError, match="different conversion"):
        ckptflow.convert(llama, bucket / "out")
    done = ckptflow.convert(llama, bucket / "out", overwrite=True)
    assert bucket.keys("out") == sorted([*done.manifest["files"], "conversion.json"])
    assert [each["UploadId"] for each in bucket.open_uploads()] == [theirs]
    assert bucket.get("out2/notes.txt") == b"mine"
    with pytest.raises(CkptflowError, match="is an object"):
        ckptflow.convert(llama, bucket / "out2/notes.txt")
    with pytest.raises(CkptflowError, match="overlaps the source"):
        ckptflow.convert(bucket / "out", bucket / "out/inside")


def test_a_changed_object_is_reported(bucket, llama):
    ckptflow.convert(llama, bucket / "out")
    bucket.put(f"out/{support.WEIGHTS}", bucket.get(f"out/{support.WEIGHTS}")[:-4] + bytes(4))
    with pytest.raises(CkptflowError, match="changed after it was written"):
        ckptflow.convert(llama, bucket / "out")
    assert "does not match" in support.verify_folder(bucket / "out")[1][0]


@pytest.mark.parametrize(
    ("target", "marker"), [("hf", "config.json"), ("megatron_dist", "latest_checkpointed")]
)
def test_the_marker_goes_first_and_comes_last(bucket, relay, llama, target, marker):
    ckptflow.convert(llama, bucket / "out", target, dtype="float16")
    relay.seen.clear()
    ckptflow.convert(llama, bucket / "out", target, overwrite=True)
    changes = [
        (each.method, each.key.partition("/out/")[2])
        for each, _ in relay.seen
        if each.method in ("PUT", "DELETE") and ".ckptflow/" not in each.key
        if not each.key.endswith("conversion.json")
    ]
    assert changes[0][0] == "DELETE" and changes[0][1].startswith(marker)
    assert changes[-1][0] == "PUT" and changes[-1][1].startswith(marker)


def test_an_output_of_the_release_is_up_to_date_in_a_bucket(bucket, llama, tmp_path, release):
    release.convert({"source": llama, "output": tmp_path / "old", "target": "meta", "tp": 2})
    remote = bucket.upload(tmp_path / "old", "out")
    assert support.verify_folder(remote)[1] == []
    assert ckptflow.convert(llama, remote, "meta", tp=2).up_to_date


def test_no_other_bucket_is_asked_unbidden(bucket, relay, llama, tmp_path):
    bucket.client.create_bucket(Bucket=f"own-{bucket.name}")
    run = support.as_trained(llama, tmp_path / "run", tokenizer_model="s3://other/tokenizer")
    for folder in (support.as_meta(llama, tmp_path / "meta"), run):
        ckptflow.open_checkpoint(folder)
    for name, data in files_in(tmp_path / "meta").items():
        bucket.client.put_object(Bucket=f"own-{bucket.name}", Key=name, Body=data)
    assert ckptflow.open_checkpoint(f"s3://own-{bucket.name}").layout == "meta"
    assert {each.key.split("/")[1] for each, _ in relay.seen} == {f"own-{bucket.name}"}


def test_odd_names_and_an_output_that_is_a_whole_bucket(bucket, llama, tmp_path):
    odd, own = "a b+c%41/模型=1&x?", f"s3://whole-{bucket.name}"
    there = ckptflow.convert(bucket.upload(llama, odd), bucket / f"{odd}-out/", "meta").path
    bucket.client.create_bucket(Bucket=own.removeprefix("s3://"))
    assert ckptflow.verify(ckptflow.convert(there, own).path).intact
    assert ckptflow.diff(own, llama).same
