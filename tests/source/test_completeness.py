"""A model that lacks a tensor is refused, or its verdict says that nothing checked for one."""

import random
import shutil

import pytest
import torch
import transformers

import ckptflow
from ckptflow.base.errors import VerificationError
from ckptflow.report import words
from tests import model_configs, models, support


def without(source, tmp_path, key):
    folder = shutil.copytree(source, tmp_path / "incomplete", dirs_exist_ok=True)
    support.edit_weights(folder / support.WEIGHTS, lambda tensors: tensors.pop(key))
    return folder


def verdict_of(converted):
    return words.verdict(support.read_manifest(converted.path))


@pytest.fixture(scope="module")
def unsupported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo2")
    config = transformers.AutoConfig.for_model(
        "olmo2", **model_configs.SIZES | model_configs.TOKEN_IDS
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", model_configs.ALL)
def test_a_supported_architecture_needs_every_tensor(hf_model, tmp_path, name):
    keys = [key for key in sorted(models.saved_tensors(hf_model(name))) if "vis" not in key]
    for key in random.Random(name).sample([key for key in keys if "projector" not in key], 3):
        message = support.refusal(without(hf_model(name), tmp_path, key), tmp_path)
        assert ".".join(key.split(".")[-2:]) in message
        assert "download" not in message


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"hidden_act": "relu"}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("glm4_moe", {"n_group": 5}),
    ],
)
def test_so_does_one_with_a_setting_that_only_transformers_has(hf_model, tmp_path, name, changes):
    whole = shutil.copytree(hf_model(name), tmp_path / "whole")
    support.edit_json(whole / "config.json", **changes)
    converted = ckptflow.convert(whole, tmp_path / "out")
    assert verdict_of(converted).endswith("bit-identical to the source")
    assert support.config_of(converted.path).items() >= support.config_of(whole).items()
    key = "model.layers.0.mlp.down_proj.weight"
    assert key in support.refusal(without(whole, tmp_path, key), tmp_path)


def test_a_raw_copy_says_that_it_is_one(hf_model, tmp_path):
    source = without(hf_model("gemma3"), tmp_path, "model.norm.weight")
    assert "source.treat_as=raw" in support.refusal(source, tmp_path)
    copy = ckptflow.convert(source, tmp_path / "out", treat_as="raw", shards=2)
    assert verdict_of(copy).endswith("completeness not checked (source.treat_as=raw)")
    models.assert_same_tensors(models.saved_tensors(copy.path), models.saved_tensors(source))
    assert ckptflow.verify(copy.path).intact
    assert ckptflow.convert(source, copy.path, treat_as="raw", shards=2).up_to_date
    assert "model.norm.weight" in support.refusal(copy.path, tmp_path)
    assert "raw" in support.refusal(source, tmp_path, "megatron", treat_as="raw")


def test_a_vision_encoder_is_checked_too(hf_model, tmp_path):
    source = shutil.copytree(hf_model("gemma3_vision"), tmp_path / "source")
    assert verdict_of(ckptflow.convert(source, tmp_path / "out")).endswith("to the source")
    lost = "multi_modal_projector.mm_soft_emb_norm.weight"
    support.edit_weights(source / support.WEIGHTS, lambda weights: weights.pop(lost))
    assert lost in support.refusal(source, tmp_path)


def test_transformers_checks_an_unsupported_architecture(unsupported, tmp_path):
    converted = ckptflow.convert(unsupported, tmp_path / "out")
    assert verdict_of(converted).endswith("completeness not checked (unsupported architecture)")
    loaded = ckptflow.convert(unsupported, converted.path, verify="load")
    assert loaded.up_to_date
    assert verdict_of(loaded).endswith("bit-identical to the source")
    assert loaded.manifest["verification"]["loaded_as"].startswith("Olmo2ForCausalLM of")


def test_verify_load_names_what_is_missing_or_misshapen(unsupported, tmp_path):
    source = without(unsupported, tmp_path, "model.layers.2.mlp.up_proj.weight")
    misshapen = {"model.norm.weight": torch.ones(5)}
    support.edit_weights(source / support.WEIGHTS, lambda tensors: tensors.update(misshapen))
    message = support.refusal(source, tmp_path, error=VerificationError, verify="load")
    assert "model.layers.2.mlp.up_proj.weight is missing" in message
    assert "model.norm.weight has the shape [5]; expected [96]" in message


def test_verify_load_runs_no_remote_code(unsupported, tmp_path, monkeypatch):
    source = shutil.copytree(unsupported, tmp_path / "coded")
    for name in ("modeling_own.py", "transformers.py"):
        (source / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoModelForCausalLM": "modeling_own.Own"}
    support.edit_json(source / "config.json", architectures=["Own"], auto_map=classes)
    monkeypatch.chdir(source)
    assert "remote code is never run" in support.refusal(source, tmp_path, verify="load")
    assert not (tmp_path / "ran").exists()


def test_verify_load_is_refused_for_other_layouts(hf_model, tmp_path):
    assert "verify=exact" in support.refusal(hf_model(), tmp_path, "megatron", verify="load")


def test_the_prefix_of_a_training_module_is_removed(hf_model, llama, tmp_path):
    def wrap(tensors):
        for key in list(tensors):
            tensors[f"model.{key}"] = tensors.pop(key)

    support.edit_weights(llama / support.WEIGHTS, wrap)
    support.assert_same_model(support.convert(llama, tmp_path, "hf"), hf_model())


def test_the_class_that_fsdp_made_is_read_as_the_models_own(hf_model, llama, tmp_path):
    support.edit_json(llama / "config.json", architectures=["FSDPLlamaForCausalLM"])
    back = support.convert(llama, tmp_path, "megatron", "hf")
    assert support.config_of(back)["architectures"] == ["LlamaForCausalLM"]
    support.assert_same_model(back, hf_model())


def test_a_critic_with_the_class_of_its_language_model(hf_model, tmp_path):
    critic = shutil.copytree(hf_model("qwen2_value"), tmp_path / "critic")
    support.edit_json(critic / "config.json", architectures=["Qwen2ForCausalLM"])
    output = support.convert(critic, tmp_path, "hf")
    assert support.config_of(output)["architectures"] == ["Qwen2ForTokenClassification"]
    assert torch.equal(models.logits(output), models.logits(hf_model("qwen2_value")))
