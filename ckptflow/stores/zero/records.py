"""Reads and validates DeepSpeed's model state files and optimizer state files."""

from typing import Any, NamedTuple

import msgspec

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers import read_tree
from ckptflow.containers.base import MalformedError, checked_shape, damage_reported
from ckptflow.containers.state_dict import flatten, skipped_tensors_note
from ckptflow.containers.unpickling import StandIn
from ckptflow.storage import Place
from ckptflow.stores.base import require_own_rank
from ckptflow.tensors.operations import reshape
from ckptflow.tensors.recipes import Shape, Stored

Shapes = dict[str, Shape]
# Any other entry with tensors is the training script's own, which DeepSpeed calls client state.
_DEEPSPEED_ENTRIES = ("module", "frozen_param_fragments", "data_sampler")


class ModelState(NamedTuple):
    path: Place
    module: dict[str, Stored]  # the working weights; at stage 3, empty but for the buffers
    groups: list[Shapes]  # the trained parameters, in the order of their masters
    frozen: Shapes
    frozen_parts: dict[str, Stored]
    aliases: dict[str, str]
    buffers: set[str]
    step: int | None
    notes: list[str]  # on tensors that the training script saved beside the model


class Partition(NamedTuple):
    """One rank's partition of the master weights."""

    path: Place
    ranks: int
    groups: list[Stored]
    paddings: list[list[int]]  # after each parameter of each group
    step: int | float | None  # or a CRC of it: good only for comparing


def read_model_state(path: Place) -> ModelState:
    """Parse a DeepSpeed ``*_model_states.pt``, refusing model parallelism and AutoEP."""
    tree = read_tree(path)
    require_own_rank(path)
    with damage_reported(path, "DeepSpeed file"):
        state = _require_dict(tree, "the file")
        if state.get("ds_autoep_layers") or state.get("autoep_layers"):
            raise CkptflowError(
                f"{path} was saved with DeepSpeed's AutoEP, which is not supported."
            )
        if state.get("mp_world_size") not in (None, 1):
            raise CkptflowError(f"{path} was saved with model parallelism, which is not supported.")
        module = flatten(_require_dict(state.get("module"), "module"), path)
        if not module and not state.get("param_shapes"):
            raise MalformedError("it holds no tensors")
        param_groups = msgspec.convert(state.get("param_shapes") or [], list[Any])
        limits.enforce(f"The number of groups in {path}", len(param_groups), limits.REPEATS)
        frozen_fragments = _require_dict(
            state.get("frozen_param_fragments") or {}, "frozen_param_fragments"
        )
        return ModelState(
            path,
            module,
            groups=[_parse_shapes(group) for group in param_groups],
            frozen=_parse_shapes(state.get("frozen_param_shapes") or {}),
            frozen_parts=flatten(frozen_fragments, path),
            aliases=_find_unlisted_ties(module)
            | _parse_shared_params(state.get("shared_params") or {}),
            buffers=set(msgspec.convert(state.get("buffer_names") or [], list[str])),
            step=msgspec.convert(state.get("global_steps"), int | None),
            notes=skipped_tensors_note(
                {k: v for k, v in state.items() if k not in _DEEPSPEED_ENTRIES}
            ),
        )


def read_partition(path: Place) -> Partition:
    """Parse one rank's ``*_optim_states.pt`` for its shards of the fp32 master weights."""
    tree = read_tree(path)
    require_own_rank(path)
    with damage_reported(path, "DeepSpeed file"):
        state = _require_dict(
            _require_dict(tree, "the file").get("optimizer_state_dict"), "its optimizer"
        )
        # Stage 3 uses the first key, and stages 1 and 2 the second.
        groups = state.get("fp32_flat_groups") or state.get("single_partition_of_fp32_groups")
        if not isinstance(groups, list) or not all(isinstance(g, Stored) for g in groups):
            raise CkptflowError(
                f"{path} holds no master weights, as when they are offloaded to NVMe. "
                "Have the trainer save the 16-bit weights."
            )
        if len({group.dtype for group in groups}) > 1:
            raise MalformedError("its master weights have several dtypes")
        rank_counts = msgspec.convert(state.get("partition_count"), int | list[int])
        rank_counts = rank_counts if isinstance(rank_counts, list) else [rank_counts]
        if len(set(rank_counts)) != 1 or not 0 < rank_counts[0] <= limits.RANKS:
            raise MalformedError("it records no single number of ranks")
        paddings = msgspec.convert(state.get("param_alignment_paddings") or [], list[list[int]])
        if any(count < 0 for group in paddings for count in group):
            raise MalformedError("a padding is negative")
        return Partition(
            path,
            rank_counts[0],
            list(map(as_vector, groups)),
            paddings,
            _find_optimizer_step(state),
        )


def as_vector(tensor: Stored) -> Stored:
    return reshape(tensor, (tensor.size,))


def _require_dict(value: Any, what: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise MalformedError(f"{what} is no dict")
    return value


def _parse_shapes(sizes: Any) -> Shapes:
    named = msgspec.convert(sizes, dict[str, Any])
    shapes = {}
    for name, size in named.items():
        is_torch_size = isinstance(size, StandIn) and size.args
        shapes[name] = checked_shape(size.args[0] if is_torch_size else size)
    return shapes


def _parse_shared_params(listed: Any) -> dict[str, str]:
    """Map each tied parameter to its owner. Early DeepSpeed releases save a list of pairs."""
    return dict(msgspec.convert(listed, dict[str, str] | list[tuple[str, str]]))


def _find_unlisted_ties(module: dict[str, Stored]) -> dict[str, str]:
    """Find tied weights by their shared storage, for ties that ``shared_params`` leaves out.

    Map the name of each tensor that is the same view as an earlier one to the earlier name.
    """
    first_names: dict[Stored, str] = {}
    ties = {}
    for name, tensor in module.items():
        if tensor.size:
            first_name = first_names.setdefault(tensor, name)
            if first_name != name:
                ties[name] = first_name
    return ties


def _find_optimizer_step(state: dict[Any, Any]) -> int | float | None:
    """Return a value by which to check that all ranks saved at the same optimizer step.

    That is the inner optimizer's step count or, if the count is a tensor, the CRC of its bytes,
    which saves a read. Return None if neither is recorded.
    """
    match state.get("base_optimizer_state") or state.get("optimizer_state_dict"):
        case {"state": {0: {"step": Stored() as step}}} if step.checksummed:
            return step.checksummed.crc
        case {"state": {0: {"step": int() | float() as step}}}:
            return step
    return None
