"""What docs/architecture.md and docs/plugins.md say is so."""

import ast
import graphlib
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptflow
import ckptflow.plugins
from ckptflow.layouts import LAYOUTS
from tests import model_configs, models, support
from tests.flows.harness import ROOT
from tests.plugins import common


def examples_in(page):
    return re.findall(r"(?s)```(?:python|toml)\n(.*?)```", (ROOT / "docs" / page).read_text())


MODEL, LAYOUT = examples_in("architecture.md")
FAMILY, PROOF, *EXCERPTS = examples_in("plugins.md")
LOWEST_FIRST = [
    "base", "storage", "tensors", "containers", "stores", "model", "blocks", "families", "layouts",
    "adapters", "quantization", "tokenizers", "source", "output", "compat", "checks", "report",
]  # fmt: skip
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("ckptflow", "conf", "flows", "tasks")
    for path in (ROOT / package).rglob("*.py")
}


def test_the_example_of_a_model(hf_model):
    exec(MODEL, example := {"QWEN3_NEXT_WITH_MTP": str(hf_model("qwen3_next_mtp"))})
    assert type(example["delta_net"]).__name__ == "GatedDeltaNet"


def test_the_example_adds_a_family(tmp_path):
    config = transformers.SeedOssConfig(**model_configs.SIZES)
    models.randomise(transformers.SeedOssForCausalLM(config)).save_pretrained(tmp_path / "in")
    with common.restoring_registries():
        common.load(tmp_path, seed_oss=FAMILY)
        ckptflow.convert(tmp_path / "in", tmp_path / "megatron", "megatron", tp=2, verify="logits")
        exec(PROOF, {"hf_folder": tmp_path / "in", "megatron_folder": tmp_path / "megatron"})
        back = ckptflow.convert(tmp_path / "megatron", tmp_path / "back").path
        # With no record of its type it reads as a Qwen2, which computes the same.
        (tmp_path / "megatron/ckptflow.json").unlink()
        qwen = ckptflow.convert(tmp_path / "megatron", tmp_path / "qwen").path
    support.assert_same_model(back, tmp_path / "in")
    assert isinstance(models.load_strictly(qwen), transformers.Qwen2ForCausalLM)
    torch.testing.assert_close(models.logits(qwen), models.logits(back), atol=1e-4, rtol=0)


def test_the_guides_proof_catches_a_family_that_only_looks_like_llama(tmp_path):
    config = transformers.HeliumConfig(**model_configs.SIZES)
    models.randomise(transformers.HeliumForCausalLM(config)).save_pretrained(tmp_path / "in")
    with common.restoring_registries():
        code = common.RENAMED.replace('"mine"', '"helium"').replace("Mine", "Helium")
        common.load(tmp_path, helium=code)
        out = ckptflow.convert(tmp_path / "in", tmp_path / "out", "megatron", verify="logits")
        assert out.manifest["assumptions"][0] == (
            "that the plugin helium describes HeliumForCausalLM correctly"
        )
        with pytest.raises(AssertionError, match="not close"):
            exec(PROOF, {"hf_folder": tmp_path / "in", "megatron_folder": out.path})


def test_the_guide_quotes_the_example_and_names_the_whole_interface():
    files = [*common.EXAMPLE.rglob("*.py"), common.EXAMPLE / "pyproject.toml"]
    code = "".join(file.read_text() for file in files)
    assert EXCERPTS
    assert [excerpt for excerpt in EXCERPTS if excerpt not in code] == []
    words = set(re.findall(r"\w+", (ROOT / "docs/plugins.md").read_text()))
    assert set(ckptflow.plugins.__all__) - words == set()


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


def test_every_package_has_its_place_in_the_tree():
    packages = {path.parent.name for path in ROOT.glob("ckptflow/*/__init__.py")}
    assert packages == set(LOWEST_FIRST)


def modules_imported_by(module):
    """Also those that it imports inside a function."""
    names = imports_of(MODULES[module])
    modules = {name if name in MODULES else name.rpartition(".")[0] for name in names}
    return modules & MODULES.keys() - {module}


def test_there_is_no_import_cycle():
    graph = {module: modules_imported_by(module) for module in MODULES}
    assert "flows.history.converting_flow" in graph["flows.history.converting"]
    graphlib.TopologicalSorter(graph).prepare()  # a CycleError names the modules


def test_hugging_face_and_megatron_import_no_block():
    layouts = [name for name in MODULES if re.match(r"ckptflow\.layouts\.(hf|megatron)\b", name)]
    assert len(layouts) > 30
    for module in layouts:
        for imported in modules_imported_by(module):
            assert not imported.startswith(("ckptflow.blocks", "ckptflow.families.built_in")), (
                module
            )
