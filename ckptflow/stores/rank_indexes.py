"""A distributed checkpoint saved with use_collectives=False, where each rank has its own index."""

import re
from collections import defaultdict
from collections.abc import Callable

from ckptflow.base.errors import CkptflowError, IncompleteError, join_first_few
from ckptflow.containers.base import KeyPath, MalformedError
from ckptflow.containers.chunks import tile
from ckptflow.containers.distributed import INDEX, Index
from ckptflow.storage import Place
from ckptflow.stores.base import COPY_AGAIN
from ckptflow.stores.replicas import are_bitwise_equal
from ckptflow.tensors.recipes import Shape, Stored, Tensor

_RANK_FILE = re.compile(r"__(0|[1-9]\d{0,4})(\.metadata|_\d+\.distcp)")


def _list_ranks(folder: Place, pattern: str) -> set[int]:
    """Return the rank numbers in the names of the DCP files that match a glob pattern."""
    names = (path.name for path in folder.glob(pattern))
    return {int(match[1]) for match in map(_RANK_FILE.fullmatch, names) if match}


def list_indexes(folder: Place) -> list[Place]:
    """Return the ``.metadata`` files that a DCP folder needs, whether or not they exist.

    That is one file or, if saved with use_collectives=False, one for each rank up to the highest.
    """
    if (folder / INDEX).exists():
        return [folder / INDEX]
    ranks_with_index = _list_ranks(folder, f"__*{INDEX}")
    if not ranks_with_index:
        return [folder / INDEX]
    last_rank = max(ranks_with_index | _list_ranks(folder, "__*.distcp"))
    return [folder / f"__{rank}{INDEX}" for rank in range(last_rank + 1)]


def require_indexes(indexes: list[Place]) -> None:
    """Refuse a checkpoint that lacks the index of one of its ranks."""
    folder = indexes[0].parent
    present = {path.name for path in folder.glob(f"__*{INDEX}")}
    if missing := [path.name for path in indexes if path.name not in present]:
        raise IncompleteError(
            f"{folder} is incomplete: {join_first_few(missing)} is missing. With "
            f"use_collectives=False each rank writes its own index last. {COPY_AGAIN}"
        )


class RankIndexes:
    """Presents the ranks' indexes as one Index.

    No rank knew what the others saved, so chunks may be repeated.
    """

    def __init__(self, files: list[Place]) -> None:
        """Read and merge the ranks' ``__N.metadata`` files, refusing one that is another rank's."""
        self._folder = files[0].parent
        self._indexes = [Index(self._folder, file.name) for file in files]
        self.shapes: dict[str, Shape] = {}
        self.paths: dict[str, KeyPath] = {}
        # Key -> the first index that disagrees on its shape. An error only if the key is read.
        self._shape_conflicts: dict[str, Place] = {}
        for file, index in zip(files, self._indexes, strict=True):
            self.paths |= index.paths
            for key, shape in index.shapes.items():
                if self.shapes.setdefault(key, shape) != shape:
                    self._shape_conflicts.setdefault(key, file)
            rank_prefix = file.name.removesuffix(INDEX) + "_"
            others = [name for name in index.list_files() if not name.startswith(rank_prefix)]
            if others:
                raise CkptflowError(
                    f"{file} is the index of {others[0]}, so it is another rank's. {COPY_AGAIN}"
                )

    def path_of(self, key: str) -> KeyPath:
        return self.paths.get(key, (key,))

    def list_files(self) -> list[str]:
        return [name for index in self._indexes for name in index.list_files()]

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        """Join each wanted tensor from all ranks, and check that repeated chunks are equal."""
        key = next((name for name in self._shape_conflicts if wanted(name)), None)
        if key:
            raise CkptflowError(
                f"{self._shape_conflicts[key]} gives {key} another shape than an earlier rank's "
                f"{list(self.shapes[key])}. Check that the ranks are of one checkpoint."
            )
        chunks_by_key: dict[str, dict[tuple[Shape, Shape], Stored]] = defaultdict(dict)
        for index in self._indexes:
            for key, chunks in index.open_chunks(wanted).items():
                unique_chunks = chunks_by_key[key]
                for offsets, chunk in chunks:
                    first = unique_chunks.setdefault((offsets, chunk.shape), chunk)
                    if first is not chunk and chunk.size and not are_bitwise_equal(first, chunk):
                        raise CkptflowError(
                            f"{chunk.path} should repeat the {key} of {Place(first.path).name}, "
                            "but differs. Check that the ranks are of one checkpoint, and that "
                            "they saved sharded weights as DTensors."
                        )
        try:
            tensors = {}
            for key, unique_chunks in chunks_by_key.items():
                chunks = [(offsets, chunk) for (offsets, _), chunk in unique_chunks.items()]
                tensors[key] = tile(key, chunks, self.shapes[key])
            return tensors
        except MalformedError as error:
            raise CkptflowError(
                f"In {self._folder}, {error}: __{len(self._indexes)}{INDEX} and its chunks are "
                "missing, or a rank is of another run. With use_collectives=False no file records "
                f"the number of ranks. {COPY_AGAIN}"
            ) from None
