"""Each FSDP rank's own ``torch.save`` of its state dict, as verl, SkyRL and accelerate write."""

import itertools
import re

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.containers import read_tree
from ckptflow.containers.base import MalformedError, damage_reported
from ckptflow.containers.chunks import Chunks, tile
from ckptflow.containers.state_dict import flatten
from ckptflow.storage import Place
from ckptflow.stores.base import (
    COPY_AGAIN,
    OPTIMIZER_NOTE,
    Store,
    require_own_rank,
    require_rank_files,
)
from ckptflow.stores.replicas import are_bitwise_equal
from ckptflow.stores.shares import DTensorSlice, LocalShard, parse_local_shard
from ckptflow.tensors.recipes import Shape, Stored, Tensor, resized

_VERL = re.compile(r"model_world_size_([1-9]\d{0,4})_rank_\d{1,5}\.pt")
_ACCELERATE = re.compile(r"pytorch_model_fsdp_0_rank(\d{1,5})\.bin")
_CONFIG_FOLDER = "huggingface"
_TRAINING_STATES = ("optim", "extra_state")


class RankFiles(Store):
    def find(self, folder: Place) -> list[Place]:
        """Return verl's or accelerate's rank files in rank order. Raise if one is missing."""
        names = [path.name for path in folder.iterdir()]
        verl_matches = [match for match in map(_VERL.fullmatch, names) if match]
        matches = verl_matches or [match for match in map(_ACCELERATE.fullmatch, names) if match]
        if verl_matches:
            world_sizes = [int(match[1]) for match in matches]
            # If the names disagree, take the commonest world size; the rest are refused below.
            world_size = max(set(world_sizes), key=lambda size: (world_sizes.count(size), size))
            expected = [
                f"model_world_size_{world_size}_rank_{rank}.pt" for rank in range(world_size)
            ]
        elif matches:
            ranks = [int(match[1]) for match in matches]
            world_size = 1 + max(ranks)
            expected = [f"pytorch_model_fsdp_0_rank{rank}.bin" for rank in range(world_size)]
        elif "pytorch_model_fsdp_rank1.bin" in names:
            raise CkptflowError(
                f"{folder} holds FSDP's flat parameters (LOCAL_STATE_DICT), which do not say where "
                "each tensor is. Save with SHARDED_STATE_DICT or FULL_STATE_DICT."
            )
        else:
            return []
        return require_rank_files(folder, expected, (match.group() for match in matches))

    def root(self, folder: Place) -> Place:
        """Return the config's folder. Early verl keeps it beside the rank files, not below."""
        inner = folder / _CONFIG_FOLDER
        return inner if (inner / "config.json").exists() else folder

    def markers(self, files: list[Place]) -> list[Place]:
        """Return verl's other files: its FSDP config, and each rank's training state."""
        folder = files[0].parent
        states = (folder.glob(f"{kind}_world_size_*_rank_*.pt") for kind in _TRAINING_STATES)
        return [folder / "fsdp_config.json", *itertools.chain(*states)]

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        """Return whole tensors, joined from all ranks. Messages for the user go to ``notes``."""
        joiners: dict[str, _ShardJoiner] = {}
        for path in files:  # one at a time: a rank's unpickled objects dwarf what is kept of them
            shards = _read_local_shards(path)
            if path == files[0]:
                joiners = {
                    key: _ShardJoiner(key, shard.whole_shape) for key, shard in shards.items()
                }
            if unmatched := sorted(shards.keys() ^ joiners.keys()):
                raise _build_mismatch_error(
                    path, f"only one of them has {join_first_few(unmatched, 2)}"
                )
            for key, shard in shards.items():
                joiners[key].add(shard, path)
        if not joiners:
            raise CkptflowError(f"{files[0]} holds no named tensors. {COPY_AGAIN}")
        notes.append(f"Joined the shards of {len(files)} FSDP ranks.")
        if any(files[0].parent.glob("optim*rank*")):
            notes.append(OPTIMIZER_NOTE)
        if differing := [key for key, joiner in joiners.items() if joiner.replicas_differ]:
            notes.append(
                "Buffers differ between ranks, and rank 0's were taken: "
                f"{join_first_few(differing)}."
            )
        return {key: joiner.join(files) for key, joiner in joiners.items()}


