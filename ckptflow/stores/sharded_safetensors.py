"""Safetensors files for each rank, from torch's HuggingFaceStorageWriter and NeMo Automodel."""

import re
from collections import Counter, defaultdict

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, bullets
from ckptflow.base.units import count
from ckptflow.containers.base import MalformedError, damaged
from ckptflow.containers.chunks import Chunks, tile
from ckptflow.containers.safetensors_chunks import read_chunks
from ckptflow.storage import Place
from ckptflow.stores.base import COPY_AGAIN, OPTIMIZER_NOTE, Store, every_rank
from ckptflow.tensors.recipes import Shape, Stored, Tensor

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_CONFIG_FOLDER = ".hf_metadata"


class ShardedSafetensors(Store):
    def find(self, folder: Place) -> list[Place]:
        return [p for p in _model_folder(folder).glob("shard-*") if _FILE.fullmatch(p.name)]

    def root(self, folder: Place) -> Place:
        place = _model_folder(folder)
        return place / _CONFIG_FOLDER if (place / _CONFIG_FOLDER).is_dir() else place

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        """No file states the whole shapes, so the caller must show that no last rank is missing."""
        chunks: dict[str, Chunks] = defaultdict(list)
        for path in files:
            for key, chunk in read_chunks(path).items():
                chunks[key].append(chunk)
            limits.enforce(f"The number of tensors in {path.parent}", len(chunks), limits.TENSORS)
        # Pipeline stages have only some of the files, but each weight is cut as many ways.
        ways = {len(held) for key, held in chunks.items() if key.endswith("weight")}
        if len(ways) != 1 or not _has_every_rank_and_part(files):
            require_every_file(files)
        notes.append(f"Joined the sharded safetensors of {count(rank_count(files), 'rank')}.")
        if (files[0].parent.parent / "optim").is_dir():
            notes.append(OPTIMIZER_NOTE)
        return {key: _whole(key, held) for key, held in chunks.items()}


def _numbers(path: Place) -> tuple[int, int, int]:
    """A file's rank and part, each counted from 1, and the number of parts."""
    rank, part, parts = map(int, re.findall(r"\d+", path.name))
    return rank, part, parts


def rank_count(files: list[Place]) -> int:
    return _numbers(files[-1])[0]


def _has_every_rank_and_part(files: list[Place]) -> bool:
    ranks, parts, counts = map(set, zip(*map(_numbers, files), strict=True))
    return len(ranks) == max(ranks) and counts == {len(parts)}


def require_every_file(files: list[Place]) -> None:
    """Each part from each rank, up to the highest that is there."""
    folder, ranks, parts = files[0].parent, rank_count(files), _numbers(files[0])[2]
    limits.enforce(f"The number of shards in {folder}", ranks * parts, limits.TENSORS)
    expected = (
        f"shard-{rank:05d}-model-{part:05d}-of-{parts:05d}.safetensors"
        for rank in range(1, max(ranks, 1) + 1)
        for part in range(1, max(parts, 1) + 1)
    )
    every_rank(folder, expected, (path.name for path in files))


def _model_folder(folder: Place) -> Place:
    return folder / "model" if any(folder.glob("model/shard-*")) else folder


def _whole(key: str, chunks: Chunks) -> Tensor:
    dimensions = len(chunks[0][1].shape)
    first_at: dict[Shape, Stored] = {}
    for corner, chunk in chunks:
        if {len(corner), len(chunk.shape)} != {dimensions}:
            raise damaged(chunk.path, "safetensors shard", f"{key} has {len(corner)} offsets")
        if chunk.size and (other := first_at.setdefault(corner, chunk)) is not chunk:
            raise CkptflowError(
                f"{chunk.path} holds the same part of {key} as {other.path}. {COPY_AGAIN}"
            )
    shape = tuple(
        max(corner[axis] + chunk.shape[axis] for corner, chunk in chunks)
        for axis in range(dimensions)
    )
    try:
        return tile(key, chunks, shape)
    except MalformedError as error:
        usual = Counter(chunk.shape for _, chunk in chunks)
        oddest_first = sorted(chunks, key=lambda each: usual[each[1].shape])
        listed = (f"{Place(c.path).name}: {list(c.shape)} at {list(at)}" for at, c in oddest_first)
        raise CkptflowError(
            f"In {Place(chunks[0][1].path).parent}, {error}: a rank's file is missing, or is of "
            f"another run. {COPY_AGAIN}{bullets(listed, 3)}"
        ) from None
