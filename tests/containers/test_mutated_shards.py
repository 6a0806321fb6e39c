"""The damage of test_mutations.py, done to trainers' shards."""

import random
import shutil
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
import torch

import ckptflow
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import read_tree, zip_reading
from ckptflow.containers.unpickling import StandIn
from ckptflow.source.locate import locate
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from ckptflow.stores import rank_files
from ckptflow.stores.zero import records
from ckptflow.tensors.recipes import Stored
from tests.containers.test_mutations import ODD_VALUES, ROUNDS, mutated
from tests.stores.common import case, copied
from tests.stores.conftest import made  # noqa: F401

pytestmark = pytest.mark.mutations

# ruff: noqa: F811

SMALL = {"world": 2, "layers": 1, "hidden": 8, "ffn": 6, "heads": 2, "kv_heads": 1, "vocab": 19}
FROZEN = SMALL | {"frozen": True, "tied": True}
PICKLED = [
    case("ranks", **SMALL),
    case("ranks-sharded", **SMALL),
    case("zero2", **FROZEN),
    case("zero3", **FROZEN),
]


def outcome(folder, base, change):
    """Whether the checkpoint still converts. Any error but ours fails the test."""
    out = folder.parent / "out"
    try:
        ckptflow.convert(folder, out, base=base)
    except CkptflowError as error:
        str(error).encode()
        assert not out.exists()
        return "refused"
    except Exception as error:
        error.add_note(f"after {change!r:.300}")
        raise
    shutil.rmtree(out)
    return "converted"


def header_of(path):
    """Where a file's pickle or JSON is; in a file of chunks, that of the first."""
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        return range(8 + int.from_bytes(data[:8], "little"))
    return range(data.index(b"PK\3\4", 4) if data.startswith(b"PK") else len(data))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *PICKLED,
        *(case(kind, **SMALL) for kind in ("dcp", "dcp-safetensors", "titan")),
        case("fsdp-dtensor", **SMALL),
    ],
)
def test_damaged_headers(made, tmp_path, monkeypatch, kind, options):
    # Or the zip's CRC would stop every change before the pickle's parser.
    any_crc = SimpleNamespace(**vars(zlib) | {"crc32": lambda _: ANY})
    monkeypatch.setattr(zip_reading, "zlib", any_crc)
    folder, chance, seen = (
        copied(run := made(kind, **options), tmp_path),
        random.Random(0),
        Counter(),
    )
    files = sorted(map(Path, locate(Source(path=str(folder))).weights))
    for number in range(ROUNDS):
        path = chance.choice(files)
        original = path.read_bytes()
        path.write_bytes(mutated(original, header_of(path), chance))
        seen[outcome(folder, run.base, (number, path.name))] += 1
        path.write_bytes(original)
    assert seen["refused"] > ROUNDS / 5
    assert outcome(folder, run.base, None) == "converted"


def with_one_change(node, chance, odd):
    """A copy of a file's tree, in which one value somewhere below is ``odd``."""
    if chance.random() < 0.12 or not node or isinstance(node, Stored):
        return odd
    if isinstance(node, StandIn):
        if node.state is None:
            args = with_one_change(node.args, chance, odd)
            return StandIn(node.name, args) if isinstance(args, tuple) else odd
        return StandIn(node.name, node.args, with_one_change(node.state, chance, odd))
    if isinstance(node, dict):
        key = chance.choice(list(node))
        return node | {key: with_one_change(node[key], chance, odd)}
    if type(node) in (list, tuple):
        at = len(node) - 1 if chance.random() < 0.5 else chance.randrange(len(node))
        return type(node)([*node[:at], with_one_change(node[at], chance, odd), *node[at + 1 :]])
    return odd


@pytest.mark.parametrize(("kind", "options"), PICKLED)
def test_odd_values_in_a_ranks_records(made, tmp_path, monkeypatch, kind, options):
    """Changed bytes seldom leave a sound pickle, so these change what the parser gave."""
    folder, chance, seen = (
        copied(run := made(kind, **options), tmp_path),
        random.Random(0),
        Counter(),
    )
    trees = {path: read_tree(Place(path)) for path in locate(Source(path=str(folder))).weights}
    torch.save([torch.ones(()), torch.ones(0), torch.ones(3, 2).T], tmp_path / "odd.pt")
    odd_values = [*ODD_VALUES, (), (1, 1), StandIn("a"), *read_tree(Place(tmp_path / "odd.pt"))]
    changed = {}
    for module in (rank_files, records):
        monkeypatch.setattr(module, "read_tree", lambda path: changed[str(path)])
    for number in range(3 * ROUNDS):
        path, odd = chance.choice(sorted(trees)), chance.choice(odd_values)
        changed |= trees | {path: with_one_change(trees[path], chance, odd)}
        seen[outcome(folder, run.base, (number, path, odd))] += 1
    assert seen.keys() == {"refused", "converted"}
