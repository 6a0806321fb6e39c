"""What is particular to DeepSeek-V4: its forms of keys and of config, and its quantised release."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import ckptflow
from tests import model_configs, models, support
from tests.families.test_newest import changed
from tests.flows.harness import ROOT
from tests.support import refusal

RELEASED_FORM = {
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "qk_rope_head_dim": 8,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
    "topk_method": "noaux_tc",
}
OF_TRANSFORMERS = [
    "layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor",
]  # fmt: skip


def assert_same_logits(folder, expected):
    found, expected = (models.logits(each, models.LONG_TOKENS) for each in (folder, expected))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("is_original", [True, False])
def test_what_transformers_saves_gets_the_releases_keys(is_original, hf_model, tmp_path):
    models.decoder("deepseek_v4").save_pretrained(tmp_path / "in", save_original_format=is_original)
    back = support.convert(tmp_path / "in", tmp_path, "megatron_dist", "hf")
    assert models.saved_tensors(back).keys() == models.saved_tensors(hf_model("deepseek_v4")).keys()
    assert_same_logits(back, hf_model("deepseek_v4"))


def test_the_releases_config_is_the_same_model(hf_model, tmp_path):
    source = changed(hf_model("deepseek_v4"), tmp_path, OF_TRANSFORMERS, **RELEASED_FORM)
    back = support.convert(source, tmp_path, "megatron", "hf")
    assert ckptflow.diff(back, hf_model("deepseek_v4")).same
    assert support.config_of(back).items() >= RELEASED_FORM.items()
    assert "rope_parameters" not in support.config_of(back)
    assert_same_logits(back, hf_model("deepseek_v4"))


def test_an_override_reaches_a_config_of_either_form(hf_model, tmp_path):
    back = ckptflow.convert(
        hf_model("deepseek_v4"), tmp_path / "out", override={"rope_factor": 9.0}
    )
    yarn = model_configs.YARN | {"factor": 9.0}
    assert_same_logits(back.path, models.save("deepseek_v4", tmp_path / "9", rope_parameters=yarn))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"hc_eps": 1e-5}, "hc_eps"),
        ({"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ({"compress_rate_csa": 8}, "compress_rate_csa"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}, "mlp_layer_types"),
        ({"rope_scaling": model_configs.YARN | {"attention_factor": 1.2}}, "attention_factor"),
    ],
)
def test_a_value_that_cannot_be_carried_is_named(keys, named, hf_model, tmp_path):
    source = changed(hf_model("deepseek_v4"), tmp_path, **keys)
    assert named in refusal(source, tmp_path, "megatron_dist")


def test_hashed_layers_must_be_on_the_first_stage(tmp_path):
    source = models.save("deepseek_v4", tmp_path / "in", num_hash_layers=3)
    assert "Layers that can start one: 3." in refusal(source, tmp_path, "megatron", pp=2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mhc_norm_eps_inside_sqrt", False),
        ("csa_dense_mode", True),
        ("moe_router_score_function", "sigmoid"),
        ("activation_func_clamp_value", None),
        ("attention_latent_norm_epsilon", 1e-5),
    ],
)
def test_a_run_that_transformers_would_compute_otherwise_is_refused(key, value, hf_model, tmp_path):
    run = support.as_foreign(support.convert(hf_model("deepseek_v4"), tmp_path, "megatron"))
    support.edit_ranks(run, lambda state: setattr(state["args"], key, value))
    assert key in refusal(run, tmp_path)


def test_a_cast_keeps_the_table_and_what_the_release_has_in_float32(hf_model, tmp_path):
    there = ckptflow.convert(hf_model("deepseek_v4"), tmp_path / "out", "bridge", dtype="bfloat16")
    dtypes = {
        key: tensor.dtype
        for key, tensor in models.saved_tensors(support.convert(there.path, tmp_path, "hf")).items()
    }
    assert dtypes["layers.0.ffn.gate.tid2eid"] == torch.int32
    assert dtypes["layers.1.hc_ffn_scale"] == dtypes["layers.1.attn.attn_sink"] == torch.float32
    assert dtypes["layers.1.attn.wq_a.weight"] == torch.bfloat16


def quantise_as_released(source, folder):
    """Routed experts get random FP4 codes, and the other large matrices FP8. Scales are E8M0."""
    generator = torch.Generator().manual_seed(0)

    def scales(*shape):
        return torch.randint(121, 124, shape, generator=generator).byte().view(torch.float8_e8m0fnu)

    def quantise(tensors):
        for key, weight in list(tensors.items()):
            scale_key = key.removesuffix("weight") + "scale"
            if ".experts." in key:
                rows, columns = weight.shape
                codes = torch.randint(-128, 128, (rows, columns // 2), generator=generator)
                tensors[key], tensors[scale_key] = codes.char(), scales(rows, columns // 32)
            elif ".shared_experts." in key or ".attn.w" in key:
                tensors[key] = (weight * 32).to(torch.float8_e4m3fn)
                tensors[scale_key] = scales(*(-(-length // 128) for length in weight.shape))

    support.edit_weights(shutil.copytree(source, folder) / support.WEIGHTS, quantise)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    support.edit_json(folder / "config.json", quantization_config=settings, expert_dtype="fp4")
    return folder


DECODE = """
import sys, torch, transformers
decoding = transformers.FineGrainedFP8Config(dequantize=True)
model = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], dtype=torch.float32, quantization_config=decoding
)
torch.save(model.state_dict(), sys.argv[2])
"""


@pytest.mark.trainers  # transformers needs accelerate for it
def test_the_release_is_decoded_as_transformers_decodes_it(tmp_path):
    # transformers takes a block's size from the shapes, so no matrix may have a partial block.
    plain = models.save("deepseek_v4_mtp", tmp_path / "plain", hidden_size=256)
    source = quantise_as_released(plain, tmp_path / "in")
    assert "source.dequantize" in refusal(source, tmp_path, "bridge")
    there = ckptflow.convert(source, tmp_path / "there", "bridge", dequantize=True, dtype="float32")
    back = support.convert(there.path, tmp_path, "hf")
    assert not {"quantization_config", "expert_dtype"} & support.config_of(back).keys()
    subprocess.run(
        [sys.executable, "-c", DECODE, source, tmp_path / "decoded.pt"],
        env=os.environ | {"PYTHONPATH": str(ROOT / ".judges/trainers")},
        check=True,
    )
    found = models.load_strictly(back).state_dict()
    for key, weight in torch.load(tmp_path / "decoded.pt").items():
        assert torch.equal(found[key], weight.to(found[key].dtype)), key


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors, key: tensors.pop(f"{key}.scale"), "is quantised, but its"),
        (
            lambda tensors, key: tensors.update({f"{key}.scale": torch.ones(1, 1)}),
            "FP4 has 16 bytes",
        ),
    ],
)
def test_fp4_experts_need_their_scales(edit, named, hf_model, tmp_path):
    source = quantise_as_released(hf_model("deepseek_v4"), tmp_path / "in")
    support.edit_weights(source / support.WEIGHTS, lambda t: edit(t, "layers.2.ffn.experts.1.w2"))
    assert named in refusal(source, tmp_path, dequantize=True)
