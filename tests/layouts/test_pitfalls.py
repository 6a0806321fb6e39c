"""Mistakes about layouts and settings that people have reported against other converters."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import ckptflow
from tests import model_configs, models, support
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
    load,
    refusal,
)

INDEX = "model.safetensors.index.json"
FC1 = "decoder.layers.{}.mlp.linear_fc1.weight"


def test_gqa_keys_permuted_by_the_wrong_head_count(llama, tmp_path):
    theirs = as_meta(llama, tmp_path / "theirs")
    ours, expected = (
        load(folder / "consolidated.00.pth")
        for folder in (convert(llama, tmp_path, "meta"), theirs)
    )
    del expected["rope.freqs"]
    models.assert_same_tensors(ours, expected)
    assert torch.equal(models.logits(convert(theirs, tmp_path, "hf")), models.logits(llama))


def test_fused_swiglu_gives_one_rank_only_gate_rows(llama, tmp_path):
    def fill(weights):
        weights["model.layers.0.mlp.gate_proj.weight"].fill_(1)
        weights["model.layers.0.mlp.up_proj.weight"].fill_(2)

    edit_weights(llama / WEIGHTS, fill)
    out = convert(llama, tmp_path, "megatron", tp=2)
    for rank in ("00", "01"):
        fused = load(out / RANK.format(rank))["model"][FC1.format(0)]
        assert fused[:, 0].tolist() == [1] * 84 + [2] * 84


def test_virtual_stages_get_the_wrong_layers(tmp_path):
    def fill(weights):
        for layer in range(8):
            weights[f"model.layers.{layer}.mlp.gate_proj.weight"].fill_(layer)

    source = as_foreign(support.write_sample(tmp_path / "in", support.DECODER | {"num_layers": 8}))
    edit_weights(source / WEIGHTS, fill)
    out = convert(source, tmp_path, "megatron", pp=2, vpp=2)
    for rank, layers in (("00_000", [0, 1, 4, 5]), ("00_001", [2, 3, 6, 7])):
        state = load(out / RANK.format(rank))
        held = [state[chunk][FC1.format(n)][0, 0] for chunk in ("model0", "model1") for n in (0, 1)]
        assert held == layers
    assert fingerprint(out) == fingerprint(source)
    assert "8 layers" in refusal(source, tmp_path, "megatron", pp=3)


def test_stage_local_layer_numbers_overwrite_each_other(llama, tmp_path):
    staged = convert(llama, tmp_path, "megatron", pp=2)
    assert FC1.format(0) in load(staged / RANK.format("00_001"))["model"]
    assert fingerprint(staged) == fingerprint(llama)

    def renumber(weights):
        for key in [key for key in weights if ".layers.2." in key or ".layers.3." in key]:
            weights[key.replace(".2.", ".0.").replace(".3.", ".1.")] = weights.pop(key)

    edit_weights(llama / WEIGHTS, renumber)
    assert "model.layers.2.input_layernorm.weight is missing" in refusal(llama, tmp_path)


def test_experts_of_other_ranks_go_missing(hf_model, tmp_path):
    source = hf_model("mixtral")
    back = convert(source, tmp_path, "megatron", "hf", ep=2)
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(source))
    shutil.rmtree(tmp_path / "0-megatron/release/mp_rank_00_001")
    assert "mp_rank_00_001" in refusal(tmp_path / "0-megatron", tmp_path)


def test_a_shard_waits_for_a_tensor_that_the_source_lacks(llama, tmp_path):
    out = convert(llama, tmp_path, "hf", shards=3)
    mapping = json.loads((out / INDEX).read_text())["weight_map"]
    assert mapping == {key: f.name for f in out.glob("*.safetensors") for key in load_file(f)}
    assert mapping.keys() == models.saved_tensors(llama).keys()
    edit_json(out / INDEX, weight_map=mapping | {"mtp.weight": mapping["lm_head.weight"]})
    assert "mtp.weight is not in model-0000" in refusal(out, tmp_path)


def test_a_misnamed_norm_keeps_its_initial_value(llama, tmp_path):
    old, new = (f"model.layers.1.{n}_layernorm.weight" for n in ("input", "pre_feedforward"))
    edit_weights(llama / WEIGHTS, lambda weights: weights.update({new: weights.pop(old)}))
    message = refusal(llama, tmp_path)
    assert f"{old} is missing" in message
    assert f"{new} is not a tensor of this model" in message


@pytest.mark.parametrize(
    ("norms", "key"),
    [("te", "self_attention.linear_qkv.layer_norm_weight"), ("local", "input_layernorm.weight")],
)
def test_norms_inside_transformer_engine_layers_are_lost(llama, tmp_path, norms, key):
    out = as_foreign(convert(llama, tmp_path, "megatron", norms=norms))
    expected = models.saved_tensors(llama)["model.layers.3.input_layernorm.weight"]
    assert torch.equal(load(out / RANK.format("00"))["model"][f"decoder.layers.3.{key}"], expected)
    assert fingerprint(out) == fingerprint(llama)


@pytest.mark.parametrize("axis", [0, 1])
def test_llama_3_is_merged_by_llama_2s_rules(llama, tmp_path, axis):
    theirs = as_meta(llama, tmp_path / "theirs", 2, embedding_axis=axis)
    edit_weights(theirs / "consolidated.01.pth", lambda w: w["norm.weight"][3].add_(1e-3))
    out = ckptflow.convert(theirs, tmp_path / "out")
    models.assert_same_tensors(models.saved_tensors(out.path), models.saved_tensors(llama))
    assert out.manifest["source"]["replica_drift"] == {"final_norm": pytest.approx(1e-3, rel=1e-3)}
    assert "Replicas of 1 tensor differ" in str(out.manifest["warnings"])
    assert "by up to 0.001 (final_norm)" in str(out.manifest["warnings"])
    message = refusal(theirs, tmp_path, replica_tolerance=1e-4)
    assert "consolidated.01.pth: norm.weight" in message
    assert "source.replica_tolerance" in message


def test_an_export_keeps_the_vocabulary_padding(hf_model, llama, tmp_path):
    back = convert(hf_model("qwen2"), tmp_path, "megatron", "hf", tp=2)
    assert (
        models.saved_tensors(back)["lm_head.weight"].shape[0]
        == config_of(back)["vocab_size"]
        == 101
    )
    theirs = as_megatron(llama, tmp_path / "theirs")
    assert "model.vocab_size" in refusal(theirs, tmp_path, model={"norm_eps": 3e-4})
    told = convert(theirs, tmp_path, "hf", model={"norm_eps": 3e-4, "vocab_size": 116})
    models.assert_same_tensors(models.saved_tensors(told), models.saved_tensors(llama))


def test_the_tie_flag_contradicts_the_tensors(hf_model, llama, tmp_path):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    assert "is said to tie head to embed, but they differ" in refusal(llama, tmp_path)
    tied = shutil.copytree(hf_model("llama3_tied"), tmp_path / "tied")
    back = convert(tied, tmp_path, "megatron", "hf", pp=2)
    last = load(tmp_path / "0-megatron" / RANK.format("00_001"))["model"]["output_layer.weight"]
    assert torch.equal(last[:116], models.saved_tensors(tied)["model.embed_tokens.weight"])
    assert config_of(back)["tie_word_embeddings"]
    edit_json(tied / "config.json", tie_word_embeddings=False)
    assert "lm_head.weight is missing, although" in refusal(tied, tmp_path)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500000, "rope_scaling": None, "rope_parameters": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    ],
)
def test_the_rope_base_is_dropped(llama, tmp_path, spelling):
    edit_json(llama / "config.json", **spelling)
    out = as_foreign(convert(llama, tmp_path, "meta"))
    assert json.loads((out / "params.json").read_text())["rope_theta"] == 5e5
    back = models.load_strictly(convert(out, tmp_path, "hf"))
    assert back.config.rope_parameters["rope_theta"] == 5e5
    linear = {"rope_type": "linear", "factor": 2.0}
    edit_json(llama / "config.json", rope_theta=5e5, rope_scaling=linear)
    assert "cannot store this linear RoPE scaling" in refusal(llama, tmp_path, "meta")


def test_the_rope_factor_of_llama_3_2_is_taken_to_be_8(hf_model, tmp_path):
    theirs = as_meta(hf_model("llama3_tied"), tmp_path / "theirs")
    assert "model.rope_factor" in refusal(theirs, tmp_path)
    out = convert(theirs, tmp_path, "hf", model={"rope_factor": 32})
    right, wrong = (
        models.decoder("llama3_tied", rope_scaling=model_configs.LLAMA3_ROPE | {"factor": factor})
        for factor in (32.0, 8.0)
    )
    found = models.load_strictly(out).model.rotary_emb.inv_freq
    assert torch.equal(found, right.model.rotary_emb.inv_freq)
    assert not torch.equal(found, wrong.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_clip_falls_back_on_the_targets_activation_and_epsilon(tmp_path, activation):
    model_settings = support.CLIP | {"activation": activation, "norm_eps": 3e-4}
    source = support.write_sample(tmp_path / "in", model_settings)
    encoder = config_of(convert(source, tmp_path, "megatron_clip", "hf"))
    assert (encoder["hidden_act"], encoder["layer_norm_eps"]) == (activation, 3e-4)
    assert "cannot store norm_eps=0.0003" in refusal(source, tmp_path, "openai_clip")


def test_gemmas_norms_are_taken_for_llamas(llama, tmp_path):
    """Gemma has Llama's names, but stores each norm less 1."""
    edit_json(llama / "config.json", model_type="gemma", architectures=["GemmaForCausalLM"])
    assert "'gemma' is not known" in refusal(llama, tmp_path, "megatron")
    theirs = as_megatron(llama, tmp_path / "theirs", 1)
    edit_weights(
        theirs / RANK.format("00"), lambda s: setattr(s["args"], "apply_layernorm_1p", True)
    )
    assert "apply_layernorm_1p=True" in refusal(theirs, tmp_path)
