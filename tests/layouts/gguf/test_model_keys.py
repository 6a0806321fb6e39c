"""Keys of another writer's file that are read, refused by name, or named in the verdict."""

import math

import numpy as np
import pytest

import ckptflow
from tests import model_configs, models, support
from tests.layouts.gguf.editing import ABSENT, read_contents
from tests.layouts.gguf.test_files import keys_in

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@pytest.fixture(scope="module")
def contents(hf_model, tmp_path_factory):
    folder = support.convert(hf_model("qwen3"), tmp_path_factory.mktemp("qwen3"), "gguf")
    return read_contents(folder / "model.gguf")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attention.causal": False}, "qwen3.attention.causal=false"),
        ({"attention.causal": 0}, "expected true or false"),
        ({"rope.scaling.attn_factor": 0.0}, "rope.scaling.attn_factor=0"),
        ({"rope.scaling.attn_factor": 1.5}, "rope.scaling.attn_factor=1.5"),
        (YARN | {"rope.scaling.attn_factor": 0.5}, "rope.scaling.attn_factor=0.5"),
        (YARN | {"rope.freq_base": 1.0}, "RoPE base of 1 "),
        (YARN | {"rope.scaling.original_context_length": 1}, "original context of 1,"),
        ({"expert_group_count": 2}, "expert_group_count=2"),
        ({"blk.0.attn_output.bias": np.ones(96, "f4")}, "blk.0.attn_output.bias"),
        ({"blk.1.attn_q.scale": np.ones(1, "f4")}, "blk.1.attn_q.scale"),
    ],
)
def test_a_refusal_names_the_key_or_tensor(contents, tmp_path, changes, named):
    assert named in support.refusal(contents.changed(changes).write(tmp_path / "a.gguf"), tmp_path)


@pytest.mark.parametrize(
    ("changes", "scaling"),
    [
        ({"attention.causal": True, "rope.scaling.attn_factor": 1.0, "pooling_type": 0}, {}),
        ({"rope.scale_linear": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"rope.scale_linear": 4.0, "rope.scaling.factor": 0.0}, {}),
        (
            YARN | {"rope.scaling.attn_factor": 1.5},
            {"attention_factor": pytest.approx(1.5 * (1 + 0.1 * math.log(4)))},
        ),
    ],
)
def test_keys_that_are_read(contents, tmp_path, changes, scaling):
    done = ckptflow.convert(contents.changed(changes).write(tmp_path / "a.gguf"), tmp_path / "out")
    found = support.config_of(done.path)["rope_scaling"] or {}
    assert done.manifest["assumptions"] == []
    assert bool(found) == bool(scaling) and {key: found[key] for key in scaling} == scaling


def test_every_unknown_key_is_an_assumption(contents, tmp_path):
    unknown = {f"novel_{n}": value for n, value in enumerate((False, True, 0, 0.0, "", [0], 7))}
    done = ckptflow.convert(contents.changed(unknown).write(tmp_path / "a.gguf"), tmp_path / "out")
    assert done.manifest["assumptions"] == [
        f"that {key}={value} in a.gguf changes nothing" for key, value in unknown.items()
    ]


def test_each_missing_tensor_of_a_lone_file_is_named(tmp_path):
    settings = {
        "num_hidden_layers": 2,
        "attention_bias": True,
        "rope_scaling": model_configs.LLAMA3_ROPE,
    }
    out = support.convert(models.save("llama", tmp_path / "in", **settings), tmp_path, "gguf")
    record = {"ckptflow.facts": keys_in(out)["ckptflow.facts"]}
    whole = read_contents(out / "model.gguf").changed(record)
    assert {"output.weight", "rope_freqs.weight"} < whole.tensors.keys()
    assert ckptflow.diff(whole.write(tmp_path / "a.gguf"), out).same
    for name in whole.tensors:
        file = whole.changed({name: ABSENT}).write(tmp_path / "a.gguf")
        assert name in support.refusal(file, tmp_path)
