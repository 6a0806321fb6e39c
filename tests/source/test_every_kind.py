"""From any kind of source, a lost tensor or an unread file of tensors is never plainly verified."""

import pickle
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckptflow
from ckptflow import steps
from ckptflow.layouts import LAYOUTS
from tests import support
from tests.source import computed_files
from tests.stores.common import case, copied
from tests.stores.conftest import made  # noqa: F401

# The layout that each trainer's files are read as.
TRAINERS = {
    "dcp": "dcp",
    "dcp-safetensors": "sharded_safetensors",
    "ranks": "fsdp_ranks",
    "trainer": "dcp",
    "titan": "dcp",
    "verl": "fsdp_ranks",
    "zero3": "zero",
    "fsdp-dtensor": "megatron_fsdp",
}
COMPUTED = {
    "lora": computed_files.adapter,
    "fp8": computed_files.fp8,
    "int4": computed_files.int4,
    "mxfp4": lambda _, folder: computed_files.mxfp4(folder),
}
each_trainer = pytest.mark.parametrize(("kind", "options"), list(map(case, TRAINERS)))


def test_every_layout_is_covered():
    assert {*support.TARGETS, *TRAINERS.values(), "lora"} == set(LAYOUTS)


def assert_each_added_file_is_refused(source, tmp_path, target="hf", **settings):
    """The files go beside the weights, and into a new subfolder there."""
    ckptflow.convert(source, tmp_path / "whole", target, **settings)
    weights = support.read_manifest(tmp_path / "whole").source.files
    beside = next(path.parent for path in source.rglob("*") if str(path) in weights)
    for path, save in {
        beside / "projector.pt": torch.save,
        beside / "head.safetensors": save_file,
        beside / "extra/weights": save_file,
    }.items():
        path.parent.mkdir(exist_ok=True)
        save({"value_head.weight": torch.ones(1, 8)}, path)
        assert path.name in support.refusal(source, tmp_path, target, **settings)
        path.unlink()


def written(layout, tmp_path):
    """Return a sample in that layout, and the arguments that convert it again."""
    model_settings, first, settings = support.TARGETS[layout]
    sample = support.write_sample(tmp_path / "sample", model_settings, first)
    folder = ckptflow.convert(sample, tmp_path / "source", layout, verify="none", **settings).path
    known = ckptflow.open_checkpoint(sample).architecture
    model = {} if layout == "megatron_clip" else known
    return folder, {"target": first, "model": model}


@pytest.mark.parametrize("layout", support.TARGETS)
def test_a_layout_with_another_file(tmp_path, layout):
    source, settings = written(layout, tmp_path)
    assert_each_added_file_is_refused(source, tmp_path, **settings)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", support.TARGETS)
def test_a_layout_without_a_tensor(tmp_path, monkeypatch, layout, seed):
    package, split, lost = LAYOUTS[layout].package, steps.split_tp, []

    def package_without_one(description, options, items):
        items = list(items)
        lost.append(random.Random(seed).choice(items)[0].key)
        return package(description, options, [each for each in items if each[0].key != lost[0]])

    def split_without_one(*args):
        with monkeypatch.context() as patch:
            patch.setattr(LAYOUTS[layout], "package", package_without_one)
            return split(*args)

    model_settings, first, settings = support.TARGETS[layout]
    sample = support.write_sample(tmp_path / "sample", model_settings, first)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "split_tp", split_without_one)
        source = ckptflow.convert(sample, tmp_path / "in", layout, verify="none", **settings).path
    assert lost
    support.refusal(source, tmp_path, first)
    support.refusal(support.as_foreign(source), tmp_path, first, model=model_settings)


@pytest.mark.parametrize("kind", COMPUTED)
def test_computed_weights(hf_model, tmp_path, kind):
    source = COMPUTED[kind](hf_model(), tmp_path / "source")
    settings = {"dequantize": kind != "lora"}
    assert_each_added_file_is_refused(source, tmp_path, **settings)
    (file,) = source.glob("*.safetensors")
    whole, keys = shutil.copy(file, tmp_path), []
    support.edit_weights(file, lambda tensors: keys.extend(sorted(tensors)))
    parts = [key for key in keys if not key.endswith((".weight", "_shape"))]
    for key in random.Random(kind).sample(keys, 3) + parts[:3]:
        shutil.copy(whole, file)
        support.edit_weights(file, lambda tensors, key=key: tensors.pop(key))
        support.refusal(source, tmp_path, **settings)


@each_trainer
def test_shards_with_another_file(made, tmp_path, kind, options):  # noqa: F811
    run = made(kind, **options)
    assert_each_added_file_is_refused(copied(run, tmp_path), tmp_path, base=run.base)
    assert support.read_manifest(tmp_path / "whole").source.layout == TRAINERS[kind]


@pytest.mark.parametrize(
    ("kind", "options"), [case(kind) for kind in TRAINERS if kind not in ("titan", "verl")]
)
def test_shards_without_a_tensor(made, tmp_path, kind, options):  # noqa: F811
    if TRAINERS[kind] in ("dcp", "megatron_fsdp"):
        source = copied(run := made(kind, **options), tmp_path)
        for index in source.rglob(".metadata"):
            remove_the_last_norm(index)
    else:
        source = (run := made(kind, **options, final_norm=False)).ckpt
    assert "norm" in support.refusal(source, tmp_path, base=run.base)


def remove_the_last_norm(index):
    metadata = pickle.loads(index.read_bytes())
    lost = [key for key in metadata.state_dict_metadata if "norm.w" in key and "layers" not in key]
    for key in lost:
        del metadata.state_dict_metadata[key], metadata.planner_data[key]
    metadata.storage_data = {k: v for k, v in metadata.storage_data.items() if k.fqn not in lost}
    index.write_bytes(pickle.dumps(metadata))
