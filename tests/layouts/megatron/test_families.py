"""The newer families give transformers' logits in megatron-core, and known mistakes do not."""

import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import ckptflow
from tests import models, support
from tests.layouts.megatron import judge
from tests.layouts.megatron.cases import AT_ANY_ETP, TOLERANCE, WITH_EXPERTS, WITH_MTP, Case, each
from tests.layouts.megatron.judge import Split

pytestmark = pytest.mark.megatron

# Between them, these have every tensor whose name or split depends on the norm naming.
NAMINGS = ["deepseek_v3_mtp", "moonlight", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp"]
NAMINGS += ["qwen2_moe_sparse", "gpt2", "gemma3", "qwen2_value"]
CASES = {
    Split(tp=2): [
        *each(AT_ANY_ETP, ""),
        *each(NAMINGS, "local", "dist", "dist local"),
        *each(["gpt_neox", "qwen2_moe", "llama_biases", "llama_reward"], "dist"),
        *("deepseek_v3_mtp no_mtp", "qwen3_5_mtp no_mtp dist"),
    ],
    Split(tp=2, ep=2, etp=1): [
        *each(WITH_EXPERTS, ""),
        *each(["gpt_oss"], "local", "dist", "dist local"),
        *each(["deepseek_v3", "qwen3_5_moe"], "dist"),
    ],
    Split(tp=2, etp=1): ["gpt_oss", "deepseek_v3"],
    Split(tp=2, ep=2): ["deepseek_v3", "qwen3_next local"],
    # The Qwens have two KV groups, fewer than the ranks, and a gate among their queries.
    Split(tp=4, ep=2, etp=1): ["deepseek_v3 local", "gpt_oss", "qwen3_5_moe", "qwen3_next dist"],
    Split(tp=4, ep=2, etp=2): ["glm4_moe"],
    Split(tp=2, ep=4, etp=1): ["deepseek_v2"],
    Split(tp=2, pp=2): [
        *each(WITH_MTP, ""),
        *each(["deepseek_v3_mtp", "qwen3_next_mtp"], "dist"),
        *("gpt2", "gemma3", "llama_reward"),
    ],
    Split(pp=2, vpp=2): ["qwen3_5_mtp", "deepseek_v3_mtp", "qwen2_windows", "qwen2_moe_sparse"],
    # With MTP, the final norm stays beside the last layer.
    Split(pp=2, vpp=2, pipeline="Et|tt|t|mL"): ["deepseek_v3_mtp", "glm4_moe_mtp dist"],
    Split(pp=3, pipeline="Et*4|m|L"): ["deepseek_v3_mtp", "qwen3_5_mtp", "qwen3_5_mtp dist"],
    Split(pp=2, vpp=3, pipeline="E|t||(tt|)*1t|L"): ["deepseek_v3", "qwen3_5", "gpt2", "gemma3"],
}


@pytest.fixture(scope="module")
def reference(hf_model):
    return cache(lambda name, mtp: judge.reference(hf_model(name), mtp))


@pytest.mark.parametrize("split", CASES, ids=str)
def test_megatron_gives_the_logits_of_transformers(split, hf_model, reference, tmp_path):
    cases, jobs = list(map(Case, CASES[split])), []
    for case in cases:
        hf = hf_model(case.name)
        jobs.append(case.logits_job(hf, case.convert(hf, tmp_path / case.text, split).path))
    found = {
        case.text: judge.difference(outputs, reference(case.name, case.mtp))
        for case, outputs in zip(cases, judge.run(split, jobs), strict=True)
    }
    print(found)
    assert not {text: gap for text, gap in found.items() if not gap < TOLERANCE}


def test_megatron_cannot_load_torch_dist_with_a_tied_head_beside_mtp(hf_model, tmp_path):
    case, hf = Case("qwen3_5_mtp dist"), hf_model("qwen3_5_mtp")
    done = case.convert(hf, tmp_path / "out", Split())
    assert "give MTP a stage before the last" in str(done.manifest["warnings"])
    with pytest.raises(RuntimeError, match="output_layer_weight_key not in sharded_state_dict"):
        judge.run(Split(pp=2), [case.logits_job(hf, done.path)])


@pytest.mark.parametrize("tp", [2, 4])
def test_a_gate_cut_finer_than_the_kv_groups_is_warned_of(tp, hf_model, tmp_path):
    done = ckptflow.convert(hf_model("qwen3_5"), tmp_path / "out", "megatron", tp=tp)
    assert ("cannot run a gated attention" in str(done.manifest["warnings"])) == (tp == 4)


def test_experts_with_biases_are_launched_unsplit(hf_model, tmp_path):
    done = ckptflow.convert(hf_model("gpt_oss"), tmp_path / "out", "megatron_dist")
    assert "--expert-tensor-parallel-size 1" in done.manifest["launch_flags"]


def test_real_gpt2_at_tp2_and_back(tmp_path):
    done = ckptflow.convert("hf://openai-community/gpt2", tmp_path / "out", "megatron", tp=2)
    hf = Path(done.manifest["source"]["path"])
    (outputs,) = judge.run(Split(tp=2), [judge.logits_job(hf, done.path)])
    expected = judge.reference(hf)
    print(judge.difference(outputs, expected), expected.abs().max())
    assert judge.distance(outputs, expected) < 2e-5  # its logits are in the hundreds
    back = ckptflow.convert(done.path, tmp_path / "back").path
    models.assert_same_tensors(*(models.load_strictly(f).state_dict() for f in (back, hf)))
    assert torch.equal(judge.reference(back), expected)
    shutil.rmtree(tmp_path)


def permute_rope(key, weight):
    """As for Llama: from pairs to halves."""
    if key.endswith("linear_kv_down_proj.weight"):
        rotary = weight[None, -8:]
    elif key.endswith("linear_q_up_proj.weight"):
        rotary = weight.unflatten(0, (12, -1))[:, -8:]
    else:
        return
    rotary.copy_(torch.cat([rotary[:, 0::2], rotary[:, 1::2]], 1))


def leave_untransposed(key, weight):
    if key.endswith("linear_fc2.weight"):
        weight.copy_(weight.T.clone())


def leave_out_the_offset(key, weight):
    if key.endswith("out_norm.weight"):
        weight += 1


def leave_gates_by_their_heads(key, weight):
    if key.endswith("linear_qkv.weight"):
        queries_then_gates = weight.view(2, 14, 20, -1)[:, :12]
        by_head = queries_then_gates.unflatten(1, (2, 6)).transpose(1, 2).flatten(1, 2)
        queries_then_gates.copy_(by_head)


class Mistake(NamedTuple):
    model: str
    shape: dict = {}  # noqa: RUF012
    weights: Callable | None = None  # an edit of what we wrote
    config: dict = {}  # noqa: RUF012 (a wrong setting of Megatron's)
    unstated: dict = {}  # noqa: RUF012 (a setting of transformers' that Megatron has no word for)


MISTAKES = {
    "permuted_rope": Mistake("deepseek_v3", weights=permute_rope),
    "untransposed": Mistake("gpt_oss", {"intermediate_size": 96}, leave_untransposed),
    "no_offset": Mistake("qwen3_5", weights=leave_out_the_offset),
    "gate_by_head": Mistake("qwen3_5", weights=leave_gates_by_their_heads),
    "default_mscale": Mistake("deepseek_v3", config={"mscale_all_dim": 0.0}),
    "exact_gelu": Mistake("gpt2", config={"bias_activation_fusion": False}),
    "unnormalized": Mistake("deepseek_v3", unstated={"norm_topk_prob": False}),
    "grouped": Mistake(
        "deepseek_v2",
        unstated={"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    ),
    "one_eps": Mistake("glm4_moe_lite", unstated={"rms_norm_eps": 1e-3}),
    "parallel": Mistake("gpt_neox", unstated={"use_parallel_residual": True}),
}


def make(mistake, ours, hf):
    """The job that judges a checkpoint with this mistake. ``hf`` becomes what it should equal."""

    def edit(state):
        for key, weight in state["model"].items():
            mistake.weights(key, weight)

    if mistake.weights:
        support.edit_ranks(ours, edit)
    support.edit_json(hf / "config.json", **mistake.unstated)
    name, arguments = judge.logits_job(hf, ours)
    arguments["spec"]["config"] |= mistake.config
    return name, arguments


def test_each_known_mistake_loads_strictly_but_changes_the_logits(tmp_path):
    jobs, expected = [], []
    for name, mistake in MISTAKES.items():
        hf = models.save(mistake.model, tmp_path / name / "hf", **mistake.shape)
        ours = ckptflow.convert(hf, tmp_path / name / "ours", "megatron").path
        jobs.append(make(mistake, ours, hf))
        expected.append(judge.reference(hf))
    found = dict(
        zip(MISTAKES, map(judge.difference, judge.run(Split(), jobs), expected), strict=True)
    )
    print(found)
    assert all(difference > 5 * TOLERANCE for difference in found.values()), found
