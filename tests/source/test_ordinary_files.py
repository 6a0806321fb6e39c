"""Files as people really have them give the same result as clean ones."""

import hashlib
import json
import random
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptflow
from ckptflow.containers import zip_frame
from ckptflow.storage import Place
from ckptflow.storage.files import stamps
from tests import models, support
from tests.support import WEIGHTS, as_foreign, as_meta, edit_weights, fingerprint, refusal

BIN = "pytorch_model.bin"
WRAPPED = {
    "ddp": lambda key: f"module.{key}",
    "ddp twice": lambda key: f"module.module.{key}",
    "compile": lambda key: f"_orig_mod.{key}",
    "compile in ddp": lambda key: f"module._orig_mod.{key}",
    "compiled part": lambda key: key.replace("mlp.", "mlp._orig_mod."),
    "fsdp": lambda key: "_fsdp_wrapped_module." + key.replace(".1.", ".1._fsdp_wrapped_module."),
    "checkpointing": lambda key: key.replace(".0.", ".0._checkpoint_wrapped_module."),
}


def assert_converts_to(source, clean, tmp_path):
    out = ckptflow.convert(source, tmp_path / "out")
    models.assert_same_tensors(models.saved_tensors(out.path), models.saved_tensors(clean))
    return out.manifest


def as_bin(source, tmp_path, change, **options):
    folder = support.with_config(source, tmp_path / "bin")
    torch.save(change(load_file(source / WEIGHTS)), folder / BIN, **options)
    return folder


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_wrappers_anywhere_in_a_key(llama, tmp_path, wrapper):
    def wrapped(weights):
        return {WRAPPED[wrapper](key): weight for key, weight in weights.items()}

    assert_converts_to(as_bin(llama, tmp_path, wrapped), llama, tmp_path)
    merged = as_meta(llama, tmp_path / "meta") / "consolidated.00.pth"
    torch.save(wrapped(support.load(merged)), merged.with_name("tuned.pt"))
    assert fingerprint(merged.with_name("tuned.pt")) == fingerprint(llama)


def test_a_key_that_is_there_wrapped_and_unwrapped_is_refused(llama, tmp_path):
    edit_weights(llama / WEIGHTS, lambda w: w.update({"module.lm_head.weight": torch.ones(1)}))
    assert "holds lm_head.weight twice" in refusal(llama, tmp_path)


def test_an_unknown_model_keeps_a_part_called_module(tmp_path):
    save_file({"module.a.module.w": torch.ones(1), "module.b": torch.ones(2)}, tmp_path / WEIGHTS)
    assert ckptflow.open_checkpoint(tmp_path).shapes == {"a.module.w": (1,), "b": (2,)}


@pytest.mark.parametrize(
    "nest", ["state_dict", "model", "module", "model_state_dict", "model/module"]
)
def test_a_state_dict_nested_among_training_state(llama, tmp_path, nest):
    def nested(tree):
        for key in nest.split("/"):
            tree = {"epoch": 3, "optimizer": {"state": {0: torch.ones(3)}}, key: tree}
        return tree

    manifest = assert_converts_to(as_bin(llama, tmp_path, nested), llama, tmp_path)
    assert "skipped epoch, optimizer" in str(manifest["notes"])


def test_a_whole_pickled_module(llama, tmp_path):
    assert_converts_to(as_bin(llama, tmp_path, lambda _: models.decoder("llama")), llama, tmp_path)


@pytest.mark.parametrize(
    "options",
    [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}],
    ids=["zip", "legacy", "protocol 5"],
)
def test_views_of_one_storage_transposed_and_strided(llama, tmp_path, options):
    def viewed(weights):
        flat = torch.cat([weight.flatten() for weight in weights.values()])
        pieces = flat.split([weight.numel() for weight in weights.values()])
        views = {
            key: piece.view(weights[key].shape) for key, piece in zip(weights, pieces, strict=True)
        }
        for key, weight in weights.items():
            if "q_proj" in key or "down_proj" in key:
                views[key] = torch.nn.Parameter(weight.T.contiguous().T)
            elif "o_proj" in key or "input_layernorm" in key:
                views[key] = torch.stack([weight + 1, weight], -1)[..., 1]
            elif "k_proj" in key:
                views[key] = torch.nn.functional.pad(weight, (3, 5000, 1, 1))[1:-1, 3:-5000]
        return views

    split = ckptflow.convert(
        as_bin(llama, tmp_path, viewed, **options), tmp_path / "2", "meta", tp=2
    )
    assert_converts_to(split.path, llama, tmp_path)


def test_random_views_read_as_torch_reads_them(tmp_path):
    chance, storage = random.Random(0), torch.arange(3e6)
    views = {"empty": storage[:0], "scalar": storage[7], "expanded": storage[:3].expand(5, 3)}
    for number in range(150):
        shape = [chance.choice([1, 2, 7, 30]) for _ in range(chance.randint(1, 3))]
        strides = [chance.choice([0, 1, 2, 30, 5000, 33000]) for _ in shape]
        views[f"view{number}"] = storage.as_strided(shape, strides, chance.randrange(100))
    torch.save(views, tmp_path / BIN)
    opened = ckptflow.open_checkpoint(tmp_path)
    for name, view in views.items():
        assert torch.equal(opened.tensor(name), view), (view.shape, view.stride())


@pytest.mark.parametrize("share", [lambda tensor: tensor, torch.clone], ids=["shared", "copied"])
def test_a_tied_head_that_was_saved(hf_model, tmp_path, share):
    tied = hf_model("llama3_tied")
    source = as_bin(
        tied, tmp_path, lambda w: w | {"lm_head.weight": share(w["model.embed_tokens.weight"])}
    )
    assert_converts_to(source, tied, tmp_path)


