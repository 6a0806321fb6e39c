"""Casts between floating-point types. They round as torch does, and refuse to overflow."""

from functools import cache

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.dtypes import BITS, ITEM_SIZE, Array, numpy_dtype, values
from ckptflow.tensors.recipes import Cast

# From the first to the second, no finite value becomes infinite, and none becomes zero.
_WIDER_RANGE = {("float16", "bfloat16"), ("float16", "float32"), ("bfloat16", "float32")}


def cast_into(out: Array, bits: Array, tensor: Cast) -> int:
    """Cast the ``bits`` of a block's base. Returns how many values that turned into zero."""
    old, new = tensor.base.dtype, tensor.dtype
    if bits.itemsize == 2:  # a look-up is several times faster than numpy's float16
        _every_cast(old, new).take(bits, out=out, mode="wrap")
    else:
        out[...] = rounded(values(bits, old), new)
    if (old, new) in _WIDER_RANGE:
        return 0
    # Comparing bits is many times faster than numpy's 16-bit floating point.
    magnitude = out & _all_but_sign(new)
    infinity = rounded(np.array(np.inf), new)
    if magnitude.max() >= infinity:
        numbers = values(bits, old)
        overflowed = numbers[(magnitude == infinity) & np.isfinite(numbers)]
        if overflowed.size:
            raise CkptflowError(
                f"{tensor.name} holds {float(overflowed[0]):g}, which becomes inf in "
                f"{new}. Use target.dtype=keep, or a dtype with a wider range."
            )
    return int(np.count_nonzero(bits & _all_but_sign(old)) - np.count_nonzero(magnitude))


def rounded(numbers: Array, dtype: str) -> Array:
    """Through float32, which holds every 16-bit value exactly, and as torch rounds float64."""
    with np.errstate(all="ignore"):
        return numbers.astype(np.float32, copy=False).astype(numpy_dtype(dtype)).view(BITS[dtype])


@cache
def _every_cast(old: str, new: str) -> Array:
    return rounded(values(np.arange(1 << 16, dtype=np.uint16), old), new)


def _all_but_sign(dtype: str) -> int:
    return (1 << (8 * ITEM_SIZE[dtype] - 1)) - 1
