"""verl's checkpoint manager, over FSDP1 and FSDP2."""

from dataclasses import replace

import torch.distributed as dist

from tests.stores.producers.fakes import faked
from tests.stores.producers.fsdp import gathered, mesh_of, with_fsdp1
from tests.stores.producers.lora import adapted_trainee, save_merged
from tests.stores.producers.training import STEPS, rounded_up, save_plain, train, trainee

with faked("ray", "pandas", "datasets", "torchdata"):
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
    from verl.utils.fsdp_utils import apply_fsdp2, get_shard_placement_fn


def actor(out, options, wrapper="fsdp2", lora=False, columns=False):
    shards = options.world // options.replicas
    if columns:  # so that the ranks divide some tensor's columns and not its rows
        options = replace(options, ffn=rounded_up(options.ffn, shards))
    model = adapted_trainee(out, options) if lora else trainee(out, options)
    if wrapper == "fsdp2":
        placer = get_shard_placement_fn(shards) if columns else None
        apply_fsdp2(model, {"mesh": mesh_of(options), "shard_placement_fn": placer}, {})
    else:
        model = with_fsdp1(model, options, mesh=wrapper == "fsdp1")
    manager = FSDPCheckpointManager(model, train(model, options))
    manager.save_checkpoint(str(out / f"ckpt/global_step_{STEPS}/actor"), None, STEPS)
    if not dist.get_rank():  # verl's training loop writes this, not the manager
        (out / "ckpt/latest_checkpointed_iteration.txt").write_text(str(STEPS))
    if lora:
        save_merged(out, options, model)
    else:
        save_plain(out / "hf", model.config, gathered(model))
