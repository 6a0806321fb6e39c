"""Joins the ranks' partitions into parameters."""

import math

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import MalformedError, damage_reported
from ckptflow.storage import Place
from ckptflow.stores.base import COPY_AGAIN
from ckptflow.stores.flat import FlatBuffer, unflatten
from ckptflow.stores.zero.records import (
    ModelState,
    Partition,
    as_vector,
    read_model_state,
    read_partition,
)
from ckptflow.tensors.dtypes import FLOATS, values
from ckptflow.tensors.operations import cast, narrow
from ckptflow.tensors.recipes import Shape, Stored, Tensor
from ckptflow.tensors.stream import Reader

_SAMPLE_SIZE = 64  # values of each part of each parameter


def read_partitions(files: list[Place]) -> list[Partition]:
    """Read each rank's partition, refusing ranks that are not of one checkpoint."""
    partitions = [read_partition(path) for path in files]
    first, *others = partitions
    first_dtypes = [group.dtype for group in first.groups]
    for other in others:
        if other.step != first.step:
            raise _build_mismatch_error(other.path, first.path, "it is of another step")
        if other.ranks != first.ranks or [group.dtype for group in other.groups] != first_dtypes:
            raise _build_mismatch_error(
                other.path, first.path, "it has other groups, or other ranks"
            )
    return partitions


def join_stage_1_or_2(model: ModelState, partitions: list[Partition]) -> dict[str, Tensor]:
    """Return the trained parameters of stage 1 or 2.

    The parameters of each optimizer parameter group are flattened into one buffer, and each rank
    has one contiguous range of that buffer.
    """
    first, parameters = partitions[0], {}
    if len(model.groups) != len(first.groups):
        raise _build_mismatch_error(first.path, model.path, "it has another number of groups")
    with Reader() as reader:
        for group_index, shapes in enumerate(model.groups):
            buffer = FlatBuffer(partition.groups[group_index] for partition in partitions)
            paddings = first.paddings[group_index] if group_index < len(first.paddings) else []
            paddings = paddings or [0] * len(shapes)
            surplus = buffer.remaining - sum(map(math.prod, shapes.values())) - sum(paddings)
            # A group is padded so that every rank's partition begins at an even element.
            if len(paddings) != len(shapes) or not 0 <= surplus < 2 * len(partitions):
                outlier = _find_outlier(partitions, group_index)
                raise _build_mismatch_error(
                    outlier, model.path, f"group {group_index} has {surplus:+,} values"
                )
            for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
                parts = buffer.take(math.prod(shape))
                buffer.take(padding)  # discard it
                _compare_with_working(name, parts, model, reader)
                parameters[name] = unflatten(parts, shape)
    return parameters


def _find_outlier(partitions: list[Partition], group: int) -> Place:
    """Return the file whose shard of this parameter group is furthest from the median length."""
    lengths = sorted(partition.groups[group].size for partition in partitions)
    median = lengths[len(lengths) // 2]
    return max(partitions, key=lambda each: abs(each.groups[group].size - median)).path


def _compare_with_working(
    name: str, parts: list[Stored], model: ModelState, reader: Reader
) -> None:
    """Raise unless the start of each fp32 master shard in ``parts`` matches the model file.

    The model file has the working weights, which are the master weights rounded to the training
    dtype. So this finds a shard that is misplaced, or is of another step.
    """
    working = model.module.get(name)
    if working is None or working.dtype not in FLOATS or not working.contiguous:
        return
    if working.size != sum(part.size for part in parts):
        raise CkptflowError(f"{model.path} gives {name} two shapes. {COPY_AGAIN}")
    start = 0
    for part in parts:
        count = min(part.size, _SAMPLE_SIZE)
        rounded = cast(narrow(part, 0, 0, count), working.dtype, name)
        expected = narrow(as_vector(working), 0, start, start + count)
        from_master = values(reader.read(rounded), rounded.dtype).astype(np.float64)
        from_working = values(reader.read(expected), expected.dtype).astype(np.float64)
        if not np.array_equal(from_master, from_working, equal_nan=True):
            raise CkptflowError(
                f"{part.path} holds master weights of {name} that do not round to those in "
                f"{model.path.name}, so it is of another rank, step or run. {COPY_AGAIN} For the "
                f"working weights alone, set source.path to {model.path.name}."
            )
        start += part.size


def join_stage_3(model: ModelState, partitions: list[Partition]) -> dict[str, Tensor]:
    """Return the trained parameters of stage 3.

    Each rank has an equal shard of every parameter, and stores its shards concatenated.
    """
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    shard_sizes = {
        name: _compute_shard_size(shape, len(partitions)) for name, shape in shapes.items()
    }
    buffers = [FlatBuffer(partition.groups) for partition in partitions]
    needed = sum(shard_sizes.values())
    for buffer, partition in zip(buffers, partitions, strict=True):
        if buffer.remaining != needed:
            finding = f"it has {buffer.remaining:,} master weights, not {needed:,}"
            raise _build_mismatch_error(partition.path, model.path, finding)
    parameters = {}
    for name, shape in shapes.items():
        shards = [part for buffer in buffers for part in buffer.take(shard_sizes[name])]
        parameters[name] = _join_without_padding(shards, shape)
    return parameters


def join_frozen_stage_3(model: ModelState, files: list[Place]) -> dict[str, Tensor]:
    """Return the frozen parameters of stage 3, whose shards are in each rank's model file."""
    if not model.frozen:
        return {}
    parts: dict[str, list[Stored]] = {name: [] for name in model.frozen}
    for path in files:
        state = read_model_state(path)
        if (state.step, state.frozen) != (model.step, model.frozen):
            raise _build_mismatch_error(path, model.path, "it is of another step or model")
        with damage_reported(path, "DeepSpeed file"):
            for name, shape in model.frozen.items():
                part = state.frozen_parts.get(name)
                if part is None or part.size != _compute_shard_size(shape, len(files)):
                    raise MalformedError(f"it lacks its share of {name}")
                if part.dtype != model.frozen_parts[name].dtype:
                    raise MalformedError(f"its share of {name} is {part.dtype}")
                parts[name].append(as_vector(part))
    return {name: _join_without_padding(parts[name], shape) for name, shape in model.frozen.items()}


def _compute_shard_size(shape: Shape, ranks: int) -> int:
    """Return the elements in each rank's shard of a parameter, rounded up as ZeRO-3 pads it."""
    return -(-math.prod(shape) // ranks)


def _join_without_padding(parts: list[Stored], shape: Shape) -> Tensor:
    """Concatenate flat shards, drop the padding at their end, and reshape to ``shape``."""
    return unflatten(FlatBuffer(parts).take(math.prod(shape)), shape)


def _build_mismatch_error(path: Place, other: Place, finding: str) -> CkptflowError:
    return CkptflowError(f"{path} does not go with {other.name}: {finding}. {COPY_AGAIN}")
