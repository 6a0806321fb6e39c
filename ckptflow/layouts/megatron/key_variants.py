"""Renames the keys that training leaves to the ones in ckptflow's Megatron tables."""

import re
from functools import lru_cache

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.families import registry
from ckptflow.layouts.megatron import hybrid
from ckptflow.layouts.megatron.tables import MTP_NAME
from ckptflow.tensors.operations import reshape, select, transpose
from ckptflow.tensors.recipes import Stored, Tensor

LANGUAGE_MODEL = "language_model."  # in a vision-language model
_GROUPED_GEMM = re.compile(r"(.*mlp\.experts)\.(linear_fc[12])\.(weight|bias)(\d+)")
_LEGACY_GROUPED_GEMM = re.compile(r"(.*\.mlp\.)experts\.weight([12])")


def as_gpt_model(tensors: dict[str, Tensor], is_unpaired: bool) -> dict[str, Tensor]:
    """Return the tensors under the keys of a GPTModel that is not inside another model.

    ``is_unpaired`` is for a HybridModel whose layers are not pairs of attention and an MLP.
    """
    for key in tensors:
        if LANGUAGE_MODEL in key and "encoder.layers." in key:
            raise CkptflowError(
                f"{key} is a name of Megatron's legacy (non-Core) models, which are not supported."
            )
    renamed = {
        _as_usual(key.removeprefix(LANGUAGE_MODEL)): tensor for key, tensor in tensors.items()
    }
    return hybrid.as_gpt_tensors(renamed if len(renamed) == len(tensors) else tensors, is_unpaired)


def _as_usual(key: str) -> str:
    # The grouped output projection is a module only with a newer Transformer Engine.
    key = key.replace(".linear_o_group_proj.weight", ".linear_o_group_proj")
    return key.replace(".mtp_model_layer.", f".{MTP_NAME}.")


def normalize_keys(
    tensors: dict[str, Tensor], local_experts: int, is_unpaired: bool = False
) -> dict[str, Tensor]:
    """Return a rank's tensors without ``_extra_state``, and with SequentialMLP's expert keys.

    ``local_experts``, the number on this rank, is needed to split legacy grouped GEMM weights.
    """
    result: dict[str, Tensor] = {}
    for key, tensor in as_gpt_model(_with_usual_keys(tensors), is_unpaired).items():
        if "_extra_state" in key:
            continue
        legacy = "experts.weight" in key and _LEGACY_GROUPED_GEMM.fullmatch(key)
        if legacy and isinstance(tensor, Stored) and len(tensor.shape) == 2 and local_experts:
            limits.enforce("The number of tensors", len(result) + local_experts, limits.TENSORS)
            mlp_prefix, fc_number = legacy.groups()
            result |= _split_legacy_experts(tensor, mlp_prefix, fc_number, local_experts)
        else:
            result[_as_sequential_mlp(key)] = tensor
    return result


@lru_cache(maxsize=1 << 14)  # hundreds of ranks have the same keys
def _as_sequential_mlp(key: str) -> str:
    return _GROUPED_GEMM.sub(r"\1.local_experts.\4.\2.\3", key)


def _with_usual_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the blocks' ``keys_in_rank_files``. Older releases of Megatron have the usual keys."""
    for block in registry.block_classes():
        for usual, other in block.megatron.keys_in_rank_files.items():
            renamed = {key.replace(other, usual): tensor for key, tensor in tensors.items()}
            tensors = renamed if len(renamed) == len(tensors) else tensors
    return tensors


def _split_legacy_experts(
    tensor: Stored, mlp_prefix: str, fc_number: str, experts: int
) -> dict[str, Tensor]:
    """Split legacy grouped GEMM's ``weight1`` or ``weight2`` into a weight for each expert.

    Megatron declares it as hidden x (experts * ffn) or the reverse, but views its memory as
    (experts, in, out). So it is reshaped, and not sliced.
    """
    rows, columns = tensor.shape
    shape = (rows, columns // experts) if fc_number == "1" else (rows // experts, columns)
    by_expert = reshape(tensor, (experts, *shape))
    return {
        f"{mlp_prefix}experts.local_experts.{expert}.linear_fc{fc_number}.weight": transpose(
            select(by_expert, expert)
        )
        for expert in range(experts)
    }
