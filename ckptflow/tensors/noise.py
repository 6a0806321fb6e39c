"""The random weights of samples."""

from functools import cache
from statistics import NormalDist

import numpy as np

from ckptflow.tensors.casting import rounded
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.recipes import Noise


def noise(tensor: Noise) -> Array:
    """Sixteen random bits choose each value, so any stretch can be made without those before."""
    first, skipped = divmod(tensor.start, 4)
    generator = np.random.PCG64(tensor.seed)
    generator.advance(first)
    draws = generator.random_raw((skipped + tensor.size + 3) // 4).view(np.uint16)
    table = _quantiles(tensor.dtype, tensor.mean, tensor.deviation)
    return table.take(draws[skipped : skipped + tensor.size]).reshape(tensor.shape)


@cache
def _quantiles(dtype: str, mean: float, deviation: float) -> Array:
    normal = NormalDist(mean, deviation)
    points = np.array([normal.inv_cdf((i + 0.5) / 65536) for i in range(65536)], np.float32)
    return rounded(points, dtype)
