"""One rank of Megatron built from Transformer Engine's classes. For the judge's children only."""

# ruff: noqa: E402

from tests.layouts.megatron.fake_gpu import import_transformer_engine

import_transformer_engine()

import os
import sys
from dataclasses import fields
from unittest import mock

import megatron.core
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_transformer_engine_spec
from megatron.core.transformer import TransformerConfig

from tests.layouts.megatron import rank


def _as_if_on_a_gpu():
    return mock.patch("torch.cuda.is_available", return_value=True)  # the constructors ask


def release(split):
    return megatron.core.__version__


def load_and_save(split, spec, source, outputs, grouped=False):
    """Load strictly, and save as iteration 1 in each format of ``outputs``."""
    spec = spec | {"config": spec["config"] | {"moe_grouped_gemm": grouped}}
    with _as_if_on_a_gpu():
        chunks = rank.build(spec, split, grouped, get_gpt_layer_with_transformer_engine_spec)
    linear = next(iter(chunks.values())).decoder.layers[0].self_attention.linear_qkv
    assert any(base.__module__.startswith("transformer_engine.") for base in type(linear).__mro__)
    folder = rank.iteration_folder(source)
    if (folder / "metadata.json").exists():
        saved = rank.load_torch_dist(rank.sharded(chunks, "as built"), folder)
    else:
        saved = torch.load(rank.rank_file(folder, split), weights_only=True)
    for name, model in chunks.items():
        model.load_state_dict(saved[name], strict=True)
    for form, root in outputs.items():
        _save(chunks, split, saved["args"], form, root)


def _save(chunks, split, args, form, root):
    vars(args).update(
        tensor_model_parallel_size=split.tp,
        pipeline_model_parallel_size=split.pp,
        expert_model_parallel_size=split.ep,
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
    rank.rank_file(folder, split).parent.mkdir()
    torch.save(state, rank.rank_file(folder, split))


def load_and_save_clip(split, spec, file_pattern, saved_pattern):
    config = rank.config_of(split, **spec["config"])
    with _as_if_on_a_gpu():
        model = CLIPViTModel(config, get_vit_layer_with_transformer_engine_spec(), **spec["model"])
    saved = torch.load(file_pattern.format(dist.get_rank()), weights_only=True)["model"]
    rank.blank(model).load_state_dict(saved, strict=True)
    torch.save({"model": model.state_dict()}, saved_pattern.format(dist.get_rank()))


def known_arguments(split):
    """The names in the parser of Megatron-LM, and in its model configs."""
    from megatron.training.arguments import parse_args
    from megatron.training.models.gpt import GPTModelConfig

    with mock.patch.object(sys, "argv", ["pretrain_gpt.py"]):
        names = list(vars(parse_args()))
    return names + [f.name for c in (TransformerConfig, GPTModelConfig) for f in fields(c)]


def start_and_save(split, flags):
    """What pretrain_gpt.py does before its first step and after its last, by Megatron-LM's code."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, arguments, checkpointing, global_vars

    os.environ |= {"WORLD_SIZE": str(split.world), "RANK": str(dist.get_rank())}
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    sys.argv = ["pretrain_gpt.py", *flags]
    with mock.patch.object(arguments, "get_device_arch_version", return_value=9):
        args = arguments.parse_and_validate_args()
    model_config = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    config.validate()
    global_vars.set_run_config(config)
    config.finalize()
    global_vars.initialize_runtime_services(args, training=True)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    with _as_if_on_a_gpu():
        model = rank.blank(model_config.get_builder_cls()(model_config).build_model(groups))
    checkpointing.load_checkpoint([model], None, None)
    with mock.patch("torch.cuda.get_rng_state", torch.get_rng_state):
        checkpointing.save_checkpoint(2, [model], None, None, 0)


def main(number, split, jobs, scratch):
    rank.main(number, split, jobs, scratch, globals())
