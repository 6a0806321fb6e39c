"""Shards are found from the folder that people point at, with what lies around them."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptflow
from flows.cli import config, globs, labels
from tests import models, support
from tests.stores.common import assert_converts_to, notes_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def with_config_and_tokenizer(folder, run):
    models.save_tokenizer(folder, 131, end=2)
    shutil.copy(run.hf / "config.json", folder)


def verl(made, folder, inner="actor"):
    run = made("ranks")
    shutil.copytree(run.ckpt, model := folder / "global_step_9" / inner)
    with_config_and_tokenizer(model / "huggingface", run)
    (folder / "latest_checkpointed_iteration.txt").write_text("9")
    (folder / "global_step_10" / inner).mkdir(parents=True)  # its save has only begun
    return run, model


def verl_sft(made, folder):
    return verl(made, folder, "")


def early_verl(made, folder):
    run, model = verl(made, folder)
    (model / "huggingface/config.json").rename(model / "config.json")
    return run, model


def skyrl(made, folder):
    run, model = verl(made, folder, "policy")
    (folder / "latest_checkpointed_iteration.txt").rename(folder / "latest_ckpt_global_step.txt")
    return run, model


def automodel(made, folder):
    run = made("dcp-safetensors")
    shutil.copytree(run.ckpt, model := folder / "epoch_0_step_9/model")
    with_config_and_tokenizer(model / ".hf_metadata", run)
    (folder / "epoch_1_step_10").mkdir()
    (folder / "LATEST").symlink_to("epoch_0_step_9")
    return run, model


def trainer(made, folder):
    """With the config and tokenizer put in the run's folder."""
    run = made("dcp")
    shutil.copytree(run.ckpt, model := folder / "checkpoint-10/pytorch_model_fsdp_0")
    (folder / "checkpoint-9").mkdir()
    with_config_and_tokenizer(folder, run)
    return run, model


@pytest.mark.parametrize("lay_out", [verl, verl_sft, early_verl, skyrl, automodel, trainer])
def test_from_the_run_down_to_the_shards(made, tmp_path, lay_out):
    run, model = lay_out(made, tmp_path / "run")
    for source in (path for path in (model, *model.parents) if tmp_path in path.parents):
        manifest = assert_converts_to(run.hf, source, tmp_path)
        assert {"config.json", "tokenizer.json"} <= manifest["files"].keys()
        assert manifest["warnings"] == []


def test_a_latest_step_that_is_gone_is_not_replaced_by_another(made, tmp_path):
    shutil.rmtree(verl_sft(made, tmp_path / "run")[1])
    assert "step 9" in support.refusal(tmp_path / "run", tmp_path)


def test_shards_do_not_travel_as_a_models_own_files(made, tmp_path):
    run, model = trainer(made, tmp_path / "run")
    shutil.copytree(model, model.with_name("optimizer_0"))
    model = model.rename(model.with_name("model"))
    shutil.copy(run.hf / "config.json", model.parent)
    (model.parent / "modeling_own.py").write_text("raise SystemExit")
    names = assert_converts_to(run.hf, model.parent, tmp_path)["files"]
    assert "modeling_own.py" in names and not [name for name in names if "/" in name]


WEIGHTS = {"encoder.weight": torch.arange(6.0).view(2, 3), "model.bias": torch.ones(2)}
ADAM = {"state": {"encoder.weight": {"exp_avg": torch.ones(2, 3)}}, "param_groups": [{"lr": 1}]}


@pytest.mark.parametrize(
    "state",
    [
        WEIGHTS,
        WEIGHTS | {"optimizer": ADAM, "train_state": {"step": torch.tensor(3)}},
        {"app": {"model": WEIGHTS, "optim": ADAM}},
        {"state_dict": {"module": WEIGHTS}, "adam": ADAM},
    ],
)
def test_the_model_is_found_in_any_nest_and_needs_no_config_if_unknown(tmp_path, state):
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    out = ckptflow.convert(tmp_path / "in", tmp_path / "out")
    models.assert_same_tensors(models.saved_tensors(out.path), WEIGHTS)
    assert "Joined a distributed checkpoint of 1 file." in out.manifest["notes"]


def test_tensors_outside_the_model_are_named(tmp_path):
    dcp.save({"model": WEIGHTS, "ema": WEIGHTS}, checkpoint_id=tmp_path / "in", no_dist=True)
    manifest = ckptflow.convert(tmp_path / "in", tmp_path / "out").manifest
    assert "outside the model: ema.encoder.weight, ema.model.bias" in notes_of(manifest)


def test_an_optimizers_folder_is_no_model(tmp_path):
    dcp.save({"optimizer": ADAM}, checkpoint_id=tmp_path / "in", no_dist=True)
    assert "holds no weights of a model" in support.refusal(tmp_path / "in", tmp_path)


def test_default_outputs_name_the_run_and_the_step(made, hf_model, tmp_path):
    actor = verl(made, tmp_path / "grpo")[1]
    step = trainer(made, tmp_path / "sft")[1].parent
    whole = shutil.copytree(hf_model(), tmp_path / "plain/checkpoint-5")
    shutil.copytree(made("dcp").ckpt, whole / "pytorch_model_fsdp_0")
    names = {
        tmp_path / "grpo": "grpo",
        actor.parent: "grpo_global_step_9",
        actor: "grpo_global_step_9_actor",
        step: "sft_checkpoint-10",
        whole: "checkpoint-5",
    }
    for path, name in names.items():
        assert labels.model(config.compose([f"source.path={path}"], None)) == name


def test_a_glob_waits_for_steps_that_are_being_saved(made, tmp_path):
    actor = verl(made, tmp_path / "runs/grpo")[1]
    shutil.copy(actor / "model_world_size_3_rank_0.pt", tmp_path / "runs/grpo/global_step_10/actor")
    model = trainer(made, tmp_path / "runs/sft")[1]
    (shutil.copytree(model, tmp_path / "runs/sft/checkpoint-9" / model.name) / ".metadata").unlink()
    patterns = ("grpo/global_step_*/actor", "sft/checkpoint-*")
    jobs = [config.compose([f"source.path='{tmp_path}/runs/{p}'"], None) for p in patterns]
    assert {each.config["output"]["path"]: each.waiting for each in globs.expand(jobs)} == {
        "outputs/grpo/global_step_10/actor/hf": "still being written",
        "outputs/grpo/global_step_9/actor/hf": "",
        "outputs/sft/checkpoint-10/hf": "",
        "outputs/sft/checkpoint-9/hf": "still being written",
    }
