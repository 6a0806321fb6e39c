from pathlib import Path
from typing import Any

from ckptflow import conversion
from ckptflow.checks import exact
from ckptflow.checks.fingerprint import digest_each, matched
from ckptflow.layouts.checkpoint import Checkpoint, Description, Model
from ckptflow.output.manifest import Verification
from ckptflow.output.settings import Level
from ckptflow.tensors.digest import SourceDigests
from ckptflow.tensors.recipes import Tensor
from tasks import meter
from tasks.base import Packed, pack, step


@step(cached=False)
def reopen(
    folder: str,
    model: Packed[Model],
    planned: Packed[Description],
    dtype: str,
    known: Packed[SourceDigests],
) -> Packed[exact.Comparison]:
    """Read the output's headers as a stranger would, and list what must be equal."""
    output = exact.reopen(Path(folder))[1]
    return pack(
        exact.compare(
            model.open(Model), planned.open(Description), dtype, output, known.open(SourceDigests)
        )
    )


@step(cached=True)
def digest(tensors: Packed[list[Tensor]], stamps: Packed[Any]) -> Packed[list[str]]:
    """Hash some tensors of the source and the output. The stamps are only for the cache key."""
    return pack(digest_each(tensors.open(list[Tensor]), meter.tick))


@step(cached=False)
def verify(
    folder: str,
    level: Level,
    comparison: Packed[exact.Comparison] | None,
    digested: list[Packed[list[str]]],
    source: Packed[Checkpoint],
    dtype: str,
) -> Packed[Verification]:
    """Give the verdict, after a forward pass if one was asked for."""
    if comparison is None:
        return pack(conversion.UNVERIFIED)
    opened = comparison.open(exact.Comparison)
    digests = matched(opened.tensors(), [batch.open(list[str]) for batch in digested])
    verification = opened.conclude(digests)
    if level == "logits":
        checkpoint = source.open(Checkpoint)
        verification = conversion.with_logits(
            verification, checkpoint, Path(folder), dtype, meter.tick
        )
    return pack(verification)
