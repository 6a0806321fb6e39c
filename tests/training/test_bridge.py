"""Megatron-Bridge 0.8 loads our outputs, and we read its checkpoints."""

import pytest
import torch

import ckptflow
from tests import model_configs, models, support
from tests.layouts.megatron.cases import assert_same_logits
from tests.layouts.megatron.processes import Split, with_transformer_engine
from tests.training.reference import tiny_model

pytestmark = [pytest.mark.training, pytest.mark.xdist_group("bridge")]
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture(scope="module")
def run():
    packages = ["megatron-bridge-0.8.0"]
    with with_transformer_engine("0.21.0", "tests.training.bridge", packages) as in_bridge:
        yield in_bridge


def load_and_run(run, hf, tmp_path, tp=1, **settings):
    output = ckptflow.convert(hf, tmp_path / "ours", "megatron_dist", **settings)
    arguments = {"folder": output.path / "release", "tokens": models.TOKENS.tolist(), "tp": tp}
    ((logits, *_),) = run(Split(tp=tp), [("load_and_run", arguments)])
    return output, logits


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v3_mtp", "moonlight"])
def test_its_own_checkpoint_is_read(name, run, tmp_path):
    changes = {} if name.endswith("_mtp") else {"num_nextn_predict_layers": 0}
    hf = tiny_model(name, tmp_path / "hf", **changes)
    run(Split(), [("import_and_save", {"hf": hf, "output": tmp_path / "saved"})])
    (config,) = (tmp_path / "saved").glob("*/run_config.yaml")
    assert "deepseek.attention.replace_mla_self_attention" in config.read_text()
    moved = hf.rename(tmp_path / "moved")  # the checkpoint must be enough
    back = ckptflow.convert(tmp_path / "saved", tmp_path / "back")
    assert_same_logits(back.path, moved, mtp=name.endswith("_mtp"))
    assert (back.manifest["assumptions"], back.manifest["warnings"]) == ([], [])

    config.write_text(config.read_text().replace("replace_mla_self_attention", "replace_the_mlp"))
    named = "megatron.bridge.models.deepseek.attention.replace_the_mlp"
    assert named in support.refusal(tmp_path / "saved", tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"norms": "local"}),
        ("gpt_oss", {}, {}),
        ("llama_yarn", {}, {}),
        ("llama_yarn", {}, {"norms": "local"}),
        ("qwen2_moe_sparse", {"rope_scaling": model_configs.YARN}, {}),
        ("qwen3_moe", {"rope_scaling": model_configs.YARN}, {}),
        ("mistral", {"rope_scaling": LINEAR_ROPE}, {}),
        ("llama3_tied", {"rope_scaling": model_configs.LLAMA3_ROPE | {"factor": 32.0}}, {}),
    ],
)
def test_load_megatron_model_gives_the_same_logits(name, changes, settings, run, tmp_path):
    hf = tiny_model(name, tmp_path / "hf", **changes)
    _, logits = load_and_run(run, hf, tmp_path, tokenizer_model=str(hf), **settings)
    torch.testing.assert_close(logits, models.logits(hf), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("tp", "zero_rows"), [(1, 0), (2, 128)])
def test_the_note_names_each_tp_at_which_bridge_adds_zero_rows(tp, zero_rows, run, tmp_path):
    hf = tiny_model("llama", tmp_path / "hf", vocab_size=116)
    output, logits = load_and_run(run, hf, tmp_path, tp, tokenizer_model=str(hf))
    assert (logits == 0).flatten(0, 1).all(0).sum() == zero_rows
    assert "rows of zeros at TP 2, 3, 4, 6, 12," in " ".join(output.manifest["notes"])
