"""The exported folder works as a model: it stops, has its code, and says what it lacks."""

import json
import math
import os
import shutil
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptflow
from ckptflow.report import words
from tests import models, support
from tests.support import (
    WEIGHTS,
    as_trained,
    assert_same_model,
    config_of,
    edit_json,
    read_manifest,
    verify_folder,
)


def stops_at(folder):
    ids = models.load_strictly(folder).generation_config.eos_token_id
    return ids if isinstance(ids, list) else [ids]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_generation_stops_at_the_tokenizers_end_token(llama, tmp_path):
    prompt = models.TOKENS[:1]
    free = models.load_strictly(llama).generate(prompt, max_new_tokens=9, do_sample=False)[0, 24:]
    end = free[3].item()
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", end=end)
    out = ckptflow.convert(
        as_trained(llama, tmp_path / "run"), tmp_path / "out", tokenizer=tokenizer
    )
    said = models.load_strictly(out.path).generate(prompt, max_new_tokens=9, do_sample=False)[
        0, 24:
    ]
    assert said.tolist() == free[: free.tolist().index(end) + 1].tolist()


@pytest.mark.parametrize(
    "generation", [{"temperature": 0.6, "do_sample": True}, {"eos_token_id": 3}]
)
def test_a_generation_config_that_would_not_stop_gains_the_end_token(llama, tmp_path, generation):
    source = as_trained(llama, tmp_path / "run")
    write(source, {"generation_config.json": json.dumps(generation)})
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer")
    done = ckptflow.convert(source, tmp_path / "out", tokenizer=tokenizer)
    assert 7 in stops_at(done.path)
    assert (
        json.loads((done.path / "generation_config.json").read_text()).keys() >= generation.keys()
    )
    assert "Added the end token 7" in str(done.manifest["warnings"])


def test_a_new_tokenizers_end_token_outweighs_the_bases(llama, tmp_path):
    source = as_trained(llama, tmp_path / "run")
    models.save_tokenizer(llama, end=2)
    chat = models.save_tokenizer(tmp_path / "chat", end=9)
    assert stops_at(ckptflow.convert(source, tmp_path / "a", base=llama).path) == [2]
    out = ckptflow.convert(source, tmp_path / "b", base=llama, tokenizer=chat).path
    assert (stops_at(out), config_of(out)["eos_token_id"]) == ([2, 9], 9)
    assert (out / "tokenizer.json").read_bytes() == (chat / "tokenizer.json").read_bytes()


def test_a_config_that_disagrees_with_the_tokenizer_is_kept_and_warned_of(llama, tmp_path):
    done = ckptflow.convert(
        llama, tmp_path / "out", tokenizer=models.save_tokenizer(tmp_path / "t")
    )
    assert stops_at(done.path) == [2]
    assert "ends a text with token 7, but the config stops at [2]" in str(done.manifest["warnings"])


def test_code_and_subfolders_travel_through_megatron_and_the_rest_is_named(llama, tmp_path):
    edit_json(llama / "config.json", auto_map={"AutoModel": "modeling_own.OwnModel"})
    carried = {
        "modeling_own.py": "from .helper import OwnModel\n",
        "helper.py": "from transformers import LlamaModel as OwnModel\n",
        "kernels/deep/ops.py": "",
        "prompts.txt": "<html> is text here",
        "modules.json": json.dumps([{"path": ""}, {"path": "2_Dense"}]),
        "2_Dense/config.json": "{}",
    }
    write(llama, carried)
    save_file({"linear.weight": torch.ones(4, 96)}, llama / "2_Dense" / WEIGHTS)
    left = ["checkpoint-5/config.json", "onnx/model.onnx", "runs/events", "optimizer.pt"]
    write(llama, dict.fromkeys([*left, ".git/HEAD", "__pycache__/helper.pyc"], "x"))
    there = ckptflow.convert(llama, tmp_path / "there", "megatron", tp=2)
    back = ckptflow.convert(there.path, tmp_path / "back")
    for name in (*carried, f"2_Dense/{WEIGHTS}"):
        assert (back.path / name).read_bytes() == (llama / name).read_bytes()
    named = ["checkpoint-5/", "onnx/", "optimizer.pt", "runs/"]
    assert (there.manifest["left_behind"], back.manifest["left_behind"]) == (named, [])
    summary = words.summary(there.path, read_manifest(there.path), False)
    assert ("Not copied", ", ".join(named)) in summary
    assert verify_folder(back.path)[1] == []


def test_without_code_other_weights_and_loose_files_stay_behind(llama, tmp_path):
    write(llama, {"README.md": "", "best/config.json": "{}", "assets/card.txt": ""})
    shutil.copy(llama / WEIGHTS, llama / "best")
    done = ckptflow.convert(llama, tmp_path / "out")
    assert done.manifest["left_behind"] == ["README.md", "best/"]
    assert (done.path / "assets/card.txt").exists()


