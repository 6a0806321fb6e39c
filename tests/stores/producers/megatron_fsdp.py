"""Megatron-FSDP's own sharding, saved by the steps that Megatron-LM takes for fsdp_dtensor."""

import argparse
import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp, uneven_dtensor
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from megatron.core.transformer import fsdp_dtensor_checkpoint as handlers
from megatron.core.transformer.module import Float16Module
from torch.distributed.device_mesh import DeviceMesh

import ckptflow
from tests.layouts.megatron import judge, rank
from tests.stores.producers.training import STEPS, build, configure


def without_a_gpu():
    """Streams and events do nothing, and meshes are of the CPU. The sharding is untouched."""
    rank.point_cuda_at_cpu()
    for name in ("Stream", "Event", "current_stream", "empty_cache"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    device = torch.device  # Megatron-FSDP compares its own with "cuda:" and the current one
    megatron_fsdp.torch = SimpleNamespace(**vars(torch) | {"device": lambda _: device("cpu")})
    mcore_fsdp_adapter.TELinear = type("TELinear", (), {})
    FullyShardedDataParallel.sync_rng_states_across_tp_group = lambda _: None
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda group, device_type, **rest: from_group(group, "cpu", **rest)


@torch.no_grad()
def loaded(out, options, split):
    """A GPTModel with the weights of ``hf``, and the args of its run."""
    if not dist.get_rank():
        # The masters that are saved are fp32 copies of the 16-bit weights.
        build(configure(options), "bfloat16").float().save_pretrained(out / "hf")
        (out / "base").symlink_to("hf")
        ckptflow.convert(
            out / "hf", out / "start", "megatron", tp=split.tp, ep=split.ep, norms="local"
        )
    dist.barrier()
    spec = judge.describe(out / "hf")
    chunks = rank.build(spec, split)
    with torch.serialization.safe_globals([argparse.Namespace]):
        rank.load(chunks, split, out / "start", "local")
    return chunks["model"], rank._training_args(spec, split, chunks["model"].config)


def mark_split_axes(model):
    """Megatron does this while it initialises a weight, which these models skip."""
    axes = {VocabParallelEmbedding: 0, ColumnParallelLinear: 0, RowParallelLinear: 1}
    for module in model.modules():
        if type(module) in axes and module.weight is not None:
            vars(module.weight).update(
                tensor_model_parallel=True, partition_dim=axes[type(module)], partition_stride=1
            )


def dtensor(out, options):
    without_a_gpu()
    parallel_state.initialize_model_parallel(options.tp, expert_model_parallel_size=options.ep)
    model, args = loaded(out, options, judge.Split(tp=options.tp, ep=options.ep))
    mark_split_axes(model)
    config = model.config
    config.bf16 = True
    settings = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        data_parallel_sharding_strategy="optim_grads_params",
    )
    model = FullyShardedDataParallel(
        config, settings, Float16Module(config, model), device=torch.device("cpu")
    ).module  # Megatron-LM takes off this one wrapper before it saves
    weights = model.state_dict_for_save_checkpoint()
    handlers.handle_fp8_extra_state_case(weights)
    weights, _ = handlers.handle_swiglu_in_state_dict(model, weights, None)
    if config.num_moe_experts:
        weights = handlers.handle_experts_in_state_dict(weights, config.num_moe_experts)
    state = {"args": args, "checkpoint_version": 3.0, "iteration": STEPS, "model": weights}
    uneven_dtensor.preprocess_state_dict_for_uneven_dtensor(state)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(out / f"ckpt/iter_{STEPS:07d}"))
    if not dist.get_rank():
        (out / "ckpt/latest_checkpointed_iteration.txt").write_text(str(STEPS))
