"""A setting that changes outputs is carried, refused by name, or spelt out as an assumption."""

import dataclasses
import json
import shutil
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace

import ckptflow
from ckptflow import CkptflowError
from ckptflow.base.errors import VerificationError
from ckptflow.checks import logits
from ckptflow.layouts import LAYOUTS, hf, meta, mistral
from ckptflow.layouts.hf import decoder_config
from ckptflow.layouts.megatron import model_args
from ckptflow.output.outline import describe_output, targets_of
from ckptflow.output.settings import make_target
from ckptflow.report import words
from tests import model_configs, models, support
from tests.support import (
    TARGETS,
    as_foreign,
    as_meta,
    as_trained,
    assert_same_model,
    config_of,
    convert,
    edit_json,
    read_manifest,
    refusal,
)

VOCABULARY = {"vocab_size": 116}
SHAPELESS = {"num_heads": 12, "norm_eps": 3e-4, "rope_theta": 5e4}


def verdict(folder):
    return words.verdict(read_manifest(folder))


def with_a_new_setting(description, value):
    arch = description.arch

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Extended(type(arch)):
        logit_cap: float = 0.0

        @classmethod
        def neutral_settings(cls):  # a decoder's come from the registry, not from its fields
            return super().neutral_settings() | {"logit_cap": 0.0}

    values = {field.name: getattr(arch, field.name) for field in dataclasses.fields(arch)}
    return replace(description, arch=Extended(**values, logit_cap=value))


@pytest.mark.parametrize("target", TARGETS)
def test_every_layout_refuses_a_setting_that_was_added_to_an_architecture(tmp_path, target):
    model_settings, layout, _ = TARGETS[target]
    description = support.read(support.write_sample(tmp_path / "in", model_settings, layout))[
        1
    ].description
    assert target in targets_of(with_a_new_setting(description, 0.0))
    with pytest.raises(CkptflowError, match=r"cannot store logit_cap=30\.0"):
        describe_output(with_a_new_setting(description, 30.0), make_target(target))


def test_the_logits_check_refuses_it_too(llama):
    checkpoint = support.read(llama)[0]
    neutral, capped = (
        replace(checkpoint, description=with_a_new_setting(checkpoint.description, value))
        for value in (0.0, 30.0)
    )
    assert logits.check_logits(neutral, neutral, "keep").max_difference < 1e-4
    with pytest.raises(CkptflowError, match=r"cannot run logit_cap=30\.0"):
        logits.check_logits(capped, capped, "keep")


WITH_LONGROPE = """
import sys
from typing import Literal

import pytest

from ckptflow import CkptflowError, steps
from ckptflow.checks import logits
from ckptflow.families import registry
from ckptflow.model import settings
from ckptflow.model.rope import Rope
from ckptflow.output.outline import targets_of
from ckptflow.source.settings import Source

Rope.__annotations__["rope_type"] = Literal["default", "longrope"]
settings._setting_fields.cache_clear()
registry.combine_settings.cache_clear()
description = steps.load(Source(path=sys.argv[1], override={"rope_type": "longrope"})).description
assert description.arch.rope.rope_type == "longrope"
assert targets_of(description) == []
with pytest.raises(CkptflowError, match="cannot run rope_type=longrope"):
    logits.require_runnable(description)
"""


def test_a_new_choice_for_an_old_setting_is_refused_everywhere(llama):
    """In a process of its own, since msgspec would remember the added choice."""
    subprocess.run([sys.executable, "-c", WITH_LONGROPE, llama], check=True)


def test_layouts_list_only_settings_that_exist():
    for layout in LAYOUTS.values():
        model_settings = {
            name for family in layout.architectures for name in family.setting_types()
        }
        if layout.group != "megatron":  # whose three layouts share one list
            assert {each.partition("=")[0] for each in layout.allowed_settings} <= model_settings


