"""What is in a GGUF file, as llama.cpp's own Python package reads and writes it."""

import itertools
import json
import random
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from tokenizers import normalizers

import ckptflow
from ckptflow.layouts.gguf import metadata
from tests import model_configs, models, support
from tests.containers.test_mutations import edits, outcome
from tests.layouts import releases
from tests.layouts.gguf.small_tokenizers import QWEN, byte_level, model_with, pieces
from tests.source import computed_files
from tests.support import refusal


def keys_in(folder):
    return {
        k: field.contents() for k, field in gguf.GGUFReader(folder / "model.gguf").fields.items()
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["llama3_tied", "llama_biases", "llama_yarn", "mixtral", "qwen2", "qwen3"]
)
def test_a_lone_file_comes_back_as_the_same_model(hf_model, tmp_path, name, dtype):
    source = support.convert(hf_model(name), tmp_path, "hf", dtype=dtype)
    done = ckptflow.convert(source, tmp_path / "out", "gguf", verify="logits")
    assert done.manifest["verification"]["output_fingerprint"] == support.fingerprint(source)
    assert support.verify_folder(done.path)[1] == []
    for tensor in gguf.GGUFReader(done.path / "model.gguf").tensors:
        is_wide = len(tensor.shape) == 1 or "gate_inp" in tensor.name or dtype == "float32"
        assert tensor.tensor_type.name == ("F32" if is_wide else "BF16")
    lone = shutil.copy(done.path / "model.gguf", tmp_path / "lone.gguf")
    assert ckptflow.diff(source, lone).same
    support.assert_same_model(ckptflow.convert(lone, tmp_path / "back").path, source)


def test_a_widened_norm_is_compared_to_its_last_bit(llama, tmp_path, after_writing):
    after_writing(
        lambda at: support.flip_lowest_bit(support.read(at)[1].tensors["final_norm"].base)
    )
    assert "output_norm" in refusal(llama, tmp_path, "gguf", dtype="bfloat16")


@pytest.mark.parametrize(
    "wrong", [{"llama.rope.freq_base": 1e4}, {"llama.rope.scaling.factor": 2.0}]
)
def test_our_record_cannot_cover_for_a_wrong_key(llama, tmp_path, monkeypatch, wrong):
    build_keys = metadata.build_keys
    monkeypatch.setattr(metadata, "build_keys", lambda arch: build_keys(arch) | wrong)
    assert "Verification failed" in refusal(llama, tmp_path, "gguf")


def test_an_adapter_is_merged_straight_into_it(llama, tmp_path):
    adapter = computed_files.adapter(llama, tmp_path / "adapter")
    assert ckptflow.diff(support.convert(adapter, tmp_path, "gguf", verify="logits"), adapter).same


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mistral", {}, "sliding_window=11"),
        ("qwen3_moe", {}, "normalize_router=False"),
        ("qwen3_moe_dense", {"norm_topk_prob": True}, "mlp_pattern"),
        ("qwen2", {"head_dim": 10}, "head_dim=10"),
        ("qwen3", {"attention_bias": True}, "out_bias"),
        ("qwen3", {"rope_scaling": model_configs.LLAMA3_ROPE}, "llama3"),
        ("llama", {"rope_scaling": model_configs.YARN | {"beta_fast": 16.0}}, "yarn_beta_fast"),
        ("phi3", {"sliding_window": None}, "model_type=phi3"),
        ("llama_reward", {}, "score"),
    ],
    ids=str,
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, name, changes, named):
    assert named in refusal(models.save(name, tmp_path / "in", **changes), tmp_path, "gguf")


def foreign(source, path, architecture="llama", without=(), edit=lambda _: None):
    """A Llama 3, by llama.cpp's own writer and names."""
    model, writer = models.load_strictly(source), gguf.GGUFWriter(path, architecture)
    config, names = model.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    settings = {
        "block_count": 4, "context_length": 131072, "embedding_length": 96, "head_count": 12,
        "feed_forward_length": 168, "head_count_kv": 2, "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": 50000.0, "rope_dimension_count": 8, "custom_alignment": 64,
    }  # fmt: skip
    for name in settings.keys() - without:
        getattr(writer, f"add_{name}")(settings[name])
    unscaled = 50000.0 ** -(torch.arange(0, 8, 2) / 8)
    writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())
    for key, tensor in models.saved_tensors(source).items():
        ordered = releases.in_pairs(tensor, 8) if "q_proj" in key or "k_proj" in key else tensor
        writer.add_tensor(names.get_name(key, [".weight"]), ordered.numpy())
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_another_writers_file_is_read(hf_model, tmp_path):
    file = foreign(hf_model("llama3_tied"), tmp_path / "theirs.gguf")
    support.assert_same_model(support.convert(file, tmp_path, "hf"), hf_model("llama3_tied"))
    odd = foreign(hf_model("llama3_tied"), file, edit=lambda w: w.add_attn_logit_softcapping(30.0))
    assert "softcapping" in str(ckptflow.convert(odd, tmp_path / "odd").manifest["assumptions"])


