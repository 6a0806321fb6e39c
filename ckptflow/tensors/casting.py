"""Casts between floating-point types. They round as torch does, and refuse to overflow."""

from functools import cache

import numpy as np

from ckptflow.base.errors import CkptflowError
from ckptflow.tensors.dtypes import ITEM_SIZE, RAW_BITS_DTYPE, Array, values
from ckptflow.tensors.recipes import Cast

# From the first to the second, no finite value becomes infinite, and none becomes zero.
_WIDER_RANGE = {("float16", "bfloat16"), ("float16", "float32"), ("bfloat16", "float32")}


def cast_into(out: Array, bits: Array, tensor: Cast) -> int:
    """Cast the bits of ``tensor.base`` into ``out``, and return how many underflowed to zero."""
    old_dtype, new_dtype = tensor.base.dtype, tensor.dtype
    if (old_dtype, new_dtype) == ("float16", "bfloat16"):
        _float16_to_bfloat16(out, bits)
    elif bits.itemsize == 2:  # a look-up is several times faster than numpy's float16
        _cast_table(old_dtype, new_dtype).take(bits, out=out, mode="wrap")
    else:
        out[...] = round_to_bits(values(bits, old_dtype), new_dtype)
    if (old_dtype, new_dtype) in _WIDER_RANGE:
        return 0
    # Comparing bits is many times faster than numpy's 16-bit floating point.
    magnitude = out & _magnitude_mask(new_dtype)
    infinity = round_to_bits(np.array(np.inf), new_dtype)
    if magnitude.max() >= infinity:
        numbers = values(bits, old_dtype)
        overflowed = numbers[(magnitude == infinity) & np.isfinite(numbers)]
        if overflowed.size:
            raise CkptflowError(
                f"{tensor.name} holds {float(overflowed[0]):g}, which becomes inf in "
                f"{new_dtype}. Use target.dtype=keep, or a dtype with a wider range."
            )
    # The values that were non-zero before the cast, less those that still are.
    return int(np.count_nonzero(bits & _magnitude_mask(old_dtype)) - np.count_nonzero(magnitude))


def _float16_to_bfloat16(out: Array, bits: Array) -> None:
    """Cast float16 bits to bfloat16 bits in ``out``, rounding to the nearest.

    For normal numbers, shifting the bit fields takes half the time of a look-up.
    """
    # Adding 1 to the exponent turns all zeros and all ones into 1 and 0, which the mask clears.
    np.add(bits, 0x0400, out=out)
    out &= 0x7800
    unusual = np.flatnonzero(out == 0)  # the exponent is all zeros or all ones
    np.right_shift(bits, 3, out=out)
    out &= 1  # a tie rounds to the even neighbour
    out += 3
    out += bits
    signed = out.view(np.int16)
    signed >>= 3  # drop three bits of the fraction
    out &= 0x8FFF  # clear the copies of the sign that the shift made
    out += (127 - 15) << 7  # change the exponent's bias
    # Zeros, subnormals, infinities and NaNs come from the look-up table.
    out.flat[unusual] = _cast_table("float16", "bfloat16")[bits.flat[unusual]]


def as_floats(bits: Array, dtype: str) -> Array:
    """Return the exact values of floating-point bits, in float32 unless they are float64."""
    if dtype == "bfloat16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype == "float16":
        singles: Array = _cast_table(dtype, "float32").take(bits, mode="wrap").view(np.float32)
        return singles
    return values(bits, dtype)


def round_to_bits(numbers: Array, dtype: str) -> Array:
    """Round numbers to a dtype, and return their bits.

    They go through float32, which is exact for 16-bit values, and is how torch rounds float64.
    """
    with np.errstate(all="ignore"):
        singles = numbers.astype(np.float32, copy=False)
        if dtype == "bfloat16":
            return _round_to_bfloat16(singles)
        return singles.astype(dtype).view(RAW_BITS_DTYPE[dtype])


def _round_to_bfloat16(singles: Array) -> Array:
    """Round float32 to bfloat16 bits like ml_dtypes, which takes most of a second to import."""
    bits = singles.view(np.uint32).reshape(-1)
    nearest = bits >> 16
    nearest &= 1  # a tie rounds to the even neighbour
    nearest += 0x7FFF
    nearest += bits
    nearest >>= 16
    not_a_number = np.isnan(singles).reshape(-1)
    nearest[not_a_number] = ((bits[not_a_number] >> 16) & 0x8000) | 0x7FC0  # a quiet NaN, same sign
    halves: Array = nearest.astype(np.uint16).reshape(singles.shape)
    return halves


@cache
def _cast_table(old_dtype: str, new_dtype: str) -> Array:
    """Return the bits of the result for each of the 65,536 values of a 16-bit dtype."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    if old_dtype == "bfloat16":
        return round_to_bits((bits.astype(np.uint32) << 16).view(np.float32), new_dtype)
    return round_to_bits(values(bits, old_dtype), new_dtype)


def _magnitude_mask(dtype: str) -> int:
    """Return a mask of all the bits of a dtype but the sign."""
    return (1 << (8 * ITEM_SIZE[dtype] - 1)) - 1
