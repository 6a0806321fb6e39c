"""Seeded damage to headers and configs ends in a result or in our own error, and in no other."""

import argparse
import itertools
import json
import random
import shutil
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
import torch
import yaml

import ckptflow
from ckptflow import containers
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import gguf, zip_reading
from ckptflow.containers.state_dict import flatten
from ckptflow.storage import Place
from tests import models, support
from tests.layouts.megatron import test_stacks as stacks
from tests.support import TARGETS, verify_folder

pytestmark = pytest.mark.mutations

ROUNDS = max(120 // support.SPREAD, 40)  # with fewer, the share that is refused is too erratic
ODD_VALUES = [
    None, True, False, 0, 1, 2, 3, -1, 4096, 1 << 31, 1 << 64, 10**400, 0.5, 6.0, 1e308,
    float("nan"), float("inf"), "", "6", "llama3", "\0", "\ud800", [], [1], [[]], ["a"], {},
    {"a": 1}, {"type": []}, {"a": {"dtype": 1}},
]  # fmt: skip
# Keys that readers look for, and that these tiny models' files lack.
ABSENT = {
    "config.json": ["rope_parameters", "auto_map", "layer_types", "eos_token_id", "sliding_window"],
    "params.json": [
        "moe",
        "use_scaled_rope",
        "tied_embeddings",
        "sliding_window",
        "_sliding_window",
    ],
    "mindformers_config.json": ["extend_method"],
}
CASES = TARGETS | {
    "hf experts": (support.DECODER | {"num_experts": 2, "experts_per_token": 2}, "hf", {}),
    "hf llama3": (support.DECODER | {"rope_type": "llama3", "rope_factor": 8.0}, "hf", {}),
    "hf clip": (support.CLIP, "hf", {}),
    "hf unknown": ({}, "hf_bin", {}),
}


def written(tmp_path, case):
    model_settings, _, settings = CASES[case]
    if not model_settings:
        (own := tmp_path / "own").mkdir()
        torch.save(dict.fromkeys(("embed", "lm_head.weight"), torch.ones(2)), own / "model.pt")
        (own / "config.json").write_text('{"model_type": "own", "inner": {"dtype": "float32"}}')
        return ckptflow.convert(own, tmp_path / "in").path
    return support.write_sample(tmp_path / "in", model_settings, case.split()[0], **settings)


def outcome(folder, case, change, target=None):
    """Whether the checkpoint still converts. Any error but ours fails the test."""
    model_settings, target = CASES[case][0], target or CASES[case][1]
    out = folder.parent / "out"
    try:
        ckptflow.open_checkpoint(folder)
        ckptflow.convert(
            folder, out, target, verify="logits" if "rope_theta" in model_settings else "exact"
        )
    except CkptflowError as error:
        str(error).encode()
        assert not out.exists()
        return "refused"
    except Exception as error:
        error.add_note(f"after {change!r:.300}")
        raise
    shutil.rmtree(out)
    return "converted"


def header_positions(path):
    """Every byte of a file that is no weight."""
    positions = set(range(path.stat().st_size))
    if path.suffix in containers.WEIGHT_SUFFIXES:
        for tensor in flatten(containers.read_tree(Place(path)), path).values():
            positions -= set(range(tensor.offset, tensor.offset + tensor.nbytes))
    elif path.suffix == ".gguf":
        return range(min(tensor.offset for tensor in gguf.read(Place(path)).tensors.values()))
    elif path.suffix == ".distcp":
        return sorted(positions)[:600]
    return sorted(positions)


def mutated(original, positions, chance):
    data, at = bytearray(original), chance.choice(positions)
    match chance.randrange(8):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 4] = chance.choice([b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)])
        case 2:
            data[at] = chance.choice(b"0123456789(}])NRQbtue.")
        case _:
            data[at] ^= 1 << chance.randrange(8)
    return bytes(data)


@pytest.mark.parametrize("case", [*TARGETS, "hf_bin legacy"])
def test_damaged_headers(tmp_path, monkeypatch, case):
    # Or the zip's CRC would stop every change before the pickle's parser.
    monkeypatch.setattr(
        zip_reading, "zlib", SimpleNamespace(**vars(zlib) | {"crc32": lambda _: ANY})
    )
    target, chance = case.split()[0], random.Random(case)
    folder = written(tmp_path, target)
    if "legacy" in case:
        path = folder / "pytorch_model.bin"
        torch.save(support.load(path), path, _use_new_zipfile_serialization=False)
    files = {
        path: header_positions(path)
        for path in map(Path, support.read(folder)[0].description.files)
    }
    seen = Counter()
    for number in range(ROUNDS):
        path = chance.choice(sorted(files))
        original = path.read_bytes()
        path.write_bytes(mutated(original, files[path], chance))
        seen[outcome(folder, target, (number, path.name))] += 1
        path.write_bytes(original)
    assert seen["refused"] > ROUNDS / 5
    assert outcome(folder, target, None) == "converted"


