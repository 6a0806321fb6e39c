"""Comparing what two ranks both hold, mostly without reading it."""

import numpy as np

from ckptflow.tensors.recipes import Stored
from ckptflow.tensors.stream import Reader


def same_bits(first: Stored, second: Stored) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.checksummed and first.checksummed.crc and _by_crc(first) == _by_crc(second):
        return True
    # Unlike CRCs prove nothing: they also cover padding, and other tensors in the same storage.
    with Reader() as reader:
        return all(np.array_equal(*pair) for pair in reader.pairs(first, second))


def _by_crc(tensor: Stored) -> object:
    storage = tensor.checksummed
    return storage and (storage.crc, storage.length, tensor.offset - storage.offset, tensor.strides)
