"""Mistakes about dtypes, files and memory that people have reported against other converters."""

import argparse
import enum
import json
import shutil
import sys
import tracemalloc
import types

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptflow
from ckptflow.base import threads
from ckptflow.base.errors import VerificationError
from ckptflow.checks import logits
from tests import models, support
from tests.support import (
    RANK,
    WEIGHTS,
    as_foreign,
    as_megatron,
    as_meta,
    config_of,
    convert,
    edit_json,
    edit_weights,
    fingerprint,
    refusal,
)

INDEX = "model.safetensors.index.json"


def test_dtypes_change_unasked(llama, tmp_path):
    def narrow(weights):
        weights |= {key: w.bfloat16() for key, w in weights.items() if key != "model.norm.weight"}

    edit_weights(llama / WEIGHTS, narrow)
    back = convert(llama, tmp_path, "megatron", "meta", "hf", tp=2)
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(llama))
    save_file({"weight": torch.ones(2), "steps": torch.tensor([257])}, tmp_path / "own.safetensors")
    cast = convert(tmp_path / "own.safetensors", tmp_path, "hf", dtype="bfloat16")
    expected = {"weight": torch.ones(2).bfloat16(), "steps": torch.tensor([257])}
    models.assert_same_tensors(models.saved_tensors(cast), expected)


def test_a_cast_to_float16_overflows(tmp_path):
    source = tmp_path / WEIGHTS
    save_file({"mask": torch.tensor([-torch.inf, 1e-9, 1]), "big": torch.tensor([7e4])}, source)
    assert "big holds 70000, which becomes inf" in refusal(source, tmp_path, dtype="float16")
    edit_weights(source, lambda weights: weights.pop("big"))
    out = ckptflow.convert(source, tmp_path / "out", dtype="float16")
    assert models.saved_tensors(out.path)["mask"].tolist() == [-torch.inf, 0, 1]
    assert "turned 1 tiny values into zero" in str(out.manifest["warnings"])


def test_end_tokens_and_the_tokenizer_are_lost(llama, tmp_path):
    carried = {
        "generation_config.json": b'{"eos_token_id": [7, 9]}\r\n',
        "tokenizer_config.json": b'{ "eos_token": "<end>" }',
        "chat_template.jinja": "{{ messages }} \u00e9".encode(),
    }
    for name, content in carried.items():
        (llama / name).write_bytes(content)
    edit_json(llama / "config.json", eos_token_id=[7, 9])
    back = convert(llama, tmp_path, "megatron", "hf", tp=2)
    assert {name: (back / name).read_bytes() for name in carried} == carried
    assert config_of(back)["eos_token_id"] == [7, 9]


def test_a_bad_download_gives_a_pickle_error(llama, tmp_path):
    """test_broken_files.py has every kind of damage in every layout."""
    shard = as_meta(llama, tmp_path / "theirs", 2) / "consolidated.01.pth"
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert refusal(shard.parent, tmp_path).startswith(f"{shard} is a git-lfs pointer")


def test_pickled_args_need_the_code_that_wrote_them(llama, tmp_path):
    theirs = as_megatron(llama, tmp_path / "theirs", 1)
    module = types.ModuleType("trainer_of_old")
    module.Backend = enum.Enum("Backend", "flash", module=module.__name__)
    module.Args = type("Args", (argparse.Namespace,), {"__module__": module.__name__})

    def add(state):
        more = {"backend": module.Backend.flash, "norm_epsilon": 3e-4, "vocab_size": 116}
        state["args"] = module.Args(**vars(state["args"]), **more, params_dtype=torch.bfloat16)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        edit_weights(theirs / RANK.format("00"), add)
    assert ckptflow.open_checkpoint(theirs).architecture["norm_eps"] == 3e-4
    assert fingerprint(theirs) == fingerprint(llama)


