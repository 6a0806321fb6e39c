"""output.checksum=blake3."""

import json

import msgspec
import pytest
from blake3 import blake3

import ckptflow
from ckptflow.conversion import Conversion
from ckptflow.output.manifest import read_manifest
from ckptflow.report import hashing_tip
from ckptflow.storage import Place
from tests import models
from tests.flows.harness import Shell


@pytest.fixture
def output(llama, tmp_path):
    models.save_tokenizer(llama)
    return ckptflow.convert(llama, tmp_path / "out", "megatron", tp=2, checksum="blake3").path


def read_sums(folder, name):
    return dict(line.split("  ")[::-1] for line in (folder / name).read_text().splitlines())


def test_b3sums_lists_the_same_files_with_the_same_bytes(llama, output, tmp_path):
    usual = ckptflow.convert(llama, tmp_path / "usual", "megatron", tp=2)
    assert read_sums(output, "B3SUMS") == {
        name: blake3((usual.path / name).read_bytes()).hexdigest()
        for name in read_sums(usual.path, "SHA256SUMS")
    }
    assert not (output / "SHA256SUMS").exists()
    checked = ckptflow.verify(output)
    assert checked.intact and checked.manifest["verification"] == usual.manifest["verification"]
    assert list(usual.manifest["files"]["ckptflow.json"]) == ["sha256", "stamp"]
    back = ckptflow.convert(output, tmp_path / "back")
    assert not (back.path / "B3SUMS").exists() and not back.manifest["left_behind"]


def test_a_changed_byte_is_seen(llama, output):
    (output / "tokenizer.json").write_bytes(b" " + (output / "tokenizer.json").read_bytes()[1:])
    assert ckptflow.verify(output).problems == ["tokenizer.json does not match its checksum"]
    with pytest.raises(ckptflow.CkptflowError, match="changed after it was written"):
        ckptflow.convert(llama, output, "megatron", tp=2, checksum="blake3")


def test_a_record_without_a_checksum_is_refused(output):
    manifest = json.loads((output / "conversion.json").read_text())
    del manifest["files"]["tokenizer.json"]["blake3"]
    (output / "conversion.json").write_text(json.dumps(manifest))
    with pytest.raises(ckptflow.CkptflowError, match="either sha256 or blake3"):
        ckptflow.verify(output)


def test_another_checksum_is_another_conversion(llama, output):
    assert ckptflow.convert(llama, output, "megatron", tp=2, checksum="blake3").up_to_date
    with pytest.raises(ckptflow.CkptflowError, match=r"differs in output\.checksum"):
        ckptflow.convert(llama, output, "megatron", tp=2)
    (output / "conversion.json").unlink()  # it is still known as ours
    assert not ckptflow.convert(llama, output, "megatron", tp=2, checksum="blake3").up_to_date
    ckptflow.convert(llama, output, "megatron", tp=2, overwrite=True)
    assert [path.name for path in output.glob("*SUMS")] == ["SHA256SUMS"]
    with pytest.raises(ckptflow.CkptflowError, match="sha256, blake3"):
        ckptflow.convert(llama, output, checksum="md5")


def test_a_wrong_copy_of_a_tokenizer_is_never_published(llama, tmp_path, monkeypatch):
    models.save_tokenizer(llama)
    check = Conversion._check

    def damage_then_check(self, folder, *others):
        with Place(folder, "tokenizer.json").open() as file:
            content = file.read()
        Place(folder).storage.put(f"{folder}/tokenizer.json", [content[:-1] + b" "])
        return check(self, folder, *others)

    monkeypatch.setattr(Conversion, "_check", damage_then_check)
    with pytest.raises(ckptflow.CkptflowError, match=r"tokenizer\.json changed"):
        ckptflow.convert(llama, tmp_path / "out", checksum="blake3", verify="none")
    assert not (tmp_path / "out").exists()


def test_replay_keeps_the_checksum_and_compares_across_them(output, tmp_path):
    shell = Shell(tmp_path, tmp_path / "prefect")
    for name, keys in {"B3SUMS": (), "SHA256SUMS": ("output.checksum=sha256",)}.items():
        answer = shell.json("replay", output, f"output.path=to{name}", "history=false", *keys)
        assert answer["differing_files"] == [] and name in answer["manifest"]["files"]


def test_the_tip_is_for_a_long_run_that_sha256_held_up(llama, output, tmp_path, monkeypatch):
    assert hashing_tip.measure_sha256() > 0
    manifest = read_manifest(Place(ckptflow.convert(llama, tmp_path / "usual").path))
    size = manifest.files["model.safetensors"].stamp.size
    monkeypatch.setattr(hashing_tip, "measure_sha256", lambda: size / 40)
    ((_, tip),) = hashing_tip.suggest_blake3(manifest, seconds=100, cores=16)
    assert "about 40 s" in tip and "output.checksum=blake3" in tip
    assert not hashing_tip.suggest_blake3(manifest, seconds=50, cores=16)
    assert not hashing_tip.suggest_blake3(manifest, seconds=1000, cores=16)
    with_blake3 = msgspec.structs.replace(manifest, files=read_manifest(Place(output)).files)
    assert not hashing_tip.suggest_blake3(with_blake3, seconds=100, cores=1)
