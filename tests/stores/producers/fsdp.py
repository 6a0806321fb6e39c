"""FSDP's checkpoints, by torch alone."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.stores.producers.training import STEPS, save_plain, train, trainee


def mesh_of(options):
    shards = options.world // options.replicas // options.tp
    sizes = {"ddp": options.replicas, "fsdp": shards, "tp": options.tp}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "fsdp"}
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def with_fsdp2(model, layers, options):
    mesh = mesh_of(options)
    if options.tp > 1:
        for layer in layers:
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
            parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
        mesh = mesh[mesh.mesh_dim_names[:-1]]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def with_fsdp1(model, options, mesh):
    hybrid = mesh and options.replicas > 1
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(model.model.layers[0])}),
        device_id=torch.device("cpu"),
        device_mesh=mesh_of(options) if mesh else None,
        sharding_strategy=ShardingStrategy["HYBRID_SHARD" if hybrid else "FULL_SHARD"],
        use_orig_params=options.frozen,
    )


def gathered(model):
    """The live weights, which owe nothing to any file."""
    whole = state_dict.StateDictOptions(full_state_dict=True)
    return state_dict.get_model_state_dict(model, options=whole)


def trained_state(out, options):
    model = trainee(out, options)
    layers = model.transformer.h if options.family == "gpt2" else model.model.layers
    optimizer = train(with_fsdp2(model, layers, options), options)
    save_plain(out / "hf", model.config, gathered(model))
    return state_dict.get_state_dict(model, optimizer)


def distributed(out, options):
    weights, moments = trained_state(out, options)
    dcp.save({"model": weights, "optimizer": moments, "step": STEPS}, checkpoint_id=out / "ckpt")


def safetensors(out, options):
    weights, _ = trained_state(out, options)
    if options.tied:  # the writer refuses tensors that share memory
        del weights["lm_head.weight"]
    files = {key: 1 + number % 2 for number, key in enumerate(weights)}
    writer = dcp.HuggingFaceStorageWriter(str(out / "ckpt"), files, save_distributed=True)
    dcp.save(weights, storage_writer=writer)


def rank_files(out, options, wrapper):
    model = trainee(out, options)
    if wrapper == "fsdp2":
        with_fsdp2(model, model.model.layers, options)
    else:
        model = with_fsdp1(model, options, mesh=wrapper == "fsdp1")
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    train(model, options)
    (out / "ckpt").mkdir(exist_ok=True)
    name = f"model_world_size_{options.world}_rank_{dist.get_rank()}.pt"
    torch.save(model.state_dict(), out / "ckpt" / name)
    if not dist.get_rank():
        model.config.save_pretrained(out / "ckpt/huggingface")
    save_plain(out / "hf", model.config, gathered(model))
