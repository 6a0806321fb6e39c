"""The interface of a store, and the checks on rank files that stores share."""

import re
from collections.abc import Iterable

from ckptflow.base.errors import CkptflowError, IncompleteError, join_first_few
from ckptflow.containers import torch_file
from ckptflow.storage import Place
from ckptflow.tensors.recipes import Tensor

OPTIMIZER_NOTE = "Optimizer state was skipped without being read."
COPY_AGAIN = "Copy the checkpoint again, with the files of every node."
_RANK = re.compile(r"rank_?(\d{1,5})")


class Store:
    """Reads one trainer's format of sharded checkpoint."""

    def find(self, folder: Place) -> list[Place]:
        """Return the format's files in the folder or its usual subfolders, or an empty list."""
        raise NotImplementedError

    def root(self, folder: Place) -> Place:
        """Return the folder of the config and tokenizer, given a folder that ``find`` accepts."""
        return folder

    def markers(self, files: list[Place]) -> list[Place]:
        """Return the files that belong to the checkpoint besides its weight ``files``.

        These are the format's bookkeeping, and files that a note already mentions. They are left
        out of the list of files that were not copied.
        """
        return []

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        """Return whole tensors under their names in the files, reading little but the headers."""
        raise NotImplementedError


def require_rank_files(
    folder: Place, expected: Iterable[str], present: Iterable[str]
) -> list[Place]:
    """Return the expected rank files, refusing a folder with missing or extra ones."""
    expected_names, present_names = list(expected), set(present)
    if missing := [name for name in expected_names if name not in present_names]:
        raise IncompleteError(
            f"{folder} is incomplete: {join_first_few(missing)} is missing. {COPY_AGAIN}"
        )
    if unexpected := sorted(present_names - set(expected_names)):
        raise CkptflowError(
            f"{folder} has {join_first_few(unexpected)}, which is not of the same checkpoint as "
            f"{expected_names[0]}. Move away the files that do not belong."
        )
    return [folder / name for name in expected_names]


def require_own_rank(path: Place) -> None:
    """Raise if the file is a renamed copy of another rank's file.

    torch.save records a file's original name inside it. Only a change of the rank number counts.
    """
    saved_name, current_name = torch_file.saved_as(path), path.stem
    same_apart_from_rank = _RANK.sub("", saved_name) == _RANK.sub("", current_name)
    if saved_name != current_name and same_apart_from_rank:
        raise CkptflowError(
            f"{path} was saved as {saved_name}{path.suffix}, so it is another rank's file. "
            f"{COPY_AGAIN}"
        )
