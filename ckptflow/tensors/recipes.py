"""A tensor is a frozen recipe: dtype, shape, and how to get its bytes. Nothing here reads a file.

Slices and transposes are pushed down to the leaves, where they are only offsets and strides. So a
block of any recipe is itself a recipe that names just the bytes that the block needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, force_setattr, replace

from ckptflow.storage import Place
from ckptflow.tensors.dtypes import ITEM_SIZE

Shape = tuple[int, ...]
Form = Literal["fp8", "int4", "mxfp4", "q8_0"]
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


class Mean(Recipe, frozen=True):
    """The elementwise mean of tensors of one shape, summed in their order in float64."""

    parts: tuple[Tensor, ...]


class Encoding(Struct, frozen=True, array_like=True, gc=False):
    """How a matrix is quantised."""

    form: Form
    cell: tuple[int, int]  # the rows and columns that share one scale
    scale_dtype: str  # empty if the scales are stored among the codes
    power_of_two: bool = False  # each scale is rounded up to one


class Encoded(Recipe, frozen=True):
    """Some rows of a matrix, quantised. Each of its own rows is the bytes of one band of cells.

    A band's codes come first and then its scales, so that one read of the matrix gives both.
    """

    base: Tensor  # the whole matrix
    encoding: Encoding
    first_row: int
    band_rows: int
    name: str  # for the message when a value cannot be encoded


class Decoded(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """A quantised matrix: (code's value - zero point) * the scale of the code's cell."""

    form: Form
    codes: Tensor
    scales: Tensor | None  # None if they are stored among the codes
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
    | Mean
    | Encoded
)


def remote_of(path: Place) -> Remote | None:
    """Return what ``Stored.remote`` needs for this file: None if the file is local."""
    return Remote(path.stamp().version) if path.is_remote else None


def stored_in(tensor: Tensor) -> Iterator[Stored]:
    """Yield every view of a file that a recipe reads."""
    match tensor:
        case Stored():
            yield tensor
        case Concat() | Alternate() | Stack() | Mean():
            for part in tensor.parts:
                yield from stored_in(part)
        case Computed():
            for operand in astuple(tensor.matrix):
                if isinstance(operand, Tensor):
                    yield from stored_in(operand)
        case Rotary() | Cast() | Shifted() | MeanRows() | Encoded():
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
