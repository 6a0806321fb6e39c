"""What one rank of the real megatron-core does on a CPU. Only the judge's children import this."""

# ruff: noqa: E402

import argparse
import logging
import os
import random
import re
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path

# Megatron wraps small operations in torch.compile, which would need a C++ compiler.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
warnings.simplefilter("ignore")  # about missing GPU libraries
logging.disable(logging.WARNING)

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.enums import ModelType
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from tests.layouts.megatron import shims
from tests.layouts.megatron.building import blank, build, config_of, padded_vocab
from tests.layouts.megatron.shims import point_cuda_at_cpu

# What comes before a layer's own names. A stacked torch_dist has no number there.
LAYER = re.compile(r"decoder\.layers\.(\d+\.)?|mtp\.layers\.0\.transformer_layer\.")


def join(rank, split, scratch):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    point_cuda_at_cpu()
    shims.fork_the_queue_of_saves()
    dist.init_process_group(
        "gloo",
        init_method=(scratch / "rendezvous").as_uri(),
        rank=rank,
        world_size=split.world,
        timeout=timedelta(minutes=5),
    )
    mpu.initialize_model_parallel(
        tensor_model_parallel_size=split.tp,
        pipeline_model_parallel_size=split.pp,
        virtual_pipeline_model_parallel_size=split.vpp if split.vpp > 1 else None,
        expert_model_parallel_size=split.ep,
        expert_tensor_parallel_size=split.etp,
    )


def rank_file(folder, split):
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    name += f"_{mpu.get_pipeline_model_parallel_rank():03d}" * (split.pp > 1)
    name += f"_{mpu.get_expert_model_parallel_rank():03d}" * (split.ep > 1)
    return folder / name / "model_optim_rng.pt"


def save_rank_file(state, folder, split):
    """By Megatron-LM's rule for who saves. With ETP below TP, those ranks form no grid."""
    if 0 in (mpu.get_data_parallel_rank(), mpu.get_expert_data_parallel_rank()):
        rank_file(folder, split).parent.mkdir()
        torch.save(state, rank_file(folder, split))


def _te_name(key, model):
    """Transformer Engine needs a GPU, so a local model plays its part under its names."""
    if not (prefix := LAYER.match(key)):
        return key
    layer, name = model.get_submodule(prefix[0][:-1]), key[prefix.end() :]
    if getattr(model.config, "multi_latent_attention", False):
        fused = {
            f"self_attention.{x}_layernorm": f"self_attention.linear_{x}_up_proj"
            for x in ("q", "kv")
        }
    elif hasattr(layer.self_attention, "in_proj"):
        fused = {"input_layernorm": "self_attention.in_proj"}
    else:
        fused = {"input_layernorm": "self_attention.linear_qkv"}
    if not hasattr(layer.mlp, "router"):
        fused["pre_mlp_layernorm"] = "mlp.linear_fc1"
    module, _, tensor = name.rpartition(".")
    return f"{prefix[0]}{fused[module]}.layer_norm_{tensor}" if module in fused else key


def _as_local(key, tensor):
    """Under Transformer Engine, each rank has the whole of latent attention's down projections."""
    if not key.endswith("_down_proj.weight"):
        return tensor
    ranks = mpu.get_tensor_model_parallel_world_size()
    return tensor.chunk(ranks)[mpu.get_tensor_model_parallel_rank()]


def _load_strictly(model, saved, norms):
    own = model.state_dict()
    if norms == "local":  # these layers do not ask for their empty state back
        saved = {key: None for key in own if key.endswith("_extra_state")} | saved
    else:  # which modules have extra state is for te_rank.py to judge
        saved = {key: value for key, value in saved.items() if "_extra_state" not in key}
        saved |= {_te_name(key, model): None for key in own if key.endswith("_extra_state")}
        local = {_te_name(key, model): key for key in own}
        saved = {local[key]: _as_local(key, value) for key, value in saved.items()}
    model.load_state_dict(saved, strict=True)


