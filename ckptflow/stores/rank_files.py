"""Each FSDP rank's own ``torch.save`` of its state dict, as verl, SkyRL and accelerate write."""

import itertools
import re

from ckptflow.base.errors import CkptflowError, some
from ckptflow.containers import read_tree
from ckptflow.containers.base import MalformedError, damage_reported
from ckptflow.containers.chunks import Chunks, tile
from ckptflow.containers.state_dict import flatten
from ckptflow.storage import Place
from ckptflow.stores.base import COPY_AGAIN, OPTIMIZER_NOTE, Store, every_rank, require_own_rank
from ckptflow.stores.replicas import same_bits
from ckptflow.stores.shares import Share, Slice, share_of
from ckptflow.tensors.recipes import Shape, Stored, Tensor, resized

_VERL = re.compile(r"model_world_size_([1-9]\d{0,4})_rank_\d{1,5}\.pt")
_ACCELERATE = re.compile(r"pytorch_model_fsdp_0_rank(\d{1,5})\.bin")
_CONFIG_FOLDER = "huggingface"
_TRAINING_STATES = ("optim", "extra_state")


class RankFiles(Store):
    def find(self, folder: Place) -> list[Place]:
        names = [path.name for path in folder.iterdir()]
        if matches := list(filter(None, map(_VERL.fullmatch, names))):
            sizes = [int(match[1]) for match in matches]
            world = max(set(sizes), key=lambda size: (sizes.count(size), size))
            expected = [f"model_world_size_{world}_rank_{rank}.pt" for rank in range(world)]
        elif matches := list(filter(None, map(_ACCELERATE.fullmatch, names))):
            world = 1 + max(int(match[1]) for match in matches)
            expected = [f"pytorch_model_fsdp_0_rank{rank}.bin" for rank in range(world)]
        elif "pytorch_model_fsdp_rank1.bin" in names:
            raise CkptflowError(
                f"{folder} holds FSDP's flat parameters (LOCAL_STATE_DICT), which do not say where "
                "each tensor is. Save with SHARDED_STATE_DICT or FULL_STATE_DICT."
            )
        else:
            return []
        return every_rank(folder, expected, (match[0] for match in matches))

    def root(self, folder: Place) -> Place:
        """Early verl has the config beside the ranks, and only the tokenizer below."""
        inner = folder / _CONFIG_FOLDER
        return inner if (inner / "config.json").exists() else folder

    def markers(self, files: list[Place]) -> list[Place]:
        folder = files[0].parent
        states = (folder.glob(f"{kind}_world_size_*_rank_*.pt") for kind in _TRAINING_STATES)
        return [folder / "fsdp_config.json", *itertools.chain(*states)]

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        joined: dict[str, _Joined] = {}
        for path in files:  # one at a time, since a rank's records are far larger than its shares
            shares = _shares_in(path)
            if path == files[0]:
                joined = {key: _Joined(key, share.whole_shape) for key, share in shares.items()}
            if unlike := sorted(shares.keys() ^ joined.keys()):
                raise _foreign(path, f"only one of them has {some(unlike, 2)}")
            for key, share in shares.items():
                joined[key].add(share, path)
        if not joined:
            raise CkptflowError(f"{files[0]} holds no named tensors. {COPY_AGAIN}")
        notes.append(f"Joined the shards of {len(files)} FSDP ranks.")
        if any(files[0].parent.glob("optim*rank*")):
            notes.append(OPTIMIZER_NOTE)
        if drifted := [key for key, each in joined.items() if each.drifted]:
            notes.append(f"Buffers differ between ranks, and rank 0's were taken: {some(drifted)}.")
        return {key: each.whole(files) for key, each in joined.items()}


def _shares_in(path: Place) -> dict[str, Share]:
    tree = read_tree(path)
    require_own_rank(path)
    shares = {}
    with damage_reported(path, "rank file"):
        if not isinstance(tree, dict) or not all(isinstance(key, str) for key in tree):
            raise MalformedError("it holds no state dict")
        for key, value in tree.items():
            if share := share_of(key, value, str(path)):
                shares[key] = share
                continue
            for name, whole in flatten({key: value}, path).items():
                shares[name] = Share(whole.shape, [((0,) * len(whole.shape), whole)])
    return shares


def _foreign(path: Place, finding: str) -> CkptflowError:
    return CkptflowError(f"{path} does not go with rank 0's file: {finding}. {COPY_AGAIN}")


class _Joined:
    """A tensor that is gathered rank by rank."""

    def __init__(self, key: str, shape: Shape) -> None:
        self.key, self.shape = key, shape
        self.drifted = False
        self._chunks: dict[Shape, Stored] = {}  # by corner
        self._empty: Chunks = []
        self._width = self._next = 0  # of rank 0's slice, and where the next one begins

    def add(self, share: Share, path: Place) -> None:
        if share.whole_shape != self.shape:
            raise _foreign(path, f"its {self.key} has the shape {list(share.whole_shape)}")
        chunks = self._placed(share.held, path) if isinstance(share.held, Slice) else share.held
        for corner, chunk in chunks:
            if not chunk.size:
                self._empty = [(corner, chunk)]
            elif (first := self._chunks.setdefault(corner, chunk)) is not chunk:
                self._compare(first, chunk)

    def _placed(self, held: Slice, path: Place) -> Chunks:
        """Ranks take equal slices in turn, so the last may get less or nothing."""
        origin, length = (0,) * len(self.shape), self.shape[held.axis]
        if not held.tensor.size:
            if not held.replicated and self._next < length and 0 not in self.shape:
                raise _foreign(path, f"it has no part of {self.key}")
            return [(origin, held.tensor)]
        start = 0 if held.replicated and self._next == length else self._next
        self._width = self._width or held.tensor.shape[held.axis]
        self._next = min(start + self._width, length)
        expected = resized(self.shape, held.axis, self._next - start)
        if held.tensor.shape != expected:
            found = list(held.tensor.shape)
            raise _foreign(path, f"its part of {self.key} is {found}, not {list(expected)}")
        if held.position not in (None, start // self._width):
            raise _foreign(path, f"it holds part {held.position} of {self.key}, out of turn")
        return [(resized(origin, held.axis, start), held.tensor)]

    def _compare(self, first: Stored, copy: Stored) -> None:
        if self.drifted or same_bits(first, copy):
            return
        # Each rank keeps its own running statistics, but a parameter has one value.
        is_parameter = len(self.shape) > 1 or self.key.endswith((".weight", ".bias"))
        if is_parameter or first.shape != self.shape:
            raise CkptflowError(
                f"{copy.path} should repeat the {self.key} of {Place(first.path).name}, but "
                f"differs. Check that the ranks are of one checkpoint."
            )
        self.drifted = True

    def whole(self, files: list[Place]) -> Tensor:
        try:
            return tile(self.key, list(self._chunks.items()) or self._empty, self.shape)
        except MalformedError as error:
            # Only verl's names say how many ranks there were.
            counted = _VERL.fullmatch(files[0].name)
            cause = "a file is of another run" if counted else f"rank {len(files)} is missing"
            raise CkptflowError(f"In {files[0].parent}, {error}: {cause}. {COPY_AGAIN}") from None
