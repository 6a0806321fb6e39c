"""transformers' Trainer."""

import sys
from functools import partial

from accelerate import DistributedType
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainingArguments

from tests.stores.producers.fsdp import gathered
from tests.stores.producers.lora import adapted_trainee, save_merged
from tests.stores.producers.training import RATE, STEPS, save_plain, tokens, trainee


def run_trainer(model, out, options, **settings):
    arguments = TrainingArguments(
        output_dir=str(out / "ckpt"),
        ddp_backend="gloo",
        max_steps=STEPS,
        save_steps=STEPS,
        learning_rate=RATE,
        per_device_train_batch_size=1,
        optim="adamw_torch",
        report_to=[],
        **settings,
    )
    rows = [tokens(options, seed)[0] for seed in range(STEPS * options.world)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model=model, args=arguments, train_dataset=data).train()


def insist_on_fsdp():
    """accelerate passes over FSDP unless it finds a GPU."""
    original = AcceleratorState.__init__

    def initialise(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        if keywords.get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, keywords["fsdp_plugin"]

    AcceleratorState.__init__ = initialise


def with_fsdp(out, options, lora=False, rank_files=False):
    insist_on_fsdp()
    if rank_files:  # which accelerate can write, and Trainer has no setting for
        save = sys.modules[Trainer.__module__].save_fsdp_model
        sys.modules[Trainer.__module__].save_fsdp_model = partial(save, use_dcp=False)
    model = adapted_trainee(out, options) if lora else trainee(out, options)
    settings = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    run_trainer(model, out, options, use_cpu=True, fsdp=True, fsdp_config=settings)
    if lora:
        save_merged(out, options, model)
    else:
        save_plain(out / "hf", model.config, gathered(model))
