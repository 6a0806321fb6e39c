"""Casts between floating-point types. They round as torch does, and refuse to overflow."""

from functools import cache

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.dtypes import BITS, ITEM_SIZE, Array, values
from ckptflow.tensors.recipes import Cast

# From the first to the second, no finite value becomes infinite, and none becomes zero.
_WIDER_RANGE = {("float16", "bfloat16"), ("float16", "float32"), ("bfloat16", "float32")}


def cast_into(out: Array, bits: Array, tensor: Cast) -> int:
    """Cast the ``bits`` of a block's base. Returns how many values that turned into zero."""
    old, new = tensor.base.dtype, tensor.dtype
    if (old, new) == ("float16", "bfloat16"):
        _half_to_bfloat(out, bits)
    elif bits.itemsize == 2:  # a look-up is several times faster than numpy's float16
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


def _half_to_bfloat(out: Array, bits: Array) -> None:
    """Moving the fields of a normal number takes half the time of a look-up."""
    np.add(bits, 0x0400, out=out)
    out &= 0x7800
    unusual = np.flatnonzero(out == 0)  # the exponent is all zeros or all ones
    np.right_shift(bits, 3, out=out)
    out &= 1  # a tie rounds to the even neighbour
    out += 3
    out += bits
    signed = out.view(np.int16)
    signed >>= 3  # three bits of the fraction go
    out &= 0x8FFF  # and so do the copies of the sign
    out += (127 - 15) << 7  # the exponent's bias
    out.flat[unusual] = _every_cast("float16", "bfloat16")[bits.flat[unusual]]


def rounded(numbers: Array, dtype: str) -> Array:
    """Through float32, which holds every 16-bit value exactly, and as torch rounds float64."""
    with np.errstate(all="ignore"):
        singles = numbers.astype(np.float32, copy=False)
        if dtype == "bfloat16":
            return _upper_halves(singles)
        return singles.astype(dtype).view(BITS[dtype])


def _upper_halves(singles: Array) -> Array:
    """Rounds to bfloat16 like ml_dtypes, which takes most of a second to import."""
    bits = singles.view(np.uint32).reshape(-1)
    nearest = bits >> 16
    nearest &= 1  # a tie rounds to the even neighbour
    nearest += 0x7FFF
    nearest += bits
    nearest >>= 16
    not_a_number = np.isnan(singles).reshape(-1)
    nearest[not_a_number] = bits[not_a_number] >> 16 & 0x8000 | 0x7FC0
    halves: Array = nearest.astype(np.uint16).reshape(singles.shape)
    return halves


@cache
def _every_cast(old: str, new: str) -> Array:
    bits = np.arange(1 << 16, dtype=np.uint16)
    if old == "bfloat16":
        return rounded((bits.astype(np.uint32) << 16).view(np.float32), new)
    return rounded(values(bits, old), new)


def _all_but_sign(dtype: str) -> int:
    return (1 << (8 * ITEM_SIZE[dtype] - 1)) - 1
