"""Element types, named as torch names them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(NamedTuple):
    size: int
    safetensors: str
    torch_storage: str | None  # None: torch pickles it over an untyped storage
    mindspore: str | None


DTYPES = {
    "float64": DType(8, "F64", "DoubleStorage", "Float64"),
    "float32": DType(4, "F32", "FloatStorage", "Float32"),
    "float16": DType(2, "F16", "HalfStorage", "Float16"),
    "bfloat16": DType(2, "BF16", "BFloat16Storage", "BFloat16"),
    "float8_e4m3fn": DType(1, "F8_E4M3", None, None),
    "float8_e5m2": DType(1, "F8_E5M2", None, None),
    "float8_e8m0fnu": DType(1, "F8_E8M0", None, None),
    "complex64": DType(8, "C64", "ComplexFloatStorage", None),
    "int64": DType(8, "I64", "LongStorage", "Int64"),
    "int32": DType(4, "I32", "IntStorage", "Int32"),
    "int16": DType(2, "I16", "ShortStorage", "Int16"),
    "int8": DType(1, "I8", "CharStorage", "Int8"),
    "uint64": DType(8, "U64", None, "UInt64"),
    "uint32": DType(4, "U32", None, "UInt32"),
    "uint16": DType(2, "U16", None, "UInt16"),
    "uint8": DType(1, "U8", "ByteStorage", "UInt8"),
    "bool": DType(1, "BOOL", "BoolStorage", "Bool"),
}
FLOATS = ("float64", "float32", "float16", "bfloat16")
ITEM_SIZE = {name: dtype.size for name, dtype in DTYPES.items()}
# Weights are copied as unsigned integers, so that no copy can alter a NaN's bits.
RAW_BITS_DTYPE = {name: np.dtype(f"<u{size}") for name, size in ITEM_SIZE.items()}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if "float8" not in name and name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # takes half a second, and moving bits does not need it

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def values(bits: Array, dtype: str) -> Array:
    """View an array of raw bits as numbers of the given dtype."""
    numbers: Array = bits.view(numpy_dtype(dtype))
    return numbers


def as_bytes(bits: Array) -> memoryview:
    """View a contiguous array as bytes, without copying it."""
    return bits.reshape(-1).view(np.uint8).data
