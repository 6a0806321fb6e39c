"""Models whose matrices have ragged blocks, all-zero blocks and ties."""

import torch

import ckptflow
from ckptflow.report import words
from tests import models, support

# 160 and 288 are multiples of 32, and not of 128.
SIZES = {"hidden_size": 160, "num_hidden_layers": 2, "intermediate_size": 288, "head_dim": 24}
SIZES |= {"num_attention_heads": 8}
EXPERTS = {"moe_intermediate_size": 96}


def save(name, folder, dtype=torch.bfloat16, **changes):
    models.save(name, folder, **SIZES | changes)

    def roughen(tensors):
        for key, tensor in tensors.items():
            if tensor.ndim >= 2 and "proj" in key and "bias" not in key and tensor.shape[-1] >= 32:
                tensor[..., :128, 128:] = 0
                tensor[..., -1, :32] = torch.arange(-16, 16) / 64  # ties in every format
                tensor[..., -2, :32] *= 1e-20
                tensor[..., -3, :2] = -0.0
            tensors[key] = tensor.to(dtype)

    support.edit_weights(folder / support.WEIGHTS, roughen)
    return folder


def from_megatron(source, tmp_path, target="hf", split=None, **settings):
    """Quantise a Megatron checkpoint of the source, in several slabs."""
    ranks = ckptflow.convert(source, tmp_path / "megatron", "megatron", **split or {"tp": 2}).path
    return ckptflow.convert(ranks, tmp_path / "quantised", target, **settings).path


def verdict(folder):
    return words.verdict(support.read_manifest(folder))
