"""diff, on checkpoints that other code wrote."""

import shutil

import pytest
import torch

import ckptflow
from ckptflow.base.errors import CkptflowError
from tests import models, support
from tests.support import WEIGHTS, as_megatron, as_meta, edit_json, edit_weights


def kinds(result):
    return {difference.name.rpartition(".")[2] for difference in result.tensors}


def test_unstated_facts_and_unknown_padding_are_no_difference(llama, tmp_path):
    two, four = (as_megatron(llama, tmp_path / str(tp), tp) for tp in (2, 4))
    for a, b, rows in ((llama, two, 116), (four, llama, 116), (two, four, 256)):
        result = ckptflow.diff(a, b)
        assert (result.same, result.compared, result.causes) == (True, 39, [])
        assert "norm_eps is not recorded" in str(result.notes)
        assert f"compared over {rows} rows" in str(result.notes)


def test_a_vocabulary_larger_than_the_padded_one_is_a_difference(llama, tmp_path):
    def grow(weights):
        for key in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[key] = torch.nn.functional.pad(weights[key], (0, 0, 0, 200), value=0.5)

    theirs = as_megatron(llama, tmp_path / "theirs")
    edit_weights(llama / WEIGHTS, grow)
    edit_json(llama / "config.json", vocab_size=316)
    result = ckptflow.diff(llama, theirs)
    assert (result.same, kinds(result)) == (False, {"embed", "head"})


def test_weights_without_their_config_state_no_rope_scaling(hf_model, tmp_path):
    source = hf_model("llama3_tied")
    theirs = as_meta(source, tmp_path / "theirs")
    (theirs / "params.json").unlink()
    result = ckptflow.diff(source, theirs, model={"num_heads": 12})
    assert result.same
    assert "rope_type is not recorded by B." in result.notes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("bug", "cause", "affected"),
    [
        ("rotary", "other rotary order", {"q", "k"}),
        ("qkv", "QKV is not interleaved", {"q", "k", "v"}),
        ("swiglu", "gate and up were cut after joining", {"gate", "up"}),
        ("layers", "layers are in the wrong order", None),
    ],
)
def test_the_usual_mistakes_are_named(hf_model, llama, tmp_path, bug, cause, affected, dtype):
    """Converters often cast as well, which must not hide the mistake."""
    edit_weights(llama / WEIGHTS, lambda w: w.update({k: t.to(dtype) for k, t in w.items()}))
    if bug == "rotary":
        theirs = as_meta(llama, tmp_path / "theirs", 2, permute=False)
    else:
        theirs = as_megatron(llama, tmp_path / "theirs", bug=bug)
    for result in (ckptflow.diff(hf_model(), theirs), ckptflow.diff(theirs, hf_model())):
        (found,) = (each for each in result.causes if "dtype cast" not in each)
        assert not result.same
        assert cause in found
        if affected and dtype == torch.float32:
            assert kinds(result) == affected


def test_a_mere_cast_is_named_and_measured(hf_model, llama):
    edit_weights(llama / WEIGHTS, lambda w: w.update({k: t.half() for k, t in w.items()}))
    result = ckptflow.diff(hf_model(), llama)
    (cause,) = result.causes
    assert not result.same
    assert "mere dtype cast (float32 and float16) explains 39 of 39" in cause
    head = models.saved_tensors(hf_model())["lm_head.weight"]
    found = next(each for each in result.tensors if each.name == "head")
    assert found.max_difference == (head - head.half().float()).abs().max().item()


def test_experts_in_the_wrong_order_are_named(hf_model, tmp_path):
    def exchange(weights):
        one, other = (f"model.layers.1.block_sparse_moe.experts.{n}.w1.weight" for n in (0, 4))
        weights[one], weights[other] = weights[other], weights[one]

    theirs = shutil.copytree(hf_model("mixtral"), tmp_path / "theirs")
    edit_weights(theirs / WEIGHTS, exchange)
    (cause,) = ckptflow.diff(hf_model("mixtral"), theirs).causes
    assert cause.startswith("experts are in the wrong order")


def test_other_weights_get_no_invented_cause(llama, tmp_path):
    models.decoder("llama", seed=1).save_pretrained(tmp_path / "other")
    result = ckptflow.diff(llama, tmp_path / "other")
    assert (result.same, len(result.tensors), result.causes) == (False, 39, [])


def test_one_value_is_counted_and_measured(hf_model, llama):
    edit_weights(llama / WEIGHTS, lambda w: w["model.norm.weight"][5].add_(0.25))
    (found,) = ckptflow.diff(hf_model(), llama).tensors
    assert (found.name, found.description) == ("final_norm", "1 of 96 values differ, by up to 0.25")


def test_facts_that_change_outputs_differ_and_labels_do_not(hf_model, llama):
    edit_json(llama / "config.json", max_position_embeddings=99)
    assert ckptflow.diff(hf_model(), llama).same
    edit_json(llama / "config.json", rms_norm_eps=1e-6)
    result = ckptflow.diff(hf_model(), llama)
    assert (result.same, result.fields, result.tensors) == (False, {"norm_eps": (3e-4, 1e-6)}, [])


def test_other_models_differ(hf_model, tmp_path):
    assert {"q_norm", "k_norm"} < kinds(ckptflow.diff(hf_model(), hf_model("qwen3")))
    clip = support.write_sample(tmp_path / "clip", support.CLIP)
    assert ckptflow.diff(hf_model(), clip).fields == {"family": ("decoder", "clip")}
    with pytest.raises(CkptflowError, match="does not exist"):
        ckptflow.diff(clip, tmp_path / "nothing")


@pytest.mark.parametrize(("drift", "same"), [(1e-3, True), (1.0, False)])
def test_a_replica_may_drift_but_not_be_wrong(llama, tmp_path, drift, same):
    theirs = as_meta(llama, tmp_path / "theirs", 2)
    edit_weights(theirs / "consolidated.01.pth", lambda w: w["norm.weight"].add_(drift))
    result = ckptflow.diff(llama, theirs)
    assert result.same == same
    assert "consolidated.01.pth: norm.weight" in str(result.notes if same else result.tensors)
