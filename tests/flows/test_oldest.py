"""The floors in pyproject.toml are versions that have been run."""

import subprocess
import tomllib

import pytest

import ckptflow
from tests.flows.harness import ROOT, SMALL_SLABS, Shell, sums
from tests.source import computed_files

PYTHON = ROOT / ".venv-oldest/bin/python"
USER_PROGRAM = """
import ckptflow, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("back", dtype="auto")
original = ckptflow.open_checkpoint("checkpoints/tiny").tensor("layers.1.q")
assert torch.equal(model.model.layers[1].self_attn.q_proj.weight, original)
assert (model.config.rope_theta, model.config.rms_norm_eps) == (50000, 3e-5)
"""


def test_each_floor_is_the_version_that_is_run_and_nothing_is_capped():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    run = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    assert [each for each in declared if each.replace(">=", "==") not in run] == ["torch>=2.3"]


@pytest.fixture
def oldest(tmp_path):
    return Shell(tmp_path, tmp_path / "prefect", PYTHON)


@pytest.mark.oldest
def test_the_main_job(oldest, tmp_path):
    job = ("convert", "model=tiny", "target=megatron_tp4", SMALL_SLABS)
    oldest.run("sample", "model=tiny")
    assert "verified" in oldest.run(*job).stdout
    newest = ckptflow.convert(tmp_path / "checkpoints/tiny", tmp_path / "new", "megatron", tp=4)
    assert sums(tmp_path / "outputs/tiny/megatron_tp4") == sums(newest.path)
    with oldest.serving("ui") as history:
        assert "up to date" in oldest.run(*job).stdout
        assert set(history.states(history.latest()).values()) == {"Cached"}
        oldest.run("convert", "source.path=outputs/tiny/megatron_tp4", "output.path=back")
    subprocess.run([PYTHON, "-c", USER_PROGRAM], cwd=tmp_path, check=True)


@pytest.mark.oldest
def test_merging_and_decoding_give_the_same_bytes(oldest, llama, tmp_path):
    base = computed_files.fp8(llama, tmp_path / "base")
    adapter = computed_files.adapter(
        base, tmp_path / "adapter", use_dora=True, rank_pattern={"x": 1}
    )
    oldest.run("convert", "source.path=adapter", "source.dequantize=true", "history=false")
    newest = ckptflow.convert(adapter, tmp_path / "new", dequantize=True)
    assert sums(tmp_path / "outputs/adapter/hf") == sums(newest.path)


@pytest.mark.oldest
def test_the_hub(oldest, tmp_path):
    cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    job = ("convert", "model=smollm2_135m", "target=megatron_dist", "history=false")
    oldest.run(*job, "dry_run=true", **cache)
    assert not list(tmp_path.rglob("*.safetensors"))
    assert "verified" in oldest.run(*job, **cache).stdout
    absent = "source.path=hf://HuggingFaceTB/SmolLM2-135M@no-such"
    assert "HTTP 404" in oldest.error("convert", absent, "history=false", **cache)
