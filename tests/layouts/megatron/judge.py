"""Runs checkpoints in the real megatron-core.

The model is built from Hugging Face's config alone, so nothing that ckptflow wrote can steer it.
"""

import torch

from tests import models
from tests.layouts.megatron.describe import describe
from tests.layouts.megatron.processes import Split, run, with_transformer_engine

__all__ = ["Split", "describe", "run", "with_transformer_engine"]

TOKENS = torch.randint(101, (2, 24), generator=torch.Generator().manual_seed(1))


def logits_job(hf, checkpoint, norms="te", mtp=False):
    arguments = {"spec": describe(hf, mtp), "root": checkpoint, "norms": norms}
    return "logits", arguments | {"tokens": TOKENS.tolist()}


def distance(outputs, expected):
    """The largest difference on any rank, relative to the largest expected value."""
    return ((torch.stack(outputs) - expected).abs().max() / expected.abs().max()).item()


def reference(hf, mtp=False):
    """transformers' logits, followed along the sequence by those of the MTP layer."""
    drafts = [models.mtp_logits(hf, TOKENS)] if mtp else []
    return torch.cat([models.logits(hf, TOKENS), *drafts], dim=1)


def difference(outputs, expected):
    """The largest absolute difference on any rank."""
    assert all(output.shape == expected.shape for output in outputs)
    return (torch.stack(outputs) - expected).abs().max().item()
