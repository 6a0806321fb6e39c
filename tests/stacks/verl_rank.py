"""One rank of verl's Megatron-Bridge, with the calls of verl's engine. verl itself needs Ray."""

# ruff: noqa: E402

from tests.training import startup  # isort: skip

import torch
import transformers
import yaml

# This Bridge is written for an older transformers, which lacked some models and had this key.
for auto_class in (transformers.AutoConfig, transformers.AutoModel, transformers.AutoProcessor):
    auto_class.register = lambda *_, **__: None
transformers.Glm4vMoeTextConfig.partial_rotary_factor = 0.5

from megatron.bridge import AutoBridge
from megatron.bridge.models.bailing.configuration_bailing_moe_v2 import BailingMoeV2Config
from megatron.core import dist_checkpointing

from tests.stacks import running
from tests.training import bridge as _completed  # noqa: F401 (it completes the faked packages)

transformers.CONFIG_MAPPING.register("bailing_moe_v2", BailingMoeV2Config)  # as Bridge would have

_ACTOR = "actor_rollout_ref.actor.megatron."


def _parse(flags):
    pairs = (flag.lstrip("+").split("=", 1) for flag in flags)
    return {key: yaml.safe_load(value) for key, value in pairs}


def _build(hf, config, load_weights):
    bridge = AutoBridge.from_hf_pretrained(hf)
    provider = bridge.to_megatron_provider(load_weights=load_weights)
    overrides = running.CPU_SETTINGS | {"moe_token_dispatcher_type": "alltoall"}
    for key, value in config.items():
        if key.startswith(_ACTOR) and "dist_checkpointing" not in key:
            overrides[key.rpartition(".")[2]] = value
    if not config.get("actor_rollout_ref.model.mtp.enable"):
        overrides["mtp_num_layers"] = None
    if projector := getattr(provider, "vision_projector_config", None):
        vars(projector).update(running.CPU_SETTINGS)
    provider.apply_overrides_and_finalize(dtype=torch.float32, overrides=overrides)
    (model,) = provider.provide_distributed_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
    return model


def load_and_run(split, output, flags, inputs):
    running.start(split)
    config = _parse(flags)
    model = _build(config["actor_rollout_ref.model.path"], config, load_weights=False)
    assert config[f"{_ACTOR}use_dist_checkpointing"]
    running.require_same_keys(model, output)
    dist_checkpointing.load(model.sharded_state_dict(), config[f"{_ACTOR}dist_checkpointing_path"])
    return running.forward(model, running.load_inputs_for_bridge(inputs))


def import_and_save(split, hf, flags, saved):
    """Saves that Bridge's own import of a Hugging Face model, with no record of training."""
    running.start(split)
    model = _build(hf, _parse(flags), load_weights=True)
    saved.mkdir(exist_ok=True)
    dist_checkpointing.save({"model": model.sharded_state_dict()}, str(saved))


def main(number, split, jobs, scratch):
    startup.run_job(number, split, jobs, scratch, globals())
