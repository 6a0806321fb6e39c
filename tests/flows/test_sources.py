"""The newer families and computed sources, through the commands and Prefect's cache."""

import json

import pytest

import ckptflow
from tests import support
from tests.flows.harness import SMALL_SLABS, manifest, sums
from tests.source import computed_files

pytestmark = pytest.mark.flows


def test_a_merge_is_the_same_with_every_runner_and_follows_its_base(shell):
    folder = shell.folder
    computed_files.adapter(folder / "model", folder / "adapter", use_dora=True)
    expected = sums(ckptflow.convert(folder / "adapter", folder / "api", "megatron", tp=2).path)
    job = ("convert", "source.path=adapter", "target=megatron_tp2")
    ways = {"threads": [SMALL_SLABS, "runner.workers=3"], "dask": [SMALL_SLABS, "runner=dask"]}
    for name, keys in ways.items():
        assert "adapter merged into" in shell.run(*job, *keys, f"output.path={name}").stdout
        assert sums(folder / name) == expected
    # What was loaded is cached, and the base's headers are a part of it.
    shell.run("convert", "source.path=model", "target.dtype=float16", "output.path=half")
    (folder / "half" / support.WEIGHTS).replace(folder / "model" / support.WEIGHTS)
    shell.run(*job, "output.path=changed")
    assert "float16" in shell.run("inspect", "changed").stdout


def test_mxfp4_is_decoded_by_each_command(shell):
    computed_files.mxfp4(shell.folder / "oss")
    assert "source.dequantize=true" in shell.run("inspect", "oss").stdout
    assert "source.dequantize=true" in shell.error("convert", "oss", "history=false")
    job = ("convert", "source.path=oss", "source.dequantize=true")
    for _ in range(2):  # the second time from the cache
        shell.run(*job, "output.overwrite=true")
        (shell.folder / "outputs/oss/hf/conversion.json").unlink()
    shell.run(*job, "target=megatron_dist")
    assert (
        "same model" in shell.run("diff", "oss", "outputs/oss/hf", "source.dequantize=true").stdout
    )


def test_a_layout_string_an_expert_tp_and_skipped_parts(shell, hf_model):
    keys = ("target=megatron_tp2", "target.pp=2", "target.ep=2", "target.etp=1", "output.path=out")
    layout = "Et*2|(t|)*2mL"
    done = shell.run(
        "convert", f"source.path={hf_model('qwen3_next_mtp')}", *keys, f"target.pipeline={layout}"
    )
    assert f"--pipeline-model-parallel-layout '{layout}'" in done.stdout
    assert manifest(shell.folder / "out")["verification"]["offsets"]["tensors"] == 2
    found = json.loads(shell.run("inspect", "out", "--json", "source.skip=[mtp]").stdout)
    assert (found["expert_tp"], found["architecture"]["mtp_layers"]) == (1, 0)
    job = ("convert", f"source.path={hf_model('qwen3_5_vision')}", "target=megatron_dist")
    assert "source.skip=[vision]" in shell.error(*job)
    assert "the vision encoder" in shell.run(*job, "source.skip=[vision]").stdout
    assert (shell.folder / "outputs/qwen3_5_vision/megatron_dist_novision").is_dir()


def test_gguf_from_a_cached_plan(shell, hf_model):
    job = ("convert", f"source.path={hf_model('llama3_tied')}", "target=gguf")
    assert "Quantise with" in shell.run(*job, "output.path=a").stdout
    shell.run(*job, "output.path=b")
    assert sums(shell.folder / "a") == sums(shell.folder / "b")
