"""The newest text families, saved by each stack from its own import of the Hugging Face model."""

import shutil
from dataclasses import replace

import pytest

import ckptflow
from ckptflow.blocks.gemma4_attention import Gemma4Attention
from ckptflow.blocks.gemma4_mlp import Gemma4Experts, Gemma4Mlp
from ckptflow.model.rule import as_rules
from tests import models, support
from tests.layouts.megatron.cases import assert_same_weights
from tests.layouts.megatron.processes import Split
from tests.stacks import judges
from tests.training.reference import tiny_model

pytestmark = pytest.mark.stacks
IN_BOTH = ["nemotron_3_mtp", "minimax_m2", "olmoe"]
IN_BRIDGE = ["hy_v3_mtp", "mimo_mtp", "bailing_mtp", "sarvam_moe", "sarvam_mla", "glm5_mtp"]
IN_BRIDGE += ["gemma4", "gemma4_e2b", "gemma4_moe", "deepseek_v4_mtp"]
# ms-swift looks for the MTP layers of Hunyuan and MiMo under other keys than their files have.
IN_SWIFT = ["hy_v3", "bailing_mtp", "deepseek_v32", "glm5_mtp"]
CASES = [
    *(("bridge", name) for name in IN_BRIDGE + IN_BOTH),
    *(("swift", name) for name in IN_SWIFT + IN_BOTH),
]


@pytest.mark.parametrize(("judge", "name"), CASES, indirect=["judge"])
def test_the_stacks_own_import_equals_ours_and_converts_back(judge, name, tmp_path):
    hf = tiny_model(name, tmp_path / "hf")
    split = Split(tp=2) if name in ("mimo_mtp", "gemma4", "gemma4_e2b") else Split(ep=2)
    ours = ckptflow.convert(hf, tmp_path / "ours", judge.stack, **split.settings).path
    shutil.copy(ours / "config.json", hf)  # with the publisher's keys, which transformers omits
    flags = [flag for flag in judges.printed_flags(ours) if str(ours) not in flag]
    published = hf
    if name == "gemma4_e2b":  # Bridge's import needs them
        published = models.add_unused_kv(shutil.copytree(hf, tmp_path / "published"))
    saved = judge.import_and_save(published, tmp_path / "saved", split, flags)
    assert ckptflow.diff(saved, ours).same
    back = ckptflow.convert(saved, tmp_path / "back").path
    assert_same_weights(back, hf)


@pytest.mark.parametrize(
    ("judge", "name", "block", "keys"),
    [
        ("bridge", "gemma4", Gemma4Attention, ("input_layernorm", "post_self_attn_layernorm")),
        ("bridge", "gemma4", Gemma4Mlp, ("pre_mlp_layernorm", "post_mlp_layernorm")),
        (
            "bridge",
            "gemma4_moe",
            Gemma4Experts,
            ("pre_mlp_layernorm", "pre_shared_expert_layernorm"),
        ),
    ],
    indirect=["judge"],
)
def test_two_of_gemma_4s_norms_cannot_change_places(
    judge, name, block, keys, tmp_path, monkeypatch
):
    rules = as_rules({f"{key}.weight": block.megatron.tensors[f"{key}.weight"] for key in keys})
    for key, rule in zip(rules, reversed(rules.values()), strict=True):
        monkeypatch.setitem(block.megatron.tensors, key, replace(rules[key], tensors=rule.tensors))
    hf = tiny_model(name, tmp_path / "hf")
    output = ckptflow.convert(hf, tmp_path / "out", judge.stack).path
    assert judge.largest_difference(output, hf) > 0.1


@pytest.mark.parametrize("judge", ["bridge"], indirect=True)
def test_only_the_unused_rows_of_gemma_4_may_be_anything(judge, tmp_path):
    hf = tiny_model("gemma4_e2b", tmp_path / "hf")
    ours = ckptflow.convert(hf, tmp_path / "ours", "megatron", stack="bridge").path

    def fill_the_unused_rows(state):
        for key, weight in state["model"].items():
            if key.endswith(("linear_qkv.weight", "k_layernorm.weight")):
                weight.masked_fill_(weight == 0, 3.0)

    def reverse_the_layers_inputs(state):
        weight = state["model"]["per_layer_embedding.weight"]
        weight.copy_(weight.unflatten(1, (4, -1)).flip(1).flatten(1))

    support.edit_ranks(ours, fill_the_unused_rows)
    assert judge.largest_difference(ours, hf) < judges.TOLERANCE
    assert ckptflow.diff(support.as_foreign(ours), hf).same
    support.edit_ranks(ours, reverse_the_layers_inputs)
    assert judge.largest_difference(ours, hf, flags=[]) > 0.1


@pytest.mark.parametrize("judge", ["bridge"], indirect=True)
def test_qk_norms_on_the_wrong_ranks_change_the_logits(judge, tmp_path):
    hf, split = tiny_model("minimax_m2", tmp_path / "hf"), Split(tp=2, ep=2, etp=1)
    ours = ckptflow.convert(
        hf, tmp_path / "ours", "megatron", stack="bridge", **split.settings
    ).path
    assert judge.largest_difference(ours, hf, split) < 1e-4
    first_ranks = {}

    def copy_the_first_ranks(state):
        for key, weight in state["model"].items():
            if key.endswith("q_layernorm.weight"):
                weight.copy_(first_ranks.setdefault(key, weight))

    support.edit_ranks(ours, copy_the_first_ranks)
    assert judge.largest_difference(ours, hf, split) > 0.1
