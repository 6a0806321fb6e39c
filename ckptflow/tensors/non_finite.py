"""Counts NaNs and infinities by their bits, at next to no cost where there are none."""

from collections import Counter

import numpy as np

from ckptflow.tensors.dtypes import Array

Counts = Counter[str]  # of "nan" and of "inf"
# Without its sign: the bits of the first value that is not finite, and whether that is infinity.
_FIRST_NON_FINITE = {
    "float64": (0x7FF0 << 48, True),
    "float32": (0x7F80 << 16, True),
    "bfloat16": (0x7F80, True),
    "float16": (0x7C00, True),
    "float8_e5m2": (0x7C, True),
    "float8_e4m3fn": (0x7F, False),
}


def count_non_finite(bits: Array, dtype: str) -> Counts:
    """Return the numbers of NaNs and of infinities in a contiguous block. Zeros are left out."""
    if dtype == "complex64":
        bits, dtype = bits.reshape(-1).view(np.uint32), "float32"
    if dtype == "float8_e8m0fnu":  # which has no sign
        return +Counter(nan=int(np.count_nonzero(bits == 0xFF)))
    if dtype not in _FIRST_NON_FINITE or not bits.size:
        return Counter()
    (first, is_infinity), sign = _FIRST_NON_FINITE[dtype], 1 << (8 * bits.itemsize - 1)
    # As signed integers, the positive floats are on top. As unsigned ones, the negative floats are.
    if int(bits.view(f"<i{bits.itemsize}").max()) < first and int(bits.max()) < (sign | first):
        return Counter()
    magnitudes = bits & bits.dtype.type(sign - 1)
    total = int(np.count_nonzero(magnitudes >= first))
    infinities = int(np.count_nonzero(magnitudes == first)) if is_infinity else 0
    return +Counter(nan=total - infinities, inf=infinities)
