"""The example plugin, against transformers and megatron-core."""

import re

import numpy as np
import pytest
import torch

import ckptflow
from ckptflow.base.errors import VerificationError
from ckptflow.plugins import reference_logits
from tests import models, support
from tests.flows.harness import ROOT
from tests.layouts.megatron import judge
from tests.plugins import common

TARGETS = [
    ("hf", {}),
    ("megatron", {"tp": 2, "pp": 2}),
    ("megatron", {"tp": 4, "norms": "local"}),
    ("megatron_dist", {}),
]


@pytest.mark.parametrize(("target", "settings"), TARGETS)
def test_there_and_back(apertus, apertus_plugin, tmp_path, target, settings):
    out = ckptflow.convert(apertus, tmp_path / "out", target, verify="logits", **settings).path
    assert ckptflow.verify(out)
    found = reference_logits(out, models.TOKENS[0].tolist())
    np.testing.assert_allclose(found, models.logits(apertus)[0], atol=1e-4)
    support.assert_same_model(ckptflow.convert(out, tmp_path / "back").path, apertus)
    # As a training run leaves it, with no ckptflow.json.
    foreign = ckptflow.convert(support.as_foreign(out), tmp_path / "foreign", verify="load").path
    support.assert_same_model(foreign, apertus)


@pytest.mark.megatron
def test_megatron_gives_the_logits_of_transformers(apertus, apertus_plugin, tmp_path):
    ranks = ckptflow.convert(apertus, tmp_path / "ranks", "megatron", tp=2, pp=2).path
    dist = ckptflow.convert(apertus, tmp_path / "dist", "megatron_dist").path
    jobs = [judge.logits_job(apertus, checkpoint) for checkpoint in (ranks, dist)]
    for outputs in judge.run(judge.Split(tp=2, pp=2), jobs):
        assert judge.difference(outputs, judge.reference(apertus)) < 1e-4


def test_logits_catch_a_wrong_mapping_in_a_plugin(apertus, apertus_plugin, tmp_path, monkeypatch):
    from ckptflow_apertus.block import XieluMlp

    monkeypatch.setitem(XieluMlp.megatron.tensors, "mlp.activation_func.alpha_p", "alpha_n")
    monkeypatch.setitem(XieluMlp.megatron.tensors, "mlp.activation_func.alpha_n", "alpha_p")
    message = support.refusal(apertus, tmp_path, "megatron", VerificationError, verify="logits")
    assert "layer 0's xIELU MLP" in message


def test_logits_catch_a_wrong_split_in_a_plugin(apertus, apertus_plugin, tmp_path, monkeypatch):
    from ckptflow_apertus.block import XieluMlp

    monkeypatch.setitem(XieluMlp.megatron.tensors, "mlp.linear_fc2.weight", "down")
    message = support.refusal(
        apertus, tmp_path, "megatron", VerificationError, tp=2, verify="logits"
    )
    assert "split or stored wrongly. The plugin apertus" in message


def test_other_layouts_refuse_it_by_name(apertus, apertus_plugin, tmp_path):
    for target in ("gguf", "meta", "mindspore"):
        assert "alpha_p" in support.refusal(apertus, tmp_path, target)


def test_without_the_plugin_it_is_unsupported(apertus, tmp_path):
    message = support.refusal(apertus, tmp_path, "megatron")
    assert "source.treat_as" in message
    assert "docs/plugins.md" in message
    assert "hidden_act" in support.refusal(apertus, tmp_path, "megatron", treat_as="qwen3")


def test_it_changes_no_other_model(hf_model, tmp_path, request):
    def convert_both(name):
        outs = [
            ckptflow.convert(hf_model(model), tmp_path / name / model, "megatron", tp=2)
            for model in ("qwen3", "gpt_neox")
        ]
        assert not any(out.manifest["plugins"] for out in outs)
        sums = [(out.path / "SHA256SUMS").read_text() for out in outs]
        read = [ckptflow.open_checkpoint(support.as_foreign(out.path)) for out in outs]
        return sums, [each.architecture for each in read]

    before = convert_both("before")
    request.getfixturevalue("apertus_plugin")
    assert convert_both("after") == before


def test_it_uses_only_the_public_interface_and_the_package_has_no_word_of_it():
    for path in common.EXAMPLE.rglob("*.py"):
        assert set(re.findall(r"(?:from|import) (ckptflow\b\S*)", path.read_text())) == {
            "ckptflow.plugins"
        }
    for package in ("ckptflow", "conf", "flows", "tasks"):
        for path in (ROOT / package).rglob("*.py"):
            assert not re.search("apertus|xielu", path.read_text(), re.IGNORECASE), path


def test_its_defaults_are_those_of_transformers(apertus, apertus_plugin, tmp_path):
    source = ckptflow.convert(apertus, tmp_path / "in").path
    keys = ("rope_parameters", "rope_scaling", "rope_theta", "rms_norm_eps", "hidden_act")
    support.edit_json(support.as_foreign(source) / "config.json", drop=keys)
    out = support.as_foreign(ckptflow.convert(source, tmp_path / "out", "megatron").path)
    back = ckptflow.convert(out, tmp_path / "back").path
    support.assert_same_model(back, source)
    assert not torch.equal(models.logits(back), models.logits(apertus))
