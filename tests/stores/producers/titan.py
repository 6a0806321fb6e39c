"""torchtitan's models and checkpoint manager."""

import torch

from tests.stores.producers import training
from tests.stores.producers.fakes import faked
from tests.stores.producers.fsdp import gathered, with_fsdp2
from tests.stores.producers.training import LENGTH, RATE, STEPS

with faked("torchdata", "datasets", "tensorboard", "triton"):
    from torchtitan.components.checkpoint import CheckpointManager
    from torchtitan.components.lr_scheduler import build_lr_schedulers
    from torchtitan.components.optimizer import OptimizersContainer
    from torchtitan.config import Checkpoint, LRScheduler
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.qwen3.model.state_dict_adapter import Qwen3StateDictAdapter

# What torchtitan's Llama has in its code.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def train_and_save(model, adapter, config, out, options):
    torch.manual_seed(0)
    with_fsdp2(training.randomise(model), model.layers.values(), options)
    optimizers = OptimizersContainer([model], torch.optim.AdamW, {"lr": RATE})
    training.train(model, options, optimizers)
    schedulers = build_lr_schedulers(optimizers, LRScheduler(warmup_steps=1), 10)
    settings = Checkpoint(enable=True, folder="ckpt", interval=STEPS, keep_latest_k=0)
    manager = CheckpointManager(None, [model], optimizers, schedulers, {}, settings, None, str(out))
    manager.save(STEPS)

    # The logits show that the config and torchtitan's own renaming describe this model.
    twin, weights = training.build(config, "float32"), adapter.to_hf(gathered(model))
    training.save_plain(out / "base", twin.config, twin.state_dict())
    twin.load_state_dict(weights)
    tokens = training.tokens(options, 0)
    with torch.no_grad():
        torch.testing.assert_close(twin(tokens).logits, model(tokens), atol=1e-4, rtol=0)
    training.save_plain(out / "hf", twin.config, weights)


def llama(out, options):
    sizes = llama3.TransformerModelArgs(
        dim=options.hidden,
        n_layers=options.layers,
        n_heads=options.heads,
        n_kv_heads=options.kv_heads,
        vocab_size=options.vocab,
        multiple_of=options.ffn,
        ffn_dim_multiplier=1 / options.hidden,  # so that rounding up gives ``multiple_of`` itself
        rope_theta=500000,
        max_seq_len=LENGTH,
    )
    config = training.configure(
        options, rms_norm_eps=1e-5, max_position_embeddings=131072, rope_parameters=LLAMA3_ROPE
    )
    adapter = llama3.Llama3StateDictAdapter(sizes, None)
    train_and_save(llama3.Transformer(sizes), adapter, config, out, options)


def qwen(out, options):
    config = training.configure(options, "qwen3", rms_norm_eps=1e-6, rope_theta=1e6, head_dim=12)
    sizes = qwen3.Qwen3ModelArgs(
        dim=options.hidden,
        n_layers=options.layers,
        n_heads=options.heads,
        n_kv_heads=options.kv_heads,
        vocab_size=options.vocab,
        head_dim=config.head_dim,
        hidden_dim=options.ffn,
        max_seq_len=LENGTH,
    )
    train_and_save(
        qwen3.Qwen3Model(sizes), Qwen3StateDictAdapter(sizes, None), config, out, options
    )
