"""Quantised weights, against each library's own decoding."""

import pytest
import torch

import ckptflow
from ckptflow.report import words
from tests import model_configs, models, support
from tests.layouts.megatron import judge
from tests.layouts.megatron.judge import TOKENS, Split
from tests.stores.common import assert_converts_to, case
from tests.stores.producers.kinds import QUANTISED

pytestmark = pytest.mark.trainers
DEEPSEEK = {
    "family": "deepseek_v3",
    "block": 16,
    "config": {k: v for k, v in model_configs.DEEPSEEK_V3.items() if k != "head_dim"}
    | {"num_key_value_heads": 4},
}


@pytest.mark.parametrize(
    ("kind", "options"), [*map(case, QUANTISED), case("ct-int4-asymmetric", hidden=96)]
)
def test_decoding_is_the_librarys(made, tmp_path, kind, options):
    run = made(kind, **options)
    assert "source.dequantize=true" in support.refusal(run.ckpt, tmp_path)
    manifest = assert_converts_to(run.hf, run.ckpt, tmp_path, dequantize=True, verify="logits")
    out = tmp_path / "out"
    assert "quantization_config" not in support.config_of(out)
    assert torch.equal(models.logits(out), models.logits(run.hf))
    assert manifest["computed"]["decoded"]
    assert "decoded from" in words.verdict(support.read_manifest(out))


@pytest.mark.parametrize("kind", ["ct-fp8", "ct-int4"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_compressed_tensors_of_other_dtypes(made, tmp_path, kind, dtype):
    run = made(kind, dtype=dtype)
    assert_converts_to(run.hf, run.ckpt, tmp_path, dequantize=True, dtype=dtype)


def test_deepseek_and_gpt_oss_go_straight_into_torch_dist(made, tmp_path):
    runs, jobs = [made("fp8-block", **DEEPSEEK), made("mxfp4")], []
    for number, run in enumerate(runs):
        out = ckptflow.convert(
            run.ckpt, tmp_path / str(number), "megatron_dist", dequantize=True
        ).path
        assert ckptflow.diff(out, run.hf).same
        jobs.append(judge.logits_job(run.hf, out))
    for run, outputs in zip(runs, judge.run(Split(tp=2, ep=2, etp=1), jobs), strict=True):
        distance = judge.distance(outputs, models.logits(run.hf, TOKENS))
        print(distance)
        assert distance < 2e-5
