"""What we write in Meta's and Mistral's layouts, judged by Meta's own model code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptflow
from tests import model_configs, models
from tests.layouts.common import TOLERANCE, gap, load, read_json, write_json

RANKS = 4
# name -> model, target, settings, and the embedding class that must load it
CASES = {
    "one_shard": ("llama", "meta", {}, "vocab"),
    "two_by_vocab": ("llama", "meta", {"tp": 2, "embedding_split": "vocab"}, "vocab"),
    "two_by_width": ("llama", "meta", {"tp": 2, "embedding_split": "width"}, "width"),
    "llama_1_style": ("llama_mha", "meta", {"tp": 2}, "width"),
    "scaled_rope": ("llama3_tied", "meta", {"tp": 2}, "vocab"),
    "more_shards_than_kv_heads": ("llama3_tied", "meta", {"tp": 4}, "vocab"),
    "merged": ("llama3_tied", "meta_merged", {}, "vocab"),
    "mistral": ("llama", "mistral", {}, "vocab"),
}


def unpermuted(folder, source):
    weights, original = torch.load(folder / "consolidated.00.pth"), models.saved_tensors(source)
    for layer in range(model_configs.SIZES["num_hidden_layers"]):
        for kind in "qk":
            weights[f"layers.{layer}.attention.w{kind}.weight"] = original[
                f"model.layers.{layer}.self_attn.{kind}_proj.weight"
            ]
    torch.save(weights, folder / "consolidated.00.pth")


def kv_heads_dealt_in_turn(folder, source):
    """0, 1, 0, 1 where 0, 0, 1, 1 is right."""
    paths = [folder / f"consolidated.0{rank}.pth" for rank in (1, 2)]
    ranks = [torch.load(path) for path in paths]
    for path, own, other in zip(paths, ranks, ranks[::-1], strict=True):
        torch.save(own | {k: v for k, v in other.items() if ".wk." in k or ".wv." in k}, path)


def unscaled(folder, source):
    params = read_json(folder / "params.json")
    write_json(folder / "params.json", params | {"use_scaled_rope": False})


MISTAKES = {
    unpermuted: "one_shard",
    kv_heads_dealt_in_turn: "more_shards_than_kv_heads",
    unscaled: "scaled_rope",
}


@pytest.fixture(scope="module")
def gaps(hf_model, tmp_path_factory):
    """How far each case's logits are from those of transformers."""
    work, cases = tmp_path_factory.mktemp("meta"), dict(CASES)
    for name, (model, target, settings, _) in CASES.items():
        ckptflow.convert(hf_model(model), work / name, target, **settings)
    for spoil, name in MISTAKES.items():
        cases[spoil.__name__] = CASES[name]
        spoil(shutil.copytree(work / name, work / spoil.__name__), hf_model(CASES[name][0]))
    torch.save((models.TOKENS, {name: case[3] for name, case in cases.items()}), work / "jobs.pt")
    judge = Path(__file__).with_name("meta_judge.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, judge, work, str(rank), str(RANKS)], env=environment)
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    found = load(work / "logits.pt")
    return {name: gap(found[name], models.logits(hf_model(cases[name][0]))) for name in cases}


@pytest.mark.parametrize("name", CASES)
def test_metas_code_gives_the_logits_of_transformers(gaps, name):
    assert gaps[name] < TOLERANCE


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_that_loads_strictly_fails_that_check(gaps, mistake):
    assert gaps[mistake.__name__] > 10 * TOLERANCE
