"""A tensor is a frozen recipe: dtype, shape, and how to get its bytes. Nothing here reads a file.

Slices and transposes are pushed down to the leaves, where they are only offsets and strides. So a
block of any recipe is itself a recipe that names just the bytes that the block needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, force_setattr, replace

from ckptflow.base.errors import CkptflowError
from ckptflow.storage import Place
from ckptflow.tensors.dtypes import FLOATS, ITEM_SIZE

Shape = tuple[int, ...]
T = TypeVar("T")


@lru_cache(maxsize=1 << 14, typed=True)
def interned(value: T) -> T:
    """Return one shared object for all equal values, to save memory."""
    return value


class Recipe(Struct, frozen=True, tag=True, array_like=True, gc=False):
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]


class Extent(Struct, frozen=True, array_like=True, gc=False):
    """A byte range of a file."""

    offset: int
    length: int
    crc: int = 0  # its CRC-32, where one is known

    def __post_init__(self) -> None:
        force_setattr(self, "offset", interned(self.offset))
        force_setattr(self, "length", interned(self.length))


class Remote(Struct, frozen=True, array_like=True, gc=False):
    """What reading a remote file needs besides its path.

    A header for each tensor would cost a request for each, so most are predicted, and confirmed
    as the data is fetched. These offsets count from the start of ``Stored.checksummed``.
    """

    version: str
    predicted: tuple[Extent, ...] = ()
    crc_at: int = 0  # where the data's own CRC is, if that was not read either


class Stored(Recipe, frozen=True):
    """A strided view of a file. The offset is in bytes, the strides in elements."""

    path: str
    offset: int
    strides: Shape
    # For data that headers interrupt: from each position on, skip that many more bytes.
    gaps: tuple[tuple[int, int], ...] = ()
    checksummed: Extent | None = None  # the enclosing byte range, if the file has a CRC of it
    remote: Remote | None = None

    def __post_init__(self) -> None:
        # Hundreds of ranks of experts make 100,000 of these, nearly all with the same few values.
        for name in ("dtype", "shape", "path", "offset", "strides", "remote"):
            force_setattr(self, name, interned(getattr(self, name)))

    @property
    def contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(length == 1 or stride == dense for length, stride, dense in axes)

    @property
    def span(self) -> int:
        """The number of elements from the first that the view touches to the last."""
        if not self.size:
            return 0
        return 1 + sum(
            (length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)
        )


class Concat(Recipe, frozen=True):
    parts: tuple[Tensor, ...]
    axis: int


class Rotary(Recipe, frozen=True):
    """Each head's rows, permuted between adjacent pairs (Meta) and two halves (Hugging Face)."""

    base: Tensor
    head_dim: int
    to_halves: bool


class Cast(Recipe, frozen=True):
    base: Tensor
    name: str  # for the message when a value overflows


class Alternate(Recipe, frozen=True):
    """Tensors of one shape, interleaved along an axis one index at a time."""

    parts: tuple[Tensor, ...]
    axis: int


class Shifted(Recipe, frozen=True):
    """Each value plus a constant, rounded to the same dtype."""

    base: Tensor
    by: int


class Stack(Recipe, frozen=True):
    """Tensors of one shape, along a new first axis."""

    parts: tuple[Tensor, ...]


class Decoded(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """A quantised matrix: (code's value - zero point) * the scale of the code's cell."""

    form: Literal["fp8", "int4", "mxfp4"]
    codes: Tensor
    scales: Tensor
    cell: tuple[int, int]  # the rows and columns that share one scale
    zero_points: Tensor | None = None


class Merged(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """A matrix plus ``scale * left @ right``; with no ``left``, plus ``scale * right``."""

    base: Tensor
    left: Tensor | None
    right: Tensor
    scale: float
    update_dtype: str = "float32"  # what is added is first rounded to this
    magnitudes: Tensor | None = None  # DoRA: the norm that each row of the sum is rescaled to
    of_columns: bool = False  # the magnitudes are of columns, not of rows


class Computed(Recipe, frozen=True):
    """A strided view of a matrix that is computed, in float32."""

    matrix: Decoded | Merged
    axes: Shape = (0, 1)  # the matrix's axis for each of the view's
    starts: Shape = (0, 0)  # starts and steps are indexed by the matrix's axes
    steps: Shape = (1, 1)

    def sliced(self, axis: int, first: int, length: int, step: int = 1) -> Computed:
        """Return a view of ``length`` indices of an axis, from ``first`` and ``step`` apart."""
        matrix_axis = self.axes[axis]
        return replace(
            self,
            shape=resized(self.shape, axis, length),
            starts=resized(
                self.starts, matrix_axis, self.starts[matrix_axis] + first * self.steps[matrix_axis]
            ),
            steps=resized(self.steps, matrix_axis, self.steps[matrix_axis] * step),
        )


class Zeros(Recipe, frozen=True):
    pass


class MeanRows(Recipe, frozen=True):
    """A matrix in which every row is the mean of the rows of ``base``."""

    base: Tensor


class Noise(Recipe, frozen=True):
    """Seeded normal values: the range of an endless sequence that begins at ``start``."""

    seed: int
    mean: float
    deviation: float
    start: int = 0


Tensor = (
    Stored
    | Concat
    | Alternate
    | Stack
    | Rotary
    | Cast
    | Shifted
    | Computed
    | Zeros
    | Noise
    | MeanRows
)


def remote_of(path: Place) -> Remote | None:
    """Return what ``Stored.remote`` needs for this file: None if the file is local."""
    return Remote(path.stamp().version) if path.is_remote else None


def stored_in(tensor: Tensor) -> Iterator[Stored]:
    """Yield every view of a file that a recipe reads."""
    match tensor:
        case Stored():
            yield tensor
        case Concat() | Alternate() | Stack():
            for part in tensor.parts:
                yield from stored_in(part)
        case Computed():
            for operand in astuple(tensor.matrix):
                if isinstance(operand, Tensor):
                    yield from stored_in(operand)
        case Rotary() | Cast() | Shifted() | MeanRows():
            yield from stored_in(tensor.base)


def dense_strides(shape: Shape) -> Shape:
    """Return the strides of a contiguous row-major tensor, in elements."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return tuple(reversed(strides))


def rows(shape: Shape) -> int:
    """Return the length of the first axis. A scalar counts as one row."""
    return shape[0] if shape else 1


def resized(shape: Shape, axis: int, length: int) -> Shape:
    """Return the shape with the length of one axis replaced."""
    return (*shape[:axis], length, *shape[axis + 1 :])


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
        case MeanRows():
            raise ValueError("padding rows stay a matrix")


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
        case Rotary() | MeanRows():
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
