"""One rank of Megatron-Bridge, started as a recipe starts it."""

from tests.training import startup  # isort: skip

import yaml
from megatron.bridge import AutoBridge
from megatron.bridge.training import checkpointing, config, state

from tests.stacks import running
from tests.training import bridge as _completed  # noqa: F401 (it completes the faked packages)


def _apply(model_config, overrides):
    for path, value in overrides.items():
        *parents, name = path.split(".")
        owner = model_config
        for parent in parents:
            owner = getattr(owner, parent)
        assert hasattr(owner, name) or name in running.CPU_SETTINGS, path
        setattr(owner, name, value)


def _build(hf, overrides, load_weights):
    bridge = AutoBridge.from_hf_pretrained(hf)
    settings = running.CPU_SETTINGS | {"moe_token_dispatcher_type": "alltoall"} | overrides
    if hasattr(bridge.hf_pretrained.config, "index_topk"):
        settings |= running.FLOAT32_INDEXER
    unwrapped = {"wrap_with_ddp": False, "mixed_precision_wrapper": None}
    if bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION:
        model_config = bridge.get_model_config()
        _apply(model_config, settings)
        (model,) = bridge.get_model(model_config, load_weights=load_weights, **unwrapped)
        return bridge, model_config, model
    provider = bridge.to_megatron_provider(load_weights=load_weights)
    _apply(provider, settings)
    if projector := getattr(provider, "vision_projector_config", None):
        _apply(projector, running.CPU_SETTINGS)
    provider.finalize()
    (model,) = provider.provide_distributed_model(**unwrapped)
    return bridge, provider, model


def _parse(flags):
    """Returns Hydra's overrides by their first level."""
    sections = {"model": {}, "checkpoint": {}}
    for flag in flags:
        key, _, value = flag.partition("=")
        section, _, path = key.partition(".")
        sections[section][path] = yaml.safe_load(value)
    return sections


def _load(model, model_config, settings):
    global_state = state.GlobalState()
    global_state.cfg = config.ConfigContainer(
        model=model_config,
        checkpoint=config.CheckpointConfig(**settings),
        optimizer=config.OptimizerConfig(),
        ddp=config.DistributedDataParallelConfig(),
        logger=config.LoggerConfig(),
        **dict.fromkeys(("train", "scheduler", "dataset", "tokenizer")),
    )
    checkpointing.load_checkpoint(global_state, [model], None, None)


def load_and_run(split, output, flags, inputs, save_rank_files=None):
    running.start(split)
    sections = _parse(flags)
    _, model_config, model = _build(output, sections["model"], load_weights=False)
    running.forget_weights(model)
    if running.is_torch_dist(output):
        running.require_same_keys(model, output)
        _load(model, model_config, sections["checkpoint"])
    else:
        running.load_rank_file(model, output, split)
    if save_rank_files:
        running.save_rank_file(model, save_rank_files, split)
    return running.forward(model, running.load_inputs_for_bridge(inputs))


def import_and_save(split, hf, flags, saved):
    """Saves Bridge's own import of a Hugging Face model."""
    running.start(split)
    bridge, _, model = _build(hf, _parse(flags)["model"], load_weights=True)
    bridge.save_megatron_model([model], saved, hf)


def main(number, split, jobs, scratch):
    startup.run_job(number, split, jobs, scratch, globals())
