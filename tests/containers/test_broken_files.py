"""A broken file gets one message, with its name, its nature and the remedy, before any writing."""

import gzip
import json
import os
import pickle
import re
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckptflow
from ckptflow import steps
from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import pickling, torch_writing, zip_frame
from ckptflow.containers.unpickling import StandIn, unpickle
from ckptflow.storage.local import LocalDestination, LocalDisk
from tests import support
from tests.support import TARGETS, WEIGHTS, edit_json, refusal

BIN = "pytorch_model.bin"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
DAMAGE = [
    (lambda data: LFS, "git-lfs pointer.*git lfs pull"),
    (lambda data: b"\n<!DOCTYPE html><html>403</html>", "HTML.*Download it again"),
    (lambda data: b"", "empty.*again"),
    (lambda data: bytes(len(data)), "zeros.*again"),
    (lambda data: data[: len(data) // 2], "cut-off.*again"),
    (lambda data: data[:-1], "cut-off.*again"),
    (lambda data: data[:3], "cut-off.*again"),
    (lambda data: gzip.compress(data, mtime=0), "compressed.*[Uu]npack"),
    (lambda data: b'{"error": "Invalid username or password."}', "server's reply.*again"),
]


@pytest.fixture
def before_writing(monkeypatch):
    monkeypatch.setattr(LocalDestination, "stage", lambda *_: pytest.fail("writing began"))


@pytest.fixture(params=TARGETS)
def written(request, tmp_path):
    model_settings, _, settings = TARGETS[request.param]
    return support.write_sample(
        tmp_path / "in", model_settings, request.param, **settings
    ), request.param


def test_every_kind_of_bad_download(written, tmp_path, before_writing):
    folder, target = written
    path = Path(list(support.read(folder)[0].description.files)[-1])
    original = path.read_bytes()
    for damage, expected in DAMAGE:
        path.write_bytes(damage(original))
        message = refusal(folder, tmp_path, target)
        assert message.startswith(f"{path} "), message
        assert re.search(expected, message), message
        assert "\n" not in message
    path.unlink()
    path.symlink_to("a-blob-that-was-deleted")
    assert f"{path} is a link to nothing" in refusal(folder, tmp_path, target)


def test_each_missing_file(written, tmp_path, before_writing):
    folder, target = written
    for path in map(Path, support.read(folder)[0].description.files):
        if path.name in ("common.pt", "__0_0.distcp"):  # no weights; ckptflow.json has the settings
            continue
        hidden = path.rename(tmp_path / "hidden")
        message = refusal(folder, tmp_path, target)
        assert str(folder) in message
        assert re.search("missing|holds no checkpoint", message), message
        hidden.rename(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (LFS, "git-lfs pointer"),
        (b"", "empty"),
        (b'{"hidden_size": 96,', "not valid JSON"),
        (b'{"name": "\\ud800"}', "not valid JSON"),
        (b'{"name": "caf\xe9"}', "not UTF-8"),
        (b"[1]", "should hold a JSON object"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "limit of 32 levels"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=range(8),
)
def test_a_broken_config(llama, tmp_path, before_writing, content, expected):
    (llama / "config.json").write_bytes(content)
    assert re.match(f"{llama}/config.json .*{expected}", refusal(llama, tmp_path))


def test_a_tokenizer_that_is_a_pointer(llama, tmp_path, before_writing):
    (llama / "tokenizer.json").write_bytes(LFS)
    assert "tokenizer.json is a git-lfs pointer" in refusal(llama, tmp_path)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"num_hidden_layers": 5}, "model.layers.4.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 3}, "is not a tensor of this model"),
        ({"vocab_size": 100}, "has the shape [116, 96]; expected [100, 96]"),
        ({"num_key_value_heads": 12}, "k_proj.weight has the shape [32, 96]; expected [96, 96]"),
        ({"num_key_value_heads": 5}, "5 KV heads do not divide 12 heads"),
        ({"num_hidden_layers": 10**9}, "<= 4096"),
        ({"hidden_size": 10**12}, "<= 4194304"),
        ({"hidden_size": "96", "head_dim": None}, "hidden_size is '96' (Expected `int`"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(
    llama, tmp_path, before_writing, change, expected
):
    edit_json(llama / "config.json", **change)
    message = refusal(llama, tmp_path)
    assert all(part in message for part in (str(llama), expected, "Check its config"))


@pytest.mark.parametrize("name", ["../llama/" + WEIGHTS, "{llama}/" + WEIGHTS])
def test_an_index_that_points_outside(llama, tmp_path, before_writing, name):
    index = support.with_config(llama, tmp_path / "in") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": name.format(llama=llama)}}))
    assert f"{index} points outside its folder" in refusal(index.parent, tmp_path)


def test_a_file_that_may_not_be_read(llama, tmp_path, monkeypatch):
    def denied(_, path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(LocalDisk, "open", denied)  # no mode keeps root out
    assert f"{WEIGHTS} may not be read" in refusal(llama, tmp_path)


def rezip(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "plain pickle"),
        (lambda path: path.write_bytes(b"GGUF" + bytes(20)), "GGUF"),
        (lambda path: torch.save(torch.ones(3), path), "no named tensors"),
        (lambda path: torch.save({"a": torch.eye(3).to_sparse()}, path), "sparse"),
        (lambda path: torch.save({"a": torch.ones(3, device="meta")}, path), "not supported"),
        (lambda path: torch.save({"a": torch.ones(3).numpy(), "b": torch.ones(3)}, path), "NumPy"),
        (lambda path: (torch.save({"a": torch.ones(3)}, path), rezip(path)), "zip -0"),
        (lambda path: torch.save({"a.lora_A.weight": torch.ones(3)}, path), "LoRA"),
        (lambda path: torch.save({"a.qweight": torch.ones(3).int()}, path), "quantised"),
        (lambda path: torch.save({"a._flat_param": torch.ones(3)}, path), "FSDP"),
    ],
)
def test_what_is_no_plain_checkpoint_is_named(tmp_path, before_writing, make, expected):
    make(tmp_path / BIN)
    assert re.match(f"{tmp_path / BIN}.*{expected}", refusal(tmp_path / BIN, tmp_path))


def restamped_edit(path):
    before = path.stat()
    support.overwrite(path, before.st_size - 1, b"\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("verify", ["none", "exact"])
@pytest.mark.parametrize("change", [restamped_edit, lambda p: os.truncate(p, 9000), Path.unlink])
def test_a_source_that_changes_while_it_is_read(llama, tmp_path, monkeypatch, change, verify):
    stage = steps.stage
    monkeypatch.setattr(steps, "stage", lambda *a: (change(llama / WEIGHTS), stage(*a))[1])
    message = refusal(llama, tmp_path, verify=verify)
    assert "changed while it was being read" in message
    assert WEIGHTS in message


def test_a_tokenizer_that_changes_while_the_weights_are_read(llama, tmp_path, monkeypatch):
    stage, file = steps.stage, llama / "generation_config.json"
    monkeypatch.setattr(steps, "stage", lambda *a: (file.write_text("{}"), stage(*a))[1])
    assert f"{file} changed while it was being read" in refusal(llama, tmp_path)


def zipped(code):
    return b"".join(zip_frame.frame([zip_frame.Member("archive/data.pkl", b"\x80\x02" + code)]))


def header_of(size):
    def make(path):
        path.write_bytes(size.to_bytes(8, "little") + b"{")
        os.truncate(path, size + 8)

    return make


def of_shape(shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    return lambda path: path.write_bytes(len(header).to_bytes(8, "little") + header)


def cycle():
    tree = {}
    tree["a"] = tree
    return tree


def bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b"]" * 10**7)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (header_of(limits.HEADER_BYTES + 1), "limit of 268,435,456"),
        (of_shape([0] * 17), "at most 16"),
        (of_shape([0, 1 << 30, 1 << 30]), "limit of 1,099,511,627,776"),
        (lambda path: torch.save(cycle(), path), "32 levels"),
        (lambda path: torch.save({"a": torch.ones(1).expand(1 << 38)}, path), "expanded view"),
        (lambda path: path.write_bytes(zipped(b"(" * 10**6)), "limit of 1,024"),
        (lambda path: path.write_bytes(zipped(b"\x8e" + b"\xff" * 8)), "damaged"),
        (lambda path: path.write_bytes(zipped(b"}r\xff\xff\xff\x7f.")), "no named tensors"),
        (bomb, "compression"),
    ],
)
def test_claims_above_the_limits_cost_no_memory(tmp_path, make, expected):
    make(tmp_path / BIN)
    tracemalloc.start()
    try:
        with pytest.raises(CkptflowError, match=expected):
            ckptflow.open_checkpoint(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_a_pickle_cannot_exhaust_the_stack(tmp_path):
    deep_key = b"})" + b"\x85" * 200_000 + b"Ns."
    (tmp_path / BIN).write_bytes(zipped(deep_key))
    assert "no named tensors" in refusal(tmp_path / BIN, tmp_path)


@pytest.mark.parametrize("limit", ["TENSORS", "PICKLE_STEPS", "HEADER_BYTES", "CONFIG_BYTES"])
def test_the_limits_on_counts_and_sizes_are_enforced(tmp_path, monkeypatch, limit):
    source = support.write_sample(tmp_path / "in", support.DECODER, "hf_bin")
    monkeypatch.setattr(limits, limit, 20)
    assert "above the limit" in refusal(source, tmp_path)


def test_a_pickle_that_repeats_itself_is_not_walked_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 1000)
    tree = {}
    for _ in range(30):
        tree = {"a": tree, "b": tree}
    torch.save(tree, tmp_path / BIN)
    assert "limit of 1,000 tensors" in refusal(tmp_path / BIN, tmp_path)


def test_a_header_that_begins_like_a_pickle(tmp_path):
    """The low byte of a safetensors header's length can be a pickle's first."""
    for length in range(1, 257, 8):
        save_file({"a" * length: torch.ones(1)}, tmp_path / BIN)
        assert list(ckptflow.open_checkpoint(tmp_path).shapes) == ["a" * length]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_survive_both_directions(protocol):
    value = {"a": [1, -1, 255, 65536, -(2**70), 0.5, None, True], 3: ((), (1,), ("é" * 300, {}))}
    assert unpickle(pickle.dumps(value, protocol))[0] == value
    assert pickle.loads(pickling.dumps(value)) == value
    assert torch_writing.saved(value) == torch_writing.saved(unpickle(pickling.dumps(value))[0])


def test_an_ordered_dict_of_python_2_keeps_its_items():
    code = b"\x80\x02ccollections\nOrderedDict\n](](U\x01bK\x01e](U\x01aK\x02ee\x85R."
    assert list(unpickle(code)[0].items()) == list(pickle.loads(code).items())


def test_a_storage_view_is_not_read_from_the_wrong_place(tmp_path):
    view = pickling.persistent(
        ("storage", StandIn("torch.FloatStorage"), "0", "cpu", 4, ("1", 2, 2))
    )
    (tmp_path / BIN).write_bytes(zipped(pickling.encode({"a": view}) + b"."))
    assert "storage views" in refusal(tmp_path / BIN, tmp_path)


def test_facts_that_call_for_tensors_that_the_layout_cannot_have(llama, tmp_path):
    source = support.as_meta(llama, tmp_path / "meta")
    message = refusal(source, tmp_path, model={"qk_norm": True})
    assert "layers.0.q_norm has no place in the meta layout" in message
