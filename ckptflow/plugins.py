"""The public interface for plugins. See docs/plugins.md."""

import os
from collections.abc import Sequence

import numpy as np

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.gated_delta_net import GatedDeltaNet
from ckptflow.blocks.latent_attention import LatentAttention
from ckptflow.blocks.mlp import GatedMlp, PlainMlp
from ckptflow.checks import logits
from ckptflow.checks.reference.registry import FamilyKeys, Reference
from ckptflow.checks.reference.weights import LayerWeights
from ckptflow.families.config_mappings import boolean_key
from ckptflow.families.family import Family
from ckptflow.load import load_with_architecture
from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.config import ConfigMapping
from ckptflow.model.mappings import HfMapping, InputNorm, MegatronMapping, ModelView
from ckptflow.model.rule import COLUMNS, RANKS, ROWS, Rule
from ckptflow.model.settings import Settings, Size
from ckptflow.plugin_loader import Plugin, load_plugins
from ckptflow.source.settings import Source
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.stream import Reader

__all__ = [
    "COLUMNS", "RANKS", "ROWS", "Attention", "Block", "ConfigMapping", "Experts", "Family",
    "FamilyKeys", "GatedDeltaNet", "GatedMlp", "HfMapping", "InputNorm", "LatentAttention",
    "LayerWeights", "MegatronMapping", "ModelView", "PlainMlp", "Plugin", "Reference", "Rule",
    "Settings", "Size", "TensorSpec", "boolean_key", "load_plugins", "reference_logits",
]  # fmt: skip


def reference_logits(path: str | os.PathLike[str], token_ids: Sequence[int]) -> Array:
    """Run the forward pass of ``verify=logits`` on a checkpoint, and return tokens x vocabulary.

    Comparing these with the logits of the model's own class shows whether a plugin is right.
    """
    load_plugins()
    checkpoint = load_with_architecture(Source(path=os.fspath(path)))
    with Reader() as reader:
        model = logits.open_model(checkpoint, reader)
        return logits.forward(model, np.array(token_ids), np.arange(len(token_ids)))
