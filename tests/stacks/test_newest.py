"""The newest text families, saved by each stack from its own import of the Hugging Face model."""

import shutil

import pytest

import ckptflow
from tests import models, support
from tests.layouts.megatron.cases import assert_same_weights
from tests.layouts.megatron.processes import Split
from tests.stacks import judges
from tests.training.reference import tiny_model

pytestmark = pytest.mark.stacks
IN_BOTH = ["nemotron_3_mtp", "minimax_m2", "olmoe"]
IN_BRIDGE = ["hy_v3_mtp", "mimo_mtp", "bailing_mtp", "sarvam_moe", "sarvam_mla", "glm5_mtp"]
IN_BRIDGE += ["gemma4", "gemma4_e2b", "gemma4_moe"]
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
