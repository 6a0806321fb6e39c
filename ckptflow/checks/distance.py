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


def distance(reader: Reader, first: Tensor, second: Tensor, tick: Tick = no_tick) -> Distance:
    elements, largest = 0, 0.0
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
        elements += gaps.size
        largest = max(largest, float(gaps.max(initial=0)))
    return Distance(elements, largest)
