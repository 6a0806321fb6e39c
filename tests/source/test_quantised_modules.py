"""A quantization_config's lists of modules, against the tensors that are quantised."""

import shutil

import pytest
import torch

import ckptflow
from tests import support
from tests.source import computed_files as files
from tests.support import WEIGHTS, refusal

UP, Q = "model.layers.1.mlp.up_proj", "model.layers.1.self_attn.q_proj"
ALL_BUT_UP = ["lm_head", "re:.*self_attn", "re:.*(gate|down)_proj$", r"re:model\.layers\.[023]"]
GPT_OSS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def write(kind, llama, folder, targets=None, **lists):
    source = files.mxfp4(folder) if kind == "mxfp4" else getattr(files, kind)(llama, folder)
    settings = support.config_of(source)["quantization_config"] | lists
    if targets is not None:
        settings["config_groups"]["0"]["targets"] = targets
    support.edit_json(source / "config.json", quantization_config=settings)
    return source


@pytest.mark.parametrize(
    ("kind", "lists"),
    [
        ("int4", {"targets": ["Linear"], "ignore": ALL_BUT_UP}),
        ("int4", {"targets": [UP], "ignore": ["up_proj", "model.layers.1"]}),
        ("int4", {"targets": [r"re:.*\.1\.mlp\.up"], "ignore": None}),
        ("fp8", {"modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate", "gate"]}),
        ("mxfp4", {"modules_to_not_convert": GPT_OSS}),
    ],
)
def test_lists_that_agree_with_the_tensors(llama, tmp_path, kind, lists):
    source = write(kind, llama, tmp_path / "in", **lists)
    assert ckptflow.convert(source, tmp_path / "out", dequantize=True).manifest["computed"][
        "decoded"
    ]


@pytest.mark.parametrize(
    ("kind", "lists", "named"),
    [
        ("int4", {"ignore": [UP]}, f"{UP}.weight is quantised, but ignore"),
        ("int4", {"ignore": ["re:.*mlp"]}, f"{UP}.weight is quantised, but ignore"),
        ("int4", {"ignore": ["Linear"]}, f"{UP}.weight is quantised, but ignore"),
        ("int4", {"ignore": [r"re:(.|.|\w)*\d\d\d"]}, "too long"),
        ("int4", {"targets": ["re:.*self_attn"]}, "the targets of no group"),
        ("int4", {"targets": [UP, Q]}, f"{Q}.weight is not quantised"),
        ("int4", {"targets": ["Linear"], "ignore": ALL_BUT_UP[1:]}, "lm_head.weight is not quant"),
        ("fp8", {"modules_to_not_convert": [Q]}, f"{Q}.weight is quantised"),
        ("fp8", {"modules_to_not_convert": ["q_proj"]}, "but modules_to_not_convert selects"),
        ("fp8", {"ignored_layers": ["model.layers.1"]}, "but ignored_layers selects"),
        ("mxfp4", {"modules_to_not_convert": ["model.layers.*.mlp"]}, "_proj is quantised"),
    ],
)
def test_lists_that_disagree_with_the_tensors(llama, tmp_path, kind, lists, named):
    assert named in refusal(write(kind, llama, tmp_path / "in", **lists), tmp_path, dequantize=True)


def test_mixtrals_router_is_not_mistaken_for_its_experts(hf_model, tmp_path):
    source = shutil.copytree(hf_model("mixtral"), tmp_path / "in")

    def quantise(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = tensors[key].to(torch.float8_e4m3fn)
            tensors[f"{key}_scale"] = torch.ones(1)

    support.edit_weights(source / WEIGHTS, quantise)
    group = {
        "targets": ["Linear"],
        "weights": {"type": "float", "num_bits": 8, "strategy": "tensor"},
    }
    settings = {"quant_method": "compressed-tensors", "config_groups": {"0": group}}
    settings["ignore"] = ["lm_head", "re:.*gate", "re:.*self_attn"]
    support.edit_json(source / "config.json", quantization_config=settings)
    assert ckptflow.convert(source, tmp_path / "out", dequantize=True).manifest["computed"][
        "decoded"
    ]


def test_one_plain_weight_among_fp8_must_be_listed(llama, tmp_path):
    def drop_scales(tensors):
        del tensors[f"{Q}.weight_scale_inv"]
        tensors[f"{Q}.weight"] = tensors[f"{Q}.weight"].bfloat16()

    unlisted = write("fp8", llama, tmp_path / "unlisted")
    listed = write("fp8", llama, tmp_path / "listed", modules_to_not_convert=[Q])
    for source in (unlisted, listed):
        support.edit_weights(source / WEIGHTS, drop_scales)
    assert f"{Q}.weight is not quantised" in refusal(unlisted, tmp_path, dequantize=True)
    ckptflow.convert(listed, tmp_path / "out", dequantize=True)
