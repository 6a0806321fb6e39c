"""The public interface for plugins. See docs/plugins.md."""

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.gated_delta_net import GatedDeltaNet
from ckptflow.blocks.latent_attention import LatentAttention
from ckptflow.blocks.mlp import GatedMlp, PlainMlp
from ckptflow.checks.reference.registry import FamilyKeys, Reference
from ckptflow.checks.reference.weights import LayerWeights
from ckptflow.families.config_mappings import boolean_key
from ckptflow.families.family import Family
from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.config import ConfigMapping
from ckptflow.model.mappings import HfMapping, InputNorm, MegatronMapping, ModelView
from ckptflow.model.rule import COLUMNS, RANKS, ROWS, Rule
from ckptflow.model.settings import Settings, Size
from ckptflow.plugin_loader import Plugin, load_plugins

__all__ = [
    "COLUMNS", "RANKS", "ROWS", "Attention", "Block", "ConfigMapping", "Experts", "Family",
    "FamilyKeys", "GatedDeltaNet", "GatedMlp", "HfMapping", "InputNorm", "LatentAttention",
    "LayerWeights", "MegatronMapping", "ModelView", "PlainMlp", "Plugin", "Reference", "Rule",
    "Settings", "Size", "TensorSpec", "boolean_key", "load_plugins",
]  # fmt: skip
