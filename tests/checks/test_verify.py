"""The fingerprint, verify=exact and the check of a published folder."""

import hashlib
import json

import pytest
import torch
import xxhash
from safetensors.torch import save_file

import ckptflow
from ckptflow.base.errors import CkptflowError, VerificationError
from ckptflow.layouts import LAYOUTS
from ckptflow.tensors.operations import narrow
from tests import support
from tests.support import TARGETS, WEIGHTS, fingerprint, read, refusal, verify_folder


def test_every_layout_is_among_the_targets_here():
    assert TARGETS.keys() == {name for name, layout in LAYOUTS.items() if layout.architectures}


def first_query(folder):
    tensors = read(folder)[1].tensors
    return next(tensor for name, tensor in tensors.items() if name.endswith("layers.1.q"))


def flip_bit(folder):
    support.flip_lowest_bit(narrow(first_query(folder), 0, 3, 4))


def swap_heads(folder):
    one, other = (narrow(first_query(folder), 0, start, start + 8) for start in (0, 8))
    for place, data in ((one, support.bytes_of(other)), (other, support.bytes_of(one))):
        support.overwrite(place.path, place.offset, data)


@pytest.mark.parametrize("damage", [flip_bit, swap_heads])
@pytest.mark.parametrize("target", TARGETS)
def test_damage_to_the_staged_files_is_caught(tmp_path, after_writing, target, damage):
    model_settings, layout, settings = TARGETS[target]
    source = support.write_sample(tmp_path / "source", model_settings, layout)
    after_writing(damage)
    message = refusal(source, tmp_path, target, VerificationError, **settings)
    assert "layers.1.q differs from the source" in message
    assert message.count("differs") == 1


def test_a_failed_verification_keeps_the_earlier_output(llama, tmp_path, after_writing):
    out = ckptflow.convert(llama, tmp_path / "out").path
    after_writing(flip_bit)
    with pytest.raises(VerificationError):
        ckptflow.convert(llama, out, "meta", overwrite=True)
    assert verify_folder(out)[1] == []
    assert (out / WEIGHTS).exists()


@pytest.mark.parametrize(
    ("target", "damage", "complaint"),
    [
        (
            "hf",
            lambda f: support.edit_weights(f / WEIGHTS, lambda w: w.pop("model.norm.weight")),
            "model.norm.weight is missing",
        ),
        (
            "megatron",
            lambda f: support.flip_lowest_bit(read(f)[1].replicas[-1].copy),
            "differs from its replica",
        ),
        (
            "megatron",
            lambda f: support.flip_lowest_bit(narrow(read(f)[1].padding["head"], 0, 0, 1)),
            "the padding of head is not the mean row",
        ),
        ("hf", lambda f: support.edit_json(f / "config.json", rms_norm_eps=1e-6), "norm_eps"),
        (
            "hf",
            lambda f: support.edit_json(f / "config.json", drop=["rope_theta", "rope_parameters"]),
            "rope_theta",
        ),
        (
            "hf",
            lambda f: support.edit_json(f / "config.json", max_position_embeddings=7),
            "context_length is 7; expected 512",
        ),
        ("meta", lambda f: support.edit_json(f / "params.json", n_heads=24), "num_heads"),
        ("meta", lambda f: (f / "consolidated.01.pth").unlink(), "one of 2 shards"),
    ],
)
def test_exact_sees_more_than_changed_bytes(
    llama, tmp_path, after_writing, target, damage, complaint
):
    after_writing(damage)
    tp = 1 if target == "hf" else 2
    assert complaint in refusal(llama, tmp_path, target, VerificationError, tp=tp)


def test_verify_none_says_that_nothing_was_proven(llama, tmp_path):
    verdict = ckptflow.convert(llama, tmp_path / "out", verify="none").manifest["verification"]
    assert (verdict["verdict"], verdict["output_fingerprint"]) == ("unverified", None)


