from pathlib import Path

from ckptflow import conversion
from ckptflow.checks import exact
from ckptflow.checks.fingerprint import digest_each
from ckptflow.model import Checkpoint, Model
from ckptflow.output.manifest import Verification
from ckptflow.output.plan import Plan
from ckptflow.request import Level
from ckptflow.tensors.recipes import Tensor
from tasks import meter
from tasks.base import Packed, pack, step

Digested = list[tuple[Tensor, str]]


@step(cached=False)
def reopen(folder: str, model: Packed[Model], plan: Packed[Plan]) -> Packed[exact.Comparison]:
    """Read the output's headers as a stranger would, and list what must be equal."""
    return pack(exact.compare(model.open(Model), plan.open(Plan), exact.reopen(Path(folder))[1]))


@step(cached=True)
def digest(tensors: Packed[list[Tensor]], files_stamp: str) -> Packed[Digested]:
    """Hash some tensors of the source and the output. The stamp is only for the cache key."""
    opened = tensors.open(list[Tensor])
    return pack(list(zip(opened, digest_each(opened, meter.tick), strict=True)))


@step(cached=False)
def verify(
    folder: str,
    level: Level,
    comparison: Packed[exact.Comparison] | None,
    digested: list[Packed[Digested]],
    source: Packed[Checkpoint],
    dtype: str,
) -> Packed[Verification]:
    """Give the verdict, after a forward pass if one was asked for."""
    if comparison is None:
        return pack(conversion.UNVERIFIED)
    digests = dict(pair for batch in digested for pair in batch.open(Digested))
    verification = comparison.open(exact.Comparison).conclude(digests)
    if level == "logits":
        checkpoint = source.open(Checkpoint)
        verification = conversion.with_logits(
            verification, checkpoint, Path(folder), dtype, meter.tick
        )
    return pack(verification)