def add_quantised(writer):
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor(
        "output.weight", gguf.quantize(np.ones((116, 96), "f4"), kind), raw_dtype=kind
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"architecture": "gemma"}, "general.architecture=gemma"),
        ({"without": ["layer_norm_rms_eps"]}, "model.norm_eps"),
        ({"without": ["rope_freq_base"]}, "fits no known RoPE scaling"),
        ({"edit": add_quantised}, "output.weight is Q4_0"),
        ({"edit": lambda w: w.add_uint16("split.count", 2)}, "several parts"),
        ({"edit": lambda w: w.add_value_length(6)}, "not its head size"),
        ({"edit": lambda w: w.add_string("llama.rope.scaling.type", "longrope")}, "longrope"),
        ({"edit": lambda w: w.add_tensor("blk.0.odd.weight", np.ones(2, "f4"))}, "blk.0.odd"),
    ],
)
def test_other_files_are_refused_by_name(hf_model, tmp_path, options, named):
    assert named in refusal(
        foreign(hf_model("llama3_tied"), tmp_path / "a.gguf", **options), tmp_path
    )


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<2Q", 1 << 40, 0),
        struct.pack("<2Q", 0, 1 << 40),
        struct.pack("<3Q", 0, 1, 1) + b"a" + struct.pack("<2IQ", 9, 8, 1 << 40),
    ],
)
def test_counts_past_the_limits_are_refused_at_once(tmp_path, header):
    (tmp_path / "a.gguf").write_bytes(b"GGUF\3\0\0\0" + header + b"\1" * 300)
    assert "above the limit" in refusal(tmp_path / "a.gguf", tmp_path)


def test_other_weights_in_its_folder_come_first(llama, tmp_path):
    file = support.convert(llama, tmp_path, "gguf") / "model.gguf"
    (llama / support.WEIGHTS).rename(llama / "weights.safetensors")
    shutil.copy(file, llama)
    assert ckptflow.open_checkpoint(llama).layout == "hf"
    assert ckptflow.open_checkpoint(llama / "model.gguf").layout == "gguf"
    shutil.copy(file, file.with_name("other.gguf"))
    assert "Set source.path to one of them" in refusal(file.parent, tmp_path)


def test_special_tokens_and_chat_templates(tmp_path):
    source = model_with("llama-bpe", tmp_path / "in")
    (source / "generation_config.json").write_text('{"eos_token_id": [5, 1, 7]}')
    templates = [{"name": "default", "template": "older"}, {"name": "tools", "template": "ü"}]
    support.edit_json(source / "tokenizer_config.json", chat_template=templates)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    keys = {
        k.removeprefix("tokenizer."): v
        for k, v in keys_in(support.convert(source, tmp_path, "gguf")).items()
    }
    ids = [keys[f"ggml.{name}_token_id"] for name in ("bos", "eos", "eot", "eom")]
    assert ids == [0, 1, 5, 7] and keys["ggml.add_bos_token"] and keys["ggml.pre"] == "llama-bpe"
    assert (keys["chat_template"], keys["chat_template.tools"]) == ("{{ messages }}", "ü")
    types = dict(zip(keys["ggml.tokens"], keys["ggml.token_type"], strict=True))
    assert [types[each] for each in ("a", "</s>", "<tool>", "[PAD999]")] == [1, 3, 4, 5]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda folder: byte_level(folder, r"\w+"), "target.tokenizer_pre=NAME"),
        (lambda folder: byte_level(folder, QWEN, ignore_merges=True), "target.tokenizer_pre=NAME"),
        (lambda folder: byte_level(folder, QWEN, normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda folder: byte_level(folder, QWEN, template="<s> <s> $A"), "around each text"),
        (lambda folder: pieces(folder, model_type="unigram", vocab_size=500), "unlike Llama's"),
        (models.save_tokenizer, "WordLevel"),
        (lambda folder: (folder / "vocab.json").write_text("{}"), "no tokenizer.json"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, make, named):
    source = model_with("", tmp_path / "in", make)
    assert named in refusal(source, tmp_path, "gguf")
    bare = ckptflow.convert(source, tmp_path / "bare", "gguf", tokenizer_pre="none")
    assert "only on token ids" in str(bare.manifest["warnings"])


def test_the_user_may_name_the_rule(tmp_path):
    source = model_with("", tmp_path / "in", lambda folder: byte_level(folder, r"\w+"))
    out = support.convert(source, tmp_path, "gguf", tokenizer_pre="tekken")
    assert keys_in(out)["tokenizer.ggml.pre"] == "tekken"


def test_a_tokenizer_larger_than_the_model_is_refused(llama, tmp_path):
    byte_level(llama, QWEN)
    assert "and the model 116 rows" in refusal(llama, tmp_path, "gguf")


@pytest.mark.parametrize("kind", ["qwen2", "metaspace"])
def test_odd_values_in_a_tokenizer(tmp_path, kind):
    source, seen = model_with(kind, tmp_path / "in"), set()
    for path in sorted(source.glob("tokenizer*.json")):
        content = json.loads(original := path.read_text())
        vocab = content.get("model", {}).pop("vocab", None)
        for change in itertools.islice(edits(content, (), random.Random(0)), 60):
            whole = dict(content)
            if isinstance(whole.get("model"), dict):
                whole["model"] = {"vocab": vocab} | whole["model"]
            path.write_text(json.dumps(whole))
            seen.add(outcome(source, "gguf", change, target="gguf"))
        path.write_text(original)
    assert seen == {"refused", "converted"}
