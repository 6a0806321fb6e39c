"""compressed-tensors' packed INT4. The bytes are those of Megatron-Bridge's encoder for Kimi."""

import numpy as np

from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.formats import base
from ckptflow.tensors.recipes import Encoding


class Int4(base.Format):
    unit_bytes, unit_values = 4, 8
    # A group of 128 at worst. Each value is off by up to max / 14, and the norm is at least max.
    largest_error, smallest_step = 0.65, 1e-6

    def describe(self, encoding: Encoding) -> str:
        return f"INT4 (groups of {encoding.cell[1]}, scale = max / 7)"

    def choose_scales(self, largest: Array, encoding: Encoding) -> Array:
        scales: Array = np.maximum(largest / np.float32(7), np.float32(1e-10))
        return scales

    def pack(self, numbers: Array, scales: Array) -> Array:
        codes = np.rint(numbers / scales)
        codes += 8
        return base.pack_nibbles(codes.astype(np.uint8))

    def unpack(self, codes: Array, dtype: str) -> Array:
        return base.unpack_nibbles(codes, np.arange(-8, 8))
