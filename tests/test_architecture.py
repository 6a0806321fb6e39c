"""What docs/architecture.md says is so."""

import ast
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptflow
from ckptflow.families.registry import FAMILIES
from ckptflow.layouts import LAYOUTS
from tests import models, support
from tests.flows.harness import ROOT

FAMILY, LAYOUT = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
LOWEST_FIRST = [
    "base", "storage", "tensors", "containers", "stores", "families", "layouts", "source", "output",
    "checks", "report",
]  # fmt: skip


def test_the_example_adds_a_family(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "seed_oss", None)  # so that it is taken out again
    exec(FAMILY, {})
    config = transformers.SeedOssConfig(**models.SIZES)
    models.randomise(transformers.SeedOssForCausalLM(config)).save_pretrained(tmp_path / "in")

    ckptflow.convert(tmp_path / "in", tmp_path / "megatron", "megatron", tp=2, verify="logits")
    back = ckptflow.convert(tmp_path / "megatron", tmp_path / "back").path
    models.assert_same_tensors(models.saved_tensors(back), models.saved_tensors(tmp_path / "in"))
    expected = models.logits(tmp_path / "in")
    assert torch.equal(models.logits(back), expected)
    # With no record of its type it reads as a Qwen2, which computes the same.
    (tmp_path / "megatron/ckptflow.json").unlink()
    qwen = ckptflow.convert(tmp_path / "megatron", tmp_path / "qwen").path
    assert isinstance(models.load_strictly(qwen), transformers.Qwen2ForCausalLM)
    torch.testing.assert_close(models.logits(qwen), expected, atol=1e-4, rtol=0)


def test_the_example_adds_a_layout(hf_model, tmp_path, monkeypatch):
    exec(LAYOUT, example := {})
    monkeypatch.setitem(LAYOUTS, "stacked", example["Stacked"]())
    out = support.convert(hf_model(), tmp_path, "stacked")

    metas = support.load(support.as_meta(hf_model(), tmp_path / "meta") / "consolidated.00.pth")
    expected = torch.cat([metas[f"layers.1.attention.w{each}.weight"] for each in "qkv"])
    stacked = load_file(out / "stacked.safetensors")["layers.1.attention.wqkv.weight"]
    assert torch.equal(stacked, expected)
    support.assert_same_model(support.convert(support.as_foreign(out), tmp_path, "hf"), hf_model())
    assert "sliding_window" in support.refusal(hf_model("mistral"), tmp_path, "stacked")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", LOWEST_FIRST)
def test_imports_run_down_the_tree_and_only_storage_opens_paths(package):
    below = LOWEST_FIRST[: LOWEST_FIRST.index(package) + 1]
    for path in (ROOT / "ckptflow" / package).rglob("*.py"):
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            assert top not in ("prefect", "hydra", "flows", "tasks", "conf"), path
            assert top != "ckptflow" or rest.partition(".")[0] in below, (path, name)
            if package != "storage" and path.name != "hub.py":  # whose cache is on the local disk
                assert name not in ("pathlib", "pathlib.Path", "shutil"), path