@pytest.mark.parametrize(
    ("name", "target", "module", "function", "key", "setting"),
    [
        ("mistral", "megatron", model_args, "write_args", "window_size", "sliding_window"),
        (
            "llama3_tied",
            "megatron_dist",
            model_args,
            "write_args",
            "use_rope_scaling",
            "rope_type",
        ),
        ("qwen3_moe", "megatron", model_args, "write_args", "moe_router_pre_softmax", "router"),
        ("llama", "megatron", model_args, "write_args", "rotary_base", "rope_theta"),
        ("llama_mha", "megatron", model_args, "write_args", "rotary_base", "rope_theta"),
        ("llama", "hf", hf, "output_config", "max_position_embeddings", "context_length"),
        ("llama", "meta", meta, "as_config", "norm_eps", "norm_eps"),
        ("llama", "mistral", mistral, "as_config", "rope_theta", "rope_theta"),
    ],
)
def test_our_own_record_cannot_cover_for_a_config_that_lost_a_key(
    hf_model, tmp_path, monkeypatch, name, target, module, function, key, setting
):
    # This check would notice it sooner.
    monkeypatch.setattr(decoder_config, "unsupported_values", lambda _: ())
    real = getattr(module, function)
    monkeypatch.setattr(
        module, function, lambda *a: {k: v for k, v in real(*a).items() if k != key}
    )
    assert setting in refusal(hf_model(name), tmp_path, target, VerificationError)


def test_what_the_release_took_for_granted_is_spelt_out(hf_model, tmp_path):
    source = as_trained(hf_model("mixtral"), tmp_path / "run", drop=["args"])
    model_settings = SHAPELESS | VOCABULARY | {"experts_per_token": 2}
    done = ckptflow.convert(source, tmp_path / "out", model=model_settings)
    assumed = ["no RoPE scaling", "no sliding window", "a normalised router"]
    assert done.manifest["assumptions"] == [*assumed, "Llama's SiLU and whole RoPE"]
    assert f"bit-identical to the source, assuming {', '.join(assumed)}" in verdict(done.path)
    origins = done.manifest["fact_origins"]
    assert [origins[name] for name in ("rope_type", "num_heads", "hidden_size", "vocab_size")] == [
        *("assumed", "model.*", "the tensors", "model.vocab_size")
    ]
    assert_same_model(done.path, hf_model("mixtral"))
    model_settings |= {"model_type": "mixtral", "rope_type": "default", "sliding_window": 0}
    again = ckptflow.convert(source, tmp_path / "out", model=model_settings)
    assert again.up_to_date
    assert "assuming" not in verdict(done.path)


def test_weights_without_their_config_assume_the_same(llama, tmp_path):
    (as_meta(llama, tmp_path / "meta") / "params.json").unlink()
    done = ckptflow.convert(tmp_path / "meta", tmp_path / "out", model=SHAPELESS)
    assert done.manifest["assumptions"] == ["no RoPE scaling", "no sliding window"]
    message = refusal(tmp_path / "meta", tmp_path, model=SHAPELESS | {"rope_factor": 8})
    assert "Set model.rope_type" in message


@pytest.mark.parametrize(
    "target", [t for t, (model_settings, *_) in TARGETS.items() if "rope_theta" in model_settings]
)
def test_a_whole_config_leaves_nothing_to_assume(llama, tmp_path, target):
    there = as_foreign(convert(llama, tmp_path, target))
    done = ckptflow.convert(there, tmp_path / "back")
    assert done.manifest["assumptions"] == []
    assert "does not know" not in str(done.manifest["notes"])


def test_clips_guessed_activation_is_an_assumption(tmp_path):
    source = as_foreign(support.write_sample(tmp_path / "in", support.CLIP, "megatron_clip"))
    done = ckptflow.convert(source, tmp_path / "out", model={"num_heads": 4})
    assert done.manifest["assumptions"] == ["activation=quick_gelu", "norm_eps=1e-05"]


