"""Megatron-FSDP's fsdp_dtensor."""

import argparse
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckptflow
from tests import models, support
from tests.stores.common import assert_converts_to, case, copied, only

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore:torch.distributed is")]
EXPERTS = {"world": 4, "ep": 2, "moe": True}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        case("fsdp-dtensor"),
        case("fsdp-dtensor", tied=True),
        case("fsdp-dtensor", world=4, tp=2, family="qwen2"),
        case("fsdp-dtensor", **EXPERTS),
    ],
)
def test_to_hugging_face(made, tmp_path, kind, options):
    run = made(kind, **options)
    assert_converts_to(run.hf, run.ckpt, tmp_path, base=run.base, verify="logits")
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(run.hf))


def test_to_torch_dist_from_its_args_alone(made, tmp_path):
    run, model_settings = made("fsdp-dtensor"), {"vocab_size": 131}
    out = ckptflow.convert(
        only(run.ckpt, "iter_*"), tmp_path / "out", "megatron_dist", model=model_settings
    )
    assert out.manifest["source"]["layout"] == "megatron_fsdp"
    assert support.fingerprint(out.path) == support.fingerprint(run.hf)


def test_a_missing_rank(made, tmp_path):
    only(copied(made("fsdp-dtensor"), tmp_path), "__1_0.distcp").unlink()
    assert "__1_0.distcp is missing" in support.refusal(tmp_path / "run", tmp_path)


def saved_again(run, tmp_path, rename=lambda key: key, **args):
    dcp_to_torch_save(only(run.ckpt, "iter_*"), tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt", weights_only=False)
    state["model"] = {rename(key): tensor for key, tensor in state["model"].items()}
    state["args"] = argparse.Namespace(**vars(state["args"]) | args)
    dcp.save(state, checkpoint_id=tmp_path / "again", no_dist=True)
    return tmp_path / "again"


def test_the_names_of_transformer_engine_and_its_grouped_experts(made, tmp_path):
    def rename(key):
        key = key.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        return re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.weight)", r"\2\1", key)

    run = made("fsdp-dtensor", **EXPERTS)
    assert_converts_to(run.hf, saved_again(run, tmp_path, rename), tmp_path, base=run.base)


def test_rows_that_tensor_ranks_fused_are_refused(made, tmp_path):
    def rename(key):
        return key.replace("weight_w", "weight")

    source = saved_again(made("fsdp-dtensor"), tmp_path, rename, tensor_model_parallel_size=2)
    assert "order of the rows" in support.refusal(source, tmp_path)


def test_torch_dcp_is_refused(made, tmp_path):
    source = saved_again(made("fsdp-dtensor"), tmp_path, ckpt_format="torch_dcp")
    assert "torch_dcp" in support.refusal(source, tmp_path)
