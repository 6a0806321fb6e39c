"""Meta's releases as sources, merged.pth, params.json, and Mistral's layout."""

import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptflow
from ckptflow import CkptflowError
from ckptflow.layouts.meta import ffn_params
from tests import model_configs, models
from tests.layouts import releases
from tests.layouts.common import gap, load, names, read_json, write_json


def assert_is(folder, model):
    models.assert_same_tensors(models.saved_tensors(folder), model.state_dict())
    with torch.no_grad():
        assert gap(models.logits(folder), model(models.TOKENS).logits) < 5e-5


@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize(
    ("generation", "context"), [("llama_1", 2048), ("code_llama", 16384), ("llama_3", 8192)]
)
def test_a_release_becomes_the_model_it_was_made_from(tmp_path, generation, context, shards):
    model = releases.release(tmp_path / "meta", generation, shards)
    ckptflow.convert(tmp_path / "meta", tmp_path / "hf")
    assert_is(tmp_path / "hf", model)
    config = read_json(tmp_path / "hf/config.json")
    assert config["max_position_embeddings"] == context
    assert config["rms_norm_eps"] == model.config.rms_norm_eps


@pytest.mark.parametrize("generation", releases.GENERATIONS)
def test_resharding_keeps_the_embedding_split_of_the_generation(tmp_path, generation):
    releases.release(tmp_path / "two", generation, 2)
    releases.release(tmp_path / "four", generation, 4)
    ckptflow.convert(tmp_path / "two", tmp_path / "out", "meta", tp=4)
    assert names(tmp_path / "out", "*.pth") == names(tmp_path / "four", "*.pth")
    for name in names(tmp_path / "four", "*.pth"):
        expected = {k: v for k, v in load(tmp_path / "four" / name).items() if "freqs" not in k}
        models.assert_same_tensors(load(tmp_path / "out" / name), expected)


def test_scaled_rope_needs_its_factor(tmp_path):
    releases.release(tmp_path / "meta", "llama_3", use_scaled_rope=True)
    with pytest.raises(CkptflowError, match=r"model\.rope_factor"):
        ckptflow.convert(tmp_path / "meta", tmp_path / "hf")
    ckptflow.convert(tmp_path / "meta", tmp_path / "hf", model={"rope_factor": 32})
    scaling = read_json(tmp_path / "hf/config.json")["rope_scaling"]
    assert scaling == model_configs.LLAMA3_ROPE | {"factor": 32}
    again = ckptflow.convert(tmp_path / "hf", tmp_path / "again", "meta")
    assert any("RoPE factor 32" in warning for warning in again.manifest["warnings"])
    assert ckptflow.open_checkpoint(again.path).architecture["rope_factor"] == 32


@pytest.mark.parametrize("generation", releases.GENERATIONS)
def test_merged_holds_the_whole_tensors_and_is_a_source(tmp_path, generation):
    model = releases.release(tmp_path / "meta", generation)
    merged = ckptflow.convert(tmp_path / "meta", tmp_path / "merged", "meta_merged").path
    assert names(merged, "*.pth") == ["merged.pth"]
    models.assert_same_tensors(load(merged / "merged.pth"), releases.whole(model))
    (merged / "ckptflow.json").unlink()
    assert_is(ckptflow.convert(merged, tmp_path / "hf").path, model)


@pytest.mark.parametrize(("name", "scaled"), [("merged.pth", False), ("anything.pt", True)])
def test_merged_without_params_asks_for_what_shapes_cannot_show(tmp_path, name, scaled):
    model = (
        models.decoder("llama3_tied", tie_word_embeddings=False)
        if scaled
        else models.decoder("llama")
    )
    torch.save(releases.whole(model), tmp_path / name)
    with pytest.raises(CkptflowError, match=r"model\.num_heads.*model\.norm_eps.*model\.rope_th"):
        ckptflow.convert(tmp_path / name, tmp_path / "hf")
    model_settings = {"num_heads": 12, "norm_eps": 3e-4, "rope_theta": 5e4}
    model_settings |= {"rope_type": "llama3", "rope_factor": 8} if scaled else {}
    assert_is(ckptflow.convert(tmp_path / name, tmp_path / "hf", model=model_settings).path, model)


@pytest.mark.parametrize(
    ("lost", "message"),
    [(0, r"consolidated\.00\.pth is missing"), (2, r"02\.pth is missing"), (3, "one of 4 shards")],
)
def test_a_missing_shard_is_named(tmp_path, lost, message):
    releases.release(tmp_path / "meta", "llama_3", 4)
    (tmp_path / f"meta/consolidated.0{lost}.pth").unlink()
    with pytest.raises(CkptflowError, match=message):
        ckptflow.convert(tmp_path / "meta", tmp_path / "hf")