@pytest.mark.parametrize(
    ("layout", "config"),
    [("hf", "config.json"), ("meta", "params.json"), ("mistral", "params.json"),
     ("mindspore", "mindformers_config.json"), ("megatron", "args")],
)  # fmt: skip
def test_unknown_keys_that_are_switched_on_are_named(llama, tmp_path, layout, config):
    keys = {"attn_temperature": 0.5, "team": "blue", "rope_wobble": None, "new_norm": False}
    if layout == "megatron":
        source = as_trained(llama, tmp_path / "in", **VOCABULARY, **keys)
    else:
        source = as_foreign(ckptflow.convert(llama, tmp_path / "in", layout).path)
        edit_json(source / config, **keys)
    done = ckptflow.convert(source, tmp_path / "out", "megatron_dist")
    assert done.manifest["assumptions"] == [
        f"that attn_temperature=0.5 in {config} changes nothing"
    ]
    assert "attn_temperature" in verdict(done.path)
    assert "Skipped settings that ckptflow does not know: team=blue." in done.manifest["notes"]


def test_keys_that_travel_need_no_assumption(llama, tmp_path):
    edit_json(llama / "config.json", attn_temperature=0.5)
    done = ckptflow.convert(llama, tmp_path / "out")
    assert (done.manifest["assumptions"], config_of(done.path)["attn_temperature"]) == ([], 0.5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_logit_softcapping", 5.0), ("softmax_scale", 0.2), ("mrope_section", [1, 1, 2]),
        ("activation_func_tanh_clamp_scale", 4.0), ("wide_residual_num_streams", 2),
        ("no_rope_freq", [0, 0, 0, 1]), ("moe_expert_capacity_factor", 1.0), ("use_mup", True),
        ("moe_router_topk_limited_devices", 1), ("moe_router_force_load_balancing", True),
        ("moe_router_load_balancing_type", "quantile_balancing"), ("yaml_cfg", "model.yaml"),
        ("spec", ["slime_plugins.models.glm4", "get_glm_spec"]), ("partial_rotary_factor", 0.5),
        ("custom_model_provider_path", "mine.provider"), ("moe_num_hash_layers", 1),
        ("rope_scaling", {"rope_type": "dynamic", "factor": 4.0}), ("rope_scaling", "yarn"),
    ],
)  # fmt: skip
def test_a_known_setting_that_no_family_has_is_refused_by_name(hf_model, tmp_path, key, value):
    source = as_trained(hf_model("mixtral"), tmp_path / "run", **VOCABULARY, **{key: value})
    assert key in refusal(source, tmp_path)


def test_neutral_spellings_in_args_equal_no_setting(llama, tmp_path):
    neutral = {
        "use_rope_scaling": True, "rope_scaling_factor": 1.0, "window_size": (-1, -1),
        "rotary_seq_len_interpolation_factor": 1, "rope_scaling": {"type": "linear", "factor": 1},
        "softmax_scale": 8**-0.5, "no_rope_freq": [0, 0, 0, 0], "window_attn_skip_freq": 2,
        "moe_router_score_function": "sigmoid",  # there are no experts
        "spec": ["megatron.core.models.gpt.gpt_layer_specs", "get_gpt_layer_local_spec"],
    }  # fmt: skip
    source = as_trained(llama, tmp_path / "run", **VOCABULARY, **neutral)
    assert ckptflow.diff(source, llama).same
    assert ckptflow.convert(source, tmp_path / "out", "mistral").manifest["assumptions"] == []


@pytest.mark.parametrize(
    "neutral",
    [
        {"rope_theta": 5e4, "rope_scaling": {"type": "linear", "factor": 1}},
        {"rope_parameters": model_configs.LLAMA3_ROPE | {"factor": 1.0, "rope_theta": 5e4}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 1.0, "rope_theta": 5e4}},
        {"hidden_act": "swish"},
        {"use_sliding_window": True, "sliding_window": None},
    ],
)
def test_neutral_spellings_in_a_config_equal_no_setting(hf_model, llama, tmp_path, neutral):
    edit_json(llama / "config.json", **neutral)
    torch.testing.assert_close(models.logits(llama), models.logits(hf_model()), atol=1e-4, rtol=0)
    assert ckptflow.diff(llama, hf_model()).same
    assert_same_model(convert(llama, tmp_path, "mistral", "hf"), hf_model())