@pytest.mark.parametrize("name", ["llama", "llama3_tied"])
def test_the_fingerprint_does_not_depend_on_the_layout(hf_model, tmp_path, name):
    source = hf_model(name)
    expected = fingerprint(source)
    splits = [
        (t, settings)
        for t, (model_settings, _, settings) in TARGETS.items()
        if "rope_theta" in model_settings
    ]
    splits += [("megatron", {"tp": 4, "pp": 2, "vpp": 2}), ("meta", {"tp": 4})]
    for number, (target, settings) in enumerate(splits):
        if (name, target) == ("llama3_tied", "mistral"):  # it has no RoPE scaling
            continue
        out = ckptflow.convert(source, tmp_path / str(number), target, **settings)
        recorded = out.manifest["verification"]
        assert recorded["source_fingerprint"] == recorded["output_fingerprint"] == expected
        assert fingerprint(out.path) == expected
    assert fingerprint(support.as_meta(source, tmp_path / "theirs", 2)) == expected


def test_the_fingerprint_is_as_documented_and_never_changes(tmp_path):
    tensors = {"b": torch.arange(6.0).reshape(2, 3), "a": torch.tensor(7)}
    save_file(tensors, tmp_path / WEIGHTS)
    a, b = (xxhash.xxh3_128_hexdigest(tensors[name].numpy().tobytes()) for name in "ab")
    lines = f"a\tint64[]{a}\nb\tfloat32[2,3]{b}\n"
    assert fingerprint(tmp_path) == "v1:" + hashlib.sha256(lines.encode()).hexdigest()[:32]
    assert fingerprint(tmp_path) == "v1:359238605407a9e2bb0b7ea9aeb46abe"


def test_a_decoders_fingerprint_never_changes(llama):
    """Manifests hold it, so the logical names and the rotary order are part of the format."""

    def count(weights):
        for key, weight in weights.items():
            weight.copy_(torch.arange(weight.numel()).reshape(weight.shape) + len(key))

    support.edit_weights(llama / WEIGHTS, count)
    assert fingerprint(llama) == "v1:cc0f87238a2348c2742048e59c6862be"


def test_the_fingerprint_covers_names_shapes_dtypes_and_bits(tmp_path):
    zeros = torch.zeros(2, 3)
    seen = set()
    for held in (
        {"a": zeros},
        {"b": zeros},
        {"a": zeros.view(3, 2)},
        {"a": zeros.int()},
        {"a": -zeros},
    ):
        save_file(held, tmp_path / WEIGHTS)
        seen.add(fingerprint(tmp_path))
    assert len(seen) == 5


def test_a_cast_has_two_fingerprints(llama, tmp_path):
    out = ckptflow.convert(llama, tmp_path / "out", dtype="bfloat16")
    recorded = out.manifest["verification"]
    assert recorded["source_fingerprint"] == fingerprint(llama)
    assert recorded["output_fingerprint"] == fingerprint(out.path) != fingerprint(llama)


@pytest.mark.parametrize("target", TARGETS)
def test_a_published_folder_is_checked_without_its_source(tmp_path, target):
    model_settings, layout, settings = TARGETS[target]
    source = support.write_sample(tmp_path / "source", model_settings, layout)
    out = ckptflow.convert(source, tmp_path / "out", target, **settings).path
    source.rename(tmp_path / "gone")
    out = out.rename(tmp_path / "moved")
    assert verify_folder(out)[1] == []
    flip_bit(out)
    (problem,) = verify_folder(out)[1]
    assert problem.endswith("does not match its checksum")


def test_missing_and_foreign_files_and_a_false_fingerprint_are_named(llama, tmp_path):
    out = ckptflow.convert(llama, tmp_path / "out").path
    verdict = json.loads((out / "conversion.json").read_text())["verification"]
    support.edit_json(
        out / "conversion.json", verification=verdict | {"output_fingerprint": "v1:0"}
    )
    assert verify_folder(out)[1] == [
        f"the fingerprint is {fingerprint(llama)}; the manifest says v1:0"
    ]
    (out / "config.json").rename(out / "old.json")
    assert verify_folder(out)[1] == [
        "config.json is missing",
        "old.json was not written by this conversion",
    ]
    support.edit_json(out / "conversion.json", format_version=99)
    with pytest.raises(CkptflowError, match="Upgrade"):
        verify_folder(out)
    with pytest.raises(CkptflowError, match="no output of ckptflow"):
        verify_folder(llama)
