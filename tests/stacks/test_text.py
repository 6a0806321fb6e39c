"""Text models in the real stacks, with each config value that a stack might not follow."""

import pytest
import torch

import ckptflow
from ckptflow.families.registry import FAMILIES
from tests import model_configs, models, support
from tests.layouts.megatron.processes import Split
from tests.stacks import judges, variants
from tests.stacks.judges import TOLERANCE
from tests.training.reference import tiny_model

pytestmark = pytest.mark.stacks


def has_model(stack, name):
    if (stack, name) == ("swift", "moonlight"):  # mcore-bridge 1.8 gives its queries a spare norm
        return False
    return stack in FAMILIES[model_configs.ALL[name][0]].stacks


MODELS = [
    (stack, name)
    for stack in ("bridge", "swift", "verl")
    for name in variants.TEXT
    if has_model(stack, name)
]
VARIANTS = [
    (stack, name, variant)
    for stack, name in MODELS
    for variant in variants.TEXT[name]
    if support.is_drawn(stack, name, variant, one_in=support.SPREAD**2)  # each starts a stack
]


def save(name, folder, variant=None):
    changes = variants.COMMON.get(name, {}) | variants.TEXT[name].get(variant, {})
    return tiny_model(name, folder, **changes)


@pytest.mark.parametrize(("judge", "name"), MODELS, indirect=["judge"])
def test_each_family_runs_at_tp_2(judge, name, tmp_path):
    hf = save(name, tmp_path / "hf")
    if name == "olmoe" and judge.stack != "swift":  # its variants run at TP 1
        assert "only at TP 1" in support.refusal(hf, tmp_path, judge.stack, tp=2)
        return
    split = Split(tp=2, etp=1 if name == "gpt_oss" else None)  # its experts have biases
    if name.startswith("deepseek_v4"):
        assert "Valid sizes: 1." in support.refusal(hf, tmp_path, judge.stack, tp=2)
        split = Split(ep=2)
    output = ckptflow.convert(hf, tmp_path / "out", judge.stack, tp=split.tp, ep=split.ep).path
    assert judge.largest_difference(output, hf, split) < TOLERANCE


@pytest.mark.parametrize(("judge", "name", "variant"), VARIANTS, indirect=["judge"])
def test_a_config_value_is_followed_or_refused(judge, name, variant, tmp_path):
    hf = save(name, tmp_path / "hf", variant)
    if variants.is_refused(judge.stack, name, variant):
        assert "outputs would change" in support.refusal(hf, tmp_path, judge.stack)
        return
    output = ckptflow.convert(hf, tmp_path / "out", judge.stack).path
    assert judge.largest_difference(output, hf) < TOLERANCE


@pytest.mark.parametrize("judge", ["bridge", "swift", "verl"], indirect=True)
def test_the_printed_override_is_needed(judge, tmp_path):
    hf = save("qwen2", tmp_path / "hf", "window")
    output = ckptflow.convert(hf, tmp_path / "out", judge.stack)
    assert any("sliding_window=11" in warning for warning in output.manifest["warnings"])
    others = [flag for flag in judges.printed_flags(output.path) if "window" not in flag]
    assert judge.largest_difference(output.path, hf, flags=others) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("judge", "name"),
    [
        ("bridge", "qwen3_5"),
        ("bridge", "qwen3_5_moe"),
        ("bridge", "gemma3"),
        ("swift", "qwen3_next"),
    ],
    indirect=["judge"],
)
def test_what_the_stack_saves_converts_back(judge, name, tmp_path):
    hf = save(name, tmp_path / "hf", "published_layers" if judge.stack == "swift" else None)
    ours = ckptflow.convert(hf, tmp_path / "for_its_flags", judge.stack).path
    flags = [flag for flag in judges.printed_flags(ours) if str(ours) not in flag]
    saved = judge.import_and_save(hf, tmp_path / "saved", flags=flags)
    if judge.stack == "bridge":  # its record of training is enough
        hf = hf.rename(tmp_path / "moved")
    back = ckptflow.convert(saved, tmp_path / "back").path
    assert ckptflow.diff(back, hf).same
    assert torch.equal(models.logits(back), models.logits(hf))
