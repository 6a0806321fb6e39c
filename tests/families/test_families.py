"""Each of the newer families, through Megatron and back, with transformers as the judge."""

import pytest
import torch

import ckptflow
from tests import model_configs, models, support

pytestmark = pytest.mark.families

TEXT_ONLY = [name for name in model_configs.NEWER | model_configs.NEWEST if "vision" not in name]


def splits_of(source):
    model_settings = ckptflow.open_checkpoint(source).architecture
    splits = [
        ("megatron", {"tp": 2, "pp": 2, "vpp": 2}),
        ("megatron", {"tp": 2, "norms": "local"}),
        ("megatron_dist", {}),
        ("megatron_dist", {"norms": "local"}),
    ]
    if model_settings["num_experts"]:
        splits.append(("megatron", {"tp": 2, "ep": 3, "etp": 1}))
    mtp = "m" * model_settings["mtp_layers"]
    if model_settings.get("layer_pattern"):  # a HybridModel has MTP beside its last layer
        return [*splits, ("megatron", {"pp": 2, "pipeline": f"Et*3|t{mtp}L"})]
    if model_settings.get("index_topk_pattern"):  # only every other layer can start a stage
        return [*splits[1:], ("megatron", {"pp": 3, "pipeline": f"E|tt||t*2|{mtp}|L"})]
    return [*splits, ("megatron", {"pp": 3, "pipeline": f"E|t||t*2|t{mtp}|L"})]


def assert_same_outputs(folder, expected):
    """To the last bit, unless a delta net's norm was rounded or transformers has another class."""
    # A delta net magnifies float32's noise, to about 3e-5 on some processors.
    most = (
        1e-4 if "linear_attention" in support.config_of(expected).get("layer_types", ()) else 2e-5
    )
    torch.testing.assert_close(models.logits(folder), models.logits(expected), atol=most, rtol=0)


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_through_megatron_and_back(name, hf_model, tmp_path):
    source = hf_model(name)
    for number, (target, settings) in enumerate(splits_of(source)):
        if number and not support.is_drawn(name, number):
            continue
        there = ckptflow.convert(
            source, tmp_path / f"{number}", target, verify="logits", **settings
        )
        assert there.manifest["assumptions"] == []
        assert ckptflow.diff(source, there.path).same
        back = ckptflow.convert(there.path, tmp_path / f"{number} back").path
        assert ckptflow.diff(source, back).fields == {}
    assert_same_outputs(back, source)
    if not name.startswith(("qwen3_next", "qwen3_5")):
        models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(source))


@pytest.mark.parametrize("name", model_configs.WITHOUT_REFERENCE)
def test_through_each_split_and_back_without_a_forward_pass(name, hf_model, tmp_path):
    source, tp = hf_model(name), 1 if name.startswith("deepseek") else 4
    splits = [("megatron_dist", {}), ("megatron", {"tp": tp})]
    if name not in ("gemma4", "gemma4_e2b"):
        splits.append(("megatron", {"pp": 2, "vpp": 2, "ep": 3}))
    for number, (target, settings) in enumerate(splits):
        there = ckptflow.convert(source, tmp_path / f"{number}", target, **settings)
        back = ckptflow.convert(support.as_foreign(there.path), tmp_path / f"{number} back")
        assert there.manifest["assumptions"] == back.manifest["assumptions"] == []
        assert ckptflow.diff(source, back.path).fields == {}
        models.assert_same_tensors(models.saved_tensors(back.path), models.saved_tensors(source))
    assert_same_outputs(back.path, source)


@pytest.mark.parametrize("name", [name for name in TEXT_ONLY if name != "gemma3"])
@pytest.mark.parametrize("target", ["megatron", "megatron_dist"])
def test_megatrons_args_alone_give_the_same_model(name, target, hf_model, tmp_path):
    there = support.as_foreign(support.convert(hf_model(name), tmp_path, target))
    # No argument tells MiMo from a Qwen2, whose files have no place for MTP.
    told = {"model_type": "mimo"} if name == "mimo_mtp" else {}
    back = ckptflow.convert(there, tmp_path / "back", model=told)
    assert back.manifest["assumptions"] == []
    assert_same_outputs(back.path, hf_model(name))
