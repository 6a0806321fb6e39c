"""What is particular to Gemma 4: its two forms of config, its unused tensors and its refusals."""

import shutil

import pytest
import torch

import ckptflow
from tests import model_configs, models, support, vision_models
from tests.families.test_newest import changed
from tests.support import refusal


def test_the_published_form_of_the_config_is_the_same_model(hf_model, tmp_path):
    heads = {"global_head_dim": 20, "num_global_key_value_heads": 2}
    source = changed(hf_model("gemma4"), tmp_path, ["per_layer_config"], **heads)
    back = support.convert(source, tmp_path, "megatron_dist", "hf")
    assert ckptflow.diff(back, hf_model("gemma4")).same
    assert torch.allclose(models.logits(back), models.logits(hf_model("gemma4")), atol=2e-5)


def test_unused_keys_and_values_are_dropped_except_by_resharding(hf_model, tmp_path):
    source = models.add_unused_kv(shutil.copytree(hf_model("gemma4_e2b"), tmp_path / "in"))
    done = ckptflow.convert(source, tmp_path / "out", "bridge")
    assert "Dropped 6 tensors that the model never uses" in " ".join(done.manifest["notes"])
    assert ckptflow.diff(done.path, hf_model("gemma4_e2b")).same
    resharded = support.convert(source, tmp_path, "hf")
    models.assert_same_tensors(models.saved_tensors(resharded), models.saved_tensors(source))


@pytest.mark.parametrize("name", ["gemma4", "gemma4_e2b"])
def test_the_unused_rows_are_what_bridge_writes(name, hf_model, tmp_path):
    output = ckptflow.convert(hf_model(name), tmp_path / "out", "megatron").path
    (file,) = output.glob("*/*/*.pt")
    last = torch.load(file, weights_only=False)["model"]
    groups = 2 if name == "gemma4" else 4
    fused = last["decoder.layers.3.self_attention.linear_qkv.weight"].view(groups, -1, 20, 96)
    keys, values = fused[:, -2], fused[:, -1]
    assert torch.equal(keys, values)
    assert keys.any() == (name == "gemma4")


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 20}}}, "per_layer_config"),
        ("gemma4", {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ("gemma4", {"attention_bias": True}, "attention_bias"),
        ("gemma4_moe", {"num_kv_shared_layers": 2}, "enable_moe_block"),
    ],
)
def test_a_value_that_cannot_be_carried_is_named(name, keys, named, hf_model, tmp_path):
    assert named in refusal(changed(hf_model(name), tmp_path, **keys), tmp_path, "megatron_dist")


def test_a_forward_option_does_not_hide_a_missing_tensor(hf_model, tmp_path):
    source = changed(hf_model("gemma4"), tmp_path, use_bidirectional_attention="all")
    key = "model.layers.0.self_attn.v_proj.weight"
    support.edit_weights(source / support.WEIGHTS, lambda tensors: tensors.pop(key))
    assert f"{key} is missing" in refusal(source, tmp_path)


def test_layers_stacked_by_their_windows_need_a_record_of_those(hf_model, tmp_path):
    run = support.as_foreign(support.convert(hf_model("gemma4"), tmp_path, "megatron_dist"))
    torch.save({}, next(run.glob("*/common.pt")))
    assert "model.attention_pattern" in refusal(run, tmp_path)
    back = ckptflow.convert(run, tmp_path / "back", base=hf_model("gemma4")).path
    assert ckptflow.diff(back, hf_model("gemma4")).same


def test_infinite_bounds_and_the_audio_encoder_survive_a_cast(tmp_path):
    source = vision_models.save("gemma4", tmp_path / "in")
    key = "model.audio_tower.layers.1.self_attn.post.input_max"
    support.edit_weights(source / support.WEIGHTS, lambda tensors: tensors[key].fill_(torch.inf))
    there = ckptflow.convert(source, tmp_path / "there", "swift", dtype="bfloat16").path
    back = ckptflow.convert(support.as_foreign(there), tmp_path / "back").path
    expected = {key: tensor.bfloat16() for key, tensor in models.saved_tensors(source).items()}
    models.assert_same_tensors(models.saved_tensors(back), expected)
    assert support.config_of(back)["audio_config"] == support.config_of(source)["audio_config"]


@pytest.mark.parametrize("name", model_configs.WITHOUT_REFERENCE)
def test_logits_are_refused_by_name(name, hf_model, tmp_path):
    message = refusal(hf_model(name), tmp_path, "megatron_dist", verify="logits")
    assert ("Gemma4Attention" if "gemma" in name else "CompressedAttention") in message


@pytest.mark.parametrize("name", ["gemma4", "deepseek_v4"])
def test_another_rope_scaling_is_refused(name, hf_model, tmp_path):
    linear = {"rope_type": "linear", "rope_factor": 2.0}
    assert "RoPE scaling" in refusal(hf_model(name), tmp_path, "megatron", override=linear)


@pytest.mark.parametrize(
    ("key", "value"),
    [("softmax_scale", 0.5), ("scale_embeddings_by_hidden_size", False), ("swiglu", True)],
)
def test_a_run_that_transformers_would_compute_otherwise_is_refused(key, value, hf_model, tmp_path):
    run = support.as_foreign(support.convert(hf_model("gemma4"), tmp_path, "megatron"))
    support.edit_ranks(run, lambda state: setattr(state["args"], key, value))
    assert "no supported family" in refusal(run, tmp_path)
