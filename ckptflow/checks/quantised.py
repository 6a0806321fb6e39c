"""Checks quantised weights: their bytes against the encoded source, and their values against it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base.errors import VerificationError, bullets
from ckptflow.base.runner import Tick, no_tick
from ckptflow.output.manifest import QuantisationLoss
from ckptflow.quantization.quantize import QuantisedWeight
from ckptflow.tensors.casting import as_floats
from ckptflow.tensors.digest import Digest, Digests
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.formats import FORMATS
from ckptflow.tensors.operations import concat
from ckptflow.tensors.recipes import Stored, Tensor, dense_strides
from ckptflow.tensors.stream import Reader

_TILE = 1 << 16  # values at a time, so that intermediate results stay in the CPU's cache


class LossyTensor(Struct, frozen=True):
    """A logical tensor that the output has quantised."""

    name: str
    form: str
    source: Tensor
    output: Tensor  # as source.dequantize gives it, and as the fingerprint has it
    exact_output: Tensor  # in float32


class Loss(NamedTuple):
    squared_error: float
    squared_norm: float  # of the source
    source_digest: str
    output_digest: str


def pair_with_stored_bytes(
    weight: QuantisedWeight, saved: Mapping[str, Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each piece of an encoded weight, with a view of where the output's files have it."""
    for item in weight.items:
        stored = saved.get(item.key[0])
        if not stored or (stored.dtype, stored.shape) != (item.dtype, item.shape):
            raise VerificationError(
                f"Verification failed: the output has no {item.key[0]} of {item.dtype} and the "
                f"shape {list(item.shape)}."
            )
    bytes_before = Counter[str]()
    for piece in weight.pieces:
        views, dtype = [], piece.tensor.dtype
        for key, (start, stop) in piece.columns_by_key.items():
            stored, shape = saved[key], (piece.tensor.shape[0], stop - start)
            assert isinstance(stored, Stored)
            offset = stored.offset + bytes_before[key]
            views.append(
                replace(
                    stored, dtype=dtype, shape=shape, offset=offset, strides=dense_strides(shape)
                )
            )
            bytes_before[key] += piece.count_bytes(key)
        yield piece.tensor, concat(views, axis=1)


def decode(tensors: list[LossyTensor], tick: Tick = no_tick) -> list[Loss]:
    """Decode quantised tensors of the output, and measure how far they are from the source's."""
    sums = np.zeros((len(tensors), 2))
    digests = [(Digest(each.source), Digest(each.output)) for each in tensors]
    with Reader() as reader:
        groups = [(each.source, each.output, each.exact_output) for each in tensors]
        for index, (source, output, exact_output) in reader.in_blocks(groups):
            source_digest, output_digest = digests[index]
            source_bits = reader.borrow(source, "source")
            source_digest.update(source_bits)
            output_digest.update(reader.borrow(output, "output"))
            decoded = reader.borrow(exact_output, "output").view(np.float32)
            sums[index] += _sum_squares(source_bits.reshape(-1), source.dtype, decoded.reshape(-1))
            tick(source.nbytes)
    return [
        Loss(float(error), float(norm), source_digest.text(), output_digest.text())
        for (error, norm), (source_digest, output_digest) in zip(sums, digests, strict=True)
    ]


def _sum_squares(source_bits: Array, dtype: str, decoded: Array) -> tuple[float, float]:
    """Return the sums of the squares of the error, and of the source."""
    error = norm = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(decoded), _TILE):
            numbers = as_floats(source_bits[start : start + _TILE], dtype).astype(np.float64)
            norm += np.einsum("i,i", numbers, numbers)
            numbers -= decoded[start : start + _TILE]
            error += np.einsum("i,i", numbers, numbers)
    return error, norm


def list_digests(tensors: list[LossyTensor], losses: list[Loss]) -> Digests:
    digests: Digests = {}
    for tensor, loss in zip(tensors, losses, strict=True):
        digests |= {tensor.source: loss.source_digest, tensor.output: loss.output_digest}
    return digests


def summarise(tensors: list[LossyTensor], losses: list[Loss]) -> QuantisationLoss | None:
    """Return what quantising cost, or raise an error if rounding alone cannot have cost so much.

    The decoder shares no arithmetic with the encoder, so this also checks the encoder.
    """
    errors, problems = {}, []
    for tensor, loss in zip(tensors, losses, strict=True):
        form = FORMATS[tensor.form]
        errors[tensor.name] = _relative(loss.squared_error, loss.squared_norm)
        allowed = form.largest_error * math.sqrt(loss.squared_norm)
        allowed += form.smallest_step * math.sqrt(tensor.source.size)
        if not math.sqrt(loss.squared_error) <= allowed:  # written so that a NaN fails too
            problems.append(f"{tensor.name} is off by {errors[tensor.name]:.1%}")
    if problems:
        raise VerificationError(
            "Verification failed: decoded, the output is further from the source than rounding "
            f"explains.{bullets(problems)}"
        )
    if not tensors:
        return None
    worst = max(errors, key=lambda name: errors[name])
    overall = _relative(
        sum(loss.squared_error for loss in losses), sum(loss.squared_norm for loss in losses)
    )
    return QuantisationLoss(len(tensors), overall, worst, errors[worst])


def _relative(squared_error: float, squared_norm: float) -> float:
    return round(math.sqrt(squared_error / squared_norm), 6) if squared_norm else 0.0