def sharded(chunks, norms, **metadata):
    metadata["dp_cp_group"] = mpu.get_data_parallel_group(with_context_parallel=True)
    state = {name: model.sharded_state_dict(metadata=metadata) for name, model in chunks.items()}
    if norms == "te":
        for name, entries in state.items():
            for key, entry in entries.items():
                if "layernorm." in key and (prefix := LAYER.match(entry.key)):
                    entry.key = prefix[0] + LAYER.sub("", _te_name(key, chunks[name]))
    return state


def iteration_folder(root):
    tracked = (root / "latest_checkpointed_iteration.txt").read_text()
    return root / (f"iter_{int(tracked):07d}" if tracked.isdigit() else tracked)


def load_torch_dist(state, folder):
    """A missing entry is an error, and so is a spare weight. Spare extra state is never read."""
    saved, spare, missing = dist_checkpointing.load(state, str(folder), strict="return_all")
    assert not missing, f"missing: {sorted(missing)}"
    assert not [key for key in spare if "_extra_state" not in key], f"spare: {sorted(spare)}"
    return saved


def load(chunks, split, root, norms):
    folder = iteration_folder(root)
    if (folder / "metadata.json").exists():
        saved = load_torch_dist(sharded(chunks, norms), folder)
        norms = "local"
    else:
        saved = torch.load(rank_file(folder, split), weights_only=True)
        assert saved["args"].tensor_model_parallel_size == split.tp
        assert saved["args"].pipeline_model_parallel_size == split.pp
    assert saved["checkpoint_version"] == 3.0
    for name, model in chunks.items():
        _load_strictly(model, saved.get(name, {}), norms)  # an empty stage may have no entry


