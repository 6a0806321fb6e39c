"""MindSpore's .ckpt and MindFormers' Llama. The marked tests need ``make test-mindspore``."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptflow
from ckptflow import CkptflowError
from ckptflow.containers import mindspore
from ckptflow.storage import Place
from tests import models
from tests.layouts.common import TOLERANCE, gap, read_json, write_json

DTYPES = {"float32": "Float32", "float16": "Float16", "bfloat16": "BFloat16"}
MODELS = ("llama", "llama3_tied", "qwen2")
SETTINGS = {"num_heads": 12, "norm_eps": 3e-4, "rope_theta": 5e4}
TOKENS = models.TOKENS.clamp(min=1)  # MindFormers masks its padding token, 0
RENAMES = {
    "embed_tokens.weight": "tok_embeddings.embedding_weight",
    "model.norm.": "model.norm_out.",
    **{f"self_attn.{n}_proj": f"attention.w{n}" for n in "qkvo"},
    **{f"mlp.{n}_proj": f"feed_forward.w{i}" for i, n in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def renamed(key):
    for old, new in RENAMES.items():
        key = key.replace(old, new)
    return key


def convert_sliced(source, output, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mindspore, "PIECE_BYTES", 5001)  # cuts elements in two
        out = ckptflow.convert(source, output, "mindspore", **settings).path
    assert mindspore.read(Place(out / "model.ckpt"))["lm_head.weight"].gaps
    return out


@pytest.mark.parametrize("name", MODELS)
def test_there_and_back_by_the_config_alone(hf_model, tmp_path, name):
    out = convert_sliced(hf_model(name), tmp_path / "out")
    (out / "ckptflow.json").unlink()
    back = ckptflow.convert(out, tmp_path / "back").path
    assert torch.equal(models.logits(back), models.logits(hf_model(name)))


def test_the_config_keeps_token_ids_and_dtype(hf_model, tmp_path):
    source = shutil.copytree(hf_model(), tmp_path / "source")
    ids = {"bos_token_id": 7, "eos_token_id": [8, 9]}
    write_json(source / "config.json", read_json(source / "config.json") | ids)
    out = ckptflow.convert(source, tmp_path / "out", "mindspore", dtype="bfloat16").path
    config = read_json(out / "mindformers_config.json")
    assert (
        ids | {"param_init_type": "bfloat16", "compute_dtype": "bfloat16"}
    ).items() <= config.items()
    assert "pad_token_id" not in config


def test_a_tied_checkpoint_may_lack_its_head(hf_model, tmp_path):
    out = ckptflow.convert(hf_model("llama3_tied"), tmp_path / "out", "mindspore").path
    (out / "ckptflow.json").unlink()
    file = out / "model.ckpt"
    file.write_bytes(file.read_bytes().replace(b"lm_head.weight", b"passed_over_it"))
    with pytest.raises(CkptflowError, match=r"lm_head\.weight is missing"):
        ckptflow.open_checkpoint(out)
    assert ckptflow.diff(out, hf_model("llama3_tied"), model={"tied_embeddings": True}).same
    config = out / "mindformers_config.json"
    write_json(config, read_json(config) | {"tie_word_embeddings": True})
    assert ckptflow.diff(out, hf_model("llama3_tied")).same


@pytest.mark.parametrize(
    ("name", "message"), [("mistral", "sliding_window"), ("qwen3", "q_norm"), ("mixtral", "router")]
)
def test_what_mindformers_llama_lacks_is_refused(hf_model, tmp_path, name, message):
    with pytest.raises(CkptflowError, match=message):
        ckptflow.convert(hf_model(name), tmp_path / "out", "mindspore")


@pytest.fixture(scope="module")
def judged(hf_model, tmp_path_factory):
    python = os.environ.get("MINDSPORE_PYTHON")
    assert python, "Run `make test-mindspore`, or set MINDSPORE_PYTHON."
    work = tmp_path_factory.mktemp("mindspore")
    for dtype in DTYPES:
        convert_sliced(hf_model(), work / dtype, dtype=dtype)
    for name in MODELS:
        ckptflow.convert(hf_model(name), work / "models" / name, "mindspore")
    np.save(work / "tokens.npy", TOKENS.numpy())
    command = [Path(python).absolute(), Path(__file__).with_name("mindspore_judge.py")]
    subprocess.run(command, cwd=work, check=True, timeout=900)
    return work


@pytest.mark.mindspore
@pytest.mark.parametrize("dtype", DTYPES)
def test_mindspore_loads_our_values(judged, hf_model, dtype):
    found = {key: torch.from_numpy(v) for key, v in np.load(judged / f"{dtype}.npz").items()}
    source = models.saved_tensors(hf_model())
    expected = {renamed(key): v.to(getattr(torch, dtype)).float() for key, v in source.items()}
    models.assert_same_tensors(found, expected)
    assert set(read_json(judged / f"{dtype}.json").values()) == {DTYPES[dtype]}


@pytest.mark.mindspore
def test_we_read_what_mindspore_wrote(judged, hf_model, tmp_path):
    file = judged / "theirs/llama.ckpt"
    assert mindspore.read(Place(file))["lm_head.weight"].gaps
    assert file.read_bytes()[-17:].startswith(b"crc_num")
    out = ckptflow.convert(file, tmp_path / "hf", model=SETTINGS)
    expected = {key: v.bfloat16() for key, v in models.saved_tensors(hf_model()).items()}
    models.assert_same_tensors(models.saved_tensors(out.path), expected)
    assert any("training state" in note for note in out.manifest["notes"])


@pytest.mark.mindspore
def test_mindspores_crc_catches_a_flipped_bit(judged, tmp_path):
    file = judged / "theirs/llama.ckpt"
    content = bytearray(file.read_bytes())
    content[mindspore.read(Place(file))["lm_head.weight"].offset] ^= 1
    (tmp_path / "llama.ckpt").write_bytes(content)
    with pytest.raises(CkptflowError, match="does not match its own CRC"):
        ckptflow.convert(tmp_path / "llama.ckpt", tmp_path / "hf", model=SETTINGS)


@pytest.mark.mindspore
@pytest.mark.parametrize("name", MODELS)
def test_mindformers_gives_the_logits_of_transformers(judged, hf_model, name):
    found = torch.from_numpy(np.load(judged / "logits.npz")[name])
    assert gap(found, models.logits(hf_model(name), TOKENS)) < TOLERANCE
