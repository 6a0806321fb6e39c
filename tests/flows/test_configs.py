import re

import pytest

from ckptflow import CkptflowError
from ckptflow.output.settings import make_target
from ckptflow.sample import random_model
from flows.cli import batches, config
from flows.cli.job import default_output, job_of, model_settings_in
from tests.families.test_presets import SIZES
from tests.flows.harness import ROOT
from tests.support import planned

# As their publishers count them.
PARAMETERS = {
    "llama7b": 6_738_415_616,
    "llama13b": 13_015_864_320,
    "llama30b": 32_528_943_616,
    "llama65b": 65_285_660_672,
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama2_70b": 68_976_648_192,
    "codellama_7b": 6_738_546_688,
    "codellama_13b": 13_016_028_160,
    "codellama_34b": 33_743_970_304,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "llama3_1_8b": 8_030_261_248,
    "llama3_1_70b": 70_553_706_496,
    "llama3_1_405b": 405_853_388_800,
    "llama3_2_1b": 1_235_814_400,
    "llama3_2_3b": 3_212_749_824,
    "llama3_3_70b": 70_553_706_496,
    "smollm2_135m": 134_515_008,
    "codegeex13b": 12_873_943_040,
    "clip_vit_b32": 151_277_313,
    "clip_vit_b16": 149_620_737,
    "clip_vit_l14": 427_616_513,
    "clip_vit_l14_336": 427_944_193,
}


@pytest.mark.parametrize("name", sorted(set(config.choices("model")) - {"auto", "tiny", *SIZES}))
def test_each_preset_has_the_size_of_its_model(name):
    model = config.compose([f"model={name}"])["model"]
    target = make_target(model["layout"], tp=model["shards"], dtype=model["dtype"])
    plan = planned(random_model(model_settings_in(model), target), target)
    assert sum(copy.tensor.size for slab in plan.slabs for copy in slab) == PARAMETERS[name]
    assert len(plan.weights) == model["shards"]


@pytest.mark.parametrize("group", ["source", "target", "runner"])
def test_every_shipped_choice_makes_a_request(group):
    for name in config.choices(group):
        resolved = job_of(config.compose([f"{group}={name}", "source.path=x"])).config[group]
        assert name.startswith(resolved.get("stack") or resolved.get("layout") or resolved["kind"])


def test_the_shipped_batch_composes():
    batch = batches.read_batch(["batch=demo", "verify=none"], None)
    assert (batch.interval, {job["verify"] for job in batch.jobs}) == (3600, {"none"})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model=llama13b target=megatron_tp4", "llama13b/megatron_tp4"),
        ("model=llama13b target=megatron target.tp=4 target.norms=te", "llama13b/megatron_tp4"),
        ("model=tiny target=megatron target.pp=2 target.norms=local", "tiny/megatron_pp2_local"),
        (
            "source.path=hf://org/name@v1 target.shards=3 target.dtype=float16",
            "name/hf_shards3_float16",
        ),
        ("source.path=runs/exp/iter_0000100", "exp_iter_0000100/hf"),
        ("source.path=cache/models--org--name/snapshots/abc", "name/hf"),
    ],
)
def test_default_outputs_do_not_collide(overrides, expected):
    assert default_output(config.compose(overrides.split())) == f"outputs/{expected}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_own_configs_are_found_whatever_editor_saved_them(tmp_path, encoding):
    files = {
        "model/mine.yaml": "defaults: [llama7b, _self_]\nnum_layers: 3\n",
        "target/ours.yaml": "# @package _global_\ntarget: {shards: 3}\nverify: logits\n",
        "batch/both.yaml": "jobs:\n  - {model: mine, target: ours}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    (job,) = batches.read_batch(["batch=both"], tmp_path).jobs
    assert (job["model"]["name"], job["model"]["num_layers"], job["model"]["num_heads"]) == (
        "mine",
        3,
        32,
    )
    assert (job["target"]["shards"], job["verify"]) == (3, "logits")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("tiny", "num_layers: 2", "has the name of a built-in model"),
        ("mine", "num_layres: 2", "mine.yaml.*num_layres"),
        ("mine", "num_layers: many", "mine.yaml.*many"),
        ("mine", "num_layers: [", "mine.yaml"),
    ],
)
def test_own_configs_are_checked(tmp_path, name, text, expected):
    (tmp_path / "model").mkdir()
    (tmp_path / f"model/{name}.yaml").write_text(text)
    with pytest.raises(CkptflowError, match=expected):
        config.compose([f"model={name}"], tmp_path)


def test_the_docs_name_every_key():
    page = "".join(
        (ROOT / f"docs/{n}.md").read_text() for n in ("configuration", "families", "vision")
    )
    named = set(re.findall(r"`([\w.]+)`", page))
    keys = {re.sub(r"^(model|source\.override)\.", "", key): key for key in config.all_keys()}
    assert [key for setting, key in keys.items() if not {key, setting} & named] == []
