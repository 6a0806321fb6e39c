"""The mistakes that converters make with the newer families: ``verify=logits`` catches each."""

import dataclasses
import shutil

import pytest
import torch
from msgspec.structs import replace

import ckptflow
from ckptflow.base.errors import VerificationError
from ckptflow.blocks.experts import EXPERT
from ckptflow.checks import logits
from ckptflow.source.resolve import build_architecture
from tests import models, support
from tests.checks.test_logits import exchanged, not_interleaved, rewrite_table
from tests.support import refusal


def changed(source, tmp_path, **keys):
    folder = shutil.copytree(source, tmp_path / "changed")
    support.edit_json(folder / "config.json", **keys)
    return folder


def no_offset(rule):
    return dataclasses.replace(rule, offset=0)


@pytest.mark.parametrize(
    ("name", "layout", "change", "place"),
    [
        ("qwen3_5", "megatron", no_offset, "layer 0's Gated DeltaNet"),
        ("qwen3_5", "megatron", not_interleaved("ranks"), "layer 0's Gated DeltaNet"),
        ("qwen3_5", "hf", not_interleaved("num_heads"), "layer 1's attention"),
        ("qwen3_next", "hf", not_interleaved("delta_key_heads"), "layer 0's Gated DeltaNet"),
        ("gpt_oss", "hf", not_interleaved("rows"), "layer 0's MLP"),
        ("gpt_neox", "hf", not_interleaved("num_heads"), "layer 0's attention"),
        ("glm4_moe_mtp", "megatron", exchanged("mtp_embed_norm", "mtp_hidden_norm"), "MTP's proj"),
        ("gemma3", "hf", exchanged("mlp_norm", "attention_post_norm"), "layer 0's attention"),
    ],
)
def test_a_wrong_table(hf_model, tmp_path, monkeypatch, name, layout, change, place):
    rewrite_table(monkeypatch, layout, change)
    ckptflow.convert(hf_model(name), tmp_path / "passes exact", "megatron", tp=2)
    message = refusal(
        hf_model(name), tmp_path, "megatron", VerificationError, tp=2, verify="logits"
    )
    assert f"first differ at {place}" in message


def test_experts_that_are_square_and_not_transposed(tmp_path, monkeypatch):
    source = models.save("gpt_oss", tmp_path / "in", intermediate_size=96)

    def untransposed(rule):
        is_down = rule.tensors == f"{EXPERT}down"
        return dataclasses.replace(rule, transposed=False) if is_down else rule

    rewrite_table(monkeypatch, "hf", untransposed)
    ckptflow.convert(source, tmp_path / "passes exact", "megatron")
    message = refusal(source, tmp_path, "megatron", VerificationError, verify="logits")
    assert "layer 0's MLP" in message


def test_latent_rows_that_are_permuted_as_llamas_are(hf_model, tmp_path):
    source = hf_model("deepseek_v3")
    out = support.convert(source, tmp_path, "megatron")

    def permute(state):
        def in_halves(rows):
            rows.copy_(torch.cat([rows[..., 0::2, :], rows[..., 1::2, :]], -2))

        prefix = "decoder.layers.0.self_attention.linear_"
        in_halves(state["model"][prefix + "kv_down_proj.weight"][-8:])
        in_halves(state["model"][prefix + "q_up_proj.weight"].unflatten(0, (12, -1))[:, -8:])

    support.edit_ranks(out, permute)
    with pytest.raises(VerificationError, match="layer 0's latent attention"):
        logits.check_logits(support.read(source)[0], support.read(out)[0], "keep")


@pytest.mark.parametrize(
    ("name", "keys", "named", "megatron_runs"),
    [
        ("deepseek_v3", {}, None, {"yarn_mscale_all_dim": 0.0}),
        ("gpt2", {}, None, {"mlp_activation": "gelu"}),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob", {"normalize_router": True}),
        (
            "deepseek_v2",
            {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
            "n_group=4",
            {"expert_groups": 1, "chosen_groups": 1},
        ),
        ("glm4_moe_lite", {"rms_norm_eps": 1e-2}, "latent norms", {}),
        (
            "gpt_neox",
            {"use_parallel_residual": True},
            "use_parallel_residual",
            {"parallel_residual": False},
        ),
    ],
)
def test_a_setting_that_megatron_would_run_otherwise(
    hf_model, tmp_path, name, keys, named, megatron_runs
):
    source = changed(hf_model(name), tmp_path, **keys)
    if named:
        assert named in refusal(source, tmp_path, "megatron")
    checkpoint = support.read(source)[0]
    arch = checkpoint.description.arch
    output = support.read(support.convert(hf_model(name), tmp_path, "megatron"))[0]
    wrong = build_architecture(type(arch), arch.settings | megatron_runs, "")
    output = replace(output, description=replace(output.description, arch=wrong))
    with pytest.raises(VerificationError, match="first differ at layer"):
        logits.check_logits(checkpoint, output, "keep")
