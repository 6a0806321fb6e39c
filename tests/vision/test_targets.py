"""The stack targets, as far as they can be checked without the stacks."""

import shutil

import pytest
import torch

import ckptflow
from ckptflow.families.registry import VISION_FAMILIES
from tests import models, support, vision_models
from tests.vision_models import assert_same_model

pytestmark = pytest.mark.families

STACKS = ("bridge", "verl", "swift", "slime")
CASES = [
    (name, stack)
    for name in (*vision_models.MODELS, "qwen3_5_mtp", "qwen3_5_moe_mtp")
    for stack in STACKS
    if stack in VISION_FAMILIES[vision_models.model_type_of(name)].stacks
    if (name, stack) != ("gemma3", "verl")  # which takes only the published sizes
]


@pytest.mark.parametrize(("name", "stack"), CASES)
def test_both_formats_come_back_with_no_hint(name, stack, vision_model, tmp_path):
    hf = vision_model(name)
    verify = vision_models.strongest_check(name)
    dist = ckptflow.convert(hf, tmp_path / "dist", stack, verify=verify).path
    support.as_foreign(dist)
    split = {"tp": 2, "pp": 2} | ({"ep": 2, "etp": 1} if "moe" in name else {})
    if (name, stack) == ("gemma4", "bridge"):
        assert "only at PP 1" in support.refusal(hf, tmp_path, stack, **split)
        del split["pp"]
    ranks = ckptflow.convert(dist, tmp_path / "ranks", "megatron", stack=stack, **split).path
    support.as_foreign(ranks)
    assert_same_model(ckptflow.convert(ranks, tmp_path / "back", verify=verify).path, hf)


@pytest.mark.parametrize("target", ["megatron", "megatron_dist"])
def test_plain_megatron_names_the_stacks(target, vision_model, tmp_path):
    message = support.refusal(vision_model("qwen3_5"), tmp_path, target)
    assert all(f"target={stack}" in message for stack in STACKS)
    assert "source.skip=[vision]" in message


def test_a_stack_that_lacks_the_model_names_those_that_have_it(vision_model, hf_model, tmp_path):
    message = support.refusal(vision_model("qwen3_vl"), tmp_path, "slime")
    assert "slime does not have a qwen3_vl" in message
    assert "bridge, verl, swift" in message
    assert "does not have a mixtral" in support.refusal(hf_model("mixtral"), tmp_path, "bridge")


@pytest.mark.parametrize("target", [{"target": "bridge"}, {"target": "megatron", "stack": "verl"}])
def test_tp_must_divide_a_split_encoders_heads(target, tmp_path):
    hf = vision_models.save("qwen3_vl", tmp_path / "hf", vision={"num_heads": 1})
    message = support.refusal(hf, tmp_path, tp=2, **target)
    assert "1 heads of the vision encoder. Valid sizes: 1." in message
    assert ckptflow.convert(hf, tmp_path / "whole", "swift", tp=2).manifest  # each rank has all


@pytest.mark.parametrize("split", [{"pp": 3}, {"pp": 2, "first_stage_layers": 2}], ids=str)
@pytest.mark.parametrize("stack", ["bridge", "swift"])
def test_deepstack_needs_its_layers_on_the_first_stage(stack, split, vision_model, tmp_path):
    message = support.refusal(vision_model("qwen3_vl"), tmp_path, stack, **split)
    assert "first 3 layers" in message
    assert "that has 2" in message


def test_slimes_own_spec_takes_no_pipeline_layout(vision_model, tmp_path):
    split = {"pp": 2, "pipeline": "Etttt|ttL"}
    assert "no pipeline layout" in support.refusal(
        vision_model("qwen3_5"), tmp_path, "slime", **split
    )


def test_an_ignored_value_is_printed_if_the_stack_can_be_told(vision_model, tmp_path):
    manifest = ckptflow.convert(vision_model("qwen2_5_vl"), tmp_path / "out", "bridge").manifest
    assert "'model.mrope_section=[2,3,3]'" in manifest["launch_flags"]
    assert any("ignores the config's mrope_section" in each for each in manifest["warnings"])


def test_an_ignored_value_is_refused_otherwise(vision_model, tmp_path):
    hf = vision_models.save("qwen3_vl", tmp_path / "hf", vision={"hidden_act": "silu"})
    assert "ignores vision_activation=silu" in support.refusal(hf, tmp_path, "bridge")
    assert "vision_image_size=16" in support.refusal(vision_model("gemma3"), tmp_path, "verl")
    assert "source.skip=[mtp]" in support.refusal(vision_model("glm4v_moe_mtp"), tmp_path, "bridge")


