"""GGUF's Q8_0: a float16 scale, then 32 values of int8. The bytes are those of llama-quantize."""

import numpy as np

from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.formats import base
from ckptflow.tensors.recipes import Encoding

SCALE_DTYPE = "float16"
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))


class Q8Zero(base.Format):
    unit_bytes, unit_values = 34, 32
    largest_error, smallest_step = 0.025, 4e-6

    def describe(self, encoding: Encoding) -> str:
        return "Q8_0 (groups of 32, scale = max / 127)"

    def choose_scales(self, largest: Array, encoding: Encoding) -> Array:
        scales: Array = largest / np.float32(127)
        return scales

    def pack(self, numbers: Array, scales: Array) -> Array:
        inverses = 1 / scales
        inverses[np.isinf(inverses)] = 0  # the stored scale is zero too
        scaled = numbers * inverses
        # With the cast below, which truncates, this rounds halves away from zero.
        scaled += np.copysign(_JUST_UNDER_HALF, scaled)
        stored_scales = scales.astype(SCALE_DTYPE).view(np.uint8)
        return np.concatenate([stored_scales, scaled.astype(np.int8).view(np.uint8)], axis=-1)

    def unpack(self, codes: Array, dtype: str) -> Array:
        groups = codes.reshape(len(codes), -1, self.unit_bytes)
        scales = groups[..., :2].view(SCALE_DTYPE).astype(np.float32)
        numbers: Array = groups[..., 2:].view(np.int8) * scales
        return numbers.reshape(len(codes), -1)
