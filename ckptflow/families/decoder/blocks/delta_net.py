"""The gated delta net: attention with a state of fixed size."""

from dataclasses import dataclass

from ckptflow.families.base import RepeatsOrZero, SizeOrZero, kinds
from ckptflow.families.decoder.blocks.attention import ATTENTION_NORM
from ckptflow.families.decoder.blocks.trunk import LAYER, Trunk

SIZES = (
    "delta_key_heads", "delta_value_heads", "delta_key_dim", "delta_value_dim", "delta_conv_size",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Trunk):
    KINDS = ATTENTION_NORM | kinds(
        LAYER,
        {
            **dict.fromkeys(("delta_q", "delta_k"), "delta_key_size hidden_size"),
            **dict.fromkeys(("delta_v", "delta_z"), "delta_value_size hidden_size"),
            **dict.fromkeys(("delta_b", "delta_a"), "delta_value_heads hidden_size"),
            **dict.fromkeys(("conv_q", "conv_k"), "delta_key_size one delta_conv_size"),
            "conv_v": "delta_value_size one delta_conv_size",
            **dict.fromkeys(("delta_log_rate", "delta_a_bias"), "delta_value_heads"),
            "delta_norm": "delta_value_dim",  # never zero-centred
            "delta_o": "hidden_size delta_value_size",
        },
    )

    delta_key_heads: RepeatsOrZero = 0
    delta_value_heads: RepeatsOrZero = 0
    delta_key_dim: SizeOrZero = 0
    delta_value_dim: SizeOrZero = 0
    delta_conv_size: SizeOrZero = 0

    @property
    def delta_key_size(self) -> int:
        return self.delta_key_heads * self.delta_key_dim

    @property
    def delta_value_size(self) -> int:
        return self.delta_value_heads * self.delta_value_dim

    def check(self) -> None:
        self.require(*SIZES)
        if self.delta_value_heads % self.delta_key_heads:
            raise ValueError("the delta net's key heads do not divide its value heads")

    def divided(self) -> dict[str, int]:
        return {"key heads of the delta net": self.delta_key_heads}
