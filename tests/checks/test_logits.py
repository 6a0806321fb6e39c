"""verify=logits: its forward pass is transformers', and it sees what a round trip cannot."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import ckptflow
from ckptflow.base.errors import VerificationError
from ckptflow.checks import logits
from ckptflow.checks.reference import decoder
from ckptflow.layouts import LAYOUTS
from ckptflow.tensors.stream import Reader
from tests import model_configs, models, support
from tests.support import WEIGHTS, refusal

MEGATRON = [("megatron", {"tp": 2, "pp": 2, "vpp": 2}), ("megatron_dist", {})]
EXPERTS = [("megatron", {"tp": 2, "pp": 2, "ep": 3}), ("megatron", {"ep": 2, "norms": "local"})]
EXPERTS += [("megatron_dist", {"norms": "local"})]
META = [("meta", {"tp": 4, "embedding_split": "vocab"}), ("meta_merged", {}), ("mindspore", {})]
LAYOUTS_OF = {
    "llama": [*MEGATRON, *META, ("mistral", {}), ("hf_bin", {"shards": 2})],
    "llama_mha": [("meta", {"tp": 2, "embedding_split": "width"}), ("megatron", {"tp": 3})],
    "llama3_tied": [*MEGATRON, *META, ("megatron", {"tp": 4, "norms": "local"})],
    "linear": MEGATRON,
    "mistral": [*MEGATRON, ("mistral", {})],
    "qwen2": [*MEGATRON, ("mindspore", {})],
    "qwen3": MEGATRON,
    "mixtral": [*EXPERTS, ("mistral", {})],
    "qwen3_moe": EXPERTS,
}


def forward(folder, tokens, positions):
    with Reader() as reader:
        return logits.forward(logits.open_model(support.read(folder)[0], reader), tokens, positions)


@pytest.mark.parametrize("name", LAYOUTS_OF)
def test_the_forward_pass_is_that_of_transformers(hf_model, tmp_path, name):
    if name == "linear":
        source, scaling = tmp_path / name, {"rope_type": "linear", "factor": 4.0}
        models.decoder("llama", rope_scaling=scaling).save_pretrained(source)
    else:
        source = hf_model(name)
    tokens, positions = models.TOKENS[:1], torch.arange(24)[None] * 21
    with torch.no_grad():
        # Without a mask, transformers takes a jump in the positions for a new sequence.
        expected = models.load_strictly(source)(
            tokens, position_ids=positions, attention_mask=torch.ones_like(tokens)
        ).logits[0]
    folders = [source]
    for number, (target, settings) in enumerate(LAYOUTS_OF[name]):
        out = ckptflow.convert(source, tmp_path / str(number), target, verify="logits", **settings)
        assert out.manifest["verification"]["logits"]["max_difference"] < 1e-3
        folders.append(out.path)
    for folder in folders:
        found = forward(folder, tokens[0].numpy(), positions[0].numpy())
        np.testing.assert_allclose(found, expected, atol=2e-3, rtol=0, err_msg=str(folder))


def rewrite_table(monkeypatch, target, change):
    layout = type(LAYOUTS[target])
    rules = layout.rules
    monkeypatch.setattr(
        layout, "rules", lambda *args: [(key, change(rule)) for key, rule in rules(*args)]
    )


def not_interleaved(what):
    return lambda rule: replace(rule, interleave=None) if rule.interleave == what else rule


def exchanged(one, other):
    swapped = {one: other, other: one}
    return lambda rule: replace(rule, tensors=swapped.get(rule.tensors, rule.tensors))


@pytest.mark.parametrize(
    ("target", "tp", "change", "place"),
    [
        ("megatron", 2, not_interleaved("num_kv_heads"), "layer 0's attention"),
        ("megatron_dist", 1, not_interleaved("num_kv_heads"), "layer 0's attention"),
        ("megatron", 2, not_interleaved("ranks"), "layer 0's MLP"),
        ("meta", 2, exchanged("gate", "up"), "layer 0's MLP"),
        ("mistral", 1, exchanged("k", "v"), "layer 0's attention"),
        ("mindspore", 1, exchanged("embed", "head"), "the embedding"),
        ("meta", 2, "halves", "layer 0's attention"),
        ("mindspore", 1, "pairs", "layer 0's attention"),
    ],
)
def test_a_wrong_table_passes_exact_and_fails_logits(
    llama, tmp_path, monkeypatch, target, tp, change, place
):
    if callable(change):
        rewrite_table(monkeypatch, target, change)
    else:
        monkeypatch.setattr(type(LAYOUTS[target]), "rotary", change)
    out = ckptflow.convert(llama, tmp_path / "wrong", target, tp=tp)
    back = ckptflow.convert(out.path, tmp_path / "back").path
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(llama))
    message = refusal(llama, tmp_path, target, VerificationError, tp=tp, verify="logits")
    assert f"first differ at {place}," in message


def test_the_cost_of_a_cast_is_reported(llama, tmp_path):
    def cost(dtype):
        out = ckptflow.convert(llama, tmp_path / dtype, "megatron", dtype=dtype, verify="logits")
        return out.manifest["verification"]["logits"]

    kept, half, brain = map(cost, ("keep", "float16", "bfloat16"))
    assert kept["same_top_token"] == 1
    assert kept["largest"] == half["largest"] == brain["largest"] > 1
    assert 10 * kept["max_difference"] < half["max_difference"] < brain["max_difference"] / 2
    assert brain["max_difference"] < brain["largest"] / 10


def test_logits_can_be_asked_for_afterwards(llama, tmp_path):
    ckptflow.convert(llama, tmp_path / "out", "meta")
    again = ckptflow.convert(llama, tmp_path / "out", "meta", verify="logits")
    assert (again.up_to_date, again.manifest["verification"]["level"]) == (True, "logits")


def test_logits_that_would_prove_nothing_are_refused(llama, tmp_path):
    clip = support.write_sample(tmp_path / "clip", support.CLIP)
    assert "Use verify=exact" in refusal(clip, tmp_path, verify="logits")
    key = "model.layers.2.mlp.up_proj.weight"
    support.edit_weights(llama / WEIGHTS, lambda weights: weights[key].fill_(torch.nan))
    assert "NaN at layer 2's MLP" in refusal(llama, tmp_path, verify="logits")
    assert ckptflow.convert(llama, tmp_path / "out").manifest["verification"]["level"] == "exact"


@pytest.mark.parametrize("name", [*model_configs.NEWER, *model_configs.NEWEST, "parallel"])
def test_the_forward_pass_of_the_newer_families_is_that_of_transformers(hf_model, tmp_path, name):
    if name == "parallel":
        source = shutil.copytree(hf_model("gpt_neox"), tmp_path / name)
        support.edit_json(source / "config.json", use_parallel_residual=True)
    else:
        source = hf_model(name)
    tokens, positions = models.TOKENS[0].numpy(), np.arange(24)
    found = forward(source, tokens, positions)
    np.testing.assert_allclose(found, models.logits(source)[0], atol=2e-4, rtol=0)
    if (
        name.endswith("_mtp") and name in model_configs.NEWER
    ):  # transformers runs no other MTP layer
        with Reader() as reader:
            model = logits.open_model(support.read(source)[0], reader)
            forward_pass = decoder.ForwardPass(model, tokens, positions)
            x = decoder.run(forward_pass.text_operations(), forward_pass.embed())
            x = decoder.run(forward_pass.mtp_operations(), x)
            found = forward_pass.logits(x[0, :-1])
        np.testing.assert_allclose(found, models.mtp_logits(source)[0], atol=2e-4, rtol=0)