def test_two_sets_of_weights_are_mixed(llama, tmp_path):
    expected = fingerprint(llama)
    weights = load_file(llama / WEIGHTS)
    (llama / WEIGHTS).unlink()
    names = {key: "odd name.safetensors" if "mlp" in key else "rest.safetensors" for key in weights}
    for name in set(names.values()):
        save_file({key: weights[key] for key in names if names[key] == name}, llama / name)
    (llama / INDEX).write_text(json.dumps({"weight_map": names}))
    save_file({"norm.weight": torch.ones(96)}, llama / "consolidated.safetensors")
    out = ckptflow.convert(llama, tmp_path / "out")
    assert fingerprint(out.path) == expected
    (note,) = out.manifest["notes"]
    assert "(odd name.safetensors, rest.safetensors), and not consolidated.safetensors" in note


def test_leftover_shards_and_a_copied_index(llama, tmp_path):
    sharded = convert(llama, tmp_path, "hf", shards=3)
    out = ckptflow.convert(sharded, tmp_path / "out", shards=3).path
    ckptflow.convert(sharded, out, overwrite=True)
    assert [path.name for path in out.glob("model*")] == [WEIGHTS]
    second = sharded / "model-00002-of-00003.safetensors"
    edit_weights(second, lambda weights: weights.update(extra=torch.ones(1)))
    assert "holds extra, which the index does not put there" in refusal(sharded, tmp_path)
    second.unlink()
    assert f"{second.name} is missing" in refusal(sharded, tmp_path)


def test_llama_2s_params_have_no_vocabulary_size(hf_model, tmp_path):
    theirs = as_meta(hf_model("llama_mha"), tmp_path / "theirs", 2, embedding_axis=1)
    edit_json(theirs / "params.json", drop=["n_kv_heads", "rope_theta"], vocab_size=-1)
    out = convert(theirs, tmp_path, "hf")
    assert torch.equal(models.logits(out), models.logits(hf_model("llama_mha")))


def test_the_whole_model_and_its_optimizer_are_held_in_memory(tmp_path, monkeypatch):
    model_settings = support.DECODER | {"hidden_size": 768, "ffn_size": 2048, "vocab_size": 16384}
    source = as_foreign(support.write_sample(tmp_path / "in", model_settings))
    weights, size = load_file(source / WEIGHTS), (source / WEIGHTS).stat().st_size
    (source / WEIGHTS).unlink()
    torch.save(
        {"optimizer": torch.zeros(size // 4), "model": weights}, source / "pytorch_model.bin"
    )
    monkeypatch.setattr(threads, "cores", lambda: 2)  # each thread has buffers of its own
    ckptflow.convert(support.write_sample(tmp_path / "warm", support.DECODER), tmp_path / "up")

    def cost(verify):
        before = psutil.Process().io_counters().read_chars
        tracemalloc.start()
        try:
            out = ckptflow.convert(source, tmp_path / "out", "megatron", tp=2, verify=verify).path
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        shutil.rmtree(out)
        return psutil.Process().io_counters().read_chars - before, peak

    assert size > 140e6
    read, peak = cost("none")
    assert 2 * size <= read < 2.1 * size  # the weights once, and the output for its checksums
    assert max(peak, cost("logits")[1]) < 24e6  # half of the embedding alone
    shutil.rmtree(source)


def test_nobody_can_tell_a_bad_conversion_from_noise(llama, tmp_path):
    right = as_meta(llama, tmp_path / "right", 2)
    wrong = shutil.copytree(right, tmp_path / "wrong")
    key = "layers.2.attention.wq.weight"
    edit_weights(wrong / "consolidated.01.pth", lambda weights: support.swap_heads(weights[key]))
    assert ckptflow.diff(llama, right).same
    result = ckptflow.diff(llama, wrong)
    assert [each.name for each in result.tensors] == ["layers.2.q"]
    assert "heads or ranks are swapped" in result.causes[0]
    source, right, wrong = (support.read(folder)[0] for folder in (llama, right, wrong))
    assert logits.check_logits(source, right, "keep").same_top_token == 1
    with pytest.raises(VerificationError, match="first differ at layer 2's attention"):
        logits.check_logits(source, wrong, "keep")
