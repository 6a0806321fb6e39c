"""Element types, named as torch names them."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(NamedTuple):
    numpy: Any
    safetensors: str
    torch_storage: str | None  # None: torch pickles it over an untyped storage
    mindspore: str | None


DTYPES = {
    "float64": DType(np.float64, "F64", "DoubleStorage", "Float64"),
    "float32": DType(np.float32, "F32", "FloatStorage", "Float32"),
    "float16": DType(np.float16, "F16", "HalfStorage", "Float16"),
    "bfloat16": DType(ml_dtypes.bfloat16, "BF16", "BFloat16Storage", "BFloat16"),
    "float8_e4m3fn": DType(ml_dtypes.float8_e4m3fn, "F8_E4M3", None, None),
    "float8_e5m2": DType(ml_dtypes.float8_e5m2, "F8_E5M2", None, None),
    "complex64": DType(np.complex64, "C64", "ComplexFloatStorage", None),
    "int64": DType(np.int64, "I64", "LongStorage", "Int64"),
    "int32": DType(np.int32, "I32", "IntStorage", "Int32"),
    "int16": DType(np.int16, "I16", "ShortStorage", "Int16"),
    "int8": DType(np.int8, "I8", "CharStorage", "Int8"),
    "uint64": DType(np.uint64, "U64", None, "UInt64"),
    "uint32": DType(np.uint32, "U32", None, "UInt32"),
    "uint16": DType(np.uint16, "U16", None, "UInt16"),
    "uint8": DType(np.uint8, "U8", "ByteStorage", "UInt8"),
    "bool": DType(np.bool_, "BOOL", "BoolStorage", "Bool"),
}
FLOATS = ("float64", "float32", "float16", "bfloat16")
ITEM_SIZE: dict[str, int] = {name: np.dtype(dtype.numpy).itemsize for name, dtype in DTYPES.items()}
# Weights travel as unsigned integers, so that no copy can alter a NaN's bits.
BITS = {name: np.dtype(f"<u{size}") for name, size in ITEM_SIZE.items()}


def values(bits: Array, dtype: str) -> Array:
    """The numbers that an array of raw bits stands for."""
    numbers: Array = bits.view(DTYPES[dtype].numpy)
    return numbers


def as_bytes(bits: Array) -> memoryview:
    """The memory of a contiguous array."""
    return bits.reshape(-1).view(np.uint8).data
