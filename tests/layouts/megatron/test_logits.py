"""What we write loads strictly in megatron-core, and gives the logits of transformers."""

from dataclasses import replace

import pytest

import ckptflow
from ckptflow.layouts.megatron import tables
from tests import models
from tests.layouts.megatron import judge
from tests.layouts.megatron.judge import TOKENS, Split

TOLERANCE = 2e-5
CHANGED = {
    "linear_rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "ten_layers": ("llama3_tied", {"num_hidden_layers": 10}),
    "normalised_moe": ("qwen3_moe", {"norm_topk_prob": True}),
}
# Each case is a model, then "local" for those norm names and "dist" for torch_dist.
CASES = {
    Split(): ["llama", "llama local", "llama_mha", "llama3_tied", "linear_rope", "mixtral dist"],
    Split(tp=2): [
        *("llama", "llama local", "llama3_tied", "mistral", "qwen2", "qwen3", "mixtral"),
        *("qwen3_moe", "normalised_moe local", "qwen2 dist", "qwen3 dist", "qwen3_moe dist local"),
    ],
    # Llama 3 has two KV groups here, fewer than the ranks.
    Split(tp=4): ["llama", "llama local", "llama3_tied", "llama dist", "llama3_tied dist"],
    Split(tp=2, pp=2): ["llama", "llama3_tied", "llama dist", "llama3_tied dist"],
    Split(pp=2): ["llama3_tied", "llama3_tied local"],
    Split(pp=2, vpp=2): ["llama", "llama3_tied", "llama dist"],
    Split(pp=3, first_stage_layers=1, last_stage_layers=2): ["llama", "llama3_tied"],
    Split(pp=2, last_stage_layers=1): ["qwen3"],
    Split(pp=3, vpp=2, first_stage_layers=2, last_stage_layers=4): ["ten_layers"],
    Split(ep=2): ["mixtral", "qwen3_moe local", "mixtral dist", "qwen3_moe dist local"],
    Split(tp=2, ep=2): ["qwen3_moe"],
    Split(pp=2, ep=2): ["mixtral"],
}


@pytest.mark.parametrize("split", CASES, ids=str)
def test_megatron_gives_the_logits_of_transformers(split, hf_model, tmp_path):
    jobs, expected = [], []
    for case in CASES[split]:
        name, *words = case.split()
        if name in CHANGED:
            base, changes = CHANGED[name]
            models.decoder(base, **changes).save_pretrained(hf := tmp_path / "hf" / name)
        else:
            hf = hf_model(name)
        norms = "local" if "local" in words else "te"
        if "dist" in words:
            ckptflow.convert(hf, tmp_path / case, "megatron_dist", norms=norms)
        else:
            ckptflow.convert(hf, tmp_path / case, "megatron", norms=norms, **split.settings)
        jobs.append(judge.logits_job(hf, tmp_path / case, norms))
        expected.append(models.logits(hf, TOKENS))
    distances = map(judge.distance, judge.run(split, jobs), expected)
    found = dict(zip(CASES[split], distances, strict=True))
    print(found)
    assert all(distance < TOLERANCE for distance in found.values()), found


@pytest.mark.parametrize("key", ["self_attention.linear_qkv.weight", "mlp.linear_fc1.weight"])
def test_a_wrong_row_order_passes_our_own_check_but_fails_here(
    key, hf_model, tmp_path, monkeypatch
):
    right = tables.decoder_rules

    def stacked_plainly(*arguments, **keywords):
        return [
            (name, replace(rule, interleave=None) if name == tables.LAYER + key else rule)
            for name, rule in right(*arguments, **keywords)
        ]

    monkeypatch.setattr(tables, "decoder_rules", stacked_plainly)
    ckptflow.convert(hf_model(), tmp_path / "out", "megatron", tp=2)
    (outputs,) = judge.run(Split(tp=2), [judge.logits_job(hf_model(), tmp_path / "out")])
    assert judge.distance(outputs, models.logits(hf_model(), TOKENS)) > 0.1


def test_the_other_norm_naming_fails_the_strict_load(hf_model, tmp_path):
    ckptflow.convert(hf_model(), tmp_path / "out", "megatron", norms="te")
    with pytest.raises(RuntimeError, match="layer_norm_weight"):
        judge.run(Split(), [judge.logits_job(hf_model(), tmp_path / "out", "local")])


def test_real_smollm2_at_tp3(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    done = ckptflow.convert(f"hf://{name}", tmp_path / "out", "megatron", tp=3)
    hf = done.manifest["source"]["path"]
    (outputs,) = judge.run(Split(tp=3), [judge.logits_job(hf, done.path)])
    distance = judge.distance(outputs, models.logits(hf, TOKENS))
    print(distance)
    assert distance < 1e-4
    assert f"--tokenizer-model {done.path}" in done.manifest["launch_flags"]
