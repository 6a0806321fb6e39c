"""Megatron-Core's names, and the other spellings that training leaves."""

import re
from collections.abc import Iterable
from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import KeyPath
from ckptflow.families import Clip
from ckptflow.families.base import Architecture
from ckptflow.layouts.table import COLUMNS, ROWS, Rule, Table, table, with_biases
from ckptflow.tensors.recipes import Stored, Tensor, reshape, select, shared, transpose

LAYER = "decoder.layers.{layer}."
EXPERT = "mlp.experts.local_experts.{expert}."
EMBEDDING = "embedding.word_embeddings.weight"
_ATTENTION = {
    "self_attention.linear_qkv.weight": Rule("q k v", ROWS, interleave="heads"),
    "self_attention.linear_proj.weight": Rule("o", COLUMNS),
}
_DECODER_LAYER = {
    "self_attention.linear_qkv.bias": Rule("q_bias k_bias v_bias", ROWS, interleave="heads"),
    "self_attention.q_layernorm.weight": Rule("q_norm"),
    "self_attention.k_layernorm.weight": Rule("k_norm"),
    "mlp.linear_fc1.weight": Rule("gate up", ROWS, interleave="ranks"),
    "mlp.linear_fc2.weight": Rule("down", COLUMNS),
    "mlp.router.weight": Rule("router"),
    EXPERT + "linear_fc1.weight": Rule("expert_gate expert_up", ROWS, interleave="ranks"),
    EXPERT + "linear_fc2.weight": Rule("expert_down", COLUMNS),
}
_DECODER = {
    EMBEDDING: Rule("embed", ROWS),
    "decoder.final_layernorm.weight": Rule("final_norm"),
    "output_layer.weight": Rule("head", ROWS),
}
_CLIP_LAYER = {
    "mlp.linear_fc1.weight": Rule("up", ROWS),
    "mlp.linear_fc2.weight": Rule("down", COLUMNS),
}
_CLIP = {
    "class_token": Rule("class_token", unit_axes=2),
    "conv1.weight": Rule("patches"),
    "position_embeddings.weight": Rule("positions"),
    **with_biases({"ln_pre.weight": Rule("pre_norm")}),
}
# Transformer Engine keeps each norm inside the linear layer that follows it.
TE_ATTENTION_NORM = "self_attention.linear_qkv.layer_norm_weight"
TE_MLP_NORM = "mlp.linear_fc1.layer_norm_weight"
LOCAL_MLP_NORM = "pre_mlp_layernorm.weight"


def _norms(naming: str | None) -> Table:
    if naming == "te":
        return {
            TE_ATTENTION_NORM: Rule("attention_norm"),
            TE_MLP_NORM: Rule("mlp_norm", beside="up"),
        }
    return {"input_layernorm.weight": Rule("attention_norm"), LOCAL_MLP_NORM: Rule("mlp_norm")}


def clip_table(naming: str | None) -> Table:
    return _CLIP | table(LAYER, with_biases(_norms(naming) | _ATTENTION | _CLIP_LAYER))


def decoder_table(naming: str | None) -> Table:
    norms = _norms(naming)
    norms.setdefault(LOCAL_MLP_NORM, Rule("mlp_norm", beside="router"))  # no linear layer follows
    return _DECODER | table(LAYER, norms | _ATTENTION | _DECODER_LAYER)


def table_of(arch: Architecture, naming: str | None) -> Table:
    return clip_table(naming) if isinstance(arch, Clip) else decoder_table(naming)


def naming_of(tensors: dict[str, Tensor]) -> Any:
    return "te" if any(key.endswith(TE_ATTENTION_NORM) for key in tensors) else "local"


# The modules that Transformer Engine builds. Its strict load asks each for an ``_extra_state``.
_TE_MODULE = re.compile(
    r"(.*[./](linear_\w+|[qk]_layernorm|pre_mlp_layernorm|final_layernorm|ln_pre)\.)weight"
)


def extra_state_key(key: str) -> str | None:
    """The entry that goes with a weight, if its module has one."""
    match = _TE_MODULE.fullmatch(key)
    return f"{match[1]}_extra_state" if match else None


def extra_states(keys: Iterable[str], naming: str | None) -> list[KeyPath]:
    """For a rank file, where an entry that the model lacks is an error too."""
    states = map(extra_state_key, keys) if naming == "te" else ()
    return [shared(tuple(state.split("/"))) for state in states if state]


_GROUPED = re.compile(r"(.*\.mlp\.experts)\.(linear_fc[12])\.weight(\d+)")
_FUSED = re.compile(r"(.*\.mlp\.)experts\.weight([12])")


def usual_names(tensors: dict[str, Tensor], local_experts: int) -> dict[str, Tensor]:
    """Without ``_extra_state``, and with grouped-GEMM experts one by one."""
    result: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if "_extra_state" in key:
            continue
        if "language_model." in key and "encoder.layers." in key:
            raise CkptflowError(
                f"{key} is a name of Megatron's legacy (non-Core) models, which are not supported."
            )
        fused = _FUSED.fullmatch(key)
        if fused and isinstance(tensor, Stored) and len(tensor.shape) == 2 and local_experts:
            limits.enforce("The number of tensors", len(result) + local_experts, limits.TENSORS)
            # Declared as hidden x (experts * width) or the reverse, but used as a stack.
            first, second = tensor.shape
            each = (
                (first, second // local_experts)
                if fused[2] == "1"
                else (first // local_experts, second)
            )
            stack = reshape(tensor, (local_experts, *each))
            for expert in range(local_experts):
                name = f"{fused[1]}experts.local_experts.{expert}.linear_fc{fused[2]}.weight"
                result[name] = transpose(select(stack, expert))
        else:
            result[_GROUPED.sub(r"\1.local_experts.\3.\2.weight", key)] = tensor
    return result
