"""Compares two ranks' replicas of a tensor, mostly without reading them."""

import numpy as np

from ckptflow.tensors.recipes import Stored
from ckptflow.tensors.stream import Reader


def are_bitwise_equal(first: Stored, second: Stored) -> bool:
    """Return whether two tensors have the same bytes, reading them only if CRCs cannot tell."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    has_crc = first.checksummed and first.checksummed.crc
    if has_crc and _identify_by_crc(first) == _identify_by_crc(second):
        return True
    # Unequal CRCs prove nothing: they also cover padding, and other tensors in the same storage.
    with Reader() as reader:
        return all(np.array_equal(*pair) for pair in reader.pairs(first, second))


def _identify_by_crc(tensor: Stored) -> object:
    """Return the CRC of the tensor's storage and its position there, or None without a CRC."""
    storage = tensor.checksummed
    if storage is None:
        return None
    return (storage.crc, storage.length, tensor.offset - storage.offset, tensor.strides)
