"""MXFP4, as gpt-oss's experts have it. The bytes are those of torchao's RCEIL."""

from functools import cache

import numpy as np

from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.formats import base
from ckptflow.tensors.recipes import Encoding

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


@cache
def _rounding_table() -> Array:
    return base.build_rounding_table(_MAGNITUDES, sign_bit=8)


class Mxfp4(base.Format):
    unit_bytes, unit_values = 1, 2
    largest_error, smallest_step = 0.5, 1e-37

    def describe(self, encoding: Encoding) -> str:
        return "MXFP4 (groups of 32, scale = max / 6 rounded up to a power of two)"

    def choose_scales(self, largest: Array, encoding: Encoding) -> Array:
        return base.round_up_to_power_of_two(largest / _MAGNITUDES[-1])

    def pack(self, numbers: Array, scales: Array) -> Array:
        # A group with the smallest scale becomes zeros, as in torchao.
        divisors = np.where(scales == 2.0**-127, np.float32(1), scales)
        return base.pack_nibbles(base.round_to_codes(numbers / divisors, _rounding_table()))

    def unpack(self, codes: Array, dtype: str) -> Array:
        return base.unpack_nibbles(codes, np.concatenate([_MAGNITUDES, -_MAGNITUDES]))
