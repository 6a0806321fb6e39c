"""Vision-language models in the real Megatron-Bridge, ms-swift and verl's Bridge."""

import shutil
from dataclasses import replace

import pytest

import ckptflow
from ckptflow.blocks.attention import Attention
from ckptflow.blocks.gated_delta_net import GatedDeltaNet
from ckptflow.families.built_in import qwen3_vl
from ckptflow.layouts.hf import multimodal_names
from tests import models, support, vision_models
from tests.layouts.megatron.processes import Split
from tests.stacks import judges
from tests.stacks.judges import TOLERANCE
from tests.vision_models import assert_same_model

pytestmark = pytest.mark.stacks

QWENS = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_mtp", "qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl")
# Both stacks build Kimi's encoder from its publisher's Python files.
MODELS = {
    "bridge": (*QWENS, "glm4v_moe", "gemma3", "gemma4", "gemma4_moe"),
    "swift": (*QWENS, "glm4v_moe", "gemma4", "gemma4_moe"),
    "verl": (*QWENS, "glm4v_moe"),
}
EVERY_MODEL = [(stack, name) for stack, names in MODELS.items() for name in names]
IN_BOTH = ("bridge", "swift")
OTHER_SPLITS = [
    ("qwen3_5", Split(pp=2, first_stage_layers=4)),  # its head is tied
    ("qwen3_vl", Split(pp=2)),
    ("qwen3_5_moe_mtp", Split(pp=2)),
    ("qwen3_vl_moe", Split(ep=2)),
    ("glm4v_moe", Split(tp=2, ep=2, etp=1)),
    ("gemma4_moe", Split(pp=2, ep=2)),
]


def in_stacks(arguments, cases):
    return pytest.mark.parametrize(f"judge,{arguments}", cases, indirect=["judge"], ids=str)


def saved_by(judge, hf, tmp_path, split):
    """The stack's own checkpoint. It has the model's settings from a copy, which is then gone."""
    ours = ckptflow.convert(hf, tmp_path / "for_its_flags", judge.stack, **split.settings)
    flags = [flag for flag in judges.printed_flags(ours.path) if str(ours.path) not in flag]
    copy = shutil.copytree(hf, tmp_path / "copy")
    if hf.name == "gemma4":  # Bridge's import needs them
        models.add_unused_kv(copy)
    saved = judge.import_and_save(copy, tmp_path / "saved", split, flags)
    shutil.rmtree(copy)
    return saved


def settings_for_reading(judge, hf):
    """Only Bridge records the model's settings."""
    return {} if judge.stack == "bridge" else {"base": hf}


@in_stacks("name", EVERY_MODEL)
def test_one_output_runs_at_tp_1_and_2(judge, name, vision_model, tmp_path):
    hf = vision_model(name)
    output = ckptflow.convert(hf, tmp_path / "out", judge.stack).path
    assert judge.largest_difference(output, hf) < TOLERANCE
    at_tp_2 = ckptflow.convert(hf, tmp_path / "tp2", judge.stack, tp=2).path
    assert judge.largest_difference(at_tp_2, hf, Split(tp=2)) < TOLERANCE
    for file in output.glob("*/*.distcp"):
        assert file.read_bytes() == (at_tp_2 / file.relative_to(output)).read_bytes()


@in_stacks("name", EVERY_MODEL)
def test_what_the_stack_saves_converts_back(judge, name, vision_model, tmp_path):
    hf = vision_model(name)
    saved = saved_by(judge, hf, tmp_path, Split(tp=2))
    back = ckptflow.convert(saved, tmp_path / "back", **settings_for_reading(judge, hf))
    assert_same_model(back.path, hf)


@in_stacks("name", [case for case in EVERY_MODEL if case[0] in IN_BOTH and support.is_drawn(*case)])
def test_rank_files_in_both_directions(judge, name, vision_model, tmp_path):
    hf, saved, split = vision_model(name), tmp_path / "saved", Split(tp=2)
    output = ckptflow.convert(hf, tmp_path / "out", "megatron", stack=judge.stack, tp=2).path
    assert judge.largest_difference(output, hf, split, save_rank_files=saved) < TOLERANCE
    assert_same_model(ckptflow.convert(saved, tmp_path / "back", base=hf).path, hf)


@in_stacks("name,split", [(stack, *case) for stack in IN_BOTH for case in OTHER_SPLITS])
def test_pipelines_and_expert_parallelism(judge, name, split, vision_model, tmp_path):
    hf = vision_model(name)
    for layout in ("megatron_dist", "megatron"):
        output = ckptflow.convert(
            hf, tmp_path / layout, layout, stack=judge.stack, **split.settings
        )
        assert judge.largest_difference(output.path, hf, split) < TOLERANCE
    saved = saved_by(judge, hf, tmp_path, split)
    back = ckptflow.convert(saved, tmp_path / "back", **settings_for_reading(judge, hf))
    assert_same_model(back.path, hf)


