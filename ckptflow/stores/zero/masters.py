"""Joins the ranks' partitions into parameters."""

import math

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import MalformedError, damage_reported
from ckptflow.storage import Place
from ckptflow.stores.base import COPY_AGAIN
from ckptflow.stores.flat import Flat, shaped
from ckptflow.stores.zero.records import (
    ModelState,
    Partition,
    as_vector,
    read_model_state,
    read_partition,
)
from ckptflow.tensors.dtypes import FLOATS, values
from ckptflow.tensors.recipes import Shape, Stored, Tensor, cast, narrow
from ckptflow.tensors.stream import Reader

_SAMPLE = 64  # values of each part of each parameter


def read_partitions(files: list[Place]) -> list[Partition]:
    first, *others = partitions = list(map(read_partition, files))
    for other in others:
        if other.step != first.step:
            raise _foreign(other.path, first.path, "it is of another step")
        kinds = [[group.dtype for group in each.groups] for each in (first, other)]
        if other.ranks != first.ranks or kinds[0] != kinds[1]:
            raise _foreign(other.path, first.path, "it has other groups, or other ranks")
    return partitions


def before_stage_3(model: ModelState, partitions: list[Partition]) -> dict[str, Tensor]:
    """A group's parameters lie end to end, and each rank has a stretch of that."""
    first, parameters = partitions[0], {}
    if len(model.groups) != len(first.groups):
        raise _foreign(first.path, model.path, "it has another number of groups")
    with Reader() as reader:
        for number, shapes in enumerate(model.groups):
            flat = Flat(partition.groups[number] for partition in partitions)
            paddings = first.paddings[number] if number < len(first.paddings) else []
            paddings = paddings or [0] * len(shapes)
            spare = flat.left - sum(map(math.prod, shapes.values())) - sum(paddings)
            # A group is padded so that every rank's stretch begins at an even element.
            if len(paddings) != len(shapes) or not 0 <= spare < 2 * len(partitions):
                odd = _odd_one_out(partitions, number)
                raise _foreign(odd, model.path, f"group {number} has {spare:+,} values")
            for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
                parts = flat.take(math.prod(shape))
                flat.take(padding)
                _compare_with_working(name, parts, model, reader)
                parameters[name] = shaped(parts, shape)
    return parameters


def _odd_one_out(partitions: list[Partition], group: int) -> Place:
    """The rank whose stretch is furthest from the usual length."""
    lengths = sorted(partition.groups[group].size for partition in partitions)
    usual = lengths[len(lengths) // 2]
    return max(partitions, key=lambda each: abs(each.groups[group].size - usual)).path


def _compare_with_working(
    name: str, parts: list[Stored], model: ModelState, reader: Reader
) -> None:
    """The working weights are the masters, rounded. A few of them show a part that is misplaced."""
    working = model.module.get(name)
    if working is None or working.dtype not in FLOATS or not working.contiguous:
        return
    if working.size != sum(part.size for part in parts):
        raise CkptflowError(f"{model.path} gives {name} two shapes. {COPY_AGAIN}")
    start = 0
    for part in parts:
        count = min(part.size, _SAMPLE)
        rounded = cast(narrow(part, 0, 0, count), working.dtype, name)
        expected = narrow(as_vector(working), 0, start, start + count)
        one, other = (
            values(reader.read(t), t.dtype).astype(np.float64) for t in (rounded, expected)
        )
        if not np.array_equal(one, other, equal_nan=True):
            raise CkptflowError(
                f"{part.path} holds master weights of {name} that do not round to those in "
                f"{model.path.name}, so it is of another rank, step or run. {COPY_AGAIN} For the "
                f"working weights alone, set source.path to {model.path.name}."
            )
        start += part.size


def at_stage_3(model: ModelState, partitions: list[Partition]) -> dict[str, Tensor]:
    """Each rank has an equal share of every parameter, and keeps its shares end to end."""
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    shares = {name: _share(shape, len(partitions)) for name, shape in shapes.items()}
    flats, needed = [Flat(partition.groups) for partition in partitions], sum(shares.values())
    for flat, partition in zip(flats, partitions, strict=True):
        if flat.left != needed:
            finding = f"it has {flat.left:,} master weights, not {needed:,}"
            raise _foreign(partition.path, model.path, finding)
    return {
        name: _unpadded([part for flat in flats for part in flat.take(shares[name])], shape)
        for name, shape in shapes.items()
    }


def frozen_at_stage_3(model: ModelState, files: list[Place]) -> dict[str, Tensor]:
    """They are shared out in the same way, but kept in each rank's model file."""
    parts: dict[str, list[Stored]] = {name: [] for name in model.frozen}
    for path in files if model.frozen else ():
        state = read_model_state(path)
        if (state.step, state.frozen) != (model.step, model.frozen):
            raise _foreign(path, model.path, "it is of another step or model")
        with damage_reported(path, "DeepSpeed file"):
            for name, shape in model.frozen.items():
                part = state.frozen_parts.get(name)
                if part is None or part.size != _share(shape, len(files)):
                    raise MalformedError(f"it lacks its share of {name}")
                if part.dtype != model.frozen_parts[name].dtype:
                    raise MalformedError(f"its share of {name} is {part.dtype}")
                parts[name].append(as_vector(part))
    return {name: _unpadded(parts[name], shape) for name, shape in model.frozen.items()}


def _share(shape: Shape, ranks: int) -> int:
    return -(-math.prod(shape) // ranks)


def _unpadded(parts: list[Stored], shape: Shape) -> Tensor:
    return shaped(Flat(parts).take(math.prod(shape)), shape)


def _foreign(path: Place, other: Place, finding: str) -> CkptflowError:
    return CkptflowError(f"{path} does not go with {other.name}: {finding}. {COPY_AGAIN}")
