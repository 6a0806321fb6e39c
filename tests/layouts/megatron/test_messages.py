"""What a conversion says of Megatron's releases, and of the runs that they leave."""

import pytest

import ckptflow
from tests import model_configs, models, support

LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3_32 = model_configs.LLAMA3_ROPE | {"factor": 32.0}
TRAINED = {"train_iters": 100, "consumed_train_samples": 800}


def convert_run(hf, tmp_path, **args):
    run = support.as_trained(hf, tmp_path / "run", **args)
    return ckptflow.convert(run, tmp_path / "out", base=hf).manifest


@pytest.mark.parametrize(
    ("scaling", "args", "remedy"),
    [
        (LINEAR, TRAINED, "source.override.rope_type=default."),
        (LLAMA3_32, TRAINED, "source.override.rope_factor=8."),
        (model_configs.LLAMA3_ROPE, TRAINED, None),
        (LINEAR, TRAINED | {"yarn_beta_fast": None}, None),  # as from 0.19
        (LINEAR, TRAINED | {"model_dir": "models/llama"}, None),  # ms-swift
        (LINEAR, {}, None),  # ours, untrained
        (LINEAR, {"train_iters": None, "consumed_train_samples": 0}, None),  # another converter's
    ],
)
def test_a_rope_factor_that_training_may_have_ignored(scaling, args, remedy, tmp_path):
    hf = models.save("llama3_tied", tmp_path / "hf", rope_scaling=scaling)
    warnings = convert_run(hf, tmp_path, **args)["warnings"]
    doubts = [warning for warning in warnings if "RoPE factor" in warning]
    assert [warning.endswith(remedy) for warning in doubts] == [True] * bool(remedy)


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    ("scaling", "override", "as_trained"),
    [
        (LINEAR, {"rope_type": "default"}, None),
        (LLAMA3_32, {"rope_factor": 8}, model_configs.LLAMA3_ROPE),
    ],
)
def test_the_override_exports_the_rope_that_was_trained(
    scaling, override, as_trained, with_base, tmp_path
):
    hf = models.save("llama3_tied", tmp_path / "hf", rope_scaling=scaling)
    run = support.as_trained(hf, tmp_path / "run", vocab_size=116, **TRAINED)
    base = hf if with_base else None
    output = ckptflow.convert(run, tmp_path / "out", base=base, override=override)
    assert output.manifest["overrides"] == override
    assert "rope" not in " ".join(output.manifest["warnings"]).lower()
    trained = models.save("llama3_tied", tmp_path / "trained", rope_scaling=as_trained)
    assert models.logits(output.path).equal(models.logits(trained))
    assert not models.logits(output.path).equal(models.logits(hf))


def test_model_optimizers_defaults_are_known(hf_model, tmp_path):
    defaults = {"export_model_type": "GPTModel", "export_kv_cache_quant": "none"}
    defaults |= {"export_real_quant_cfg": "None", "finetune_data_split": "train"}
    notes = " ".join(convert_run(hf_model(), tmp_path, **defaults, own_switch=True)["notes"])
    assert [key for key in (*defaults, "own_switch") if key in notes] == ["own_switch"]


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [
        ("deepseek_v3", {"window_size": (10, 0)}, "window_size=(10, 0)"),
        ("mixtral", {"moe_router_pre_softmax": True}, "moe_router_pre_softmax=True"),
        ("llama", {"spec": ["long." * 20 + "module", "its_end"]}, "long.module.its_end"),
        ("llama", {"mtp_layer_spec": "own.layer"}, "mtp_layer_spec=own.layer"),
    ],
)
def test_a_refusal_names_its_cause(name, args, cause, hf_model, tmp_path):
    run = support.as_trained(hf_model(name), tmp_path / "run", **args)
    assert cause in support.refusal(run, tmp_path)


@pytest.mark.parametrize("target", ["megatron", "megatron_dist"])
@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("llama_yarn", "--yarn-"),
        ("deepseek_v3", "--original-max-position-embeddings"),
        ("llama", ""),
    ],
)
def test_flags_that_older_releases_lack_are_named(name, flag, target, hf_model, tmp_path):
    manifest = ckptflow.convert(hf_model(name), tmp_path / "out", target).manifest
    notes = [note for note in manifest["notes"] if "0.19" in note]
    assert [flag in note for note in notes] == [True] * bool(flag)
    assert flag in " ".join(manifest["launch_flags"])


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5"])
def test_a_model_that_local_layers_cannot_run_is_warned_of(name, hf_model, tmp_path):
    output = ckptflow.convert(hf_model(name), tmp_path / "out", "megatron", norms="local")
    assert "set target.norms=te" in " ".join(output.manifest["warnings"])


@pytest.mark.parametrize(("tokens", "sizes"), [(250, "TP 3, 4, 6, 12,"), (1536, None)])
def test_torch_dist_names_the_sizes_that_outgrow_its_padding(tokens, sizes, tmp_path):
    hf = models.save("llama", tmp_path / "hf", vocab_size=tokens)
    notes = ckptflow.convert(hf, tmp_path / "out", "megatron_dist").manifest["notes"]
    assert [sizes in note for note in notes if "zeros" in note] == [True] * bool(sizes)
