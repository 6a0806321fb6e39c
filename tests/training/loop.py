"""One rank of Megatron-LM's real ``pretrain()``. This stands in for pretrain_gpt.py.

No wheel has that script. This one supplies only the data and the sum of the losses.
"""

from tests.training import startup  # isort: skip

import argparse
import functools
import gc
import inspect
import sys

import torch
import transformers
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, pretrain

# Work that every rank would repeat is done once, before they are forked.
transformers.AutoTokenizer, transformers.PreTrainedTokenizerFast  # noqa: B018
inspect.getsource = functools.cache(inspect.getsource)  # the parser takes its help from source code
arguments.add_megatron_arguments(argparse.ArgumentParser())
gc.freeze()  # Megatron collects garbage, which would scan all that is imported


class Samples(torch.utils.data.Dataset):
    """Random tokens. With a text, every other sample is that, as Megatron's tokenizer splits it."""

    def __init__(self, count, length, seed, text):
        tokenizer = global_vars.get_tokenizer()
        generator = torch.Generator().manual_seed(seed)
        self.rows = torch.randint(tokenizer.vocab_size, (count, length + 1), generator=generator)
        if text:
            self.rows[::2] = torch.tensor([*tokenizer.tokenize(text)[:length], tokenizer.eod])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def train(flags, text=""):
    """Returns the samples and each token's loss, for every forward pass that ends on this rank."""
    passes = []

    def datasets(counts, vp_stage=None):
        training, validation = (
            Samples(count, args.seq_length, seed, text) for seed, count in enumerate(counts[:2])
        )
        return training, validation, None

    def forward_step(batches, model):
        samples = next(batches)
        tokens, labels = samples[:, :-1].clone(), samples[:, 1:].clone()
        positions = torch.arange(args.seq_length).expand_as(tokens)
        hidden = positions[0] > positions[0, :, None]

        def loss_function(losses):
            passes.append({"samples": samples, "losses": losses.detach().float().clone()})
            total, count = losses.float().sum(), torch.tensor(labels.numel(), dtype=torch.int)
            return total, count, {"lm loss": torch.tensor([total.item(), count])}

        counted = torch.ones(labels.shape)
        mask = hidden[None, None] if args.create_attention_mask_in_dataloader else None
        output = model(tokens, positions, mask, labels=labels, loss_mask=counted)
        return output, loss_function

    datasets.is_distributed = True  # every tensor rank then reads the samples itself
    sys.argv = ["pretrain_gpt.py", *flags]
    args = arguments.parse_and_validate_args()
    if args.hybrid_layer_pattern:  # as the script for a HybridModel has it
        model_config = argument_utils.hybrid_config_from_args(args)
    else:
        model_config = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
    return passes or None


def main(number, split, jobs, scratch):
    startup.run_job(number, split, jobs, scratch, globals())
