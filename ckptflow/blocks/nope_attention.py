"""Attention with no positional encoding (NoPE), as among Nemotron-H's Mamba layers."""

from ckptflow.blocks.attention import Attention, AttentionInMegatron
from ckptflow.model.mappings import Args, ModelView, read_hybrid_pattern
from ckptflow.model.settings import Settings

_NO_POSITIONS = {"position_embedding_type": "none"}


class _NopeAttentionInMegatron(AttentionInMegatron):
    def write_args(self, block: Attention, model: ModelView) -> Args:
        return super().write_args(block, model) | _NO_POSITIONS  # even if no layer has attention

    def is_selected(self, args: Args) -> bool:
        """Return whether a HybridModel has no positions. Latent attention always has RoPE."""
        is_latent = args.get("multi_latent_attention")
        return super().is_selected(args) and bool(read_hybrid_pattern(args)) and not is_latent

    def read_args(self, args: Args) -> Settings:
        return {"no_rope": self.is_selected(args)} if read_hybrid_pattern(args) else {}


class NopeAttention(Attention):
    megatron = _NopeAttentionInMegatron(
        tensors=Attention.megatron.tensors,
        input_norm=Attention.megatron.input_norm,
        switch=_NO_POSITIONS,
        other_settings=("no_rope",),
        hybrid_symbol="*",
    )
    megatron_by_stack = {}

    no_rope: bool = False

    @property
    def has_rope(self) -> bool:
        return not self.no_rope

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        if not settings.get("no_rope"):
            return settings
        return settings | {"rope_theta": 1e4, "rope_type": "default", "rotary_fraction": 1.0}
