"""DeepSpeed's ZeRO, alone and under transformers' Trainer."""

import importlib

import deepspeed
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

from tests.stores.producers.trainer import run_trainer
from tests.stores.producers.training import RATE, loss_of, save_plain, trainee

# Or DeepSpeed would compile an all-reduce of its own, where gloo's will do.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def settings_of(options, stage, dtype):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == "bfloat16"},
        "fp16": {"enabled": dtype == "float16", "loss_scale": 1},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 20, **options.zero},
        **options.deepspeed,
    }


def engine(out, options, stage):
    model = trainee(out, options, "float32")
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [  # as transformers groups them
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    wrapped, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(groups, lr=RATE),
        config=settings_of(options, stage, options.dtype or "bfloat16"),
    )
    for step in range(options.steps):
        wrapped.backward(loss_of(wrapped, options, step))
        wrapped.step()
    wrapped.save_checkpoint(str(out / "ckpt"))
    save_live(out, model, stage)


def under_trainer(out, options, stage):
    """Always in fp32: Trainer allows bf16 on a CPU only with use_cpu, which turns DeepSpeed off."""
    # Without a GPU, each process would take itself for the only one.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    model = trainee(out, options, "float32")
    settings = settings_of(options, stage, "float32") | {"gradient_clipping": "auto"}
    run_trainer(model, out, options, deepspeed=settings)
    save_live(out, model, stage)


def save_live(out, model, stage):
    working = {name: value for name, value in model.state_dict().items() if "marker" in name}
    masters = dict(working)
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter, enabled=stage == 3):
            weight = master = parameter.detach().clone()
        if parameter.requires_grad:
            master = deepspeed.utils.safe_get_full_fp32_param(parameter)
        if not dist.get_rank():
            working[name], masters[name] = weight, master.float()
    save_plain(out / "hf", model.config, masters)
    save_plain(out / "hf16", model.config, working)