def test_swift_is_told_to_interleave(vision_model, tmp_path):
    source = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "source")
    text = support.config_of(source)["text_config"]
    del text["rope_parameters"]["mrope_interleaved"]
    support.edit_json(source / "config.json", text_config=text)
    written = support.config_of(ckptflow.convert(source, tmp_path / "out", "swift").path)
    assert written["text_config"]["rope_parameters"]["mrope_interleaved"] is True


def test_kimi_needs_its_publishers_code(vision_model, tmp_path):
    manifest = ckptflow.convert(vision_model("kimi_k25"), tmp_path / "out", "swift").manifest
    assert any("modeling_kimi_k25.py" in each for each in manifest["warnings"])


def test_a_config_that_would_build_another_model_fails(vision_model, tmp_path, after_writing):
    after_writing(lambda staging: support.edit_json(staging / "config.json", image_token_id=5))
    assert "image_token_id" in support.refusal(vision_model("qwen3_vl"), tmp_path, "bridge")


def as_a_script_saves_them(hf, folder, stack, change=lambda tensors: None):
    """Rank files with no record of the model, and no file beside them."""
    ranks = ckptflow.convert(hf, folder.with_name("ours"), "megatron", stack=stack).path
    tensors = support.load(ranks / support.RANK.format("00"))["model"]
    change(tensors)
    (folder / "release/mp_rank_00").mkdir(parents=True)
    (folder / "latest_checkpointed_iteration.txt").write_text("release")
    torch.save({"model": tensors}, folder / support.RANK.format("00"))
    return folder


@pytest.mark.parametrize("stack", STACKS)
def test_with_no_record_the_base_gives_the_config(stack, vision_model, tmp_path):
    hf = vision_model("qwen3_5")
    saved = as_a_script_saves_them(hf, tmp_path / "saved", stack)
    assert "source.base" in support.refusal(saved, tmp_path)
    assert_same_model(ckptflow.convert(saved, tmp_path / "back", base=hf).path, hf)


@pytest.mark.parametrize(
    ("norm", "named"), [("out_norm", "linear_decoupled_in_proj"), ("norm", "USE_MCORE_GDN=0")]
)
def test_swifts_other_delta_nets_are_refused(norm, named, vision_model, tmp_path):
    def decouple(tensors):
        prefix = "language_model.decoder.layers.0.self_attention."
        fused = tensors.pop(f"{prefix}in_proj.weight")
        tensors[f"{prefix}in_proj_qkvz.weight"] = fused[:-16].clone()
        tensors[f"{prefix}in_proj_ba.weight"] = fused[-16:].clone()
        tensors[f"{prefix}{norm}.weight"] = tensors.pop(f"{prefix}out_norm.weight")

    hf = vision_model("qwen3_5")
    saved = as_a_script_saves_them(hf, tmp_path / "saved", "swift", decouple)
    assert named in support.refusal(saved, tmp_path, base=hf)


def test_an_encoder_in_no_known_form_leaves_the_text_model(vision_model, tmp_path):
    def as_mbridge_splits_it(tensors):
        for key in [key for key in tensors if key.startswith("visual.")]:
            tensors[key.replace("visual.", "vision_model.decoder.")] = tensors.pop(key)

    hf = vision_model("qwen2_5_vl")
    saved = as_a_script_saves_them(hf, tmp_path / "saved", "bridge", as_mbridge_splits_it)
    assert "No supported stack stores" in support.refusal(saved, tmp_path, base=hf)
    assert ckptflow.diff(saved, hf, base=hf, skip=["vision"]).same


def test_a_whole_encoder_that_differs_between_ranks_is_refused(vision_model, tmp_path):
    ranks = ckptflow.convert(
        vision_model("qwen3_vl"), tmp_path / "a", "megatron", stack="swift", tp=2
    )
    support.as_foreign(ranks.path)
    key = "visual.visual.blocks.1.attn.qkv.weight"
    support.edit_weights(ranks.path / support.RANK.format("01"), lambda s: s["model"][key].neg_())
    assert "blocks.1.attn.qkv.weight" in support.refusal(ranks.path, tmp_path)


def test_a_text_model_from_swift_is_recognised_by_its_keys(hf_model, tmp_path):
    hf = hf_model("qwen3_next")
    output = ckptflow.convert(hf, tmp_path / "out", "swift").path
    support.as_foreign(output)
    support.edit_weights(output / "iter_0000001/common.pt", lambda state: state.pop("args"))
    back = ckptflow.convert(output, tmp_path / "back").path
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(hf))
