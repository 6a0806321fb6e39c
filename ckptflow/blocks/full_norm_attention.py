"""Attention whose QK norms span all heads, as in MiniMax-M2 and OLMoE."""

from collections.abc import Iterator
from dataclasses import replace

from ckptflow.blocks.attention import Attention, AttentionInMegatron
from ckptflow.model.block import TensorSpec
from ckptflow.model.mappings import BRIDGE, SWIFT, VERL, Args, FoundBlock, ModelView
from ckptflow.model.rule import ROWS, Rule
from ckptflow.model.settings import Settings

_Q_NORM, _K_NORM = "self_attention.q_layernorm.weight", "self_attention.k_layernorm.weight"
_WITHOUT_NORMS = {
    key: rule for key, rule in Attention.megatron.tensors.items() if key not in (_Q_NORM, _K_NORM)
}


class _FullNormAttentionInMegatron(AttentionInMegatron):
    """megatron-core has no such norms. These are the keys of Megatron-Bridge's MiniMax-M2."""

    def read_args(self, args: Args) -> Settings:
        return {}  # ``Attention`` reads them, and none tells the two apart

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        """Tell these norms from those of one head, which may have the same keys."""
        if self.marker == _Q_NORM and not _spans_all_heads(found, measured):
            return measured
        # What was measured as a head's size is not one.
        others = {name: value for name, value in measured.items() if name != "head_dim"}
        return others | {"qk_norm": True, "full_qk_norm": True}

    def tp_dimensions(self, block: Attention, transformer_engine: bool) -> dict[str, int]:
        return {"KV heads, over which its QK norms are split": block.num_kv_heads}

    def warnings(
        self, block: Attention, model: ModelView, tp: int, norms: str | None
    ) -> Iterator[str]:
        yield (
            "Megatron-LM has no flag for QK norms over all heads. Build the layers with "
            "Megatron-Bridge's minimax_m2_layer_spec, or use a stack's target, such as swift."
        )


def _spans_all_heads(found: FoundBlock, measured: Settings) -> bool:
    q_shape, k_shape = found.shapes[_Q_NORM], found.shapes.get(_K_NORM)
    if len(q_shape) != 1 or q_shape[0] * found.tp != measured.get("q_size"):
        return False
    # With one query and one key on each rank, the shapes are those of a norm for each head.
    heads = found.recorded.get("num_heads")
    may_have_one_head = heads == found.tp if heads else found.tp > 1
    return q_shape != k_shape or not may_have_one_head


class FullNormAttention(Attention):
    TENSORS = Attention.TENSORS | {
        "q_norm": TensorSpec("q_size", when="full_qk_norm", rotary=True),
        "k_norm": TensorSpec("kv_size", when="full_qk_norm", rotary=True),
    }
    megatron = _FullNormAttentionInMegatron(
        tensors={
            **_WITHOUT_NORMS,
            _Q_NORM: Rule("q_norm", ROWS, no_extra_state=True),
            _K_NORM: Rule("k_norm", ROWS, no_extra_state=True),
        },
        input_norm=Attention.megatron.input_norm,
        marker=_Q_NORM,
    )
    # Each of ms-swift's ranks has the whole norms, under transformers' names.
    megatron_by_stack = {
        SWIFT: replace(
            megatron,
            tensors={
                **_WITHOUT_NORMS,
                "self_attention.q_norm.weight": "q_norm",
                "self_attention.k_norm.weight": "k_norm",
            },
            marker="self_attention.q_norm.weight",
            te_modules=("q_norm", "k_norm"),
        )
    }

    full_qk_norm: bool = False


class OlmoeAttention(FullNormAttention):
    """Megatron-Bridge builds OLMoE's norms from Transformer Engine's, which it cannot split."""

    megatron_by_stack = {
        **FullNormAttention.megatron_by_stack,
        **dict.fromkeys(
            (BRIDGE, VERL), replace(FullNormAttention.megatron, tensors=Attention.megatron.tensors)
        ),
    }
