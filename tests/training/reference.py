"""What transformers computes, in a process that has none of the patches for Megatron."""

import torch
from torch.nn import functional

from tests import models


def losses(folder, samples):
    """Returns each token's loss."""
    logits = models.logits(folder, samples[:, :-1])
    return functional.cross_entropy(logits.transpose(1, 2), samples[:, 1:], reduction="none")


def largest_difference(folder, forward_pass):
    """Compares every token's loss with the one that Megatron had in that forward pass."""
    expected = losses(folder, forward_pass["samples"])
    return torch.dist(forward_pass["losses"], expected, torch.inf).item()


def tiny_model(name, folder, vocab_size=256, tokens=None, **changes):
    """Saves a model with its tokenizer. By default it needs no padding up to TP 2."""
    models.save(name, folder, vocab_size=vocab_size, **changes)
    return models.save_tokenizer(folder, tokens or vocab_size, pad_token="w0")
