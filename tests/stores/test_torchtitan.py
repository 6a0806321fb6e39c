"""torchtitan's namings, and the settings that only its code states."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptflow
from tests import model_configs, models, support
from tests.stores.common import assert_converts_to

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SETTINGS = {"num_heads": 12, "norm_eps": 3e-4, "rope_theta": 5e4, "rope_type": "default"}


def first_naming(hf, tmp_path):
    """Meta's names. The real 0.2.2 is among the kinds of test_shards.py."""
    is_qwen = support.config_of(hf)["model_type"] == "qwen3"
    meta = support.as_meta(hf, tmp_path / "meta", permute=not is_qwen)
    state = support.load(meta / "consolidated.00.pth")
    del state["rope.freqs"]
    for key, tensor in models.saved_tensors(hf).items():
        if key.endswith(("q_norm.weight", "k_norm.weight")):
            state[key.removeprefix("model.").replace("self_attn", "attention")] = tensor
    return state


def early(state):
    return {"model": state | {"freqs_cis": torch.ones(4, 2, dtype=torch.complex64)}}


def as_0_3(state):
    for name in ("wq", "wk", "wv"):
        state = {key.replace(name, f"qkv_linear.{name}"): t for key, t in state.items()}
    return {key.replace("output.", "lm_head."): tensor for key, tensor in state.items()}


def as_0_4(state):
    state = as_0_3(state)
    for layer in (
        f"layers.{number}." for number in range(model_configs.SIZES["num_hidden_layers"])
    ):
        qkv = [state.pop(f"{layer}attention.qkv_linear.w{name}.weight") for name in "qkv"]
        groups = [
            weight.unflatten(0, (model_configs.SIZES["num_key_value_heads"], -1)) for weight in qkv
        ]
        state[f"{layer}attention.qkv_linear.wqkv.weight"] = torch.cat(groups, 1).flatten(0, 1)
        both = [state.pop(f"{layer}feed_forward.{name}.weight") for name in ("w1", "w3")]
        state[f"{layer}feed_forward.w13.weight"] = torch.stack(both)
    return state


def saved(state, tmp_path):
    dcp.save(state, checkpoint_id=tmp_path / "run/step-5", no_dist=True)
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("naming", [dict, early, as_0_3, as_0_4])
def test_each_naming(hf_model, tmp_path, name, naming):
    run = saved(naming(first_naming(hf_model(name), tmp_path)), tmp_path)
    assert_converts_to(hf_model(name), run, tmp_path, base=hf_model(name))
    stated = ckptflow.convert(run, tmp_path / "stated", model=SETTINGS).path
    support.assert_same_model(stated, hf_model(name))


def test_its_llama_goes_to_metas_layout_unchanged(hf_model, tmp_path):
    state = first_naming(hf_model(), tmp_path)
    out = ckptflow.convert(saved(as_0_4(state), tmp_path), tmp_path / "out", "meta", model=SETTINGS)
    models.assert_same_tensors(support.load(out.path / "consolidated.00.pth"), state)


@pytest.mark.parametrize("setting", SETTINGS)
def test_no_setting_is_guessed(hf_model, tmp_path, setting):
    run = saved(first_naming(hf_model(), tmp_path), tmp_path)
    others = {name: value for name, value in SETTINGS.items() if name != setting}
    assert f"does not record {setting}." in support.refusal(run, tmp_path, model=others)


def test_a_base_or_heads_that_do_not_fit(hf_model, tmp_path):
    run = saved(as_0_4(first_naming(hf_model(), tmp_path)), tmp_path)
    assert "is said to be qwen3" in support.refusal(run, tmp_path, base=hf_model("qwen3"))
    for heads in (5, 8):
        assert "num_heads" in support.refusal(run, tmp_path, model=SETTINGS | {"num_heads": heads})


def test_its_other_models_keep_their_names_and_rows(hf_model, tmp_path):
    state = first_naming(hf_model(), tmp_path) | {"layers.0.attention.sinks": torch.ones(12)}
    out = ckptflow.convert(saved(state, tmp_path), tmp_path / "out")
    models.assert_same_tensors(models.saved_tensors(out.path), state)
