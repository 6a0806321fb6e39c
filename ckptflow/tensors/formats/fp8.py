"""Block FP8, as DeepSeek and Qwen publish it. The bytes are those of Megatron-Bridge's encoder."""

from functools import cache

import numpy as np

from ckptflow.tensors.dtypes import Array, values
from ckptflow.tensors.formats import base
from ckptflow.tensors.recipes import Encoding

DTYPE = "float8_e4m3fn"
_LARGEST = np.float32(448)


@cache
def list_values(dtype: str) -> Array:
    """Return the value of each of the 256 codes."""
    return values(np.arange(256, dtype=np.uint8), dtype).astype(np.float32)


@cache
def _rounding_table() -> Array:
    return base.build_rounding_table(list_values(DTYPE)[:127], sign_bit=128)  # 127 is NaN


class Fp8(base.Format):
    unit_bytes = unit_values = 1
    largest_error, smallest_step = 0.07, 1e-37

    def describe(self, encoding: Encoding) -> str:
        rounding = " rounded up to a power of two" if encoding.power_of_two else ""
        rows, columns = encoding.cell
        return f"FP8 (blocks of {rows} x {columns}, scale = max / 448{rounding})"

    def choose_scales(self, largest: Array, encoding: Encoding) -> Array:
        nonzero = np.maximum(largest / _LARGEST, np.finfo(np.float32).smallest_subnormal)
        scales = np.where(largest > 0, nonzero, np.float32(1))
        return base.round_up_to_power_of_two(scales) if encoding.power_of_two else scales

    def pack(self, numbers: Array, scales: Array) -> Array:
        return base.round_to_codes(numbers / scales, _rounding_table())

    def unpack(self, codes: Array, dtype: str) -> Array:
        numbers: Array = list_values(dtype).take(codes)
        return numbers
