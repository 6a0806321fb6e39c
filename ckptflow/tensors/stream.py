"""Turns recipes into bytes, a block at a time, in reused buffers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np
from zlib_ng import zlib_ng

from ckptflow.base.errors import CkptflowError
from ckptflow.storage import budget
from ckptflow.storage.files import BLOCK_BYTES, OpenFiles
from ckptflow.tensors import quantizing
from ckptflow.tensors.blocking import blocks
from ckptflow.tensors.casting import as_floats, cast_into
from ckptflow.tensors.computing import MatrixEvaluator, look_up_decoded
from ckptflow.tensors.crc_log import CrcLog
from ckptflow.tensors.dtypes import ITEM_SIZE, RAW_BITS_DTYPE, Array, as_bytes, numpy_dtype, values
from ckptflow.tensors.noise import generate_noise
from ckptflow.tensors.operations import narrow
from ckptflow.tensors.prefetch import BUFFER_BYTES, Prefetcher, Step, headers_to_confirm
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
    Shifted,
    Stack,
    Stored,
    Tensor,
    Zeros,
    stored_in,
)

_WORTH_A_SEEK = 16 << 10


def _unwrap_block(block: Tensor) -> Tensor:
    """Return the block without its casts, rotary permutation and padding rows."""
    match block:
        case Cast(base=inner) | Rotary(base=inner) | Concat(parts=(inner, MeanRows())):
            return _unwrap_block(inner)
    return block


class Reader:
    """Evaluates recipes for one thread. Arrays hold raw bits; see ``dtypes.values``."""

    def __init__(self, log: CrcLog | None = None, prefetcher: Prefetcher | None = None) -> None:
        self.underflows = 0  # non-zero values that a cast made zero
        self._log = log
        self._files = OpenFiles()
        self._prefetcher = prefetcher or Prefetcher()
        self._reservation = ExitStack()
        self._evaluator = MatrixEvaluator()
        self._buffers: dict[object, Array] = {}
        self._shared_block: tuple[Tensor, Array] | None = None  # set during ``borrow_both``
        self._mean_rows: dict[Tensor, Array] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()
        self._evaluator.close()
        self._reservation.close()

    def in_blocks(self, groups: Sequence[tuple[Tensor, ...]]) -> Iterator[Step[int]]:
        """Cut each tuple of same-shaped tensors into matching blocks, for ``borrow`` to read.

        Yield (the tuple's index, one block of each tensor). Remote files are prefetched meanwhile.
        """
        steps = (
            (index, matching_blocks)
            for index, group in enumerate(groups)
            for matching_blocks in blocks(*group)
        )
        leaves = (leaf for group in groups for tensor in group for leaf in stored_in(tensor))
        if not any(leaf.remote for leaf in leaves):
            return steps
        if not budget.is_held():
            self._reservation.enter_context(budget.reserved(BUFFER_BYTES))
        return self._prefetcher.prefetch(steps)

    def stream(self, tensor: Tensor) -> Iterator[Array]:
        """Yield the tensor's blocks in order. Each one overwrites the one before."""
        for block in self._row_blocks(tensor):
            yield self.borrow(block, "stream")

    def pairs(self, first: Tensor, second: Tensor) -> Iterator[tuple[Array, Array]]:
        """Yield the matching blocks of two tensors of one shape."""
        for _, (one, other) in self.in_blocks([(first, second)]):
            yield self.borrow(one, "first"), self.borrow(other, "second")

    def read(self, tensor: Tensor) -> Array:
        """Return the whole tensor in new memory, as unsigned integers that have its bits."""
        flat, done = np.empty(tensor.size, RAW_BITS_DTYPE[tensor.dtype]), 0
        for block in self._row_blocks(tensor):
            self._fill(block, flat[done : done + block.size].reshape(block.shape), depth=0)
            done += block.size
        return flat.reshape(tensor.shape)

    def _row_blocks(self, tensor: Tensor) -> Iterator[Tensor]:
        """Cut one tensor into blocks of a few rows, without reading them."""
        return (block for _index, (block,) in self.in_blocks([(tensor,)]))

    def borrow_both(self, first: Tensor, second: Tensor) -> tuple[Array, Array]:
        """Return two blocks that differ only by casts, rotary order or padding, from one read."""
        shared = _unwrap_block(second)
        self._shared_block = shared, self.borrow(shared, "shared")
        try:
            first_bits = self.borrow(first, "first")
            underflows = self.underflows
            second_bits = self.borrow(second, "second")
            self.underflows = underflows  # the same values must not be counted twice
        finally:
            self._shared_block = None
        return first_bits, second_bits

    def borrow(self, block: Tensor, slot: object, depth: int = 0) -> Array:
        """Read a block into the reusable buffer named ``slot``, and return a view of its bits.

        The view is valid until that slot is used again. ``depth`` is the number of the first buffer
        that is free for intermediate results.
        """
        if self._shared_block and block == self._shared_block[0]:
            return self._shared_block[1]
        out = self.scratch(slot, block.dtype, block.shape)
        self._fill(block, out, depth)
        return out

    def scratch(self, slot: object, dtype: str, shape: tuple[int, ...]) -> Array:
        """Return an uninitialised array in the buffer named ``slot``, which grows as needed."""
        size = math.prod(shape) * ITEM_SIZE[dtype]
        if slot not in self._buffers or len(self._buffers[slot]) < size:
            self._buffers[slot] = np.empty(size, np.uint8)
        return self._buffers[slot][:size].view(RAW_BITS_DTYPE[dtype]).reshape(shape)

    def _fill(self, tensor: Tensor, out: Array, depth: int) -> None:
        """Evaluate a recipe into ``out``. ``depth`` names the first free intermediate buffer."""
        match tensor:
            case _ if self._shared_block and tensor == self._shared_block[0]:
                out[...] = self._shared_block[1]
            case Stored():
                self._fill_stored(tensor, out)
            case Concat():
                start, leading_axes = 0, (slice(None),) * tensor.axis
                for part in tensor.parts:
                    stop = start + part.shape[tensor.axis]
                    self._fill(part, out[(*leading_axes, slice(start, stop))], depth)
                    start = stop
            case Alternate():
                leading_axes, part_count = (slice(None),) * tensor.axis, len(tensor.parts)
                for index, part in enumerate(tensor.parts):
                    self._fill(part, out[(*leading_axes, slice(index, None, part_count))], depth)
            case Stack():
                for index, part in enumerate(tensor.parts):
                    self._fill(part, out[index], depth)
            case Computed():
                self._evaluator.fill(tensor, out, partial(self._read_operand, depth))
            case Shifted():
                numbers = values(self.borrow(tensor.base, depth, depth + 1), tensor.dtype)
                shifted = numbers.astype(np.float64) + tensor.by
                values(out, tensor.dtype)[...] = shifted.astype(numbers.dtype)
            case Rotary():
                base = self.borrow(tensor.base, depth, depth + 1)
                half = tensor.head_dim // 2
                head_shape = (half, 2) if tensor.to_halves else (2, half)
                permuted = base.reshape(-1, *head_shape, *tensor.shape[1:]).swapaxes(1, 2)
                out.reshape(permuted.shape)[...] = permuted  # splitting an axis always gives a view
            case Cast():
                self._fill_cast(tensor, out, depth)
            case Mean():
                self._fill_mean(tensor, out, depth)
            case Encoded():
                operand, skipped_rows = quantizing.find_operand(tensor)
                quantizing.fill(tensor, out, self.borrow(operand, depth, depth + 1)[skipped_rows:])
            case Zeros():
                out[...] = 0
            case Noise():
                out[...] = generate_noise(tensor)
            case MeanRows():
                out[...] = self._mean_row(tensor.base, depth)

    def _fill_cast(self, tensor: Cast, out: Array, depth: int) -> None:
        base, read = tensor.base, partial(self._read_operand, depth)
        if not (isinstance(base, Computed) and look_up_decoded(base, tensor.dtype, out, read)):
            self.underflows += cast_into(out, self.borrow(base, depth, depth + 1), tensor)

    def _fill_mean(self, tensor: Mean, out: Array, depth: int) -> None:
        """Add the parts up one at a time, so that memory does not grow with their number."""
        total = np.full(tensor.shape, -0.0)  # unlike 0, this keeps the sign of a sum of zeros
        with np.errstate(all="ignore"):
            for part in tensor.parts:
                total += as_floats(self.borrow(part, depth, depth + 1), part.dtype)
            total /= len(tensor.parts)
            total[np.isnan(total)] = np.nan  # processors differ in the bits of a computed NaN
            values(out, tensor.dtype)[...] = total

    def _mean_row(self, matrix: Tensor, depth: int) -> Array:
        """Return the mean of a matrix's rows. They are added in order, so any machine agrees."""
        if matrix not in self._mean_rows:
            # These rows are also read as weights, and that read is the one to log and count.
            log, underflows = self._log, self.underflows
            self._log = None
            total = np.zeros(matrix.shape[1:])
            with np.errstate(all="ignore"):
                for (block,) in blocks(matrix):
                    for row in values(self._read_operand(depth, block), matrix.dtype):
                        total += row.astype(np.float64)
                mean = (total / matrix.shape[0]).astype(numpy_dtype(matrix.dtype))
            mean[np.isnan(mean)] = np.nan  # processors differ in the bits of a computed NaN
            self._log, self.underflows = log, underflows
            self._mean_rows[matrix] = mean.view(RAW_BITS_DTYPE[matrix.dtype])
        return self._mean_rows[matrix]

    def _read_operand(self, depth: int, tensor: Tensor) -> Array:
        """Read a tensor into new memory. ``depth`` names the first free intermediate buffer."""
        out = np.empty(tensor.shape, RAW_BITS_DTYPE[tensor.dtype])
        self._fill(tensor, out, depth)
        return out

    def _fill_stored(self, tensor: Stored, out: Array) -> None:
        """Read a strided view of a file into ``out``.

        A contiguous view is read directly. A small one with small gaps is read whole, gaps
        included, and then gathered. Any other is split along its outermost axis, and read piece by
        piece.
        """
        if out.flags.c_contiguous and tensor.contiguous:
            self._read_into(tensor, as_bytes(out), logged=True)
            return
        item_size, span = ITEM_SIZE[tensor.dtype], tensor.span
        # The outermost axis in the file is the one with the largest stride.
        axis = max(
            range(out.ndim), key=lambda index: (tensor.shape[index] > 1, tensor.strides[index])
        )
        length, stride = tensor.shape[axis], tensor.strides[axis]
        gap_bytes = (length * stride - span) * item_size if length > 1 else 0
        if span * item_size <= 2 * BLOCK_BYTES and gap_bytes < _WORTH_A_SEEK:
            raw = self.scratch("span", tensor.dtype, (span,))
            self._read_into(tensor, as_bytes(raw), logged=tensor.contiguous)
            strides = [
                axis_stride * item_size if axis_length > 1 else 0
                for axis_length, axis_stride in zip(out.shape, tensor.strides, strict=True)
            ]
            out[...] = np.ndarray(tensor.shape, raw.dtype, raw, strides=strides)
            return
        # Read one index at a time to skip large gaps. Otherwise halve the view until it is small.
        step = 1 if gap_bytes >= _WORTH_A_SEEK else (length + 1) // 2
        for start in range(0, length, step):
            stop = min(start + step, length)
            window = out[(*(slice(None),) * axis, slice(start, stop))]
            self._fill(narrow(tensor, axis, start, stop), window, 0)

    def _read_into(self, tensor: Stored, memory: memoryview, logged: bool) -> None:
        """Fill ``memory`` from the tensor's offset on, skipping the headers in its ``gaps``.

        With ``logged``, record the CRC of what is read, so that checking the source can reuse it.
        """
        position = tensor.offset
        if tensor.remote:
            self._confirm_headers(tensor, position, position + len(memory))
        while memory:
            skipped = sum(size for start, size in tensor.gaps if start <= position)
            until_gap = next(
                (start - position for start, _ in tensor.gaps if start > position), None
            )
            bytes_read = self._read_some(tensor, memory[:until_gap], position + skipped)
            if logged and self._log and tensor.checksummed:
                self._log.add(tensor.path, position, memory[:bytes_read])
            memory, position = memory[bytes_read:], position + bytes_read

    def _read_some(self, tensor: Stored, memory: memoryview, offset: int) -> int:
        """Read at least one byte at the offset, and return how many were read."""
        path = tensor.path
        try:
            if tensor.remote:
                bytes_read = self._prefetcher.read_into(path, tensor.remote.version, memory, offset)
            else:
                bytes_read = self._files[path].read_into(memory, offset)
        except FileNotFoundError:
            raise CkptflowError(f"{path} changed while it was being read: it is gone.") from None
        if not bytes_read:
            raise CkptflowError(f"{path} changed while it was being read: it now ends too early.")
        return bytes_read

    def _confirm_headers(self, tensor: Stored, start: int, stop: int) -> None:
        """Check the predicted headers next to a byte range, and log the CRC stored after it."""

        def read_exactly(offset: int, length: int) -> memoryview:
            memory, done = memoryview(bytearray(length)), 0
            while done < length:
                done += self._read_some(tensor, memory[done:], offset + done)
            return memory

        for header in headers_to_confirm(tensor, start, stop):
            if zlib_ng.crc32(read_exactly(header.offset, header.length)) != header.crc:
                raise CkptflowError(
                    f"{tensor.path} has an unexpected header at byte {header.offset:,}. It is "
                    "damaged, or can only be read from a disk. Download it, and try that."
                )
        member = tensor.checksummed
        crc_at = tensor.remote.crc_at if tensor.remote else 0
        if self._log and member and crc_at and stop == member.offset + member.length:
            self._log.add(
                tensor.path, member.offset + crc_at, read_exactly(member.offset + crc_at, 4)
            )
