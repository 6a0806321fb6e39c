"""The random weights of samples."""

from functools import cache
from statistics import NormalDist

import numpy as np

from ckptflow.tensors.casting import round_to_bits
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.recipes import Noise


def generate_noise(tensor: Noise) -> Array:
    """Return the bits of a tensor of seeded normal values.

    Sixteen random bits choose each value, so any range can be made without the values before it.
    """
    first_word, skipped = divmod(tensor.start, 4)  # a 64-bit word gives four values
    generator = np.random.PCG64(tensor.seed)
    generator.advance(first_word)
    draws = generator.random_raw((skipped + tensor.size + 3) // 4).view(np.uint16)
    table = _quantiles(tensor.dtype, tensor.mean, tensor.deviation)
    return table.take(draws[skipped : skipped + tensor.size]).reshape(tensor.shape)


@cache
def _quantiles(dtype: str, mean: float, deviation: float) -> Array:
    """Return the bits of 65,536 evenly spaced quantiles of a normal distribution."""
    normal = NormalDist(mean, deviation)
    points = np.array([normal.inv_cdf((i + 0.5) / 65536) for i in range(65536)], np.float32)
    return round_to_bits(points, dtype)
