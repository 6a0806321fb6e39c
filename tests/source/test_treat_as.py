"""``source.treat_as=TYPE``: a supported architecture under another name."""

import shutil

import pytest
import torch
import transformers

import ckptflow
from tests import model_configs, models, support

CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

open(__file__ + ".ran", "w").close()


class MineConfig(LlamaConfig):
    model_type = "mine"


class MineForCausalLM(LlamaForCausalLM):
    config_class = MineConfig
"""
CLASS = {"model_type": "mine", "architectures": ["MineForCausalLM"]}
AUTO_MAP = {
    "AutoConfig": "modeling_mine.MineConfig",
    "AutoModelForCausalLM": "modeling_mine.MineForCausalLM",
}
ASSUMPTION = "MineForCausalLM computes what transformers' llama does"


@pytest.fixture
def renamed(llama):
    support.edit_json(llama / "config.json", **CLASS)
    return llama


@pytest.fixture
def remote(renamed):
    support.edit_json(renamed / "config.json", auto_map=AUTO_MAP)
    (renamed / "modeling_mine.py").write_text(CODE)
    return renamed


def assert_same_config(folder, source):
    found = support.config_of(folder)
    assert found.pop("torch_dtype") == found["dtype"]
    assert found == support.config_of(source)


@pytest.mark.parametrize("target", ["hf", "megatron", "megatron_dist", "meta", "mindspore"])
@pytest.mark.parametrize("kind", ["renamed", "remote"])
def test_the_class_config_and_code_come_back(request, hf_model, tmp_path, kind, target):
    source = request.getfixturevalue(kind)
    out = ckptflow.convert(source, tmp_path / "out", target, treat_as="llama", verify="logits")
    back = ckptflow.convert(out.path, tmp_path / "back")
    for each in (out, back):
        assert ckptflow.verify(each.path)
        assert [ASSUMPTION in text for text in each.manifest["assumptions"]] == [True]
        assert ("remote code" in each.manifest["assumptions"][0]) == (kind == "remote")
    assert support.fingerprint(out.path) == support.fingerprint(hf_model())
    models.assert_same_tensors(models.saved_tensors(back.path), models.saved_tensors(source))
    assert_same_config(back.path, source)
    assert (back.path / "modeling_mine.py").exists() == (kind == "remote")
    assert not list(tmp_path.rglob("*.ran"))
    assert ckptflow.convert(source, out.path, target, treat_as="llama").up_to_date
    assert ckptflow.diff(source, out.path, treat_as="llama").same


def test_a_trained_run_gets_its_class_from_the_base(remote, hf_model, tmp_path, monkeypatch):
    run = support.as_trained(hf_model(), tmp_path / "run")
    assert "source.treat_as" in support.refusal(
        support.as_trained(hf_model(), tmp_path / "bare", drop=["args"]), tmp_path, base=remote
    )
    back = ckptflow.convert(run, tmp_path / "back", base=remote, treat_as="llama")
    assert ASSUMPTION in back.manifest["assumptions"][0]
    assert_same_config(back.path, remote)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        back.path, trust_remote_code=True, attn_implementation="eager"
    )
    assert type(model).__name__ == "MineForCausalLM"
    assert torch.equal(model(models.TOKENS).logits, models.logits(hf_model()))


def test_a_bare_state_dict_gets_its_class_from_the_base(renamed, tmp_path):
    (tmp_path / "bare").mkdir()
    weights = shutil.copy(renamed / support.WEIGHTS, tmp_path / "bare")
    back = ckptflow.convert(weights, tmp_path / "back", base=renamed, treat_as="llama")
    assert ASSUMPTION in back.manifest["assumptions"][0]
    assert_same_config(back.path, renamed)


def test_the_refusal_says_what_to_do(remote, tmp_path):
    message = support.refusal(remote, tmp_path, "megatron")
    assert "source.treat_as" in message
    assert "docs/plugins.md" in message


@pytest.mark.parametrize("target", ["hf", "megatron"])
def test_the_tensors_must_match_exactly(renamed, tmp_path, target):
    assert "q_norm" in support.refusal(renamed, tmp_path, target, treat_as="qwen3")
    extra = {"model.layers.1.extra_norm.weight": torch.ones(96)}
    support.edit_weights(renamed / support.WEIGHTS, lambda tensors: tensors.update(extra))
    assert "extra_norm" in support.refusal(renamed, tmp_path, target, treat_as="llama")


@pytest.mark.parametrize("target", ["hf", "megatron"])
def test_a_config_that_the_family_cannot_have_is_refused(renamed, hf_model, tmp_path, target):
    support.edit_json(renamed / "config.json", hidden_act="relu")
    assert "hidden_act=relu" in support.refusal(renamed, tmp_path, target, treat_as="llama")
    mistral = hf_model("mistral")  # as a Llama, it would lose its sliding window
    assert "reads as a mistral" in support.refusal(mistral, tmp_path, target, treat_as="llama")
    assert "is not one of" in support.refusal(renamed, tmp_path, target, treat_as="lama")


def test_every_unknown_key_is_an_assumption(renamed, tmp_path):
    support.edit_json(renamed / "config.json", scale_depth=1.4)
    out = ckptflow.convert(renamed, tmp_path / "out", "megatron", treat_as="llama")
    assert "scale_depth=1.4" in out.manifest["assumptions"][1]
    assert (
        support.config_of(ckptflow.convert(out.path, tmp_path / "back").path)["scale_depth"] == 1.4
    )


def test_what_makes_granite_another_model_is_named(tmp_path):
    config = transformers.GraniteConfig(
        **model_configs.SIZES, residual_multiplier=0.22, logits_scaling=8
    )
    transformers.GraniteForCausalLM(config).save_pretrained(tmp_path / "in")
    out = ckptflow.convert(tmp_path / "in", tmp_path / "out", "megatron", treat_as="llama")
    for key in ("residual_multiplier=0.22", "logits_scaling=8"):
        assert key in " ".join(out.manifest["assumptions"])


def test_another_class_is_another_conversion(renamed, tmp_path):
    ckptflow.convert(renamed, tmp_path / "out", "megatron", treat_as="llama")
    support.edit_json(renamed / "config.json", architectures=["OtherForCausalLM"])
    with pytest.raises(ckptflow.CkptflowError, match="a different conversion"):
        ckptflow.convert(renamed, tmp_path / "out", "megatron", treat_as="llama")


def test_a_score_head_keeps_its_class_and_a_new_one_gets_the_familys(renamed, hf_model, tmp_path):
    reward = shutil.copytree(hf_model("llama_reward"), tmp_path / "reward")
    names = ["MineForSequenceClassification"]
    support.edit_json(reward / "config.json", model_type="mine", architectures=names)
    out = ckptflow.convert(reward, tmp_path / "out", "megatron", treat_as="llama").path
    assert support.config_of(ckptflow.convert(out, tmp_path / "a").path)["architectures"] == names
    back = ckptflow.convert(support.as_foreign(out), tmp_path / "b", base=renamed, treat_as="llama")
    assert "written as a LlamaForSequenceClassification" in " ".join(back.manifest["warnings"])
    assert torch.equal(models.logits(back.path), models.logits(hf_model("llama_reward")))
