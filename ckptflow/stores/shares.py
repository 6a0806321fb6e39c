"""Parses one rank's shard of a tensor from a pickled DTensor or ShardedTensor."""

from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import MalformedError, checked_shape, whole_numbers
from ckptflow.containers.chunks import Chunks
from ckptflow.containers.unpickling import StandIn
from ckptflow.tensors.recipes import Shape, Stored


class DTensorSlice(NamedTuple):
    """A DTensor's local tensor. Its offset follows from the slices of the ranks before it."""

    tensor: Stored
    axis: int
    replicated: bool  # HSDP: further ranks repeat the first ones
    position: int | None  # among the ranks that divide the tensor, if the mesh says


class LocalShard(NamedTuple):
    whole_shape: Shape
    data: DTensorSlice | Chunks


def parse_local_shard(key: str, value: Any, path: str) -> LocalShard | None:
    """Return the local shard of a DTensor or ShardedTensor, and None for any other value."""
    # Both are pickled as _rebuild_from_type_v2(function, class, args, state), where args begins
    # with the class, the dtype and the whole shape.
    match value:
        case StandIn(args=(_, StandIn(name=class_name), (_, _, shape, *_), state)):
            if class_name.endswith(".DTensor"):
                return _parse_dtensor(key, checked_shape(shape), _get_attributes(state), path)
            if class_name.endswith(".ShardedTensor"):
                return _parse_sharded_tensor(key, checked_shape(shape), state)
    return None


def _get_attributes(value: Any) -> dict[Any, Any]:
    """Return the attributes of an object from a pickle, whose class was not imported.

    ``value`` is its placeholder, or its pickled state: ``__dict__``, or ``(__dict__, slots)`` if
    the class has ``__slots__``.
    """
    state = value.state if isinstance(value, StandIn) else value
    parts = state if isinstance(state, tuple) else (state,)
    attributes: dict[Any, Any] = {}
    for part in parts:
        if isinstance(part, dict):
            attributes.update(part)
    return attributes


def _require_plain_tensor(key: str, tensor: Any, shape: Shape) -> Stored:
    if not isinstance(tensor, Stored) or (tensor.size and len(tensor.shape) != len(shape)):
        raise MalformedError(f"its part of {key} is no plain tensor of {len(shape)} dimensions")
    return tensor


def _parse_dtensor(key: str, shape: Shape, state: dict[Any, Any], path: str) -> LocalShard:
    """Return a rank's shard from a DTensor's pickled attributes. ``shape`` is the whole shape.

    Only replicated tensors and the placements of FSDP and HSDP are accepted.
    """
    local = _require_plain_tensor(key, state.get("_local_tensor"), shape)
    spec = _get_attributes(state.get("_spec"))
    placements = spec.get("placements")
    if not isinstance(placements, tuple) or not all(isinstance(p, StandIn) for p in placements):
        raise MalformedError(f"{key} has no placements")
    # The limit of 8 keeps the message below short.
    placement_names = [placement.name.rpartition(".")[2] for placement in placements[:8]]
    if set(placement_names) == {"Replicate"}:
        return LocalShard(shape, [((0,) * len(shape), local)])
    if placement_names not in (["Shard"], ["Replicate", "Shard"]):
        raise CkptflowError(
            f"{path}: {key} is placed as ({', '.join(placement_names)}), and only FSDP's and "
            "HSDP's shards can be joined from rank files. With tensor parallelism, save with "
            "torch.distributed.checkpoint."
        )
    axis = _get_attributes(placements[-1]).get("dim")
    if type(axis) is not int or not 0 <= axis < len(shape):
        raise MalformedError(f"{key} is cut along no axis that it has")
    coordinates = _get_attributes(spec.get("mesh")).get("_coordinate_on_dim")
    # The last mesh dimension is the sharded one, so this is the index of the rank's shard.
    position = whole_numbers(coordinates)[-1] if coordinates else None
    return LocalShard(
        shape, DTensorSlice(local, axis, replicated=len(placement_names) > 1, position=position)
    )


def _parse_sharded_tensor(key: str, shape: Shape, state: Any) -> LocalShard:
    """Return a rank's chunks from a ShardedTensor's pickled state, whose first item lists them."""
    if not (isinstance(state, tuple) and state and isinstance(state[0], list)):
        raise MalformedError(f"{key} has no list of shards")
    chunks = []
    for shard in map(_get_attributes, state[0]):
        offsets = whole_numbers(_get_attributes(shard.get("metadata")).get("shard_offsets"))
        if len(offsets) != len(shape):
            raise MalformedError(f"a shard of {key} has {len(offsets)} offsets")
        chunks.append((offsets, _require_plain_tensor(key, shard.get("tensor"), shape)))
    return LocalShard(shape, chunks)
