"""One rank of Megatron built from Transformer Engine's classes. For the judge's children only."""

# ruff: noqa: E402

from tests.layouts.megatron.fake_gpu import import_transformer_engine

import_transformer_engine()

import os
import re
import sys
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from unittest import mock

import megatron.core
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_transformer_engine_spec
from megatron.core.transformer import MLATransformerConfig

from tests.layouts.megatron import building, rank


@contextmanager
def _as_if_on_a_gpu():
    """The constructors ask for one, and 0.21 would fill its cache of YaRN there."""
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch.object(YarnRotaryEmbedding, "_set_cos_sin_cache"),
    ):
        yield


def release(split):
    return megatron.core.__version__


def load_and_save(split, spec, source, outputs, grouped=False):
    """Load strictly, and save as iteration 1 in each format of ``outputs``."""
    with _as_if_on_a_gpu():
        chunks = building.build(spec, split, grouped, te=True)
    classes = {
        base for model in chunks.values() for m in model.modules() for base in type(m).__mro__
    }
    has_layers = any(model.decoder.layers for model in chunks.values())
    assert any(c.__module__.startswith("transformer_engine.") for c in classes) or not has_layers
    folder = rank.iteration_folder(source)
    if (folder / "metadata.json").exists():
        saved = rank.load_torch_dist(rank.sharded(chunks, "as built"), folder)
    else:
        saved = torch.load(rank.rank_file(folder, split), weights_only=True)
    for name, model in chunks.items():
        model.load_state_dict(saved.get(name, {}), strict=True)
    for form, root in outputs.items():
        _save(chunks, split, saved["args"], form, root)


def _save(chunks, split, args, form, root):
    vars(args).update(
        tensor_model_parallel_size=split.tp,
        pipeline_model_parallel_size=split.pp,
        expert_model_parallel_size=split.ep,
        expert_tensor_parallel_size=split.etp or split.tp,
        padded_vocab_size=next(iter(chunks.values())).vocab_size,
        # As a run with the printed flags has them.
        vocab_size=None,
        tokenizer_type="HuggingFaceTokenizer",
    )
    state = {"args": args, "checkpoint_version": 3.0, "iteration": 1}
    folder = root / "iter_0000001"
    folder.mkdir(parents=True, exist_ok=True)
    (root / "latest_checkpointed_iteration.txt").write_text("1")
    dist.barrier()
    if form == "torch_dist":
        dist_checkpointing.save(state | rank.sharded(chunks, "as built"), str(folder))
        return
    state |= {name: model.state_dict_for_save_checkpoint() for name, model in chunks.items()}
    rank.save_rank_file(state, folder, split)


def load_and_save_clip(split, spec, file_pattern, saved_pattern):
    config = building.config_of(split, **spec["config"])
    with _as_if_on_a_gpu():
        model = CLIPViTModel(config, get_vit_layer_with_transformer_engine_spec(), **spec["model"])
    saved = torch.load(file_pattern.format(dist.get_rank()), weights_only=True)["model"]
    building.blank(model).load_state_dict(saved, strict=True)
    torch.save({"model": model.state_dict()}, saved_pattern.format(dist.get_rank()))


def known_arguments(split):
    """The names in the parser of Megatron-LM, and in its model configs."""
    from megatron.training.arguments import parse_args
    from megatron.training.models.gpt import GPTModelConfig
    from megatron.training.models.hybrid import HybridModelConfig

    with mock.patch.object(sys, "argv", ["pretrain_gpt.py"]):
        names = list(vars(parse_args()))
    configs = MLATransformerConfig, GPTModelConfig, HybridModelConfig
    return names + [field.name for config in configs for field in fields(config)]


def _start(split, flags):
    """What pretrain_gpt.py or pretrain_hybrid.py does to get its model, by Megatron-LM's code."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, arguments, global_vars

    global_vars.unset_global_variables()  # those of the job before
    os.environ |= {"WORLD_SIZE": str(split.world), "RANK": str(dist.get_rank())}
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    sys.argv = ["pretrain_gpt.py", *flags]
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(arguments, "get_device_arch_version", return_value=9),
    ):
        args = arguments.parse_and_validate_args()
    if args.hybrid_layer_pattern:
        model_config = argument_utils.hybrid_config_from_args(args)
    else:
        model_config = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    config.validate()
    global_vars.set_run_config(config)
    config.finalize()
    global_vars.initialize_runtime_services(args, training=True)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    build = model_config.get_builder_cls()(model_config).build_model
    stages = range(split.vpp) if split.vpp > 1 else [None]
    with _as_if_on_a_gpu():
        return model_config, [building.blank(build(groups, vp_stage=stage)) for stage in stages]


def _finish(chunks):
    from megatron.training import checkpointing

    with mock.patch("torch.cuda.get_rng_state", torch.get_rng_state):
        checkpointing.save_checkpoint(2, chunks, None, None, 0)


def start_and_save(split, flags):
    """Loads and saves as a run does. Gives the settings that the model was built with."""
    from megatron.training import checkpointing

    model_config, chunks = _start(split, flags)
    # load_checkpoint would answer a wrong key with a lenient second try.
    for model in chunks:
        model.load_state_dict = partial(_load_or_stop, model.load_state_dict)
    checkpointing.load_checkpoint(chunks, None, None)
    _finish(chunks)
    settings = vars(model_config.transformer) | vars(model_config)
    plain = {k: v for k, v in settings.items() if isinstance(v, int | float | str | None)}
    lists = {k: list(v) for k, v in settings.items() if _is_numbers(v)}
    return plain | lists | {"activation_func": settings["activation_func"].__name__}


def _load_or_stop(load, state, strict=True):
    try:
        return load(state, strict=True)
    except RuntimeError as error:
        raise SystemExit(str(error)) from None


def _is_numbers(value):
    return isinstance(value, list | tuple) and all(isinstance(each, int) for each in value)


def _as_hybrid(key):
    """A GPTModel's layer is two layers of a HybridModel: attention, and then the MLP."""
    is_mlp = int(".mlp." in key or "pre_mlp_layernorm" in key)
    key = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda i: str(2 * int(i[0]) + is_mlp), key)
    key = key.replace(".mtp_model_layer.", f".mtp_model_layer.layers.{is_mlp}.")
    key = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", key)  # its stock spec has grouped GEMM
    return key.replace("decoder.final_layernorm.", "decoder.final_norm.")


def save_hybrid(split, flags, source):
    """Saves the HybridModel that has the weights of the rank files in ``source``."""
    _, (model,) = _start(split, flags)
    assert type(model).__name__ == "HybridModel"
    saved = torch.load(rank.rank_file(rank.iteration_folder(source), split), weights_only=True)
    weights = {_as_hybrid(k): v for k, v in saved["model"].items() if "_extra_state" not in k}
    states = {key: None for key in model.state_dict() if "_extra_state" in key}
    model.load_state_dict(weights | states, strict=True)
    _finish([model])


def main(number, split, jobs, scratch):
    rank.run_jobs(number, split, jobs, scratch, globals())
