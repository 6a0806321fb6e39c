"""Checksums that go through several files by turns, with digests behind them."""

import hashlib

import pytest

from ckptflow.base.errors import VerificationError
from ckptflow.base.runner import no_tick
from ckptflow.base.threads import balance_groups
from ckptflow.checks import read_back
from ckptflow.checks.early_hashing import PartialHashes
from ckptflow.checks.fingerprint import digest
from tests import support


@pytest.fixture(autouse=True)
def many_turns(monkeypatch):
    monkeypatch.setattr(read_back, "_SLICE_BYTES", 1000)


def sample(tmp_path, target):
    model_settings, _, settings = support.TARGETS[target]
    folder = support.write_sample(tmp_path / target, model_settings, target, **settings)
    files = [path for path in folder.rglob("*") if path.is_file()]
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    return folder, sizes, list(dict.fromkeys(support.read(folder)[1].tensors.values()))


@pytest.mark.parametrize("lanes", [None, 1, 3])
@pytest.mark.parametrize("target", ["hf", "meta", "megatron"])
def test_each_file_and_tensor_is_hashed_once_and_as_it_would_be_alone(tmp_path, target, lanes):
    folder, sizes, tensors = sample(tmp_path, target)
    shares, others = read_back.divide_among_jobs(str(folder), sizes, tensors, lanes, 5000)
    assert others == []
    assert sorted(name for share in shares for name in share.sizes) == sorted(sizes)
    assert sorted(tensors.index(t) for s in shares for t in s.tensors) == list(range(len(tensors)))
    for share in shares:
        ticks = []
        sums = read_back.checksum(str(folder), share, "sha256", PartialHashes().take, ticks.append)
        assert {name: file.sha256 for name, file in sums.files.items()} == {
            name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in share.sizes
        }
        assert sums.digests == digest(share.tensors)
        assert sum(ticks) == share.nbytes


def test_tensors_of_other_files_are_left_to_jobs_of_their_own(tmp_path):
    folder, sizes, _ = sample(tmp_path, "hf")
    elsewhere = sample(tmp_path, "meta")[2]
    shares, others = read_back.divide_among_jobs(str(folder), sizes, elsewhere, 2, 5000)
    assert others == elsewhere
    assert not any(share.tensors for share in shares)


def test_an_empty_file_has_its_checksum(tmp_path):
    (tmp_path / "empty").touch()
    (share,), _ = read_back.divide_among_jobs(str(tmp_path), {"empty": 0}, [], 2, 5000)
    sums = read_back.checksum(str(tmp_path), share, "sha256", PartialHashes().take, no_tick)
    assert sums.files["empty"].sha256 == hashlib.sha256().hexdigest()


def test_damage_to_any_tensor_is_caught_whichever_turn_it_falls_in(tmp_path, after_writing):
    source = support.write_sample(tmp_path / "source", support.DECODER)
    for name in support.read(source)[1].tensors:
        after_writing(
            lambda staging, name=name: support.flip_lowest_bit(
                support.read(staging)[1].tensors[name]
            )
        )
        assert f"{name} differs" in support.refusal(source, tmp_path, "hf", VerificationError)


def test_things_are_dealt_into_heaps_of_about_one_size():
    assert balance_groups([1, 5, 2, 4, 2], int, 2) == [[5, 2], [4, 2, 1]]
    assert balance_groups([3], int, 4) == [[3]]
