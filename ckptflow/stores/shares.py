"""One rank's share of a tensor, from the record that a pickled DTensor or ShardedTensor leaves."""

from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import MalformedError, checked_shape, whole_numbers
from ckptflow.containers.chunks import Chunks
from ckptflow.containers.unpickling import StandIn
from ckptflow.tensors.recipes import Shape, Stored


class Slice(NamedTuple):
    """A DTensor's share. Where it lies follows from the ranks before it."""

    tensor: Stored
    axis: int
    replicated: bool  # HSDP: further ranks repeat the first ones
    position: int | None  # among the ranks that divide the tensor, if the mesh says


class Share(NamedTuple):
    whole_shape: Shape
    held: Slice | Chunks


def share_of(key: str, value: Any, path: str) -> Share | None:
    """None for anything but a distributed tensor."""
    match value:
        case StandIn(args=(_, StandIn(name=kind), (_, _, shape, *_), state)):
            if kind.endswith(".DTensor"):
                return _dtensor(key, checked_shape(shape), _attributes(state), path)
            if kind.endswith(".ShardedTensor"):
                return _sharded_tensor(key, checked_shape(shape), state)
    return None


def _attributes(value: Any) -> dict[Any, Any]:
    """Of an object or of its state, which for a class with slots is a pair."""
    state = value.state if isinstance(value, StandIn) else value
    parts = state if isinstance(state, tuple) else (state,)
    return {name: each for part in parts if isinstance(part, dict) for name, each in part.items()}


def _local(key: str, tensor: Any, shape: Shape) -> Stored:
    if not isinstance(tensor, Stored) or (tensor.size and len(tensor.shape) != len(shape)):
        raise MalformedError(f"its part of {key} is no plain tensor of {len(shape)} dimensions")
    return tensor


def _dtensor(key: str, shape: Shape, state: dict[Any, Any], path: str) -> Share:
    local, spec = _local(key, state.get("_local_tensor"), shape), _attributes(state.get("_spec"))
    placements = spec.get("placements")
    if not isinstance(placements, tuple) or not all(isinstance(p, StandIn) for p in placements):
        raise MalformedError(f"{key} has no placements")
    kinds = [placement.name.rpartition(".")[2] for placement in placements[:8]]
    if set(kinds) == {"Replicate"}:
        return Share(shape, [((0,) * len(shape), local)])
    if kinds not in (["Shard"], ["Replicate", "Shard"]):
        raise CkptflowError(
            f"{path}: {key} is placed as ({', '.join(kinds)}), and only FSDP's and HSDP's shards "
            "can be joined from rank files. With tensor parallelism, save with "
            "torch.distributed.checkpoint."
        )
    axis = _attributes(placements[-1]).get("dim")
    if type(axis) is not int or not 0 <= axis < len(shape):
        raise MalformedError(f"{key} is cut along no axis that it has")
    coordinates = _attributes(spec.get("mesh")).get("_coordinate_on_dim")
    position = whole_numbers(coordinates)[-1] if coordinates else None
    return Share(shape, Slice(local, axis, len(kinds) > 1, position))


def _sharded_tensor(key: str, shape: Shape, state: Any) -> Share:
    if not (isinstance(state, tuple) and state and isinstance(state[0], list)):
        raise MalformedError(f"{key} has no list of shards")
    chunks = []
    for shard in map(_attributes, state[0]):
        corner = whole_numbers(_attributes(shard.get("metadata")).get("shard_offsets"))
        if len(corner) != len(shape):
            raise MalformedError(f"a shard of {key} has {len(corner)} offsets")
        chunks.append((corner, _local(key, shard.get("tensor"), shape)))
    return Share(shape, chunks)
