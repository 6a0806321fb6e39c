"""Measures how much two tensors of the same shape differ."""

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
    """Compare two tensors of one shape block by block. With equal dtypes, bits are compared."""
    elements, largest, squared_error = 0, 0.0, 0.0
    wide_dtype = np.complex128 if "complex64" in (first.dtype, second.dtype) else np.float64
    same_dtype = first.dtype == second.dtype
    for first_block, second_block in reader.pairs(first, second):
        tick(first_block.nbytes)
        if same_dtype and np.array_equal(first_block, second_block):
            continue
        with np.errstate(all="ignore"):
            a = values(first_block, first.dtype).astype(wide_dtype)
            b = values(second_block, second.dtype).astype(wide_dtype)
            if same_dtype:
                differs = first_block != second_block
            else:
                differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
            errors = np.nan_to_num(np.abs(a - b)[differs], nan=np.inf, posinf=np.inf)
            squared_error += float(np.square(errors).sum())
        elements += errors.size
        largest = max(largest, float(errors.max(initial=0)))
    return Distance(elements, largest, squared_error)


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
