"""An output's config.json is the source's, with each change listed."""

import shutil

import pytest
import torch

import ckptflow
from ckptflow.report import words
from tests import model_configs, models, support

ROUTES = pytest.mark.parametrize("targets", [["hf"], ["megatron_dist", "hf"]], ids="-".join)


def edited(source, tmp_path, drop=(), **changes):
    folder = shutil.copytree(source, tmp_path / "source")
    support.edit_json(folder / "config.json", drop, **changes)
    return folder


def paths_of(config, prefix=""):
    for key, value in config.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from paths_of(value, f"{prefix}{key}.")


@pytest.mark.parametrize("name", model_configs.ALL)
def test_every_key_survives_at_every_depth(hf_model, tmp_path, name):
    source = edited(hf_model(name), tmp_path, serving={"hints": {"batch": 0}}, unused=None)
    before, after = (
        support.config_of(f) for f in (source, support.convert(source, tmp_path, "hf"))
    )
    assert set(paths_of(before)) <= set(paths_of(after))
    # transformers counts an MTP layer that it does not save.
    assert {key for key in before if after[key] != before[key]} <= {"num_nextn_predict_layers"}


def test_each_change_is_listed(hf_model, tmp_path):
    done = ckptflow.convert(hf_model(), tmp_path / "out", dtype="bfloat16", context_length=64)
    changes = done.manifest["config_changes"]
    assert {'dtype: "float32" -> "bfloat16"', "max_position_embeddings: 512 -> 64"} <= {*changes}
    before, after = support.config_of(hf_model()), support.config_of(done.path)
    assert len(changes) == sum(before.get(key, ...) != after[key] for key in after)


@ROUTES
def test_an_unknown_key_inside_rope_scaling(hf_model, tmp_path, targets):
    scaling = model_configs.YARN | {"attn_factor": 0.875}
    source = edited(
        hf_model("qwen3"), tmp_path, ["rope_parameters"], rope_theta=1e6, rope_scaling=scaling
    )
    output = support.convert(source, tmp_path, *targets)
    assert support.config_of(output)["rope_scaling"]["attn_factor"] == 0.875
    support.assert_same_model(output, source)


@ROUTES
def test_ministral_keeps_the_class_that_it_was_published_with(hf_model, tmp_path, targets):
    names = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    source = edited(hf_model("ministral"), tmp_path, **names)
    config = support.config_of(support.convert(source, tmp_path, *targets))
    assert {key: config[key] for key in names} == names


@pytest.mark.parametrize(
    "name",
    {
        v[0]: k
        for k, v in reversed(model_configs.ALL.items())
        if v[0] not in model_configs.STAND_INS
    }.values(),
)
def test_a_missing_context_length_is_transformers_default(hf_model, tmp_path, name):
    source = edited(hf_model(name), tmp_path, ["max_position_embeddings"])
    configs = [models.load_config(f) for f in (source, support.convert(source, tmp_path, "hf"))]
    before, after = (config.get_text_config().max_position_embeddings for config in configs)
    assert after == before


def test_the_interval_of_full_attention_is_written_for_sglang(hf_model, tmp_path):
    back = support.convert(hf_model("qwen3_next"), tmp_path, "megatron_dist", "hf")
    assert support.config_of(back)["full_attention_interval"] == 2


def test_latent_attention_without_experts_runs_in_transformers(tmp_path):
    source = models.save("deepseek_v2", tmp_path / "source", first_k_dense_replace=4)
    support.edit_json(source / "config.json", n_routed_experts=0)
    middle = support.as_foreign(support.convert(source, tmp_path, "megatron_dist"))
    assert ckptflow.open_checkpoint(middle).architecture["num_experts"] == 0
    back = ckptflow.convert(middle, tmp_path / "back").path
    torch.testing.assert_close(models.logits(back), models.logits(source))


@pytest.mark.parametrize("targets", [["hf"], ["megatron", "hf"], ["megatron", "hf_bin"]])
def test_sigmoid_routing_without_a_shared_expert_loads_strictly(tmp_path, targets):
    source = models.save("glm4_moe", tmp_path / "source", n_shared_experts=0)
    output = support.convert(source, tmp_path, *targets)
    assert torch.equal(models.logits(output), models.logits(source))


@pytest.mark.parametrize("layout", ["hf", "megatron"])
def test_an_override_replaces_what_the_files_say(tmp_path, layout):
    scaled = models.save(
        "llama", tmp_path / "scaled", rope_scaling={"rope_type": "linear", "factor": 4.0}
    )
    source = support.convert(scaled, tmp_path, layout)
    done = ckptflow.convert(source, tmp_path / "out", override={"rope_type": "default"})
    support.assert_same_model(done.path, models.save("llama", tmp_path / "plain"))
    assert words.verdict(support.read_manifest(done.path)).endswith("override.rope_type=default")
    with pytest.raises(ckptflow.CkptflowError, match="different conversion"):
        ckptflow.convert(source, done.path)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ({"rope_typ": "default"}, "no setting rope_typ"),
        ({"rope_type": "wavy"}, "rope_type"),
        ({"rope_factor": 8}, "has no effect"),
        ({"num_layers": 3}, "model.layers.3."),
    ],
)
def test_an_override_that_cannot_apply_is_refused(hf_model, tmp_path, override, cause):
    assert cause in support.refusal(hf_model(), tmp_path, override=override)
