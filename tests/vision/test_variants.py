"""The forms in which transformers and its users save a vision-language model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckptflow
from tests import models, support, vision_models
from tests.vision_models import assert_same_model

pytestmark = pytest.mark.families

EVERY_MODEL = pytest.mark.parametrize("name", vision_models.MODELS)
PROCESSOR_FILES = (
    "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json",
    "chat_template.json",
)  # fmt: skip


def save_state_dict(model, folder):
    """Under the names that transformers has in memory."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors = {key: tensor.contiguous().clone() for key, tensor in model.state_dict().items()}
    save_file(tensors, folder / support.WEIGHTS, {"format": "pt"})


@EVERY_MODEL
@pytest.mark.parametrize("save", [save_state_dict, lambda model, to: model.save_pretrained(to)])
def test_every_form_comes_back_as_the_publishers(name, save, vision_model, tmp_path):
    save(vision_models.build(name), source := tmp_path / "source")
    assert ckptflow.diff(source, vision_model(name)).same
    assert_same_model(support.convert(source, tmp_path, "bridge", "hf"), vision_model(name))


@EVERY_MODEL
def test_resharding_keeps_the_sources_keys(name, tmp_path):
    save_state_dict(vision_models.build(name), source := tmp_path / "source")
    output = ckptflow.convert(source, tmp_path / "out", shards=2)
    found, expected = models.saved_tensors(output.path), models.saved_tensors(source)
    models.assert_same_tensors(found, expected)
    assert not output.manifest["completeness_unchecked"]


@pytest.mark.parametrize("ffn_size", [48, 96])
def test_square_experts_go_by_the_other_matrix(ffn_size, tmp_path):
    changes = {"text": {"moe_intermediate_size": ffn_size}}
    published = vision_models.save("qwen3_vl_moe", tmp_path / "published", **changes)
    vision_models.build("qwen3_vl_moe", **changes).save_pretrained(saved := tmp_path / "saved")
    assert ckptflow.diff(published, saved).same
    back = support.convert(saved, tmp_path, "swift", "hf")
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(published))
    assert any("transformers 5" in each for each in support.read_manifest(back).warnings)


def test_qwen2_5_vl_with_the_flat_config_of_transformers_4(vision_model, tmp_path):
    source = shutil.copytree(vision_model("qwen2_5_vl"), tmp_path / "source")
    text = support.config_of(source)["text_config"]
    rope = text.pop("rope_parameters")
    del text["model_type"]
    rope_scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = text | {"rope_theta": rope["rope_theta"], "rope_scaling": rope_scaling}
    support.edit_json(source / "config.json", drop=["text_config"], **flat)
    back = support.convert(source, tmp_path, "swift", "hf")
    assert_same_model(back, vision_model("qwen2_5_vl"))
    assert "text_config" not in support.config_of(back)


@EVERY_MODEL
@pytest.mark.parametrize("targets", [["hf"], ["megatron", "hf"], ["bridge", "hf"]], ids="-".join)
def test_the_text_model_alone(name, targets, vision_model, tmp_path):
    output = support.convert(vision_model(name), tmp_path, *targets, skip=["vision"])
    assert "vision_config" not in support.config_of(output)
    with torch.no_grad():
        expected = models.load_strictly(vision_model(name))(input_ids=models.TOKENS).logits
    assert torch.allclose(models.logits(output), expected, atol=1e-4)


@pytest.mark.parametrize("targets", [["hf"], ["swift"], ["bridge", "hf"]], ids="-".join)
def test_processor_files_and_code_travel(targets, vision_model, tmp_path):
    source = shutil.copytree(vision_model("kimi_k25"), tmp_path / "source")
    names = (*PROCESSOR_FILES, "modeling_kimi_k25.py")
    for name in names:
        (source / name).write_text(json.dumps({"name": name}))
    output = support.convert(source, tmp_path, *targets)
    assert [(output / n).read_text() for n in names] == [(source / n).read_text() for n in names]
    assert not any("modeling_kimi" in each for each in support.read_manifest(output).warnings)


def test_an_unknown_key_of_the_vision_config_is_named(vision_model, tmp_path):
    source = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "source")
    vision_config = support.config_of(source)["vision_config"] | {"use_other_attention": True}
    support.edit_json(source / "config.json", vision_config=vision_config)
    output = ckptflow.convert(source, tmp_path / "out", "bridge")
    assert "vision_config.use_other_attention" in json.dumps(output.manifest["assumptions"])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"depth": 5}, "blocks.4"),
        ({"depth": 10**9}, "vision_layers"),
        ({"num_heads": 5}, "5 heads"),
        ({"num_heads": "four"}, "vision_heads"),
        ({"out_hidden_size": 64}, "64 features"),
        ({"deepstack_visual_indexes": [0, 1, 9]}, "deepstack"),
    ],
    ids=str,
)
def test_a_vision_config_that_does_not_fit_is_refused(changes, named, vision_model, tmp_path):
    source = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "source")
    vision_config = support.config_of(source)["vision_config"] | changes
    support.edit_json(source / "config.json", vision_config=vision_config)
    assert named in support.refusal(source, tmp_path, "bridge")