def _forward(chunks, tokens):
    """On the last stage, the logits and then those of the MTP layer, as (sequence, batch, ...)."""
    batch, length = tokens.shape
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    outputs = []
    for model in chunks.values():
        if not model.pre_process:
            dist.recv_object_list(hidden := [None], mpu.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        if model.post_process:
            model.output_layer.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
        # MTP reaches the head only on the way to a loss.
        model.compute_language_model_loss = lambda labels, _: torch.zeros(labels.shape)
        output = model(tokens, torch.arange(length).expand(batch, length), future, labels=tokens)
        if not model.post_process:
            dist.send_object_list([output], mpu.get_pipeline_model_parallel_next_rank())
    # MTP comes first, and at the last position has no next token to see.
    return outputs[-1:] + [draft[:-1] for draft in outputs[:-1]]


def logits(split, spec, root, norms, tokens):
    chunks = build(spec, split)
    load(chunks, split, root, norms)
    outputs = _forward(chunks, torch.tensor(tokens))
    return torch.cat(outputs).transpose(0, 1)[..., : spec["vocab"]].clone() if outputs else None


def clip_features(split, spec, file_pattern, norms, pixels):
    config = config_of(split, **spec["config"], activation_func=lambda x: x * (1.702 * x).sigmoid())
    layer = get_vit_layer_with_local_spec()
    layer.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
    model = blank(CLIPViTModel(config, layer, ln_pre_impl=WrappedTorchNorm, **spec["model"]))
    saved = torch.load(file_pattern.format(dist.get_rank()), weights_only=True)["model"]
    states = {key: None for key in model.state_dict() if key.endswith("_extra_state")}
    _load_strictly(model, states | saved, norms)
    return model(torch.tensor(pixels))


def _training_args(spec, split, config):
    """As Megatron-LM's parser leaves them: the config's fields, and the names it has besides."""
    args, model = {k: v for k, v in vars(config).items() if not callable(v)}, spec["model"]
    activation = spec["config"]["activation_func"]
    grouped_queries = config.num_query_groups != config.num_attention_heads
    for key in ("rotary_scaling_factor", "mscale", "mscale_all_dim"):
        if f"yarn_{key}" in args:
            args[key] = args.pop(f"yarn_{key}")
    args |= {
        "num_query_groups": config.num_query_groups if grouped_queries else 1,
        "group_query_attention": grouped_queries,
        "num_experts": config.num_moe_experts,
        "max_position_embeddings": model["max_sequence_length"],
        "untie_embeddings_and_output_weights": not model["share_embeddings_and_output_weights"],
        "position_embedding_type": model["position_embedding_type"],
        "rotary_base": int(model.get("rotary_base", 10000)),
        "rotary_percent": model.get("rotary_percent", 1.0),
        "use_rope_scaling": model.get("rope_scaling", False),
        "rope_scaling_factor": model.get("rope_scaling_factor", 8.0),
        "rotary_seq_len_interpolation_factor": model.get("seq_len_interpolation_factor"),
        "swiglu": activation == "silu",
        "quick_geglu": activation == "quick_gelu",
        "bias_gelu_fusion": config.bias_activation_fusion or activation == "tanh_gelu",
        "pipeline_model_parallel_layout": split.pipeline,
        "vocab_size": None,
        "padded_vocab_size": padded_vocab(spec, split),
        "tokenizer_type": "HuggingFaceTokenizer",
        "model_type": ModelType.encoder_or_decoder,
        "vision_attention_backend": AttnBackend.auto,
        "exit_signal": signal.SIGTERM,
        "data_cache_path": Path("cache"),
    }
    return argparse.Namespace(**args)


def has_an_unused_head(model):
    """Megatron ties the head to MTP's copy of the embedding, and allocates one all the same."""
    tied = model.share_embeddings_and_output_weights
    return tied and model.mtp_process and model.post_process and not model.pre_process


def save(split, spec, source, norms, root, form, grouped=False, **metadata):
    """Save the model in ``source`` as a training run would at iteration 20."""
    chunks = build(spec, split, grouped)
    load(chunks, split, source, norms)
    for model in filter(has_an_unused_head, chunks.values()):
        model.output_layer.weight.normal_()  # as initialised, since no gradient reaches it
    folder, rank = root / "iter_0000020", dist.get_rank()
    folder.mkdir(parents=True, exist_ok=True)
    (root / "latest_checkpointed_iteration.txt").write_text("20")
    dist.barrier()
    moments = torch.ones(1000)
    rng = [{"python": random.getstate(), "numpy": np.random.get_state()}]
    rng[0]["torch"] = torch.get_rng_state()
    state = {
        "args": _training_args(spec, split, next(iter(chunks.values())).config),
        "checkpoint_version": 3.0,
        "iteration": 20,
        "opt_param_scheduler": {"max_lr": 1e-4},
    }
    if form == "torch":
        for name, model in chunks.items():
            own = model.state_dict_for_save_checkpoint().items()
            state[name] = {_te_name(k, model) if norms == "te" else k: v for k, v in own}
        state |= {"optimizer": {"state": {0: {"exp_avg": moments}}}, "rng_state": rng}
        save_rank_file(state, folder, split)
        return
    state["optimizer"] = ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.decoder.final_layernorm.weight", moments, (0, rank, split.world)
    )
    state["rng_state"] = ShardedObject("rng_state", rng, (split.world,), (rank,))
    dist_checkpointing.save(state | sharded(chunks, norms, **metadata), str(folder))


def run_jobs(rank, split, jobs, scratch, functions):
    torch.serialization.add_safe_globals([argparse.Namespace])
    join(rank, split, scratch)
    results = []
    for name, arguments in jobs:
        try:
            results.append(functions[name](split, **arguments))
        except BaseException as error:
            paths = [str(value) for value in arguments.values() if isinstance(value, Path)]
            error.add_note(f"In {name} of {paths}")
            raise
    torch.save(results, scratch / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def main(rank, split, jobs, scratch):
    shims.do_without_transformer_engine()
    shims.cut_the_gate_as_the_queries()
    run_jobs(rank, split, jobs, scratch, globals())