def places(tree, names=3):
    """Each (dict, key) in a tree; a few of a long list of names."""
    for key, value in list(tree.items())[: names if "lm_head.weight" in tree else None]:
        yield tree, key
        if isinstance(value, dict):
            yield from places(value, names)


def edits(content, absent, chance):
    """Change one value at a time, in place."""
    every = [*places(content), *((content, key) for key in absent)]
    changes = [(*place, value) for place in every for value in ODD_VALUES]
    for owner, key, value in chance.sample(changes, min(ROUNDS, len(changes))):
        before = dict(owner)
        owner[key] = value
        yield key, value
        owner.clear()
        owner.update(before)


@pytest.mark.parametrize("case", CASES)
def test_odd_values_in_configs(tmp_path, case):
    folder, chance, seen = written(tmp_path, case), random.Random(case), Counter()
    (folder / "conversion.json").unlink()
    # The record first: once it is gone, the layout's own files have nothing to contradict.
    for path in sorted(folder.rglob("*.json"), key=lambda p: (p.name != "ckptflow.json", p)):
        original = path.read_text()
        content = json.loads(original)
        for change in edits(content, ABSENT.get(path.name, ()), chance):
            path.write_text(json.dumps(content))
            seen[outcome(folder, case, (path.name, change))] += 1
        path.write_text(original)
        if path.name == "ckptflow.json":
            path.unlink()
    assert seen["refused"]
    assert seen["converted"]


def test_odd_values_in_megatrons_args(tmp_path):
    folder = support.as_foreign(written(tmp_path, "megatron"))
    path, seen = folder / support.RANK.format("00_000"), Counter()
    state = support.load(path)
    args = dict(vars(state["args"]))
    absent = ["rope_scaling", "softmax_scale", "hf_checkpoint", "megatron_extra_kwargs"]
    for change in edits(args, absent, random.Random(0)):
        torch.save(state | {"args": argparse.Namespace(**args)}, path)
        seen[outcome(folder, "megatron", change)] += 1
    assert seen.keys() == {"refused", "converted"}


@pytest.mark.parametrize("stack", [stacks.bridge, stacks.nemo, stacks.verl, stacks.swift_4])
def test_odd_values_in_a_stacks_configs_and_tokenizer(tmp_path, stack):
    models.decoder("llama3_tied", num_hidden_layers=1).save_pretrained(hf := tmp_path / "hf")
    run, seen = stack(models.save_tokenizer(hf, 110), tmp_path / "run")[0], Counter()
    for path in sorted([*run.rglob("*.json"), *run.rglob("*.yaml")]):
        original = path.read_text()
        content = yaml.safe_load(original) if path.suffix == ".yaml" else json.loads(original)
        for change in itertools.islice(edits(content, (), random.Random(0)), ROUNDS // 3):
            stacks.write(path, content)
            seen[outcome(run, "hf", (path.name, change))] += 1
        path.write_text(original)
    assert seen.keys() == {"refused", "converted"}


def test_odd_values_in_a_manifest(tmp_path):
    folder, refused = written(tmp_path, "hf"), 0
    content = json.loads((folder / "conversion.json").read_text())
    for _ in edits(content, (), random.Random(0)):
        (folder / "conversion.json").write_text(json.dumps(content))
        try:
            refused += bool(verify_folder(folder)[1])
        except CkptflowError:
            refused += 1
    assert refused > ROUNDS / 5


@pytest.mark.parametrize(
    "target", [t for t in TARGETS if t not in ("mindspore", "megatron_dist", "gguf")]
)
def test_odd_tensors(tmp_path, target):
    """Some layouts take their sizes from the tensors, before anything has checked those."""
    folder, chance = written(tmp_path, target), random.Random(target)
    path, seen = Path(next(iter(support.read(folder)[0].description.files))), Counter()
    original = path.read_bytes()
    if target not in ("megatron_clip", "codegeex"):  # whose own files state too little
        support.as_foreign(folder)

    def change(held):
        tensors = [(owner, key) for owner, key in places(held, None) if torch.is_tensor(owner[key])]
        owner, key = chance.choice(tensors)
        old = owner.pop(key)
        odd = [old.sum(), old[None], old.flatten(), old.flatten()[:0], old.int(), old.half()]
        odd += [old.new_ones(0, 0), old.new_ones(1, 1), old.new_ones(3, 0, 2, 2)]
        owner[chance.choice([key] * 5 + [key.replace("1", "999999999"), ""])] = chance.choice(odd)

    for number in range(ROUNDS):
        support.edit_weights(path, change)
        seen[outcome(folder, target, number)] += 1
        path.write_bytes(original)
    assert seen["refused"] > ROUNDS / 2
