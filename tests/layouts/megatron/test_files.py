"""The files and flags that we write, and the targets that are refused."""

import argparse
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ckptflow
from ckptflow.base.errors import CkptflowError
from tests import model_configs, models

FEW_OPEN_FILES = """
import resource, sys
hf, there, back, limit = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_NOFILE, (int(limit), int(limit)))
import ckptflow
ckptflow.convert(hf, there, "megatron", tp=4, pp=8, ep=9)
ckptflow.convert(there, back)
"""


@pytest.fixture(autouse=True)
def allow_args():
    """For each test: any ``safe_globals`` block elsewhere would undo a lasting allowance."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        yield


def test_rank_files_are_sound_zips_that_torch_loads_safely_and_maps(hf_model, tmp_path):
    done = ckptflow.convert(hf_model("qwen2"), tmp_path / "out", "megatron", tp=2, pp=2)
    files = sorted(done.path.glob("release/*/*.pt"))
    names = ["mp_rank_00_000", "mp_rank_00_001", "mp_rank_01_000", "mp_rank_01_001"]
    assert [file.parent.name for file in files] == names
    for file in files:
        with zipfile.ZipFile(file) as archive:
            assert archive.testzip() is None
        read, mapped = (torch.load(file, weights_only=True, mmap=m) for m in (False, True))
        assert read["args"].padded_vocab_size == 256
        models.assert_same_tensors(
            *({k: v for k, v in s["model"].items() if v is not None} for s in (read, mapped))
        )
    first, second = (
        torch.load(file)["model"]["embedding.word_embeddings.weight"] for file in files[::2]
    )
    original = models.saved_tensors(hf_model("qwen2"))["model.embed_tokens.weight"]
    padding = original.double().mean(0).float().expand(155, -1)
    assert torch.equal(torch.cat([first, second]), torch.cat([original, padding]))


def test_288_rank_files_under_a_limit_of_256_open_files(tmp_path):
    sizes = {"num_hidden_layers": 8, "num_local_experts": 9, "intermediate_size": 12}
    models.decoder("mixtral", hidden_size=24, **sizes).save_pretrained(tmp_path / "hf")
    hf, there, back = (tmp_path / name for name in ("hf", "there", "back"))
    command = [sys.executable, "-c", FEW_OPEN_FILES, hf, there, back, "256"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    assert len(list(there.glob("release/*/*.pt"))) == 288
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(hf))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_saved_fused_give_the_same_files(name, hf_model, tmp_path):
    models.decoder(name).save_pretrained(tmp_path / "hf", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in models.saved_tensors(tmp_path / "hf")
    fused = ckptflow.convert(tmp_path / "hf", tmp_path / "fused", "megatron", tp=2, ep=2)
    plain = ckptflow.convert(hf_model(name), tmp_path / "plain", "megatron", tp=2, ep=2)
    assert (fused.path / "SHA256SUMS").read_text() == (plain.path / "SHA256SUMS").read_text()


@pytest.mark.parametrize(
    ("name", "target", "settings", "own"),
    [
        (
            "llama3_tied",
            "megatron",
            {"tp": 2, "pp": 2, "vpp": 2},
            "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
            "--num-virtual-stages-per-pipeline-rank 2 --transformer-impl transformer_engine "
            "--norm-epsilon 0.0003 --use-rope-scaling --rope-scaling-factor 8.0",
        ),
        (
            "qwen3_moe",
            "megatron",
            {"ep": 2, "norms": "local", "dtype": "bfloat16"},
            "--expert-model-parallel-size 2 --transformer-impl local --norm-epsilon 0.0003 "
            "--qk-layernorm --no-persist-layer-norm --bf16",
        ),
        (
            "mistral",
            "megatron_dist",
            {},
            "--transformer-impl transformer_engine --norm-epsilon 0.0003 --window-size 10,0",
        ),
    ],
)
def test_launch_flags_give_what_megatron_does_not_restore(
    name, target, settings, own, hf_model, tmp_path
):
    done = ckptflow.convert(hf_model(name), tmp_path / "out", target, **settings)
    flags = " ".join(done.manifest["launch_flags"])
    assert flags == f"--load {done.path} --use-checkpoint-args {own}"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"tp": 5}, "Valid sizes: 1, 2, 4"),
        ("llama", {"tp": 3}, "4 KV groups"),
        ("llama", {"pp": 3}, "Valid sizes: 1, 2, 4"),
        ("llama", {"vpp": 2}, "need target.pp"),
        ("llama", {"pp": 2, "vpp": 3}, "Valid sizes: 1, 2"),
        ("llama", {"pp": 3, "first_stage_layers": 1}, "cannot share evenly"),
        ("llama", {"pp": 2, "first_stage_layers": 4}, "cannot share evenly"),
        ("llama", {"ep": 2}, "0 experts"),
        ("mixtral", {"ep": 4}, "Valid sizes: 1, 2, 3, 6"),
        ("glm4_moe_mtp", {"pp": 2, "pipeline": "Et*4m|L"}, "not of the first rank"),
    ],
)
def test_an_impossible_split_is_refused(name, settings, message, hf_model, tmp_path):
    with pytest.raises(CkptflowError, match=message):
        ckptflow.convert(hf_model(name), tmp_path / "out", "megatron", **settings)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quanti[sz]"),
        ({"model_type": "gemma"}, "gemma"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
            "dynamic",
        ),
        (
            {
                "rope_parameters": model_configs.LLAMA3_ROPE
                | {"rope_theta": 1e4, "low_freq_factor": 2.0}
            },
            "other bands",
        ),
    ],
)
def test_a_model_that_megatron_would_run_otherwise_is_refused(changes, named, hf_model, tmp_path):
    config = shutil.copytree(hf_model(), tmp_path / "hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(CkptflowError, match=named):
        ckptflow.convert(config.parent, tmp_path / "out", "megatron")


def written_args(folder):
    files = [*folder.glob("release/common.pt"), *folder.glob("release/*/*.pt")]
    return torch.load(files[0], weights_only=True)["args"]


def test_args_hold_megatron_to_the_expert_names_in_rank_files(hf_model, tmp_path):
    ranks = ckptflow.convert(hf_model("mixtral"), tmp_path / "ranks", "megatron")
    assert written_args(ranks.path).moe_grouped_gemm is False
    dist = ckptflow.convert(hf_model("mixtral"), tmp_path / "dist", "megatron_dist")
    assert written_args(dist.path).moe_grouped_gemm is None  # which Megatron does not restore


def test_torch_dist_args_keep_embedding_rows_that_the_tokenizer_lacks(tmp_path):
    models.decoder("qwen2", vocab_size=300).save_pretrained(tmp_path / "hf")
    done = ckptflow.convert(tmp_path / "hf", tmp_path / "out", "megatron_dist")
    assert written_args(done.path).padded_vocab_size == 384


@pytest.mark.parametrize("target", ["megatron", "megatron_dist"])
@pytest.mark.parametrize(
    ("scaling", "warned"),
    [
        (model_configs.LLAMA3_ROPE, None),
        (model_configs.LLAMA3_ROPE | {"factor": 32.0}, "rope_scaling_factor=32"),
        ({"rope_type": "linear", "factor": 4.0}, "seq_len_interpolation_factor=4"),
    ],
)
def test_a_rope_factor_that_pretrain_gpt_ignores_is_warned_of(target, scaling, warned, tmp_path):
    models.decoder("llama3_tied", rope_scaling=scaling).save_pretrained(tmp_path / "hf")
    done = ckptflow.convert(tmp_path / "hf", tmp_path / "out", target)
    warnings = [warning for warning in done.manifest["warnings"] if "GPTModel" in warning]
    assert [warned in warning for warning in warnings] == [True] * bool(warned)
