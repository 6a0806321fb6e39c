"""CodeGeeX's nested checkpoint: split, merged and split again."""

import argparse

import pytest
import torch

import ckptflow
from ckptflow import CkptflowError
from tests import models
from tests.layouts.common import load, names

WIDTH, VOCABULARY, POSITIONS = 48, 120, 72
HEADS = {"num_heads": 12}
PLAIN = {"iteration": 7, "checkpoint_version": 3.0, "notes": {"tags": ["a", None], "at": (1, 2)}}
# The axes of CodeGeeX's column-, row- and vocabulary-parallel layers.
LINEARS = {
    **{f"attention.{name}": (WIDTH, WIDTH, 0) for name in ("query", "key", "value")},
    "attention.dense": (WIDTH, WIDTH, 1),
    "mlp.dense_h_to_4h": (4 * WIDTH, WIDTH, 0),
    "mlp.dense_4h_to_h": (WIDTH, 4 * WIDTH, 1),
}


def tree(tp=1, rank=0):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, axis=None):
        tensor = (torch.randn(shape, generator=generator) * 0.2).half()
        return tensor if axis is None else tensor.chunk(tp, axis)[rank].clone()

    transformer = {f"final_layernorm.{end}": draw(WIDTH) for end in ("weight", "bias")}
    for layer in ("layers.0", "layers.1", "topQueryLayer"):
        for name, (rows, columns, axis) in LINEARS.items():
            transformer[f"{layer}.{name}.weight"] = draw(rows, columns, axis=axis)
            transformer[f"{layer}.{name}.bias"] = draw(rows, axis=None if axis else 0)
        for name in ("input_layernorm", "post_attention_layernorm"):
            transformer |= {f"{layer}.{name}.{end}": draw(WIDTH) for end in ("weight", "bias")}
    model = {
        "embedding": {
            "word_embeddings": {"weight": draw(VOCABULARY, WIDTH, axis=0)},
            "position_embeddings": {"weight": draw(POSITIONS, WIDTH)},
        },
        "topQueryEmbedding": {"top_query_embeddings": {"weight": draw(POSITIONS, WIDTH, axis=0)}},
        "transformer": transformer,
    }
    return {"module": {"language_model": model}}


def leaves(node, path=()):
    if not isinstance(node, dict):
        return {path: node}
    return {k: v for key, child in node.items() for k, v in leaves(child, (*path, key)).items()}


def assert_split(folder, tp, others):
    files = [f"mp_rank_{rank:02d}_model_states.pt" for rank in range(tp)]
    assert names(folder, "*.pt") == files
    for rank, file in enumerate(files):
        saved = load(folder / file)
        models.assert_same_tensors(leaves(saved.pop("module")), leaves(tree(tp, rank)["module"]))
        assert saved == others


@pytest.fixture
def source(tmp_path):
    torch.save(tree() | PLAIN, tmp_path / "codegeex_13b.pt")
    return tmp_path / "codegeex_13b.pt"


def save_ranks(folder, tp, **others):
    folder.mkdir(parents=True)
    for rank in range(tp):
        torch.save(tree(tp, rank) | others, folder / f"mp_rank_{rank:02d}_model_states.pt")
    return folder


def test_split_resplit_and_merge(source, tmp_path):
    for step, tp in enumerate((4, 3, 12, 1)):
        model_settings = {} if step else HEADS  # an output remembers the head count
        source = ckptflow.convert(
            source, tmp_path / f"tp{tp}", "codegeex", tp=tp, model=model_settings
        ).path
        assert_split(source, tp, PLAIN)


def test_ranks_as_training_left_them_merge_without_a_head_count(tmp_path):
    others = {"args": argparse.Namespace(lr=1), "rng": torch.ones(2), "mp_world_size": 2}
    save_ranks(tmp_path / "run/global_step7", 2, **PLAIN, **others)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("7\n")
    out = ckptflow.convert(tmp_path / "run", tmp_path / "out", "codegeex")
    assert_split(out.path, 1, PLAIN | {"mp_world_size": 1})
    assert any("args, rng" in note for note in out.manifest["notes"])
    with pytest.raises(CkptflowError, match=r"model\.num_heads"):
        ckptflow.convert(out.path, tmp_path / "again", "codegeex", tp=2)


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("codegeex", {"tp": 2}, r"model\.num_heads"),
        ("codegeex", {"tp": 8, "model": HEADS}, r"12 attention heads.*1, 2, 3, 4, 6, 12\."),
        ("codegeex", {"tp": 2, "model": {"num_heads": 7}}, "7 heads do not divide"),
        ("hf", {"model": HEADS}, r"targets are: codegeex\."),
    ],
)
def test_refusals(source, tmp_path, target, settings, message):
    with pytest.raises(CkptflowError, match=message):
        ckptflow.convert(source, tmp_path / "out", target, **settings)


def test_a_missing_last_rank_and_an_unknown_tensor_are_named(tmp_path):
    (save_ranks(tmp_path / "ranks", 4) / "mp_rank_03_model_states.pt").unlink()
    with pytest.raises(CkptflowError, match="one of 4 shards"):
        ckptflow.convert(tmp_path / "ranks", tmp_path / "out", "codegeex")
    saved = tree()
    saved["module"]["language_model"]["embedding"]["tokentype"] = {"weight": torch.ones(2, WIDTH)}
    torch.save(saved, tmp_path / "extra.pt")
    with pytest.raises(CkptflowError, match="tokentype/weight is not a tensor of this model"):
        ckptflow.convert(tmp_path / "extra.pt", tmp_path / "out", "codegeex")
