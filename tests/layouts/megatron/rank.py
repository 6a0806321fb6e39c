"""What one rank of the real megatron-core does on a CPU. Only the judge's children import this."""

# ruff: noqa: E402

import argparse
import contextlib
import logging
import math
import os
import random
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
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm

# Transformer Engine needs a GPU, so a local model plays its part under these names.
TE_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def point_cuda_at_cpu():
    """No arithmetic is replaced."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    for name in ("ones", "tensor", "zeros"):
        setattr(torch, name, _never_on_cuda(getattr(torch, name)))
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    vars(moe_utils).setdefault("te_general_gemm", None)
    with contextlib.suppress(ImportError):  # later releases have no GroupedMLP
        from megatron.core.transformer.moe import grouped_gemm_util

        grouped_gemm_util.grouped_gemm = object()  # it is loaded and saved, never run


def _never_on_cuda(make):
    return lambda *sizes, device=None, **rest: make(
        *sizes, device=None if device == "cuda" else device, **rest
    )


def join(rank, split, scratch):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    point_cuda_at_cpu()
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
    )


def config_of(split, **settings):
    return TransformerConfig(
        **settings,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=False,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=split.tp,
        pipeline_model_parallel_size=split.pp,
        expert_model_parallel_size=split.ep,
        virtual_pipeline_model_parallel_size=split.vpp if split.vpp > 1 else None,
        num_layers_in_first_pipeline_stage=split.first_stage_layers,
        num_layers_in_last_pipeline_stage=split.last_stage_layers,
    )


def blank(model):
    for parameter in model.parameters():
        parameter.fill_(math.nan)  # a weight that is never loaded cannot pass
    return model.eval()


def _padded(spec, split):
    return math.ceil(spec["vocab"] / (128 * split.tp)) * 128 * split.tp


def _local_layer(**settings):
    return get_gpt_layer_local_spec(**settings, normalization="RMSNorm")


def build(spec, split, grouped=False, layer_spec=_local_layer):
    """This rank's models, by their key in a checkpoint."""
    config = config_of(
        split,
        **spec["config"],
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
    )
    layer = layer_spec(
        num_experts=config.num_moe_experts,
        moe_grouped_gemm=grouped,
        qk_layernorm=config.qk_layernorm,
    )
    chunks = {}
    for chunk in range(split.vpp):
        stage = chunk * split.pp + mpu.get_pipeline_model_parallel_rank()
        model = GPTModel(
            config,
            layer,
            vocab_size=_padded(spec, split),
            pre_process=stage == 0,
            post_process=stage == split.pp * split.vpp - 1,
            parallel_output=False,
            position_embedding_type="rope",
            **{"vp_stage": chunk} if split.vpp > 1 else {},
            **spec["model"],
        )
        chunks[f"model{chunk}" if split.vpp > 1 else "model"] = blank(model)
    return chunks


def rank_file(folder, split):
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    name += f"_{mpu.get_pipeline_model_parallel_rank():03d}" * (split.pp > 1)
    name += f"_{mpu.get_expert_model_parallel_rank():03d}" * (split.ep > 1)
    return folder / name / "model_optim_rng.pt"


def _te_name(key, model):
    for local, te in TE_NAMES.items():
        if not (model.config.num_moe_experts and "mlp" in local):
            key = key.replace(local, te)
    return key


def _load_strictly(model, saved, norms):
    own = model.state_dict()
    if norms == "local":  # these layers do not ask for their empty state back
        saved = {key: None for key in own if key.endswith("_extra_state")} | saved
    else:  # which modules have extra state is for te_rank.py to judge
        saved = {key: value for key, value in saved.items() if "_extra_state" not in key}
        saved |= {_te_name(key, model): None for key in own if key.endswith("_extra_state")}
        local = {_te_name(key, model): key for key in own}
        saved = {local[key]: value for key, value in saved.items()}
    model.load_state_dict(saved, strict=True)


def sharded(chunks, norms, **metadata):
    metadata["dp_cp_group"] = mpu.get_data_parallel_group(with_context_parallel=True)
    state = {name: model.sharded_state_dict(metadata=metadata) for name, model in chunks.items()}
    for name, entries in state.items():
        if norms == "te" and chunks[name].config.num_moe_experts:
            for entry in entries.values():
                entry.key = entry.key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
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
        _load_strictly(model, saved[name], norms)


def _forward(chunks, tokens):
    batch, length = tokens.shape
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for model in chunks.values():
        if not model.pre_process:
            hidden = torch.empty(length, batch, model.config.hidden_size)
            dist.recv(hidden, mpu.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        output = model(tokens, torch.arange(length).expand(batch, length), future)
        if model.post_process:
            return output
        dist.send(output.contiguous(), mpu.get_pipeline_model_parallel_next_rank())
    return None


def logits(split, spec, root, norms, tokens):
    chunks = build(spec, split)
    load(chunks, split, root, norms)
    output = _forward(chunks, torch.tensor(tokens))
    return None if output is None else output[..., : spec["vocab"]].clone()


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
    plain = {k: v for k, v in vars(config).items() if not callable(v)}
    grouped_queries = config.num_query_groups != config.num_attention_heads
    return argparse.Namespace(
        **plain | {"num_query_groups": config.num_query_groups if grouped_queries else 1},
        group_query_attention=grouped_queries,
        num_experts=config.num_moe_experts,
        max_position_embeddings=spec["model"]["max_sequence_length"],
        untie_embeddings_and_output_weights=not spec["model"][
            "share_embeddings_and_output_weights"
        ],
        position_embedding_type="rope",
        rotary_base=int(spec["model"]["rotary_base"]),
        use_rope_scaling=spec["model"]["rope_scaling"],
        rope_scaling_factor=spec["model"]["rope_scaling_factor"],
        swiglu=True,
        vocab_size=None,
        padded_vocab_size=_padded(spec, split),
        tokenizer_type="HuggingFaceTokenizer",
        model_type=ModelType.encoder_or_decoder,
        vision_attention_backend=AttnBackend.auto,
        exit_signal=signal.SIGTERM,
        data_cache_path=Path("cache"),
    )


def save(split, spec, source, norms, root, form, grouped=False, **metadata):
    """Save the model in ``source`` as a training run would at iteration 20."""
    chunks = build(spec, split, grouped)
    load(chunks, split, source, norms)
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
        rank_file(folder, split).parent.mkdir()
        torch.save(state, rank_file(folder, split))
        return
    state["optimizer"] = ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.decoder.final_layernorm.weight", moments, (0, rank, split.world)
    )
    state["rng_state"] = ShardedObject("rng_state", rng, (split.world,), (rank,))
    dist_checkpointing.save(state | sharded(chunks, norms, **metadata), str(folder))


def main(rank, split, jobs, scratch, functions=None):
    torch.serialization.add_safe_globals([argparse.Namespace])
    join(rank, split, scratch)
    results = [(functions or globals())[name](split, **arguments) for name, arguments in jobs]
    torch.save(results, scratch / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
