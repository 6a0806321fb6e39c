"""What a store must say, and the checks on rank files that stores share."""

import re
from collections.abc import Iterable

from ckptflow.base.errors import CkptflowError, some
from ckptflow.containers import torch_file
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Tensor

OPTIMIZER_NOTE = "Optimizer state was passed over without being read."
COPY_AGAIN = "Copy the checkpoint again, with the files of every node."
_RANK = re.compile(r"rank_?(\d{1,5})")


class Store:
    def find(self, folder: Place) -> list[Place]:
        """The files in a folder, or where the trainer keeps them below it; none if it has none."""
        raise NotImplementedError

    def root(self, folder: Place) -> Place:
        """Where the trainer keeps the config and tokenizer, given a folder that ``find`` takes."""
        return folder

    def markers(self, files: list[Place]) -> list[Place]:
        """Other files of the format, and those that a note accounts for."""
        return []

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        """Whole tensors, under the names in the files. Reads headers, and little else."""
        raise NotImplementedError


def every_rank(folder: Place, expected: Iterable[str], present: Iterable[str]) -> list[Place]:
    """The expected files, which must be exactly those that are present."""
    names, found = list(expected), set(present)
    if missing := [name for name in names if name not in found]:
        raise CkptflowError(f"{folder} is incomplete: {some(missing)} is missing. {COPY_AGAIN}")
    if foreign := sorted(found - set(names)):
        raise CkptflowError(
            f"{folder} has {some(foreign)}, which is not of the same checkpoint as {names[0]}. "
            "Move away the files that do not belong."
        )
    return [folder / name for name in names]


def require_own_rank(path: Place) -> None:
    """torch keeps a file's first name inside it, which shows a copy of another rank's file."""
    then, now = torch_file.saved_as(path), path.stem
    if then != now and _RANK.sub("", then) == _RANK.sub("", now):
        raise CkptflowError(
            f"{path} was saved as {then}{path.suffix}, so it is another rank's file. {COPY_AGAIN}"
        )
