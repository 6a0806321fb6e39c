"""Damage is caught, and only damage is called damage."""

import hashlib
import random
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptflow
from ckptflow import CkptflowError, containers
from ckptflow.containers import distributed, mindspore, safetensors, torch_file
from ckptflow.containers.state_dict import flatten
from ckptflow.layouts import meta
from ckptflow.layouts.hf import decoder_config
from ckptflow.layouts.megatron import model_args
from ckptflow.storage import Place
from ckptflow.tensors.recipes import stored_in
from tests import support
from tests.support import TARGETS, WEIGHTS, fingerprint, refusal

BIN = "pytorch_model.bin"
ZIPPED = [t for t in TARGETS if t not in ("hf", "mistral", "mindspore", "gguf")]


def flip(path, bit):
    at = bit // 8
    support.overwrite(path, at, bytes([path.read_bytes()[at] ^ 1 << bit % 8]))


@pytest.mark.mutations
@pytest.mark.parametrize("crcs", [True, False])
def test_no_bit_of_a_zips_directory_can_swap_its_members(tmp_path, crcs):
    tensors = {f"t{number}": torch.full((48,), float(number)) for number in range(4)}
    torch.serialization.set_crc32_options(crcs)
    try:
        torch.save(tensors, path := tmp_path / BIN)
    finally:
        torch.serialization.set_crc32_options(True)
    expected, original = fingerprint(path), path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        start = archive.start_dir
        one, other = (archive.getinfo(f"pytorch_model/data/{n}").header_offset for n in (1, 2))
    field = original.index(struct.pack("<I", one) + b"pytorch_model/data/1", start)
    support.overwrite(path, field, struct.pack("<I", other))
    assert "data/1 is not where its directory says" in refusal(path, tmp_path)
    for bit in range(8 * start, 8 * len(original), support.SPREAD):
        path.write_bytes(original)
        flip(path, bit)
        try:
            found = fingerprint(path)
        except CkptflowError:
            continue
        assert found == expected, bit


@pytest.mark.parametrize("target", ZIPPED)
def test_a_flipped_bit_among_the_weights_fails_the_zips_crc(tmp_path, target):
    model_settings, layout, settings = TARGETS[target]
    source = support.write_sample(tmp_path / "in", model_settings, target, **settings)
    stored = [t for rank in support.read(source)[0].stored.values() for t in rank.values()]
    views, draw = [view for tensor in stored for view in stored_in(tensor)], random.Random(target)
    for view in draw.sample(views, 8):
        bit = 8 * (view.offset + 4 * draw.randrange(view.size))  # too small for replicas to mind
        flip(Path(view.path), bit)
        message = refusal(source, tmp_path, layout, verify="none")
        assert message.startswith(f"{view.path} is damaged: "), message
        flip(Path(view.path), bit)


def test_crcs_are_checked_through_overlapping_and_strided_views(tmp_path):
    storage = torch.arange(6e5).reshape(600, 1000)
    torch.save({"a": storage[:400], "b": storage[200:500], "c": storage.T[::2]}, tmp_path / BIN)
    ckptflow.convert(tmp_path / BIN, tmp_path / "out")
    view = flatten(containers.read_tree(Place(tmp_path / BIN)), tmp_path)["a"]
    flip(tmp_path / BIN, 8 * (view.offset + 4 * 599_000))
    assert "do not match their CRC" in refusal(tmp_path / BIN, tmp_path)


def test_an_index_that_points_at_another_chunk(llama, tmp_path):
    source = support.convert(llama, tmp_path, "megatron_dist")
    key, index = "decoder.layers.mlp.linear_fc2.weight", source / "release/.metadata"
    one, other = list(distributed.Index(Place(index.parent))._addresses[key].values())[:2]
    offsets = (b"offsetJ" + struct.pack("<i", place.offset) for place in (one, other))
    index.write_bytes(index.read_bytes().replace(*offsets))
    assert "two chunks in one place" in refusal(source, tmp_path)


def test_the_checklist_is_checked_even_if_the_output_is_up_to_date(llama, tmp_path):
    source = support.as_meta(llama, tmp_path / "meta")
    ckptflow.convert(source, tmp_path / "out")
    (source / "checklist.chk").write_text(f"{'0' * 32}  consolidated.00.pth\n")
    with pytest.raises(CkptflowError, match=r"does not match checklist\.chk"):
        ckptflow.convert(source, tmp_path / "out", checklist=True)
    right = hashlib.md5((source / "consolidated.00.pth").read_bytes()).hexdigest()
    (source / "checklist.chk").write_text(f"{right}  consolidated.00.pth\n")
    assert ckptflow.convert(source, tmp_path / "out", checklist=True).up_to_date


def test_so_is_a_tighter_tolerance_for_replicas(llama, tmp_path):
    source = support.as_meta(llama, tmp_path / "meta", 2)
    support.edit_weights(source / "consolidated.01.pth", lambda w: w["norm.weight"].add_(1e-3))
    ckptflow.convert(source, tmp_path / "out")
    with pytest.raises(CkptflowError, match="replica_tolerance"):
        ckptflow.convert(source, tmp_path / "out", replica_tolerance=1e-4)


def test_the_placeholders_of_zero_3(llama, tmp_path):
    weights = load_file(llama / WEIGHTS)
    state = {"module": {"scale": torch.empty(0), "steps": torch.ones(1)}, "param_shapes": []}
    torch.save(state, lone := tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert "empty placeholders for scale, as ZeRO-3" in refusal(lone, tmp_path)
    # Trainer saves this when told not to gather; small parameters are whole on every rank.
    hollow = {key: t if t.ndim == 1 else torch.empty(0) for key, t in weights.items()}
    for folder in (llama, tmp_path):
        save_file(hollow, folder / WEIGHTS)
        assert "ZeRO-3" in refusal(folder / WEIGHTS, tmp_path)


@pytest.mark.parametrize("error", [TypeError, KeyError, ValueError, AttributeError])
@pytest.mark.parametrize(
    ("target", "module", "function"),
    [
        ("hf", safetensors, "dense_strides"),
        ("hf", decoder_config, "pick_settings"),
        ("hf_bin", torch_file, "checked_shape"),
        ("meta", meta, "measure"),
        ("mindspore", mindspore, "dense_strides"),
        ("megatron", model_args, "pick_settings"),
        ("megatron_dist", distributed, "tile"),
    ],
)
def test_a_fault_of_ours_is_not_blamed_on_the_file(
    tmp_path, monkeypatch, target, module, function, error
):
    def faulty(*_):
        raise error("ours")

    source = support.write_sample(tmp_path / "in", support.DECODER, target)
    monkeypatch.setattr(module, function, faulty)
    with pytest.raises(error, match="ours"):
        ckptflow.open_checkpoint(source)


@pytest.mark.parametrize("model", ["tiny", ["num_heads"], {3: 4}])
def test_a_wrong_argument_is_named(llama, tmp_path, model):
    assert refusal(llama, tmp_path, model=model).startswith("model must be a dict of settings")


def test_a_config_value_of_the_wrong_kind_is_named(llama, tmp_path):
    support.edit_json(llama / "config.json", rope_scaling="linear")
    assert refusal(llama, tmp_path) == "config.json has rope_scaling=linear; expected a mapping."
