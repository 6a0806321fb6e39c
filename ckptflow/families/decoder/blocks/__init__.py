"""The parts of a decoder. Each has its tensors, and its facts, whose defaults are neutral."""

from ckptflow.families.decoder.blocks.attention import Attention, LatentAttention
from ckptflow.families.decoder.blocks.delta_net import DeltaNet
from ckptflow.families.decoder.blocks.mlp import Experts, GatedMlp, PlainMlp
from ckptflow.families.decoder.blocks.rope import LLAMA3_BANDS, YARN
from ckptflow.families.decoder.blocks.trunk import Block, Mtp, Trunk

__all__ = [
    "LLAMA3_BANDS", "YARN", "Attention", "Block", "DeltaNet", "Experts", "GatedMlp",
    "LatentAttention", "Mtp", "PlainMlp", "Trunk",
]  # fmt: skip
