"""The newer families' settings: carried, asked for, or refused by name."""

import re
import shutil

import pytest
import torch

import ckptflow
from ckptflow.families.registry import FAMILIES
from ckptflow.output.outline import targets_of
from tests import model_configs, models, support
from tests.flows.harness import ROOT
from tests.support import WEIGHTS, config_of, refusal


def changed(source, tmp_path, drop=(), **keys):
    folder = shutil.copytree(source, tmp_path / "changed")
    support.edit_json(folder / "config.json", drop, **keys)
    return folder


def assert_close(folder, expected):
    torch.testing.assert_close(models.logits(folder), models.logits(expected), atol=2e-5, rtol=0)


def test_the_manuals_table_of_families_is_true(hf_model, tmp_path):
    table = (ROOT / "docs/families.md").read_text().partition("## ")[2].partition("## ")[0]
    told = {}
    for row in re.findall(r"(?m)^\|.*\|(.*)\|(.*)\|$", table):
        types, targets = (re.findall(r"`(\w+)`", cell) for cell in row)
        told |= dict.fromkeys(set(types) & FAMILIES.keys(), sorted(targets))
    found = {}
    for name in model_configs.ALL:
        description = support.read(hf_model(name))[1].description
        found.setdefault(description.arch.model_type, set()).update(targets_of(description))
    for model_type in ("mistral", "ministral"):  # with no window
        folder = support.write_sample(
            tmp_path / model_type, support.DECODER | {"model_type": model_type}
        )
        found[model_type].update(targets_of(support.read(folder)[1].description))
    normalised = models.save("qwen3_moe", tmp_path / "normalised", norm_topk_prob=True)
    found["qwen3_moe"].update(targets_of(support.read(normalised)[1].description))
    assert found.keys() == FAMILIES.keys()
    assert told == {model_type: sorted(targets) for model_type, targets in found.items()}


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"num_experts_per_tok": 6}, "topk_group"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"auto_map": {"AutoModelForCausalLM": "mine.Other"}}, "auto_map"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("phi3", {"rope_parameters": model_configs.YARN}, "RoPE scaling"),
        ("glm4_moe", {"rope_parameters": model_configs.YARN}, "YaRN on a part"),
        ("llama", {"rope_parameters": model_configs.YARN | {"mscale": 0.7}}, "mscale_all_dim"),
    ],
)
def test_what_megatron_cannot_state_is_refused_and_still_reshards(
    name, keys, named, hf_model, tmp_path
):
    source = changed(hf_model(name), tmp_path, **keys)
    assert named in refusal(source, tmp_path, "megatron_dist")
    out = support.convert(source, tmp_path, "hf")
    models.assert_same_tensors(models.saved_tensors(out), models.saved_tensors(source))


def test_biases_on_attention_alone_are_refused(tmp_path):
    source = models.save("llama", tmp_path / "in", attention_bias=True)
    assert "attention_bias" in refusal(source, tmp_path, "megatron")
    assert "o_bias" in refusal(source, tmp_path, "meta")
    assert_close(ckptflow.convert(source, tmp_path / "out", verify="logits").path, source)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": model_configs.YARN | {"attention_factor": 1.3}}),
        ("qwen3", {"rope_scaling": model_configs.YARN | {"mscale": 0.5, "mscale_all_dim": 2.0}}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 3}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
        ("gpt_oss", {"rope_scaling": {"rope_type": "default"}}),
        ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
        ("deepseek_v3", {"first_k_dense_replace": 0}),
        ("deepseek_v3", {"first_k_dense_replace": 4}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 3}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse", "sparse"]}),
        ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("llama_reward", {"num_labels": 3, "tie_word_embeddings": True}),
    ],
)
def test_other_settings_come_back(name, changes, tmp_path):
    source = models.save(name, tmp_path / "in", **changes)
    for target in ("megatron", "megatron_dist"):
        there = ckptflow.convert(source, tmp_path / target, target, verify="logits").path
        assert_close(support.convert(there, tmp_path / f"{target} back", "hf"), source)


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "qwen2_moe", "qwen3_next"])
def test_experts_that_are_stacked_are_the_same_model(name, hf_model, tmp_path):
    models.decoder(name).save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("gate_up_proj") for key in models.saved_tensors(tmp_path))
    assert ckptflow.diff(tmp_path, hf_model(name)).same


def test_a_slight_difference_in_the_latent_norms_is_an_assumption(hf_model, tmp_path):
    source = changed(hf_model("glm4_moe_lite"), tmp_path, rms_norm_eps=1e-5)
    there = ckptflow.convert(source, tmp_path / "there", "megatron_dist")
    assert there.manifest["assumptions"] == [
        "that the latent norms can have an epsilon of 1e-05 in place of 1e-06"
    ]
    assert ckptflow.convert(there.path, tmp_path / "on", "megatron").manifest["assumptions"] == []


