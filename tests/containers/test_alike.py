"""Reusing what was parsed of one file or chunk gives what parsing the next would."""

import io
import random
import zipfile

import pytest
import torch

from ckptflow import containers
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import torch_file
from ckptflow.containers.alike_chunks import LocalChunks
from ckptflow.containers.alike_files import AlikeFiles
from ckptflow.containers.base import MalformedError
from ckptflow.storage import Place


@pytest.fixture
def parsed(monkeypatch):
    """The paths whose pickles were parsed."""
    paths, read_pickle = [], torch_file.read_pickle

    def noting(pickle, path, *rest):
        paths.append(path.name)
        return read_pickle(pickle, path, *rest)

    monkeypatch.setattr(torch_file, "read_pickle", noting)
    return paths


def save_rank(path, rows=4):
    shared = torch.randn(rows, 6)
    weights = {"w": shared, "view": shared[1:, 2:], "p": torch.nn.Parameter(torch.randn(3))}
    torch.save({"model": weights, "list": [(shared, torch.randn(2))], "iteration": 3}, path)
    return Place(path)


def test_rank_files_with_one_pickle_are_parsed_once(tmp_path, parsed):
    # torch puts the file's name into the zip, which moves the storages.
    paths = [save_rank(tmp_path / name) for name in ("a.pt", "b" * 70 + ".pt", "c.pt")]
    paths.append(save_rank(tmp_path / "other.pt", rows=5))
    reader = AlikeFiles()
    trees = list(map(reader.read_tree, paths))
    assert parsed == ["a.pt", "other.pt"]
    assert trees == list(map(containers.read_tree, paths))
    assert trees[0]["model"]["w"].offset != trees[1]["model"]["w"].offset


def test_a_rank_file_with_the_same_pickle_and_a_short_storage_is_damaged(tmp_path):
    whole = save_rank(tmp_path / "whole.pt")
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "cut.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[:-4] if name.endswith("data/0") else old.read(name))
    reader = AlikeFiles()
    reader.read_tree(whole)
    with pytest.raises(CkptflowError, match="reaches outside its storage"):
        reader.read_tree(Place(tmp_path / "cut.pt"))


def write_chunks(path, tensors):
    """Return each chunk's offset and length."""
    ranges = []
    with path.open("wb") as file:
        for tensor in tensors:
            torch.save(tensor, buffer := io.BytesIO())
            ranges.append((file.tell(), file.write(buffer.getvalue())))
    return ranges


def parse_chunks(path, ranges):
    with Place(path).open() as file:
        return [torch_file.read_zip(file, Place(path), *each) for each in ranges]


def test_chunks_of_one_length_keep_their_own_shapes_and_dtypes(tmp_path, parsed):
    kinds = [((2, 6), torch.float16), ((6, 2), torch.float16), ((3, 2), torch.float32)]
    tensors = [torch.randn(shape).to(dtype) for shape, dtype in kinds * 4]
    ranges = write_chunks(tmp_path / "chunks", tensors)
    assert len({length for _, length in ranges}) == 1
    chunks = LocalChunks().read(Place(tmp_path / "chunks"), ranges)
    assert len(parsed) == len(kinds)
    assert chunks == parse_chunks(tmp_path / "chunks", ranges)


def test_a_chunk_with_a_changed_byte_reads_as_it_would_alone_or_is_refused(tmp_path):
    path = tmp_path / "chunks"
    ranges = write_chunks(path, [torch.randn(2, 2), torch.randn(2, 2)])
    clean, generator = path.read_bytes(), random.Random(0)

    def outcome(read):
        try:
            return repr(read()[1])
        except (CkptflowError, MalformedError, UnicodeError) as error:
            return str(error)

    for position in range(ranges[1][0], len(clean)):
        damaged = bytearray(clean)
        damaged[position] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged)
        recognised = outcome(lambda: LocalChunks().read(Place(path), ranges))
        alone = outcome(lambda: parse_chunks(path, ranges))
        # Only the making of a template reads torch's serialization id, and can find it broken.
        assert recognised == alone or not recognised.startswith("Stored"), position
