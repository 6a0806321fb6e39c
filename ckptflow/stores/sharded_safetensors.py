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
from ckptflow.stores.base import COPY_AGAIN, OPTIMIZER_NOTE, Store, require_rank_files
from ckptflow.tensors.recipes import Shape, Stored, Tensor

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_CONFIG_FOLDER = ".hf_metadata"


class ShardedSafetensors(Store):
    def find(self, folder: Place) -> list[Place]:
        return [p for p in _find_model_folder(folder).glob("shard-*") if _FILE.fullmatch(p.name)]

    def root(self, folder: Place) -> Place:
        place = _find_model_folder(folder)
        return place / _CONFIG_FOLDER if (place / _CONFIG_FOLDER).is_dir() else place

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        """Return whole tensors, joined from every rank's shards.

        No file records the whole shapes, so missing last ranks go unnoticed here, and the caller
        must check for them. Messages for the user are appended to ``notes``.
        """
        chunks: dict[str, Chunks] = defaultdict(list)
        for path in files:
            for key, chunk in read_chunks(path).items():
                chunks[key].append(chunk)
            limits.enforce(f"The number of tensors in {path.parent}", len(chunks), limits.TENSORS)
        # With pipeline parallelism each rank writes only some parts, so gaps in the file names
        # are accepted if all weights have equally many shards and every rank and part occurs.
        shard_counts = {len(shards) for key, shards in chunks.items() if key.endswith("weight")}
        if len(shard_counts) != 1 or not _has_every_rank_and_part(files):
            require_every_file(files)
        notes.append(f"Joined the sharded safetensors of {count(count_ranks(files), 'rank')}.")
        if (files[0].parent.parent / "optim").is_dir():
            notes.append(OPTIMIZER_NOTE)
        return {key: _join_chunks(key, shards) for key, shards in chunks.items()}


def _parse_file_name(path: Place) -> tuple[int, int, int]:
    """Return a file's rank and part, each counted from 1, and the number of parts."""
    rank, part, parts = map(int, re.findall(r"\d+", path.name))
    return rank, part, parts


def count_ranks(files: list[Place]) -> int:
    """Return the number of ranks, given the shard files sorted by name."""
    last_rank, _, _ = _parse_file_name(files[-1])  # ranks count from 1
    return last_rank


def _has_every_rank_and_part(files: list[Place]) -> bool:
    """Return whether each rank up to the highest, and each part, occurs in some file's name."""
    parsed_names = [_parse_file_name(path) for path in files]
    ranks = {rank for rank, _, _ in parsed_names}
    parts = {part for _, part, _ in parsed_names}
    declared_part_counts = {part_count for _, _, part_count in parsed_names}
    return len(ranks) == max(ranks) and declared_part_counts == {len(parts)}


def require_every_file(files: list[Place]) -> None:
    """Require each part from each rank, up to the highest rank that is present."""
    folder, ranks = files[0].parent, count_ranks(files)
    _, _, parts = _parse_file_name(files[0])
    limits.enforce(f"The number of shards in {folder}", ranks * parts, limits.TENSORS)
    expected = (
        f"shard-{rank:05d}-model-{part:05d}-of-{parts:05d}.safetensors"
        for rank in range(1, max(ranks, 1) + 1)
        for part in range(1, max(parts, 1) + 1)
    )
    require_rank_files(folder, expected, (path.name for path in files))


def _find_model_folder(folder: Place) -> Place:
    return folder / "model" if any(folder.glob("model/shard-*")) else folder


def _join_chunks(key: str, chunks: Chunks) -> Tensor:
    """Join a tensor's chunks. Its shape is the smallest that covers them all."""
    _, first_chunk = chunks[0]
    dimensions = len(first_chunk.shape)
    chunk_by_offsets: dict[Shape, Stored] = {}
    for offsets, chunk in chunks:
        if len(offsets) != dimensions or len(chunk.shape) != dimensions:
            raise damaged(chunk.path, "safetensors shard", f"{key} has {len(offsets)} offsets")
        if not chunk.size:
            continue
        other = chunk_by_offsets.setdefault(offsets, chunk)
        if other is not chunk:
            raise CkptflowError(
                f"{chunk.path} holds the same part of {key} as {other.path}. {COPY_AGAIN}"
            )
    shape = tuple(
        max(offsets[axis] + chunk.shape[axis] for offsets, chunk in chunks)
        for axis in range(dimensions)
    )
    try:
        return tile(key, chunks, shape)
    except MalformedError as error:
        # List the chunks of unusual shape first, as the likeliest to be of another run.
        shape_counts = Counter(chunk.shape for _, chunk in chunks)
        rarest_first = sorted(chunks, key=lambda each: shape_counts[each[1].shape])
        listed = (
            f"{Place(chunk.path).name}: {list(chunk.shape)} at {list(offsets)}"
            for offsets, chunk in rarest_first
        )
        raise CkptflowError(
            f"In {Place(first_chunk.path).parent}, {error}: a rank's file is missing, or is of "
            f"another run. {COPY_AGAIN}{bullets(listed, 3)}"
        ) from None
