"""The checks of a source that need its weights. They run before anything is written."""

import re
from typing import NamedTuple

from ckptflow import containers
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick, no_tick
from ckptflow.base.units import count
from ckptflow.checks.distance import distances
from ckptflow.containers import mindspore
from ckptflow.layouts.checkpoint import Model
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from ckptflow.storage.files import hash_of, read_text
from ckptflow.tensors.crc_log import CrcLog
from ckptflow.tensors.recipes import Extent
from ckptflow.tensors.stream import Reader

_CHECKLIST = "checklist.chk"


class SourceCheck(NamedTuple):
    drift: dict[str, float]  # the largest, of each tensor whose replicas differ a little
    crcs: dict[str, list[Extent]]  # of what was read, so that checking those needs no second read


def check_source(model: Model, source: Source, tick: Tick = no_tick) -> SourceCheck:
    """Check the source's own checksums, and that its replicas agree."""
    files = [Place(name) for name in model.description.files]
    if source.checklist:
        _check_checklist(files[0].parent, files, tick)
    for path in files:
        if path.suffix == ".ckpt" and containers.container_of(path) == "mindspore":
            mindspore.check_crc(path, tick)
    drift: dict[str, float] = {}
    with Reader(log := CrcLog()) as reader:
        found = distances(reader, [(each.original, each.copy) for each in model.replicas], tick)
        for replica, (differing_elements, largest, _) in zip(model.replicas, found, strict=True):
            if not differing_elements:
                continue
            if replica.must_equal:
                # ``must_equal`` is the error message for a replica that may not drift at all.
                raise CkptflowError(replica.must_equal)
            if largest > source.replica_tolerance:
                raise CkptflowError(
                    f"{replica.where} should repeat rank 0's {replica.name}, but differs by "
                    f"{largest:.3g}. Check that the ranks are of one checkpoint, or raise "
                    f"source.replica_tolerance from {source.replica_tolerance:g}."
                )
            drift[replica.name] = max(drift.get(replica.name, 0), largest)
    return SourceCheck(drift, log.by_file())


def drift_warnings(drift: dict[str, float]) -> list[str]:
    if not drift:
        return []
    worst = max(drift, key=lambda name: drift[name])
    return [
        f"Replicas of {count(len(drift), 'tensor')} differ between the source's ranks, by up to "
        f"{drift[worst]:.3g} ({worst}). Rank 0's were taken."
    ]


def _check_checklist(folder: Place, weights: list[Place], tick: Tick) -> None:
    """Check the files against Meta's checklist.chk, which must list every weight file."""
    checklist = folder / _CHECKLIST
    if not checklist.is_file():
        raise CkptflowError(f"source.checklist is true, but there is no {checklist}.")
    expected = {}
    for line in filter(None, map(str.strip, read_text(checklist).splitlines())):
        match = re.fullmatch(r"([0-9a-fA-F]{32}|[0-9a-fA-F]{64})\s+\*?(?:\./)?([^/\0]+)", line)
        if not match:
            raise CkptflowError(f"{checklist} has a line that is no checksum: {line[:80]!r}.")
        checksum, file_name = match.groups()
        expected[folder / file_name] = checksum.lower()
    for path in dict.fromkeys([*weights, *expected]):
        if path not in expected or not path.is_file():
            raise CkptflowError(f"{path.name} is not both in {checklist} and beside it.")
        # Meta's download scripts use MD5 and its newer tools SHA-256, under one file name.
        algorithm = "md5" if len(expected[path]) == 32 else "sha256"
        if hash_of(path, algorithm, tick) != expected[path]:
            raise CkptflowError(f"{path} does not match {_CHECKLIST}. Download it again.")