def test_stray_buffers_are_dropped_with_a_note(hf_model, llama, tmp_path):
    stray = {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(4) for n in range(4)}
    edit_weights(llama / WEIGHTS, lambda weights: weights.update(stray))
    assert "Dropped 4 buffers" in str(assert_converts_to(llama, hf_model(), tmp_path)["notes"])


def test_a_snapshot_of_links(llama, tmp_path):
    (llama / "tokenizer_config.json").write_text("{}")
    sharded = as_foreign(ckptflow.convert(llama, tmp_path / "blobs", shards=2).path)
    snapshot = tmp_path / "snapshots" / "0123abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(sharded.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(sharded / str(number))
    assert_converts_to(snapshot, llama, tmp_path)
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    assert (tmp_path / "out/tokenizer_config.json").read_text() == "{}"
    assert fingerprint(snapshot / "model.safetensors.index.json") == fingerprint(llama)


def test_a_read_only_source_is_left_as_it_was(hf_model, llama, tmp_path):
    for path in (*llama.iterdir(), llama):
        path.chmod(0o555)
    before = stamps(map(Place, [llama, *llama.iterdir()]))
    assert_converts_to(llama, hf_model(), tmp_path)
    assert stamps(map(Place, [llama, *llama.iterdir()])) == before
    assert all(path.stat().st_mode & 0o200 for path in (tmp_path / "out").iterdir())
    llama.chmod(0o755)


def test_of_two_sets_of_weights_either_can_be_taken(hf_model, llama, tmp_path):
    other = models.decoder("llama", seed=1).state_dict()
    torch.save(other, llama / BIN)
    notes = assert_converts_to(llama, hf_model(), tmp_path)["notes"]
    assert notes == [f"Took the hf weights ({WEIGHTS}), and not {BIN}."]
    assert torch.equal(
        ckptflow.open_checkpoint(llama / BIN).tensor("head"), other["lm_head.weight"]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("target", ["hf", "meta", "megatron_dist"])
def test_text_files_saved_on_windows(llama, tmp_path, target, encoding):
    settings = support.TARGETS[target][2]
    source = ckptflow.convert(llama, tmp_path / "in", target, **settings).path
    expected = ckptflow.open_checkpoint(source).architecture
    for path in (*source.rglob("*.json"), *source.glob("*.txt")):
        path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert ckptflow.open_checkpoint(source).architecture == expected
    assert_converts_to(source, llama, tmp_path)


def test_escaped_characters_in_a_config_are_kept(llama, tmp_path):
    support.edit_json(llama / "config.json", mascot="\U0001f999")
    out = ckptflow.convert(llama, tmp_path / "out").path
    assert json.loads((out / "config.json").read_text())["mascot"] == "\U0001f999"


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
def test_metas_checklist(llama, tmp_path, algorithm):
    source = as_meta(llama, tmp_path / "meta", 2)
    assert "there is no" in refusal(source, tmp_path, checklist=True)
    lines = [
        f"{hashlib.new(algorithm, path.read_bytes()).hexdigest()}  {path.name}\r\n"
        for path in sorted(source.iterdir())
    ]
    (source / "checklist.chk").write_text("".join(lines[1:]))
    assert "consolidated.00.pth is not both" in refusal(source, tmp_path, checklist=True)
    (source / "checklist.chk").write_text("".join(lines))
    ckptflow.convert(source, tmp_path / "out", checklist=True)
    support.flip_lowest_bit(support.read(source)[0].stored["consolidated.01.pth"]["output.weight"])
    assert "consolidated.01.pth does not match" in refusal(source, tmp_path, checklist=True)
    (source / "checklist.chk").write_text(lines[0].replace("  ", "  ../"))
    assert "no checksum" in refusal(source, tmp_path, checklist=True)


@pytest.mark.parametrize("threshold", [0, 50_000, 600_000])
def test_zip64_is_read_by_zipfile_and_torch(llama, tmp_path, monkeypatch, threshold):
    """Files above 4 GB have it, for large members and for all that lie past that point."""
    monkeypatch.setattr(zip_frame, "ZIP64_FROM", threshold)
    path = ckptflow.convert(llama, tmp_path / "out", "hf_bin").path / BIN
    assert b"PK\6\6" in path.read_bytes()[-100:]
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        models.assert_same_tensors(torch.load(path, mmap=mmap), models.saved_tensors(llama))


def test_more_members_than_a_plain_zip_can_count(tmp_path):
    members = (zip_frame.Member(f"archive/{number}", b"x") for number in range(66_000))
    (tmp_path / "many.zip").write_bytes(b"".join(zip_frame.frame(members)))
    with zipfile.ZipFile(tmp_path / "many.zip") as archive:
        assert (len(archive.infolist()), archive.read("archive/65999")) == (66_000, b"x")


@pytest.mark.parametrize(("target", "name"), [("hf", "config.json"), ("meta", "params.json")])
def test_whole_numbers_written_with_a_point(llama, tmp_path, target, name):
    source = as_foreign(ckptflow.convert(llama, tmp_path / "in", target).path)
    (source / name).write_text(json.dumps(json.loads((source / name).read_text(), parse_int=float)))
    assert_converts_to(source, llama, tmp_path)
    assert '"hidden_size": 96,' in (tmp_path / "out/config.json").read_text()


def test_a_name_that_begins_with_a_tilde(hf_model, llama, tmp_path, monkeypatch):
    (llama / "tokenizer_config.json").write_text("{}")
    llama.rename(tmp_path / "~draft")
    monkeypatch.chdir(tmp_path)
    assert fingerprint(
        ckptflow.convert("./~draft", "out", tokenizer="./~draft").path
    ) == fingerprint(hf_model())
