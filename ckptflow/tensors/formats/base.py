"""What a quantisation format must define, and the rounding that several of them share."""

from typing import ClassVar

import numpy as np

from ckptflow.tensors.casting import as_floats, round_to_bits
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.recipes import Encoding

EXPONENT_DTYPES = ("uint8", "float8_e8m0fnu")  # powers of two, with a bias of 127


class Format:
    """All arithmetic is in float32."""

    # The fewest bytes that are unpacked at a time, and the number of values in them.
    unit_bytes: ClassVar[int]
    unit_values: ClassVar[int]
    # The most that rounding can cost any tensor: this share of its L2 norm, and besides that
    # ``smallest_step`` for each value, since scales cannot be arbitrarily small.
    largest_error: ClassVar[float]
    smallest_step: ClassVar[float]

    def describe(self, encoding: Encoding) -> str:
        """Return the rule in words, since real encoders of one format differ in their bytes."""
        raise NotImplementedError

    def choose_scales(self, largest: Array, encoding: Encoding) -> Array:
        """Return each cell's scale, given the largest magnitude in it."""
        raise NotImplementedError

    def pack(self, numbers: Array, scales: Array) -> Array:
        """Return the bytes of the numbers' codes. The last axis runs along one row of a cell."""
        raise NotImplementedError

    def unpack(self, codes: Array, dtype: str) -> Array:
        """Return the values of rows of bytes, before any scale that is stored apart from them."""
        raise NotImplementedError


def round_up_to_power_of_two(scales: Array) -> Array:
    """Round as torch's ``exp2(ceil(log2(x)))`` does in float32, within the range of E8M0."""
    logarithms = np.log2(scales.astype(np.float64)).astype(np.float32)
    powers: Array = np.ldexp(np.float32(1), np.ceil(logarithms).clip(-127, 127).astype(np.int32))
    return powers


def scales_to_bits(scales: Array, dtype: str) -> Array:
    if dtype in EXPONENT_DTYPES:
        _, exponents = np.frexp(scales)  # of a fraction of 0.5
        biased: Array = (exponents + 126).astype(np.uint8)
        return biased
    return round_to_bits(scales, dtype)


def scales_from_bits(bits: Array, dtype: str) -> Array:
    if dtype in EXPONENT_DTYPES:
        powers: Array = np.ldexp(np.float32(1), bits.astype(np.int32) - 127)
        return powers
    return as_floats(bits, dtype).astype(np.float32, copy=False)


def build_rounding_table(magnitudes: Array, sign_bit: int) -> Array:
    """Return a small float type's nearest code for each value of the upper half of a float32.

    ``magnitudes`` are the values of its positive codes. A tie goes to the even code, and anything
    too large to the largest.
    """
    positive = as_floats(np.arange(1 << 15, dtype=np.uint16), "bfloat16")
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    below, above = (
        np.searchsorted(midpoints, positive),
        np.searchsorted(midpoints, positive, "right"),
    )
    codes = np.where(below % 2 == 0, below, above)  # the two differ only at a tie
    return np.concatenate([codes, codes | sign_bit]).astype(np.uint8)


def round_to_codes(numbers: Array, table: Array) -> Array:
    """Round float32 with a table from ``build_rounding_table``, many times faster than a cast."""
    bits = numbers.view(np.uint32)
    # If any of the lower 16 bits is set, set the next one, so that a near tie stays no tie.
    index = bits & 0xFFFF
    index += 0xFFFF
    index |= bits
    index >>= 16
    codes: Array = table.take(index, mode="wrap")
    return codes


def pack_nibbles(codes: Array) -> Array:
    """Put two 4-bit codes in each byte, the first in the low half."""
    pairs = codes.view(np.uint16)
    packed: Array = (pairs | pairs >> 4).astype(np.uint8)
    return packed


def unpack_nibbles(codes: Array, values: Array) -> Array:
    """Return the two values of each byte, given those of the 16 codes."""
    every_byte = np.arange(256)
    table = np.stack([values[every_byte & 15], values[every_byte >> 4]], 1).astype(np.float32)
    return table.take(codes, axis=0).reshape(len(codes), -1)