@in_stacks("other", [("bridge", "swift"), ("swift", "bridge")])
def test_one_stacks_checkpoint_runs_in_the_other(judge, other, judge_of, vision_model, tmp_path):
    hf = vision_model("qwen3_5_moe")  # they differ most in this one
    saved = saved_by(judge, hf, tmp_path, Split(tp=2))
    output = ckptflow.convert(saved, tmp_path / "out", other, **settings_for_reading(judge, hf))
    assert judge_of(other).largest_difference(output.path, hf) < TOLERANCE


@in_stacks("name", [("swift", "glm4v_moe_mtp")])
def test_glms_mtp_layer_is_loaded(judge, name, vision_model, tmp_path):
    output = ckptflow.convert(vision_model(name), tmp_path / "out", judge.stack).path
    assert judge.largest_difference(output, vision_model(name)) < TOLERANCE


@in_stacks("tied", [("swift", True), ("swift", False)])
def test_the_outer_config_decides_whether_the_head_is_tied(judge, tied, tmp_path):
    changes = {"text": {"tie_word_embeddings": not tied}, "tie_word_embeddings": tied}
    hf = vision_models.save("qwen3_vl_moe", tmp_path / "hf", **changes)
    output = ckptflow.convert(hf, tmp_path / "out", judge.stack).path
    assert judge.largest_difference(output, hf) < TOLERANCE


# Each of these mistakes gives an output that verifies and that loads strictly.


def assert_fails(judge, hf, tmp_path, **settings):
    output = ckptflow.convert(hf, tmp_path / "wrong", judge.stack, **settings).path
    assert judge.largest_difference(output, hf) > 100 * TOLERANCE


@in_stacks("name", [("bridge", "qwen3_vl")])
def test_a_wrong_head_order_fails(judge, name, vision_model, tmp_path, monkeypatch):
    rules = qwen3_vl._Layer.megatron.tensors
    for key in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
        monkeypatch.setitem(rules, key, replace(rules[key], interleave=None, sections=1))
    assert_fails(judge, vision_model(name), tmp_path)


@in_stacks("name", [(stack, "qwen3_vl_moe") for stack in IN_BOTH])
def test_a_wrong_expert_orientation_fails(judge, name, tmp_path, monkeypatch):
    hf = tmp_path / "hf"  # as transformers 5 saves it, with a square gate_up_proj
    vision_models.build(name, text={"moe_intermediate_size": 48}).save_pretrained(hf)
    models.save_tokenizer(hf, 128, pad_token="w0")
    right = ckptflow.convert(hf, tmp_path / "right", judge.stack).path
    assert judge.largest_difference(right, hf) < TOLERANCE
    square = {key for key in models.saved_tensors(hf) if key.endswith("gate_up_proj")}
    square = {key.replace("language_model.", "") for key in square}
    monkeypatch.setattr(multimodal_names, "list_transposed_experts", lambda *_: square)
    assert_fails(judge, hf, tmp_path)


@in_stacks("name", [(stack, name) for stack in IN_BOTH for name in ("qwen3_vl", "qwen2_5_vl")])
def test_a_wrong_mrope_section_fails(judge, name, vision_model, tmp_path):
    assert_fails(judge, vision_model(name), tmp_path, override={"mrope_section": [4, 2, 2]})


@in_stacks("block,key", [
    ("swift", Attention, "self_attention.linear_qkv.weight"),
    ("swift", GatedDeltaNet, "self_attention.out_norm.weight"),
    ("swift", GatedDeltaNet, "self_attention.in_proj.weight"),
])  # fmt: skip
def test_megatrons_own_values_fail_in_swift(judge, block, key, vision_model, tmp_path, monkeypatch):
    monkeypatch.setitem(block.megatron_in("swift").tensors, key, block.megatron.tensors[key])
    assert_fails(judge, vision_model("qwen3_5"), tmp_path)


@in_stacks("name", [("bridge", "gemma3")])
def test_bridges_epsilon_is_all_that_the_verdict_assumes(judge, name, tmp_path):
    hf = vision_models.save(name, tmp_path / "hf", text={"rms_norm_eps": 3e-4})
    output = ckptflow.convert(hf, tmp_path / "out", judge.stack).path
    assert "epsilon of 1e-5" in " ".join(support.read_manifest(output).assumptions)
    assert TOLERANCE < judge.largest_difference(output, hf) < 0.01
