"""A conversion looks for its source's files once."""

import shutil

import pytest

import ckptflow
from ckptflow.source import locate
from tests.flows.harness import Shell


@pytest.mark.parametrize("settings", [{"verify": "logits"}, {"dry_run": True}])
def test_a_source_is_located_once(hf_model, tmp_path, monkeypatch, settings):
    searched, search = [], locate._search_folder
    monkeypatch.setattr(
        locate,
        "_search_folder",
        lambda path, *rest: searched.append(str(path)) or search(path, *rest),
    )
    source = hf_model("qwen3_next")
    ckptflow.convert(source, tmp_path / "out", **settings)
    assert searched.count(str(source)) == 1


@pytest.mark.flows
def test_the_command_locates_it_once_for_names_cache_keys_and_tasks(hf_model, tmp_path):
    step = shutil.copytree(hf_model(), tmp_path / "run/checkpoint-5")
    job = ("convert", "source.path=run/checkpoint-5", "target=megatron_tp2", "verify=logits")
    printed = Shell(tmp_path, tmp_path / "prefect").run(*job, fault=("searches", 0)).stdout
    assert printed.count(f"Searched {step}\n") == 1
