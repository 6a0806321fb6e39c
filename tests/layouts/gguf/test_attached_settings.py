"""Settings of tokenizer_config.json and of sentence-transformers reach the file, or a warning."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckptflow
from ckptflow.layouts.gguf import pooling
from ckptflow.layouts.gguf.vocabulary import EXTRA_SPACE_WARNING
from tests import models, support
from tests.layouts.gguf.small_tokenizers import QWEN, byte_level, model_with
from tests.layouts.gguf.test_files import keys_in

LLAMA, GENERIC = "LlamaTokenizerFast", "PreTrainedTokenizerFast"


def configure(folder, **settings):
    path = folder / "tokenizer_config.json"
    if not path.exists():
        path.write_text("{}")
    support.edit_json(path, **settings)
    return folder


def add_modules(folder, config, *kinds, path="1_Pooling"):
    modules = {"Transformer": "", "Pooling": path} | {kind: f"2_{kind}" for kind in kinds}
    listed = [
        {"path": at, "type": f"sentence_transformers.models.{k}"} for k, at in modules.items()
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / path).mkdir(exist_ok=True)
    (folder / path / "config.json").write_text(json.dumps(config))
    return folder


def convert(source, tmp_path):
    """Return the keys of the GGUF file, and the warnings as one text."""
    done = ckptflow.convert(source, tmp_path / "out", "gguf")
    keys = {key.removeprefix("tokenizer.ggml."): v for key, v in keys_in(done.path).items()}
    return keys, "\n".join(done.manifest["warnings"])


def byte_level_model(tmp_path, template=None, **settings):
    source = model_with("", tmp_path / "in", lambda at: byte_level(at, QWEN, template=template))
    return configure(source, **{"bos_token": "<s>"} | settings)


def test_gguf_begin_token(tmp_path):
    source = byte_level_model(tmp_path, tokenizer_class=LLAMA, add_bos_token=True)
    keys, warnings = convert(source, tmp_path)
    assert (keys["add_bos_token"], keys["bos_token_id"]) == (True, 0)
    assert "add_bos_token=true" in warnings


@pytest.mark.parametrize(
    ("template", "kind", "settings", "added", "named"),
    [
        ("<s> $A", LLAMA, {"add_bos_token": True}, (True, False), ""),
        ("<s> $A", LLAMA, {"add_bos_token": False}, (False, False), "add_bos_token"),
        ("<s> $A", LLAMA, {"add_eos_token": True}, (True, True), "add_eos_token"),
        ("<s> $A </s>", LLAMA, {"add_eos_token": False}, (True, False), "add_eos_token"),
        (None, LLAMA, {}, (False, False), "no add_bos_token"),
        (None, LLAMA, {"add_bos_token": True, "bos_token": None}, (False, False), "No bos_token"),
        (None, GENERIC, {"add_bos_token": True}, (False, False), "add_bos_token"),
        ("<s> $A", GENERIC, {"add_bos_token": False}, (True, False), "add_bos_token"),
        (None, GENERIC, {"add_prefix_space": True}, (False, False), "add_prefix_space"),
        (None, GENERIC, {"additional_special_tokens": ["def"]}, (False, False), "def special"),
    ],
)
def test_conflicts_with_tokenizer_json(tmp_path, template, kind, settings, added, named):
    source = byte_level_model(tmp_path, template, tokenizer_class=kind, **settings)
    support.edit_json(source / "config.json", bos_token_id=None)
    keys, warnings = convert(source, tmp_path)
    assert (keys["add_bos_token"], keys["add_eos_token"]) == added
    assert named in warnings if named else not warnings


@pytest.mark.parametrize("kind", ["sentencepiece", "sentencepiece as json"])
@pytest.mark.parametrize(
    ("settings", "prefix", "warned"),
    [
        ({"legacy": False}, True, True),
        ({"legacy": None}, True, True),
        ({"legacy": True}, True, False),
        ({"legacy": False, "add_prefix_space": False}, False, False),
    ],
)
def test_gguf_space_after_special_tokens(tmp_path, kind, settings, prefix, warned):
    source = configure(model_with(kind, tmp_path / "in"), tokenizer_class=LLAMA, **settings)
    keys, warnings = convert(source, tmp_path)
    assert keys["add_space_prefix"] == prefix
    assert warnings.count(EXTRA_SPACE_WARNING) == warned


@pytest.mark.parametrize(
    ("config", "code", "named"),
    [
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, 3, ""),
        ({"pooling_mode_cls_token": True}, 2, ""),
        ({"pooling_mode_mean_tokens": True}, 1, ""),
        ({}, 1, ""),
        ({"pooling_mode": "lasttoken", "pooling_mode_mean_tokens": True}, 3, ""),
        ({"pooling_mode": ["cls"]}, 2, ""),
        ({"pooling_mode": "mean", "include_prompt": False}, 1, "include_prompt"),
        ({"pooling_mode_max_tokens": True}, None, "pooling_mode_max_tokens"),
        ({"pooling_mode_weightedmean_tokens": True}, None, "weightedmean"),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, None, "mean_sqrt_len_tokens"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, None, "cls and mean"),
    ],
)
def test_gguf_pooling(tmp_path, config, code, named):
    source = models.save("qwen3", tmp_path / "in", vocab_size=1000, eos_token_id=1)
    byte_level(add_modules(source, config, "Normalize", path="pool"), QWEN)
    keys, warnings = convert(source, tmp_path)
    assert keys.get("qwen3.pooling_type") == code
    assert named in warnings if named else not warnings
    back = ckptflow.convert(tmp_path / "out", tmp_path / "back")
    assert json.loads((back.path / "pool/config.json").read_text()) == config
    assert back.manifest["assumptions"] == []


def test_other_modules_and_prompts_are_named(llama, tmp_path):
    add_modules(llama, {}, "Dense")
    (llama / "config_sentence_transformers.json").write_text('{"default_prompt_name": "query"}')
    warnings = convert(llama, tmp_path)[1]
    assert "Dense module" in warnings and "default_prompt_name=query" in warnings
    (llama / "2_Dense").mkdir()
    save_file({"linear.weight": torch.ones(4, 96)}, llama / "2_Dense/model.safetensors")
    refusal = support.refusal(llama, tmp_path, "gguf")
    assert "2_Dense/model.safetensors" in refusal and "source.ignore=[2_Dense]" in refusal
    done = ckptflow.convert(llama, tmp_path / "without", "gguf", ignore=["2_Dense"])
    assert done.manifest["not_read"] == ["2_Dense/model.safetensors"]
    assert "Dense module" in str(done.manifest["warnings"])


def test_the_pooling_of_a_lone_file(llama, tmp_path):
    out = support.convert(add_modules(llama, {"pooling_mode": "cls"}), tmp_path, "gguf")
    lone = shutil.copy(out / "model.gguf", tmp_path / "lone.gguf")
    back = ckptflow.convert(lone, tmp_path / "back")
    assert "pooling_type=2" in str(back.manifest["assumptions"])
    add_modules(tmp_path, {"pooling_mode": "mean"})
    assert "pooling_type=1" in support.refusal(lone, tmp_path)


def test_a_wrongly_written_pooling_fails_verification(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pooling, "describe_pooling", lambda _: pooling.Pooling(3, []))
    assert "Verification failed" in support.refusal(add_modules(llama, {}), tmp_path, "gguf")


def test_converting_again_names_the_keys_that_a_release_lacked(releases, tmp_path):
    source = add_modules(byte_level_model(tmp_path, tokenizer_class=LLAMA, add_bos_token=True), {})
    call = {"source": source, "output": tmp_path / "out", "target": "gguf"}
    releases["0.2.0"].convert(call)
    assert support.verify_folder(call["output"])[1] == []
    again = ckptflow.convert(**call)
    lacks = "lacks tokenizer.ggml.add_bos_token=true; llama.pooling_type=1."
    assert again.up_to_date and lacks in again.manifest["warnings"][-1]
    for name, damage in {"cut": lambda file: os.truncate(file, 99), "lost": Path.unlink}.items():
        damage((copy := shutil.copytree(call["output"], tmp_path / name)) / "model.gguf")
        assert not ckptflow.convert(source, copy, "gguf", overwrite=True).up_to_date
    assert not ckptflow.convert(**call, overwrite=True).up_to_date
    assert keys_in(call["output"])["llama.pooling_type"] == 1
