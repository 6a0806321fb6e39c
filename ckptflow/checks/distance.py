"""How far two tensors of one shape are apart."""

from typing import NamedTuple

import numpy as np

from ckptflow.base.runner import Tick, no_tick
from ckptflow.tensors.dtypes import values
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader


class Distance(NamedTuple):
    elements: int  # that differ
    largest: float  # absolute difference; inf where only one side is finite
    moved: float = 0.0  # the sum of the differences' squares


def distance(reader: Reader, first: Tensor, second: Tensor, tick: Tick = no_tick) -> Distance:
    elements, largest, moved = 0, 0.0, 0.0
    wide = np.complex128 if "complex64" in (first.dtype, second.dtype) else np.float64
    same_dtype = first.dtype == second.dtype
    for one, other in reader.pairs(first, second):
        tick(one.nbytes)
        if same_dtype and np.array_equal(one, other):
            continue
        with np.errstate(all="ignore"):
            a, b = values(one, first.dtype).astype(wide), values(other, second.dtype).astype(wide)
            differs = one != other if same_dtype else (a != b) & ~(np.isnan(a) & np.isnan(b))
            gaps = np.nan_to_num(np.abs(a - b)[differs], nan=np.inf, posinf=np.inf)
            moved += float(np.square(gaps).sum())
        elements += gaps.size
        largest = max(largest, float(gaps.max(initial=0)))
    return Distance(elements, largest, moved)


def sum_of_squares(reader: Reader, tensor: Tensor, tick: Tick = no_tick) -> float:
    """Of the finite values."""
    total = 0.0
    for block in reader.stream(tensor):
        tick(0)
        numbers = values(block, tensor.dtype)
        with np.errstate(all="ignore"):
            sizes = (np.abs(numbers) if tensor.dtype == "complex64" else numbers).astype(np.float64)
            total += float(np.square(sizes[np.isfinite(sizes)]).sum())
    return total
