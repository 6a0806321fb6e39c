"""transform=, and looking tensors up by their Hugging Face names."""

import pytest
import torch

import ckptflow
from ckptflow.report import words
from tests import models, support


def double_q(name, tensor):
    if name.endswith(".q"):
        tensor[:3] *= 2  # in place, and only right in Hugging Face's rotary order
    return tensor


@pytest.mark.parametrize("layout", ["hf", "meta", "megatron"])
def test_the_function_sees_logical_tensors(hf_model, tmp_path, layout):
    source = support.convert(hf_model(), tmp_path, layout)
    settings = {"transform": double_q, "tp": 2, "dtype": "bf16", "verify": "logits"}
    out = ckptflow.convert(source, tmp_path / "out", "megatron", **settings).path
    expected = models.saved_tensors(hf_model())
    for key in expected:
        expected[key] = double_q(key.removesuffix("_proj.weight"), expected[key]).bfloat16()
    back = ckptflow.convert(out, tmp_path / "back").path
    models.assert_same_tensors(models.saved_tensors(back), expected)
    verdict = words.verdict(support.read_manifest(out))
    assert "after a transform that changed 4 tensors" in verdict and "identical" not in verdict
    assert not list(tmp_path.glob(".ckptflow-*")) and ckptflow.verify(out)


def test_it_is_called_once_for_each_tensor_so_it_may_be_random(hf_model, tmp_path):
    results = {}

    def add_noise(name, tensor):
        assert name not in results
        results[name] = (tensor + torch.randn_like(tensor) / 99).t().contiguous().t()
        return results[name]

    source = hf_model("llama3_tied")
    out = ckptflow.convert(source, tmp_path / "out", "megatron", tp=2, pp=2, transform=add_noise)
    written = ckptflow.open_checkpoint(out.path)
    assert written.shapes.keys() - results.keys() == {"head"}
    assert all(torch.equal(written.tensor(name), tensor) for name, tensor in results.items())
    assert torch.equal(written.tensor("head"), results["embed"])


def test_such_an_output_is_never_up_to_date(hf_model, tmp_path):
    out = tmp_path / "out"
    for _ in range(2):
        assert not ckptflow.convert(hf_model(), out, transform=double_q).up_to_date
    for other in (None, lambda name, tensor: -tensor):
        with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
            ckptflow.convert(hf_model(), out, transform=other)
    assert not ckptflow.convert(hf_model(), out, overwrite=True).up_to_date
    with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
        ckptflow.convert(hf_model(), out, transform=double_q)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda name, tensor: None, "returned a NoneType for embed"),
        (lambda name, tensor: tensor[1:], "returned [115, 96] of torch.float32"),
        (lambda name, tensor: tensor.half(), "[116, 96] of torch.float16"),
        ("double", "must be a function"),
    ],
)
def test_a_wrong_result_is_refused(hf_model, tmp_path, function, expected):
    assert expected in support.refusal(hf_model(), tmp_path, transform=function)
    assert not list(tmp_path.iterdir())


def test_a_damaged_source_is_still_noticed(hf_model, tmp_path):
    source = support.convert(hf_model(), tmp_path, "hf_bin")
    support.flip_lowest_bit(support.read(source)[1].tensors["layers.0.q"])
    assert "do not match their CRC" in support.refusal(source, tmp_path, transform=double_q)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", "meta"),
        ("mixtral", "gguf"),
        *((n, "megatron") for n in ("gpt_oss", "gpt2", "phi3")),
    ],
)
def test_tensors_by_their_hugging_face_names(hf_model, tmp_path, name, layout):
    opened = ckptflow.open_checkpoint(support.convert(hf_model(name), tmp_path, layout))
    expected = models.saved_tensors(hf_model(name))
    assert opened.hf_shapes.keys() - expected.keys() <= {"lm_head.weight"}
    models.assert_same_tensors({key: opened.tensor(key) for key in expected}, expected)
