"""Computes digests of tensors, and a model's fingerprint, which is the same in every layout."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.threads import map_on_threads, split_into_batches
from ckptflow.layouts.checkpoint import Model
from ckptflow.output.settings import SLAB_BYTES
from ckptflow.source.rename import permute_heads
from ckptflow.tensors.digest import Digest, Digests
from ckptflow.tensors.non_finite import Counts, count_non_finite
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

_OVERHEAD_PER_TENSOR = 32 << 10  # in bytes, so that a group of tiny tensors uses little memory too


def canonical(model: Model) -> dict[str, Tensor]:
    """Return the logical tensors, with the rows of q and k in Hugging Face's rotary order."""
    return permute_heads(model, "halves").tensors


def digest(
    tensors: list[Tensor], tick: Tick = no_tick, non_finite: dict[Tensor, Counts] | None = None
) -> list[str]:
    """Compute the digest of each tensor. Given ``non_finite``, also count NaNs into that."""
    hashers = list(map(Digest, tensors))
    with Reader() as reader:
        for index, (block,) in reader.in_blocks([(tensor,) for tensor in tensors]):
            bits = reader.borrow(block, "digest")
            hashers[index].update(bits)
            if non_finite is not None and (counts := count_non_finite(bits, block.dtype)):
                non_finite.setdefault(tensors[index], Counter()).update(counts)
            tick(block.nbytes)
    return [hasher.text() for hasher in hashers]


def batch_for_digests(tensors: Iterable[Tensor], size: int = SLAB_BYTES) -> list[list[Tensor]]:
    """Split tensors into groups of about ``size`` bytes.

    Equal recipes give equal bytes, so duplicates are dropped and each is read once.
    """
    return split_into_batches(
        list(dict.fromkeys(tensors)), lambda tensor: tensor.nbytes + _OVERHEAD_PER_TENSOR, size
    )


def pair_with_digests(groups: list[list[Tensor]], results: list[list[str]]) -> Digests:
    """Pair each tensor of the groups with its digest in ``results``."""
    return dict(zip(itertools.chain(*groups), itertools.chain(*results), strict=True))


def digest_all(
    tensors: Iterable[Tensor], tick: Tick = no_tick, non_finite: dict[Tensor, Counts] | None = None
) -> Digests:
    groups = batch_for_digests(tensors, SLAB_BYTES // 4)
    return pair_with_digests(
        groups, map_on_threads(partial(digest, tick=tick, non_finite=non_finite), groups)
    )


def combine(tensors: Mapping[str, Tensor], digests: Digests) -> str:
    """Combine the tensors' digests into a version 1 fingerprint.

    Manifests store these fingerprints, so any change here needs a new version beside this one.
    """
    lines = "".join(f"{name}\t{digests[tensors[name]]}\n" for name in sorted(tensors))
    return "v1:" + hashlib.sha256(lines.encode()).hexdigest()[:32]


def fingerprint(model: Model, tick: Tick = no_tick) -> str:
    tensors = canonical(model)
    return combine(tensors, digest_all(tensors.values(), tick))
