"""The built-in blocks. Each module has all that is particular to its blocks."""

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.embedding import Embedding, FinalNorm, LmHead, ScoreHead
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.gated_delta_net import GatedDeltaNet
from ckptflow.blocks.latent_attention import LatentAttention
from ckptflow.blocks.mlp import GatedMlp, PlainMlp
from ckptflow.blocks.mtp import MtpProjection
from ckptflow.model.block import Block

# Every decoder's ckptflow.json lists the settings of these, and Megatron's args are written in
# this order. Both are a part of the released bytes, so a new block does not belong here.
COMMON_BLOCKS: tuple[type[Block], ...] = (
    Embedding, FinalNorm, LmHead, ScoreHead, MtpProjection,
    Attention, GatedMlp, PlainMlp, LatentAttention, GatedDeltaNet, Experts,
)  # fmt: skip
