"""Tensor operations, mostly under torch's names. Each returns a recipe, and reads no weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.dtypes import FLOATS, ITEM_SIZE
from ckptflow.tensors.recipes import (
    Alternate,
    Cast,
    Computed,
    Concat,
    Encoded,
    Mean,
    MeanRows,
    Noise,
    Rotary,
    Shape,
    Shifted,
    Stack,
    Stored,
    Tensor,
    Zeros,
    dense_strides,
    resized,
)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors that agree in dtype and on every other axis."""
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Concat(parts[0].dtype, shape, tuple(parts), axis)


def alternate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Interleave tensors of one shape along an axis."""
    shape = resized(parts[0].shape, axis, len(parts) * parts[0].shape[axis])
    return Alternate(parts[0].dtype, shape, tuple(parts), axis)


def stack(parts: Sequence[Tensor]) -> Tensor:
    return Stack(parts[0].dtype, (len(parts), *parts[0].shape), tuple(parts))


def mean(parts: Sequence[Tensor]) -> Tensor:
    """Return the elementwise mean of floating-point tensors, in float32 unless one is float64."""
    dtype = "float64" if any(part.dtype == "float64" for part in parts) else "float32"
    return Mean(dtype, parts[0].shape, tuple(parts))


def every(tensor: Tensor, step: int, first: int) -> Tensor:
    """Return ``tensor[first::step]``. Only the recipes that a source produces are supported."""
    shape = resized(tensor.shape, 0, len(range(first, tensor.shape[0], step)))
    match tensor:
        case Stored():
            offset = tensor.offset + first * tensor.strides[0] * ITEM_SIZE[tensor.dtype]
            strides = resized(tensor.strides, 0, tensor.strides[0] * step)
            return replace(tensor, shape=shape, offset=offset, strides=strides)
        case Computed():
            return tensor.sliced(0, first, shape[0], step)
        case Cast():
            return replace(tensor, shape=shape, base=every(tensor.base, step, first))
        case Mean():
            return mean([every(part, step, first) for part in tensor.parts])
        case Concat() if tensor.axis:
            return concat([every(part, step, first) for part in tensor.parts], tensor.axis)
        case Concat():
            kept = []
            for part in tensor.parts:
                if first < part.shape[0]:
                    kept.append(every(part, step, first))
                # Where the next picked row lies in the next part.
                first = (first - part.shape[0]) % step
            return concat(kept)
    raise ValueError(f"rows cannot be picked from a {type(tensor).__name__}")


def narrow(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Return ``tensor[start:stop]`` along an axis. Rotary tensors are cut only between heads."""
    if not tensor.shape or (start, stop) == (0, tensor.shape[axis]):
        return tensor
    shape = resized(tensor.shape, axis, stop - start)
    match tensor:
        case Stored():
            skipped_bytes = start * tensor.strides[axis] * ITEM_SIZE[tensor.dtype]
            return replace(tensor, shape=shape, offset=tensor.offset + skipped_bytes)
        case Concat() if tensor.axis == axis:
            kept = []
            for part in tensor.parts:
                length = part.shape[axis]
                if start < length and stop > 0:
                    kept.append(narrow(part, axis, max(start, 0), min(stop, length)))
                start, stop = start - length, stop - length
            return concat(kept, axis) if kept else Zeros(tensor.dtype, shape)
        case Concat():
            return concat([narrow(part, axis, start, stop) for part in tensor.parts], tensor.axis)
        case Stack() if axis == 0:
            return replace(tensor, shape=shape, parts=tensor.parts[start:stop])
        case Stack():
            return stack([narrow(part, axis - 1, start, stop) for part in tensor.parts])
        case Mean():
            return mean([narrow(part, axis, start, stop) for part in tensor.parts])
        case Encoded() if axis:
            raise ValueError("a quantised matrix can be cut only between its bands")
        case Encoded():
            first_row = tensor.first_row + start * tensor.band_rows
            return replace(tensor, shape=shape, first_row=first_row)
        case Computed():
            return tensor.sliced(axis, start, stop - start)
        case Alternate() if tensor.axis == axis:
            part_count = len(tensor.parts)
            if start % part_count or stop % part_count:
                raise ValueError("alternating tensors cannot be cut within a round")
            slices = [
                narrow(part, axis, start // part_count, stop // part_count) for part in tensor.parts
            ]
            return alternate(slices, axis)
        case Alternate():
            return alternate(
                [narrow(part, axis, start, stop) for part in tensor.parts], tensor.axis
            )
        case Rotary() if axis == 0 and (start % tensor.head_dim or stop % tensor.head_dim):
            raise ValueError("a rotary tensor cannot be cut through a head")
        case MeanRows() if axis == 0:
            return replace(tensor, shape=shape)
        case Rotary() | Cast() | Shifted() | MeanRows():
            return replace(tensor, shape=shape, base=narrow(tensor.base, axis, start, stop))
        case Noise() if axis:
            raise ValueError("noise can be cut only by rows")
        case Noise():
            return replace(tensor, shape=shape, start=tensor.start + start * math.prod(shape[1:]))
        case Zeros():
            return Zeros(tensor.dtype, shape)


def row_multiple(tensor: Tensor) -> int:
    """Return the number of rows between the places where a tensor can be cut, such as a head's."""
    match tensor:
        case Alternate(axis=0):
            return len(tensor.parts)
        case Rotary():
            return math.lcm(tensor.head_dim, row_multiple(tensor.base))
        case Mean():
            return math.lcm(*map(row_multiple, tensor.parts))
        case Cast():
            return row_multiple(tensor.base)
    return 1


def select(tensor: Tensor, index: int) -> Tensor:
    """Return ``tensor[index]``."""
    row = narrow(tensor, 0, index, index + 1)
    match row:
        case Stored():
            return replace(row, shape=row.shape[1:], strides=row.strides[1:])
        case Concat():
            return concat([select(part, 0) for part in row.parts], row.axis - 1)
        case Stack():
            return row.parts[0]
        case Computed():
            return replace(row, shape=row.shape[1:], axes=row.axes[1:])
        case Alternate():
            return alternate([select(part, 0) for part in row.parts], row.axis - 1)
        case Cast() | Shifted():
            return replace(row, shape=row.shape[1:], base=select(row.base, 0))
        case Zeros() | Noise():
            return replace(row, shape=row.shape[1:])
        case Rotary():
            raise ValueError("a rotary tensor cannot be cut through a head")
        case Mean():
            return mean([select(part, 0) for part in row.parts])
        case MeanRows() | Encoded():
            raise ValueError(f"a {type(row).__name__} stays a matrix")


def transpose(tensor: Tensor) -> Tensor:
    """Swap a matrix's axes. Noise has no order worth keeping, so it only changes shape."""
    shape = tensor.shape[::-1]
    match tensor:
        case Stored():
            return replace(tensor, shape=shape, strides=tensor.strides[::-1])
        case Concat():
            return concat([transpose(part) for part in tensor.parts], 1 - tensor.axis)
        case Computed():
            return replace(tensor, shape=shape, axes=tensor.axes[::-1])
        case Stack():
            raise ValueError("stacked vectors cannot be transposed")
        case Alternate():
            return alternate([transpose(part) for part in tensor.parts], 1 - tensor.axis)
        case Cast() | Shifted():
            return replace(tensor, shape=shape, base=transpose(tensor.base))
        case Zeros() | Noise():
            return replace(tensor, shape=shape)
        case Mean():
            return mean([transpose(part) for part in tensor.parts])
        case Rotary() | MeanRows() | Encoded():
            raise ValueError(f"a {type(tensor).__name__} cannot be transposed")


def reshape(tensor: Stored, shape: Shape) -> Stored:
    """View a contiguous stored tensor in another shape of the same size, or raise an error."""
    if not tensor.contiguous or math.prod(shape) != tensor.size:
        raise CkptflowError(f"{tensor.path}: a shape of {tensor.shape} cannot be read as {shape}.")
    return replace(tensor, shape=shape, strides=dense_strides(shape))


def rotary(tensor: Tensor, head_dim: int, to_halves: bool) -> Tensor:
    """Permute each head's rows between the two RoPE conventions. Opposite permutations cancel."""
    if isinstance(tensor, Rotary) and tensor.head_dim == head_dim and tensor.to_halves != to_halves:
        return tensor.base
    return Rotary(tensor.dtype, tensor.shape, tensor, head_dim, to_halves)


def shift(tensor: Tensor, by: int) -> Tensor:
    """Add a constant to every value. Undoing a shift restores the values without any rounding."""
    if isinstance(tensor, Shifted) and tensor.by == -by:
        return tensor.base
    return Shifted(tensor.dtype, tensor.shape, tensor, by) if by else tensor


def cast(tensor: Tensor, dtype: str, name: str) -> Tensor:
    """Return a lazy cast of a floating-point tensor. ``name`` is for the error if it overflows.

    Any other tensor is returned as it is, and so is every tensor if ``dtype`` is "keep".
    """
    if dtype in ("keep", tensor.dtype) or tensor.dtype not in FLOATS:
        return tensor
    if isinstance(tensor, Shifted):
        return shift(cast(tensor.base, dtype, name), tensor.by)
    return Cast(dtype, tensor.shape, tensor, name)
