"""Vision encoders, MTP, dtypes and the norm's offset: nothing is dropped or rounded in silence."""

import shutil

import pytest
import torch

import ckptflow
from ckptflow.report import words
from tests import models, support
from tests.support import WEIGHTS, config_of, refusal

VISION = ["qwen3_5_vision", "gemma3_vision"]
NORM = "model.layers.0.linear_attn.norm.weight"


def verdict(folder):
    return words.verdict(support.read_manifest(folder))


@pytest.mark.parametrize("name", VISION)
def test_a_tower_is_left_out_only_when_asked(name, hf_model, tmp_path):
    source = hf_model(name)
    assert "source.skip=[vision]" in refusal(source, tmp_path, "megatron")
    there = ckptflow.convert(
        source, tmp_path / "there", "megatron", skip=["vision"], verify="logits"
    )
    assert "the vision encoder" in there.manifest["left_out"][0]
    assert not ckptflow.diff(source, there.path).same
    assert ckptflow.diff(source, there.path, skip=["vision"]).same
    for text in (
        ckptflow.convert(there.path, tmp_path / "back").path,
        ckptflow.convert(source, tmp_path / "text", skip=["vision"]).path,
    ):
        torch.testing.assert_close(models.logits(text), models.logits(source), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", [*VISION, "deepseek_v3_mtp", "qwen3_5_moe", "glm4_moe_mtp"])
def test_hugging_face_to_hugging_face_keeps_everything(name, hf_model, tmp_path):
    out = ckptflow.convert(hf_model(name), tmp_path / "out", shards=3, verify="logits").path
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(hf_model(name)))
    assert torch.equal(models.logits(out), models.logits(hf_model(name)))


def test_diff_sees_a_changed_tower(hf_model, tmp_path):
    other = shutil.copytree(hf_model(VISION[0]), tmp_path / "other")
    key = "model.visual.pos_embed.weight"
    support.edit_weights(other / WEIGHTS, lambda tensors: tensors[key].add_(1))
    assert [each.name for each in ckptflow.diff(hf_model(VISION[0]), other).tensors] == [key]


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "qwen3_next"])
@pytest.mark.parametrize("through", [{}, {"pp": 2}, {"pp": 3, "pipeline": "Et|tttm|L"}])
def test_mtp_can_be_skipped_from_any_layout(name, through, hf_model, tmp_path):
    source = hf_model(f"{name}_mtp")
    if through:
        source = support.convert(source, tmp_path, "megatron", **through)
    out = ckptflow.convert(source, tmp_path / "out", skip=["mtp"], verify="logits")
    assert out.manifest["left_out"][0].startswith("MTP")
    assert models.saved_tensors(out.path).keys() == models.saved_tensors(hf_model(name)).keys()
    counts = (
        config_of(out.path).get(k) for k in ("num_nextn_predict_layers", "mtp_num_hidden_layers")
    )
    assert not any(counts)
    with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
        ckptflow.convert(source, tmp_path / "out")


def test_a_family_with_no_names_for_mtp_refuses_it(tmp_path):
    source = support.write_sample(tmp_path / "in", support.DECODER | {"mtp_layers": 1}, "megatron")
    assert "source.skip=[mtp]" in refusal(source, tmp_path)
    models.load_strictly(ckptflow.convert(source, tmp_path / "out", skip=["mtp"]).path)


def test_an_unknown_part_or_family_is_refused(llama, tmp_path):
    assert "vision, mtp" in refusal(llama, tmp_path, skip=["audio"])
    support.edit_json(llama / "config.json", model_type="llava")
    assert "cannot tell the vision encoder" in refusal(llama, tmp_path, skip=["vision"])


@pytest.mark.parametrize("target", ["hf", "megatron", "megatron_dist"])
@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("deepseek_v3_mtp", {"router", "router_balance"}),
        ("qwen3_5_moe", {"delta_log_rate", "delta_norm"}),
    ],
)
def test_what_must_stay_float32_is_exempt_from_a_cast(name, kept, target, hf_model, tmp_path):
    out = ckptflow.convert(
        hf_model(name), tmp_path / "out", target, dtype="bfloat16", verify="logits"
    )
    tensors = support.read(out.path)[1].tensors
    wide = [name for name, tensor in tensors.items() if tensor.dtype == "float32"]
    assert {name.rpartition(".")[2] for name in wide} == kept
    assert f"cast to bfloat16 ({len(wide)} stay float32)" in verdict(out.path)


def in_bfloat16(source, folder):
    shutil.copytree(source, folder)

    def cast(tensors):
        tensors.update({key: tensor.bfloat16() for key, tensor in tensors.items()})
        tensors[NORM].copy_(torch.linspace(0.1, 1.4, len(tensors[NORM])))

    support.edit_weights(folder / WEIGHTS, cast)
    return folder


def test_the_verdict_counts_the_values_that_the_offset_loses(hf_model, tmp_path):
    source = in_bfloat16(hf_model("qwen3_5"), tmp_path / "in")
    norms = torch.cat([t for k, t in models.saved_tensors(source).items() if "attn.norm" in k])
    lost = int(((norms - 1) + 1 != norms).sum())
    assert lost
    there = ckptflow.convert(source, tmp_path / "there", "megatron", verify="logits").path
    expected = f"minus 1, rounded: converting back changes {lost} of their {len(norms)}"
    assert expected in verdict(there)
    back = models.saved_tensors(ckptflow.convert(there, tmp_path / "back").path)
    assert sum(int((t != back[k]).sum()) for k, t in models.saved_tensors(source).items()) == lost
    assert "plus 1, which converting back restores exactly" in verdict(tmp_path / "back")
    assert f"converting back changes {lost} of their" in ckptflow.diff(source, there).notes[-1]


def test_from_megatron_to_megatron_the_norm_is_copied(hf_model, tmp_path):
    source = support.convert(
        in_bfloat16(hf_model("qwen3_5"), tmp_path / "in"), tmp_path, "megatron"
    )
    other = shutil.copytree(source, tmp_path / "other")
    key = "decoder.layers.0.self_attention.out_norm.weight"
    for folder, tiny in ((source, 1e-4), (other, 2e-4)):  # adding 1 rounds both away
        support.edit_ranks(folder, lambda state, tiny=tiny: state["model"][key].fill_(tiny))
    out = ckptflow.convert(source, tmp_path / "out", "megatron", tp=2).path
    assert "norm" not in verdict(out)
    assert (support.load(out / support.RANK.format("01"))["model"][key] == 1e-4).all()
    assert not ckptflow.diff(source, other).same
    assert "converting back changes 14 of their" in verdict(
        ckptflow.convert(source, tmp_path / "hf").path
    )


def test_a_damaged_norm_fails_verification(hf_model, tmp_path, after_writing):
    def damage(staging):
        stored = support.read(staging)[0].stored[support.RANK.format("00").removeprefix("release/")]
        support.flip_lowest_bit(stored["model/decoder.layers.0.self_attention.out_norm.weight"])

    after_writing(damage)
    assert "layers.0.delta_norm differs" in refusal(hf_model("qwen3_5"), tmp_path, "megatron")


def test_a_fact_that_the_files_overrule_is_warned_of_under_their_own_names_too(hf_model, tmp_path):
    out = ckptflow.convert(hf_model("gemma3_vision"), tmp_path / "out", model={"norm_eps": 0.0077})
    assert "took the files' value" in str(out.manifest["warnings"])