def test_one_shard_is_not_taken_for_the_model(tmp_path):
    releases.release(tmp_path / "meta", "llama_1")
    with pytest.raises(CkptflowError, match="one of 2 shards"):
        ckptflow.convert(tmp_path / "meta/consolidated.00.pth", tmp_path / "hf")


def test_repeated_kv_heads_collapse_only_if_they_are_equal(hf_model, tmp_path):
    meta = ckptflow.convert(hf_model("llama3_tied"), tmp_path / "meta", "meta", tp=4).path
    assert read_json(meta / "params.json")["n_kv_heads"] == 4
    assert ckptflow.diff(meta, hf_model("llama3_tied")).same
    releases.release(tmp_path / "distinct", "llama_3", 4)
    with pytest.raises(CkptflowError, match="repeat its neighbour's KV head"):
        ckptflow.convert(tmp_path / "distinct", tmp_path / "hf", model={"num_kv_heads": 2})


def test_ffn_params_give_the_size_back_by_metas_formula():
    draw = random.Random(0).randint
    real = [(4096, 11008), (8192, 28672), (4096, 14336), (2048, 8192), (576, 1536), (96, 168)]
    for dim, size in real + [(draw(2, 20000), draw(1, 70000)) for _ in range(5000)]:
        params = ffn_params(SimpleNamespace(hidden_size=dim, settings={"ffn_size": size}))
        width = int(params.get("ffn_dim_multiplier", 1) * int(2 * 4 * dim / 3))
        assert -(-width // params["multiple_of"]) * params["multiple_of"] == size


@pytest.mark.parametrize(
    ("name", "target", "settings", "message"),
    [
        ("llama", "meta", {"tp": 3}, r"Valid sizes: 1, 2, 4\."),
        ("mistral", "meta", {}, "head_dim=10.*sliding_window=11.*targets are: hf, .*mistral"),
        ("qwen2", "meta", {}, "no place for q_bias.*mindspore"),
        ("mixtral", "meta_merged", {}, "no place for router"),
        ("qwen3", "mistral", {}, "no place for q_norm"),
        ("llama3_tied", "mistral", {}, "cannot store llama3 RoPE scaling"),
    ],
)
def test_what_the_layout_cannot_state_is_refused(
    hf_model, tmp_path, name, target, settings, message
):
    with pytest.raises(CkptflowError, match=message):
        ckptflow.convert(hf_model(name), tmp_path / "out", target, **settings)


def mistral_files(name):
    """A model, and the tensors and params that Mistral would publish for it."""
    model = models.decoder(name)
    tensors = releases.whole(model)
    params = {"dim": 96, "n_layers": 4, "n_heads": 12, "n_kv_heads": 4, "hidden_dim": 168}
    params |= {"norm_eps": 3e-4, "vocab_size": 116, "rope_theta": 5e4}
    params["max_position_embeddings"] = 512
    if name == "mistral":
        return model, tensors, params | {"head_dim": 10, "sliding_window": 11}
    for number, layer in enumerate(model.model.layers):
        prefix, experts = f"layers.{number}.feed_forward.", layer.mlp.experts
        tensors[prefix + "gate.weight"] = layer.mlp.gate.weight.detach()
        for expert in range(6):
            gate, up = experts.gate_up_proj[expert].chunk(2)
            for key, tensor in {"w1": gate, "w2": experts.down_proj[expert], "w3": up}.items():
                tensors[f"{prefix}experts.{expert}.{key}.weight"] = tensor.detach().clone()
    moe = {"num_experts": 6, "num_experts_per_tok": 2}
    return model, tensors, params | {"head_dim": 8, "moe": moe}


@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_mistral_names_params_and_rotary_order(hf_model, tmp_path, name):
    _, tensors, params = mistral_files(name)
    ckptflow.convert(hf_model(name), tmp_path / "out", "mistral")
    models.assert_same_tensors(load_file(tmp_path / "out/consolidated.safetensors"), tensors)
    assert read_json(tmp_path / "out/params.json") == params


@pytest.mark.parametrize("file", ["consolidated.safetensors", "consolidated.00.pth"])
@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_a_mistral_release_is_a_source(hf_model, tmp_path, name, file):
    _, tensors, params = mistral_files(name)
    (source := tmp_path / "source").mkdir()
    (torch.save if file.endswith(".pth") else save_file)(tensors, source / file)
    theta = params.pop("rope_theta")
    write_json(source / "params.json", params)
    with pytest.raises(CkptflowError, match=r"model\.rope_theta"):
        ckptflow.convert(source, tmp_path / "hf")
    out = ckptflow.convert(source, tmp_path / "hf", model={"rope_theta": theta}).path
    assert read_json(out / "config.json")["model_type"] == name
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(hf_model(name)))
    assert torch.equal(models.logits(out), models.logits(hf_model(name)))
