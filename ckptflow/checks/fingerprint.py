"""Digests of tensors, and the fingerprint of a model, which no layout changes."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from functools import partial

from ckptflow.base.threads import even_runs, on_threads
from ckptflow.layouts.checkpoint import Model
from ckptflow.output.settings import SLAB_BYTES
from ckptflow.source.rename import in_rotary_order
from ckptflow.tensors.digest import Digest
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader, Tick, no_tick

Digests = Mapping[Tensor, str]


def canonical(model: Model) -> dict[str, Tensor]:
    """The logical tensors with their rotary rows in halves."""
    return in_rotary_order(model, "halves").tensors


def digest_each(tensors: list[Tensor], tick: Tick = no_tick) -> list[str]:
    digests = []
    with Reader() as reader:
        for tensor in tensors:
            digest = Digest(tensor)
            for block in reader.stream(tensor):
                digest.update(block)
                tick(block.nbytes)
            digests.append(digest.text())
    return digests


def digest_groups(tensors: Iterable[Tensor], size: int = SLAB_BYTES) -> list[list[Tensor]]:
    """Equal recipes are equal bytes, so each is read once."""
    return even_runs(list(dict.fromkeys(tensors)), lambda tensor: tensor.nbytes, size)


def matched(tensors: Iterable[Tensor], results: list[list[str]]) -> Digests:
    """Given the digests of ``in_batches(tensors)``, in order."""
    return dict(zip(dict.fromkeys(tensors), itertools.chain(*results), strict=True))


def digest_all(tensors: Iterable[Tensor], tick: Tick = no_tick) -> Digests:
    work = digest_groups(tensors, SLAB_BYTES // 4)
    return matched(itertools.chain(*work), on_threads(partial(digest_each, tick=tick), work))


def combine(tensors: Mapping[str, Tensor], digests: Digests) -> str:
    """Version 1. Manifests hold these, so any change here needs a new version beside it."""
    lines = "".join(f"{name}\t{digests[tensors[name]]}\n" for name in sorted(tensors))
    return "v1:" + hashlib.sha256(lines.encode()).hexdigest()[:32]


def fingerprint(model: Model, tick: Tick = no_tick) -> str:
    tensors = canonical(model)
    return combine(tensors, digest_all(tensors.values(), tick))
