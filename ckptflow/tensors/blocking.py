"""Cuts tensors into the blocks in which they are read."""

import math
from collections.abc import Iterator

from ckptflow.base import limits
from ckptflow.storage.files import BLOCK_BYTES
from ckptflow.tensors.operations import narrow, row_multiple, select
from ckptflow.tensors.recipes import (
    Alternate,
    Cast,
    Computed,
    Concat,
    Encoded,
    Mean,
    Stored,
    Tensor,
)

# Each block of a transposed matrix has values from all over its file, so those blocks are few.
_TRANSPOSED_BLOCK_BYTES = 8 << 20


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut tensors of one shape into matching blocks, in row-major order.

    A matrix within ``limits.AXIS`` keeps its rows whole, so that columns can be cut from a block.
    """
    shape, largest = tensors[0].shape, max(tensor.nbytes for tensor in tensors)
    if largest <= BLOCK_BYTES:
        if largest:
            yield tensors
        return
    row_bytes = largest // shape[0]
    is_wide = len(shape) > 2 or (shape[-1] > limits.AXIS and not isinstance(tensors[0], Encoded))
    if row_bytes > BLOCK_BYTES and is_wide:
        for index in range(shape[0]):
            yield from blocks(*(select(tensor, index) for tensor in tensors))
        return
    multiple = math.lcm(*map(row_multiple, tensors))
    block_bytes = _TRANSPOSED_BLOCK_BYTES if any(map(_is_transposed, tensors)) else BLOCK_BYTES
    rows_per_block = max(block_bytes // row_bytes // multiple, 1) * multiple
    for start in range(0, shape[0], rows_per_block):
        yield tuple(
            narrow(tensor, 0, start, min(start + rows_per_block, shape[0])) for tensor in tensors
        )


def _is_transposed(tensor: Tensor) -> bool:
    """Return whether a matrix is stored or computed in column-major order."""
    match tensor:
        case Stored():
            return len(tensor.shape) == 2 and tensor.strides[0] < tensor.strides[1]
        case Computed():
            return tensor.axes == (1, 0)
        case Concat() | Alternate() | Mean():
            return _is_transposed(tensor.parts[0])
        case Cast():
            return _is_transposed(tensor.base)
    return False
