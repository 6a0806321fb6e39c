"""What counts as the same conversion, and what may be replaced."""

import json
import os
import shutil

import pytest

import ckptflow
from ckptflow import CkptflowError, steps
from ckptflow.base.errors import VerificationError
from tests import models


@pytest.fixture
def source(hf_model, tmp_path):
    return shutil.copytree(hf_model(), tmp_path / "source")


@pytest.fixture
def output(source, tmp_path):
    return ckptflow.convert(source, tmp_path / "out", "meta").path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_copies_of_the_source_and_of_the_output_are_still_up_to_date(source, output, tmp_path):
    moved = shutil.copytree(source, tmp_path / "moved")
    copy = shutil.copytree(output, tmp_path / "copy")
    assert ckptflow.convert(moved, copy, "meta").up_to_date


def test_an_upgrade_invalidates_no_output(source, output):
    manifest = json.loads((output / "conversion.json").read_text())
    manifest["versions"]["ckptflow"] = "0.0.1"
    del manifest["settings"]["architecture"]["qk_norm"]
    (output / "conversion.json").write_text(json.dumps(manifest))
    assert ckptflow.convert(source, output, "meta").up_to_date


def test_a_later_format_is_refused_by_name(source, output):
    manifest = json.loads((output / "conversion.json").read_text())
    (output / "conversion.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(CkptflowError, match="Upgrade ckptflow"):
        ckptflow.convert(source, output, "meta", overwrite=True)


@pytest.mark.parametrize("change", ["tp", "dtype", "tokenizer", "weights"])
def test_a_different_conversion_needs_overwrite(source, output, change):
    settings = {"tp": {"tp": 2}, "dtype": {"dtype": "float16"}}.get(change, {})
    if change == "tokenizer":
        (source / "chat_template.jinja").write_text("{{ messages }}")
    if change == "weights":
        models.decoder("llama", seed=1).save_pretrained(source)
    before = contents(output)
    with pytest.raises(CkptflowError, match="holds a different conversion"):
        ckptflow.convert(source, output, "meta", **settings)
    assert contents(output) == before
    assert not ckptflow.convert(source, output, "meta", overwrite=True, **settings).up_to_date
    assert contents(output)["SHA256SUMS"] != before["SHA256SUMS"]


def test_a_changed_file_is_reported_even_with_its_old_size_and_time(source, output):
    weights = output / "consolidated.00.pth"
    status, original = weights.stat(), weights.read_bytes()
    weights.write_bytes(original[:9000] + bytes(4) + original[9004:])
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(CkptflowError, match=r"consolidated\.00\.pth changed after it was written"):
        ckptflow.convert(source, output, "meta")
    ckptflow.convert(source, output, "meta", overwrite=True)
    assert weights.read_bytes() == original


@pytest.mark.parametrize("name", ["consolidated.00.pth", "SHA256SUMS", "conversion.json"])
def test_a_deleted_file_is_rebuilt(source, output, name):
    before = contents(output)
    (output / name).unlink()
    assert not ckptflow.convert(source, output, "meta").up_to_date
    assert contents(output).keys() == before.keys()
    assert contents(output)["SHA256SUMS"] == before["SHA256SUMS"]


def test_without_a_manifest_only_the_same_files_replace_an_output(source, output):
    (output / "conversion.json").unlink()
    before = contents(output)
    with pytest.raises(CkptflowError, match="holds a different conversion"):
        ckptflow.convert(source, output, "hf")
    assert contents(output) == before


def test_a_folder_with_a_file_of_someone_else_is_never_replaced(source, output):
    (output / "notes.txt").write_text("mine")
    assert ckptflow.convert(source, output, "meta").up_to_date
    with pytest.raises(CkptflowError, match=r"notes\.txt.*never replaced"):
        ckptflow.convert(source, output, "hf", overwrite=True)
    assert (output / "notes.txt").read_text() == "mine"


def test_a_file_that_arrives_during_the_run_is_kept(source, output, monkeypatch):
    real = steps.seal
    monkeypatch.setattr(steps, "seal", lambda *a: (real(*a), (output / "late").touch()))
    with pytest.raises(CkptflowError, match="never replaced"):
        ckptflow.convert(source, output, "hf", overwrite=True)
    assert (output / "late").exists()


def test_the_earlier_output_stays_until_the_new_one_verifies(source, output, monkeypatch):
    before = contents(output)
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: len(data))
    with pytest.raises(VerificationError):
        ckptflow.convert(source, output, "hf", overwrite=True)
    assert contents(output) == before
    assert sorted(path.name for path in output.parent.iterdir()) == ["out", "source"]


def test_the_source_is_never_the_destination(output, tmp_path):
    (tmp_path / "link").symlink_to(output)
    for destination in (output, output / "inside", tmp_path, tmp_path / "link"):
        with pytest.raises(CkptflowError, match="overlaps the source"):
            ckptflow.convert(output, destination, "hf", overwrite=True)


def test_an_empty_folder_is_used_and_a_file_is_refused(source, tmp_path):
    (tmp_path / "empty").mkdir()
    assert (ckptflow.convert(source, tmp_path / "empty").path / "config.json").is_file()
    (tmp_path / "file").touch()
    with pytest.raises(CkptflowError, match="is a file"):
        ckptflow.convert(source, tmp_path / "file")
