"""Measures how much two tensors of the same shape differ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ckptflow.base.runner import Tick, no_tick
from ckptflow.tensors.dtypes import values
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader


class Distance(NamedTuple):
    elements: int  # the number of elements that differ
    largest: float  # the largest absolute difference; inf where only one side is finite
    squared_error: float = 0.0  # the sum of the squared differences


def distance(reader: Reader, first: Tensor, second: Tensor, tick: Tick = no_tick) -> Distance:
    (result,) = distances(reader, [(first, second)], tick)
    return result


def distances(
    reader: Reader, pairs: Sequence[tuple[Tensor, Tensor]], tick: Tick = no_tick
) -> list[Distance]:
    """Compare pairs of tensors of one shape, block by block. With equal dtypes, bits are compared.

    In a bucket, the requests for all the pairs are joined, and overlap.
    """
    results = [Distance(0, 0.0)] * len(pairs)
    for index, (first, second) in reader.in_blocks(pairs):
        first_bits, second_bits = reader.borrow(first, "first"), reader.borrow(second, "second")
        tick(first_bits.nbytes)
        same_dtype = first.dtype == second.dtype
        if same_dtype and np.array_equal(first_bits, second_bits):
            continue
        wide_dtype = np.complex128 if "complex64" in (first.dtype, second.dtype) else np.float64
        with np.errstate(all="ignore"):
            a = values(first_bits, first.dtype).astype(wide_dtype)
            b = values(second_bits, second.dtype).astype(wide_dtype)
            if same_dtype:
                differs = first_bits != second_bits
            else:
                differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
            errors = np.nan_to_num(np.abs(a - b)[differs], nan=np.inf, posinf=np.inf)
            so_far = results[index]
            results[index] = Distance(
                so_far.elements + errors.size,
                max(so_far.largest, float(errors.max(initial=0))),
                so_far.squared_error + float(np.square(errors).sum()),
            )
    return results


def sum_of_squares(reader: Reader, tensor: Tensor, tick: Tick = no_tick) -> float:
    """Return the sum of the squares of a tensor's finite values."""
    total = 0.0
    for block in reader.stream(tensor):
        tick(0)
        numbers = values(block, tensor.dtype)
        with np.errstate(all="ignore"):
            if tensor.dtype == "complex64":
                numbers = np.abs(numbers)
            numbers = numbers.astype(np.float64)
            total += float(np.square(numbers[np.isfinite(numbers)]).sum())
    return total