@pytest.mark.parametrize("window", [{"_sliding_window": 11}, {"sliding_window": [11, 11]}])
def test_mistrals_other_spellings_of_a_window(hf_model, tmp_path, window):
    source = as_foreign(convert(hf_model("mistral"), tmp_path, "mistral"))
    edit_json(
        source / "params.json", drop=["sliding_window"] * ("_sliding_window" in window), **window
    )
    out = convert(source, tmp_path, "hf")
    assert_same_model(out, hf_model("mistral"))
    assert config_of(out)["max_position_embeddings"] == 512


@pytest.mark.parametrize(
    "change", [{"activation": "gelu"}, {"sliding_window": [None, 11]}, {"causal": False}]
)
def test_what_mistrals_params_state_and_no_family_has(hf_model, tmp_path, change):
    source = as_foreign(convert(hf_model("mistral"), tmp_path, "mistral"))
    edit_json(source / "params.json", **change)
    assert next(iter(change)) in refusal(source, tmp_path)


def test_rope_scaling_as_ms_swift_keeps_it(hf_model, tmp_path):
    scaled = hf_model("llama3_tied")
    args = {"use_rope_scaling": False, "rope_scaling": model_configs.LLAMA3_ROPE}
    source = as_trained(scaled, tmp_path / "run", **VOCABULARY, **args)
    assert_same_model(convert(source, tmp_path, "hf"), scaled)


def test_with_no_args_one_refusal_names_all_that_is_unknown(hf_model, tmp_path):
    scaled = hf_model("llama3_tied")
    source = as_trained(scaled, tmp_path / "run", drop=["args"])
    message = refusal(source, tmp_path)
    unknown = ("num_heads", "num_kv_heads", "norm_eps", "rope_theta", "vocab_size")
    for named in (*unknown, "KV heads", "RoPE scaling", "sliding window", "source.base"):
        assert named in message
    done = ckptflow.convert(source, tmp_path / "out", base=scaled)
    assert_same_model(done.path, scaled)
    assert done.manifest["assumptions"] == []
    assert done.manifest["fact_origins"]["rope_type"] == "source.base"


def test_a_base_gives_only_what_the_source_lacks(hf_model, llama, tmp_path):
    source = as_trained(llama, tmp_path / "run")
    edit_json(
        llama / "config.json",
        rope_theta=7.0,
        rope_scaling=model_configs.LLAMA3_ROPE,
        drop=["rope_parameters"],
    )
    done = ckptflow.convert(source, tmp_path / "out", base=llama)
    assert_same_model(done.path, hf_model())
    assert "rope_type is 'default' in the files and 'llama3' in source.base" in str(done.manifest)
    assert "was not trained from source.base" in refusal(source, tmp_path, base=hf_model("qwen3"))
    edit_json(llama / "config.json", model_type="gemma")
    assert "'gemma' is not known" in refusal(source, tmp_path, base=llama)
    assert "Check source.base" in refusal(source, tmp_path, base=tmp_path / "nothing")


@pytest.mark.parametrize("layout", ["hf", "meta", "megatron_dist"])
def test_a_base_in_any_layout_completes_a_bare_state_dict(llama, tmp_path, layout):
    models.save_tokenizer(llama)
    (llama / "LICENSE").write_text("terms")
    base = convert(llama, tmp_path, layout)
    tuned = models.decoder("llama", seed=1)
    tuned.save_pretrained(tmp_path / "expected")
    (tmp_path / "run").mkdir()
    torch.save(tuned.state_dict(), tmp_path / "run/last.pt")
    out = ckptflow.convert(tmp_path / "run/last.pt", tmp_path / "out", base=base).path
    assert_same_model(out, tmp_path / "expected")
    for name in ("tokenizer.json", "LICENSE"):
        assert (out / name).read_bytes() == (llama / name).read_bytes()


def test_a_base_gives_its_config_to_a_model_of_an_unsupported_architecture(tmp_path):
    models.phi3().save_pretrained(base := tmp_path / "base")
    (tmp_path / "run").mkdir()
    shutil.copy(base / "model.safetensors", tmp_path / "run")
    out = ckptflow.convert(tmp_path / "run", tmp_path / "out", base=base).path
    assert_same_model(out, base)
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == 2