def _read_local_shards(path: Place) -> dict[str, LocalShard]:
    """Return one rank's shard of each tensor. A plain tensor is a single whole chunk."""
    tree = read_tree(path)
    require_own_rank(path)
    shards = {}
    with damage_reported(path, "rank file"):
        if not isinstance(tree, dict) or not all(isinstance(key, str) for key in tree):
            raise MalformedError("it holds no state dict")
        for key, value in tree.items():
            if shard := parse_local_shard(key, value, str(path)):
                shards[key] = shard
                continue
            for name, tensor in flatten({key: value}, path).items():
                shards[name] = LocalShard(tensor.shape, [((0,) * len(tensor.shape), tensor)])
    return shards


def _build_mismatch_error(path: Place, finding: str) -> CkptflowError:
    return CkptflowError(f"{path} does not go with rank 0's file: {finding}. {COPY_AGAIN}")


class _ShardJoiner:
    """Collects the shards of one tensor, rank by rank."""

    def __init__(self, key: str, shape: Shape) -> None:
        self.key, self.shape = key, shape
        self.replicas_differ = False
        self._chunks: dict[Shape, Stored] = {}  # by offsets
        self._empty: Chunks = []
        self._slice_length = 0  # of rank 0's slice
        self._next_start = 0

    def add(self, shard: LocalShard, path: Place) -> None:
        """Add the next rank's shard. A chunk at offsets already seen is compared as a replica."""
        if shard.whole_shape != self.shape:
            raise _build_mismatch_error(
                path, f"its {self.key} has the shape {list(shard.whole_shape)}"
            )
        chunks = (
            self._locate_slice(shard.data, path)
            if isinstance(shard.data, DTensorSlice)
            else shard.data
        )
        for offsets, chunk in chunks:
            if not chunk.size:
                self._empty = [(offsets, chunk)]  # gives the dtype if the whole tensor is empty
                continue
            first = self._chunks.setdefault(offsets, chunk)
            if first is not chunk:
                self._compare_replicas(first, chunk)

    def _locate_slice(self, local: DTensorSlice, path: Place) -> Chunks:
        """Return a DTensor's local slice with its offsets in the whole tensor.

        Call this in rank order: each slice starts where the previous rank's ended. Slices are as
        long as rank 0's, as in ``torch.chunk``, so the last ranks may get less or nothing.
        """
        origin, axis_length = (0,) * len(self.shape), self.shape[local.axis]
        if not local.tensor.size:
            if not local.replicated and self._next_start < axis_length and 0 not in self.shape:
                raise _build_mismatch_error(path, f"it has no part of {self.key}")
            return [(origin, local.tensor)]
        # Under HSDP, the next replica starts again from 0 once the axis is covered.
        start = 0 if local.replicated and self._next_start == axis_length else self._next_start
        self._slice_length = self._slice_length or local.tensor.shape[local.axis]
        self._next_start = min(start + self._slice_length, axis_length)
        expected_shape = resized(self.shape, local.axis, self._next_start - start)
        if local.tensor.shape != expected_shape:
            found = list(local.tensor.shape)
            raise _build_mismatch_error(
                path, f"its part of {self.key} is {found}, not {list(expected_shape)}"
            )
        if local.position not in (None, start // self._slice_length):
            raise _build_mismatch_error(
                path, f"it holds part {local.position} of {self.key}, out of turn"
            )
        return [(resized(origin, local.axis, start), local.tensor)]

    def _compare_replicas(self, first: Stored, copy: Stored) -> None:
        """Refuse replicas of a parameter that differ, and record replicas of a buffer that do."""
        if self.replicas_differ or are_bitwise_equal(first, copy):
            return
        # Each rank keeps its own running statistics, but a parameter has one value.
        is_parameter = len(self.shape) > 1 or self.key.endswith((".weight", ".bias"))
        if is_parameter or first.shape != self.shape:
            raise CkptflowError(
                f"{copy.path} should repeat the {self.key} of {Place(first.path).name}, but "
                f"differs. Check that the ranks are of one checkpoint."
            )
        self.replicas_differ = True

    def join(self, files: list[Place]) -> Tensor:
        """Concatenate the collected shards. The rank ``files`` serve only the error message."""
        try:
            return tile(self.key, list(self._chunks.items()) or self._empty, self.shape)
        except MalformedError as error:
            # Only verl's names say how many ranks there were.
            knows_world_size = _VERL.fullmatch(files[0].name)
            cause = (
                "a file is of another run" if knows_world_size else f"rank {len(files)} is missing"
            )
            raise CkptflowError(f"In {files[0].parent}, {error}: {cause}. {COPY_AGAIN}") from None