def test_the_publishers_own_code_is_an_assumption_and_comes_back(hf_model, tmp_path):
    own = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    source = changed(hf_model("kimi_k2"), tmp_path, auto_map=own)
    (source / "modeling_deepseek.py").write_text("")
    there = ckptflow.convert(source, tmp_path / "there", "megatron_dist")
    assert "auto_map" in there.manifest["assumptions"][0]
    back = support.convert(there.path, tmp_path, "hf")
    assert (back / "modeling_deepseek.py").exists()
    assert (config_of(back)["auto_map"], config_of(back)["model_type"]) == (own, "kimi_k2")


@pytest.mark.parametrize(
    ("name", "unknown"),
    [
        ("deepseek_v3_mtp", "router_scale"),
        ("glm4_moe", "rotary_fraction"),
        ("qwen3_5_moe", "rotary_fraction"),
        ("gpt_oss", "sliding_window"),
        ("gpt2", "mlp_activation"),
        ("gemma3", "window_rope_theta"),
    ],
)
def test_with_no_args_nothing_is_assumed_and_a_base_gives_all(name, unknown, hf_model, tmp_path):
    source = support.as_trained(hf_model(name), tmp_path / "run", drop=["args"])
    message = refusal(source, tmp_path)
    assert unknown in message
    assert "source.base" in message
    done = ckptflow.convert(source, tmp_path / "out", base=hf_model(name))
    assert done.manifest["assumptions"] == []
    assert_close(done.path, hf_model(name))


def test_a_reward_model_takes_its_facts_from_a_base_that_predicts_tokens(hf_model, tmp_path):
    base = changed(hf_model("llama"), tmp_path, tie_word_embeddings=True)
    source = support.as_trained(hf_model("llama_reward"), tmp_path / "run", drop=["args"])
    assert_close(
        ckptflow.convert(source, tmp_path / "out", base=base).path, hf_model("llama_reward")
    )


@pytest.mark.parametrize("name", ["deepseek_v3_mtp", "qwen3_5", "gpt2", "qwen3_moe_dense"])
def test_a_bare_state_dict_and_its_base(name, hf_model, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(hf_model(name) / WEIGHTS, tmp_path / "run")
    there = ckptflow.convert(tmp_path / "run", tmp_path / "out", "megatron", base=hf_model(name))
    assert ckptflow.diff(there.path, hf_model(name)).same


def test_a_mistral_with_layer_types_is_a_ministral(hf_model, tmp_path):
    keys = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    assert ckptflow.diff(
        changed(hf_model("ministral"), tmp_path, **keys), hf_model("ministral")
    ).same


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2", "qwen3_next_mtp", "deepseek_v3_mtp", "gemma3"])
def test_a_sample_loads_in_transformers(name, hf_model, tmp_path):
    model_settings = ckptflow.open_checkpoint(hf_model(name)).architecture | {"num_layers": 2}
    source = support.write_sample(tmp_path / "sample", model_settings, dtype="bfloat16")
    assert models.logits(source).isfinite().all()
    ckptflow.convert(source, tmp_path / "out", "megatron", tp=2, verify="logits")


@pytest.mark.parametrize(
    ("name", "settings", "told"),
    [
        ("gpt_oss", {"tp": 2, "etp": 2}, "experts that have biases. Valid sizes: 1."),
        ("glm4_moe", {"tp": 2, "etp": 4}, "Valid sizes: 1, 2."),
        ("qwen3_5", {"tp": 6}, "4 key heads of Gated DeltaNet"),
        ("deepseek_v3", {"tp": 3}, "40 rows of the shared expert"),
        ("llama", {"pp": 2, "pipeline": "Ett|tL"}, "4 times t"),
        ("llama", {"pp": 2, "pipeline": "Et|t|ttL"}, "3 stages"),
        ("llama", {"pp": 2, "pipeline": "E(t*9999)*9999|L"}, "above the limit"),
        ("glm4_moe_mtp", {"pp": 2, "pipeline": "Ett|ttL"}, "1 times m"),
    ],
)
def test_a_split_that_does_not_fit(name, settings, told, hf_model, tmp_path):
    assert told in refusal(hf_model(name), tmp_path, "megatron", **settings)


@pytest.mark.parametrize(
    ("name", "keys", "dropped"),
    [
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 8.0}}, []),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_theta": 300.0}}}, []),
        ("gemma3", {"rope_parameters": {"full_attention": {"rope_theta": 300.0}}}, []),
        ("deepseek_v3", {}, ["topk_group"]),
    ],
)
def test_a_config_with_a_part_missing_keeps_its_meaning(name, keys, dropped, tmp_path):
    source = models.save(name, tmp_path / "in")
    support.edit_json(source / "config.json", drop=dropped, **keys)
    out = ckptflow.convert(source, tmp_path / "out").path
    assert torch.equal(models.logits(out), models.logits(source))


def test_phi3_with_no_padding_token_loads(hf_model, tmp_path):
    source = support.as_foreign(support.convert(hf_model("phi3"), tmp_path, "megatron"))
    (source / "generation_config.json").unlink()
    out = ckptflow.convert(source, tmp_path / "out").path
    assert support.config_of(out)["pad_token_id"] is None
    assert torch.equal(models.logits(out), models.logits(hf_model("phi3")))
