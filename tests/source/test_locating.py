"""A conversion looks for its source's files once."""

import pytest

import ckptflow
from ckptflow.source import locate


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