def test_a_lone_files_neighbours_are_not_its_own(llama, tmp_path):
    write(tmp_path / "home", {"train.py": "", "taxes/2025.txt": ""})
    done = ckptflow.convert(shutil.copy(llama / WEIGHTS, tmp_path / "home"), tmp_path / "out")
    assert set(done.manifest["files"]) == {WEIGHTS, "ckptflow.json", "SHA256SUMS"}


def test_a_large_side_file_is_streamed(llama, tmp_path):
    (llama / "spiece.model").write_bytes(b"\n" * 300)
    os.truncate(llama / "spiece.model", 100 << 20)
    tracemalloc.start()
    try:
        out = ckptflow.convert(llama, tmp_path / "out").path
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert (out / "spiece.model").stat().st_size == 100 << 20
    shutil.rmtree(out)


def test_config_values_survive_through_other_layouts(llama, tmp_path):
    odd = {"limits": [-math.inf, math.inf, 1e-320, 2**80, -0.0], "nothing": math.nan}
    edit_json(llama / "config.json", **odd)
    config = config_of(support.convert(llama, tmp_path, "meta", "hf"))
    assert json.dumps({key: config[key] for key in odd}) == json.dumps(odd)


@pytest.mark.parametrize("name", ["llama", "llama3_tied", "qwen3_moe"])
def test_keys_with_no_prefix(hf_model, tmp_path, name):
    source = shutil.copytree(hf_model(name), tmp_path / "in")
    weights = {key.removeprefix("model."): t for key, t in load_file(source / WEIGHTS).items()}
    save_file(weights, source / WEIGHTS, {"format": "pt"})
    assert_same_model(support.convert(source, tmp_path, "hf"), hf_model(name))


def test_a_tied_pair_that_was_saved_under_the_heads_name(hf_model, tmp_path):
    source = shutil.copytree(hf_model("llama3_tied"), tmp_path / "in")
    rename = {"lm_head.weight": "model.embed_tokens.weight"}
    support.edit_weights(
        source / WEIGHTS, lambda w: w.update({a: w.pop(b) for a, b in rename.items()})
    )
    assert torch.equal(models.logits(source), models.logits(hf_model("llama3_tied")))
    assert_same_model(support.convert(source, tmp_path, "megatron", "hf"), hf_model("llama3_tied"))


def test_the_user_can_untie_a_head_that_the_config_calls_tied(hf_model, llama, tmp_path):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    out = support.convert(llama, tmp_path, "hf", model={"tied_embeddings": False})
    assert_same_model(out, hf_model())


@pytest.mark.parametrize("target", ["hf", "hf_bin"])
@pytest.mark.parametrize(
    "build", [models.phi3, lambda: models.decoder("llama")], ids=["unsupported", "supported"]
)
def test_tensors_that_share_a_storage_and_are_not_tied(tmp_path, build, target):
    model = build()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.layers[1].mlp.down_proj.weight = model.model.layers[0].mlp.down_proj.weight
    model.config.save_pretrained(source := tmp_path / "in")
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    out = support.convert(source, tmp_path, target, shards=2)
    models.assert_same_tensors(models.load_strictly(out).state_dict(), model.state_dict())
    assert verify_folder(out)[1] == []


@pytest.mark.parametrize("index", [True, False])
def test_mistrals_shards(hf_model, tmp_path, index):
    source = support.as_foreign(support.convert(hf_model("mixtral"), tmp_path, "mistral"))
    weights = load_file(source / "consolidated.safetensors")
    names = {
        key: f"consolidated-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(weights)
    }
    for name in set(names.values()):
        save_file({key: weights[key] for key in names if names[key] == name}, source / name)
    (source / "consolidated.safetensors").unlink()
    if index:
        write(source, {"consolidated.safetensors.index.json": json.dumps({"weight_map": names})})
    assert_same_model(support.convert(source, tmp_path, "hf"), hf_model("mixtral"))
    (source / "consolidated-00002-of-00002.safetensors").unlink()
    assert "00002-of-00002.safetensors is missing" in support.refusal(source, tmp_path)


def test_a_zip_that_was_saved_without_crcs(llama, tmp_path):
    source = support.with_config(llama, tmp_path / "in")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(load_file(llama / WEIGHTS), source / "pytorch_model.bin")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_model(support.convert(source, tmp_path, "hf"), llama)


def test_a_model_that_was_saved_without_its_head_is_resharded(llama, tmp_path):
    weights = {k.removeprefix("model."): t for k, t in load_file(llama / WEIGHTS).items()}
    del weights["lm_head.weight"]
    save_file(weights, llama / WEIGHTS, {"format": "pt"})
    models.assert_same_tensors(
        models.saved_tensors(support.convert(llama, tmp_path, "hf")), weights
    )
    assert "saved without its head" in support.refusal(llama, tmp_path, "megatron")
