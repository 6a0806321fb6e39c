"""Turns recipes into bytes, a block at a time, in buffers that are used again and again."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np
from zlib_ng import zlib_ng

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick
from ckptflow.storage import Place
from ckptflow.storage.files import BLOCK_BYTES, OpenFiles
from ckptflow.tensors.casting import cast_into
from ckptflow.tensors.computing import Computer
from ckptflow.tensors.dtypes import BITS, ITEM_SIZE, Array, as_bytes, numpy_dtype, values
from ckptflow.tensors.noise import noise
from ckptflow.tensors.prefetch import Prefetcher, Step, to_confirm
from ckptflow.tensors.recipes import (
    Alternate,
    Cast,
    Computed,
    Concat,
    Extent,
    MeanRows,
    Noise,
    Rotary,
    Shifted,
    Stack,
    Stored,
    Tensor,
    Zeros,
    narrow,
    remote_of,
    select,
    stored_in,
)

_WORTH_A_SEEK = 16 << 10
# Each block of a transposed matrix has values from all over its file, so those blocks are few.
_TRANSPOSED_BLOCK_BYTES = 8 << 20


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut tensors of one shape into matching blocks, in row-major order.

    A matrix that any family could hold keeps its rows whole, so that columns can be cut from it.
    """
    shape, largest = tensors[0].shape, max(tensor.nbytes for tensor in tensors)
    if largest <= BLOCK_BYTES:
        if largest:
            yield tensors
        return
    row_bytes = largest // shape[0]
    if row_bytes > BLOCK_BYTES and (len(shape) > 2 or shape[-1] > limits.AXIS):
        for index in range(shape[0]):
            yield from blocks(*(select(tensor, index) for tensor in tensors))
        return
    unit = math.lcm(*map(_row_unit, tensors))
    size = _TRANSPOSED_BLOCK_BYTES if any(map(_by_columns, tensors)) else BLOCK_BYTES
    step = max(size // row_bytes // unit, 1) * unit
    for start in range(0, shape[0], step):
        yield tuple(narrow(tensor, 0, start, min(start + step, shape[0])) for tensor in tensors)


def _by_columns(tensor: Tensor) -> bool:
    match tensor:
        case Stored():
            return len(tensor.shape) == 2 and tensor.strides[0] < tensor.strides[1]
        case Computed():
            return tensor.axes == (1, 0)
        case Concat() | Alternate():
            return _by_columns(tensor.parts[0])
        case Cast():
            return _by_columns(tensor.base)
    return False


def _row_unit(tensor: Tensor) -> int:
    if isinstance(tensor, Alternate) and tensor.axis == 0:
        return len(tensor.parts)
    if isinstance(tensor, Rotary):
        return math.lcm(tensor.head_dim, _row_unit(tensor.base))
    return _row_unit(tensor.base) if isinstance(tensor, Cast) else 1


def _core(block: Tensor) -> Tensor:
    match block:
        case Cast(base=inner) | Rotary(base=inner) | Concat(parts=(inner, MeanRows())):
            return _core(inner)
    return block


class CrcLog:
    """The CRC of each unbroken run of reads, so that checking a zip's CRCs needs no second read."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, int], Extent] = {}  # by file, and where the run ends

    def add(self, path: str, offset: int, data: memoryview) -> None:
        run = self._runs.pop((path, offset), Extent(offset, 0))
        longer = Extent(run.offset, run.length + len(data), zlib_ng.crc32(data, run.crc))
        self._runs[path, offset + len(data)] = longer

    def by_file(self) -> dict[str, list[Extent]]:
        runs: dict[str, list[Extent]] = {}
        for (path, _), run in self._runs.items():
            runs.setdefault(path, []).append(run)
        return runs


class Reader:
    """Evaluates recipes for one thread. Arrays hold raw bits; see ``dtypes.values``."""

    def __init__(self, log: CrcLog | None = None) -> None:
        self.underflows = 0  # non-zero values that a cast made zero
        self._log = log
        self._files, self._remote_files, self._computer = OpenFiles(), Prefetcher(), Computer()
        self._buffers: dict[object, Array] = {}
        self._at_hand: tuple[Tensor, Array] | None = None
        self._mean_rows: dict[Tensor, Array] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()
        self._computer.close()

    def in_blocks(self, groups: Sequence[tuple[Tensor, ...]]) -> Iterator[Step[int]]:
        """The matching blocks of each group in turn, with its number. ``borrow`` reads them."""
        steps = ((n, each) for n, group in enumerate(groups) for each in blocks(*group))
        leaves = (leaf for group in groups for tensor in group for leaf in stored_in(tensor))
        return self._remote_files.in_turn(steps) if any(leaf.remote for leaf in leaves) else steps

    def stream(self, tensor: Tensor) -> Iterator[Array]:
        """Each block in turn; one is overwritten by the next."""
        for _, (block,) in self.in_blocks([(tensor,)]):
            yield self.borrow(block, "stream")

    def pairs(self, first: Tensor, second: Tensor) -> Iterator[tuple[Array, Array]]:
        for _, (one, other) in self.in_blocks([(first, second)]):
            yield self.borrow(one, "first"), self.borrow(other, "second")

    def read(self, tensor: Tensor) -> Array:
        """The whole tensor, in memory of its own."""
        flat, done = np.empty(tensor.size, BITS[tensor.dtype]), 0
        for _, (block,) in self.in_blocks([(tensor,)]):
            self._fill(block, flat[done : done + block.size].reshape(block.shape), 0)
            done += block.size
        return flat.reshape(tensor.shape)

    def crc(self, path: str, offset: int, length: int, tick: Tick, crc: int = 0) -> int:
        """Of a stretch of a file, going on from ``crc``."""
        if not length:
            return crc
        stretch = Stored("uint8", (length,), path, offset, (1,), remote=remote_of(Place(path)))
        for block in self.stream(stretch):
            crc = zlib_ng.crc32(as_bytes(block), crc)
            tick(0)
        return crc

    def borrow_both(self, first: Tensor, second: Tensor) -> tuple[Array, Array]:
        """Two blocks that differ only by casts, rotary order or padding, from one read."""
        core = _core(second)
        self._at_hand = core, self.borrow(core, "core")
        try:
            one, underflows = self.borrow(first, "first"), self.underflows
            other, self.underflows = self.borrow(second, "second"), underflows
        finally:
            self._at_hand = None
        return one, other

    def borrow(self, block: Tensor, slot: object, depth: int = 0) -> Array:
        """A block, valid until the slot is used again."""
        if self._at_hand and block == self._at_hand[0]:
            return self._at_hand[1]
        out = self.scratch(slot, block.dtype, block.shape)
        self._fill(block, out, depth)
        return out

    def scratch(self, slot: object, dtype: str, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * ITEM_SIZE[dtype]
        if slot not in self._buffers or len(self._buffers[slot]) < size:
            self._buffers[slot] = np.empty(size, np.uint8)
        return self._buffers[slot][:size].view(BITS[dtype]).reshape(shape)

    def _fill(self, tensor: Tensor, out: Array, depth: int) -> None:
        match tensor:
            case _ if self._at_hand and tensor == self._at_hand[0]:
                out[...] = self._at_hand[1]
            case Stored():
                self._fill_stored(tensor, out)
            case Concat():
                start, before = 0, (slice(None),) * tensor.axis
                for part in tensor.parts:
                    stop = start + part.shape[tensor.axis]
                    self._fill(part, out[(*before, slice(start, stop))], depth)
                    start = stop
            case Alternate():
                before, turns = (slice(None),) * tensor.axis, len(tensor.parts)
                for turn, part in enumerate(tensor.parts):
                    self._fill(part, out[(*before, slice(turn, None, turns))], depth)
            case Stack():
                for index, part in enumerate(tensor.parts):
                    self._fill(part, out[index], depth)
            case Computed():
                self._computer.fill(tensor, out, partial(self._operand, depth))
            case Shifted():
                numbers = values(self.borrow(tensor.base, depth, depth + 1), tensor.dtype)
                shifted = numbers.astype(np.float64) + tensor.by
                values(out, tensor.dtype)[...] = shifted.astype(numbers.dtype)
            case Rotary():
                base, half = self.borrow(tensor.base, depth, depth + 1), tensor.head_dim // 2
                old = (half, 2) if tensor.to_halves else (2, half)
                moved = base.reshape(-1, *old, *tensor.shape[1:]).swapaxes(1, 2)
                out.reshape(moved.shape)[...] = moved  # splitting an axis always gives a view
            case Cast():
                self.underflows += cast_into(
                    out, self.borrow(tensor.base, depth, depth + 1), tensor
                )
            case Zeros():
                out[...] = 0
            case Noise():
                out[...] = noise(tensor)
            case MeanRows():
                out[...] = self._mean_row(tensor.base, depth)

    def _mean_row(self, matrix: Tensor, depth: int) -> Array:
        """Return the mean of a matrix's rows. They are added in order, so any machine agrees."""
        if matrix not in self._mean_rows:
            # These rows are also read as weights, and that read is the one to log and count.
            log, underflows, self._log = self._log, self.underflows, None
            total = np.zeros(matrix.shape[1:])
            with np.errstate(all="ignore"):
                for (block,) in blocks(matrix):
                    for row in values(self._operand(depth, block), matrix.dtype):
                        total += row.astype(np.float64)
                mean = (total / matrix.shape[0]).astype(numpy_dtype(matrix.dtype))
            mean[np.isnan(mean)] = np.nan  # processors differ in the bits of a computed NaN
            self._log, self.underflows = log, underflows
            self._mean_rows[matrix] = mean.view(BITS[matrix.dtype])
        return self._mean_rows[matrix]

    def _operand(self, depth: int, tensor: Tensor) -> Array:
        out = np.empty(tensor.shape, BITS[tensor.dtype])
        self._fill(tensor, out, depth)
        return out

    def _fill_stored(self, tensor: Stored, out: Array) -> None:
        if out.flags.c_contiguous and tensor.contiguous:
            self._read_into(tensor, as_bytes(out), logged=True)
            return
        item, span = ITEM_SIZE[tensor.dtype], tensor.span
        axis = max(range(out.ndim), key=lambda a: (tensor.shape[a] > 1, tensor.strides[a]))
        length, stride = tensor.shape[axis], tensor.strides[axis]
        unused_between = (length * stride - span) * item if length > 1 else 0
        if span * item <= 2 * BLOCK_BYTES and unused_between < _WORTH_A_SEEK:
            raw = self.scratch("span", tensor.dtype, (span,))
            self._read_into(tensor, as_bytes(raw), logged=tensor.contiguous)
            strides = [s * item * (n > 1) for n, s in zip(out.shape, tensor.strides, strict=True)]
            out[...] = np.ndarray(tensor.shape, raw.dtype, raw, strides=strides)
            return
        step = 1 if unused_between >= _WORTH_A_SEEK else (length + 1) // 2
        for start in range(0, length, step):
            stop = min(start + step, length)
            window = out[(*(slice(None),) * axis, slice(start, stop))]
            self._fill(narrow(tensor, axis, start, stop), window, 0)

    def _read_into(self, tensor: Stored, memory: memoryview, logged: bool) -> None:
        position = tensor.offset
        if tensor.remote:
            self._confirm_headers(tensor, position, position + len(memory))
        while memory:
            skipped = sum(size for start, size in tensor.gaps if start <= position)
            room = next((start - position for start, _ in tensor.gaps if start > position), None)
            done = self._read_some(tensor, memory[:room], position + skipped)
            if logged and self._log and tensor.checksummed:
                self._log.add(tensor.path, position, memory[:done])
            memory, position = memory[done:], position + done

    def _read_some(self, tensor: Stored, memory: memoryview, offset: int) -> int:
        path = tensor.path
        try:
            if tensor.remote:
                done = self._remote_files.read_into(path, tensor.remote.version, memory, offset)
            else:
                done = self._files[path].read_into(memory, offset)
        except FileNotFoundError:
            raise CkptflowError(f"{path} changed while it was being read: it is gone.") from None
        if not done:
            raise CkptflowError(f"{path} changed while it was being read: it now ends too early.")
        return done

    def _confirm_headers(self, tensor: Stored, start: int, stop: int) -> None:
        def fetched(offset: int, length: int) -> memoryview:
            memory, done = memoryview(bytearray(length)), 0
            while done < length:
                done += self._read_some(tensor, memory[done:], offset + done)
            return memory

        for header in to_confirm(tensor, start, stop):
            if zlib_ng.crc32(fetched(header.offset, header.length)) != header.crc:
                raise CkptflowError(
                    f"{tensor.path} has an unexpected header at byte {header.offset:,}. It is "
                    "damaged, or can only be read from a disk. Download it, and try that."
                )
        member, crc_at = tensor.checksummed, tensor.remote.crc_at if tensor.remote else 0
        if self._log and member and crc_at and stop == member.offset + member.length:
            self._log.add(tensor.path, member.offset + crc_at, fetched(member.offset + crc_at, 4))
