"""torch's distributed checkpoint as trainers write it: nested dicts, one of them the model."""

import math
import re
from collections import defaultdict
from collections.abc import Collection

from ckptflow.base.errors import CkptflowError, IncompleteError, join_first_few
from ckptflow.base.units import count
from ckptflow.containers.base import KeyPath
from ckptflow.containers.distributed import INDEX, Index
from ckptflow.containers.state_dict import NESTS, no_such_entry_error, skipped_names_note
from ckptflow.storage import Place
from ckptflow.storage.files import optional_json
from ckptflow.stores.base import COPY_AGAIN, OPTIMIZER_NOTE, Store
from ckptflow.stores.rank_indexes import RankIndexes, list_indexes, require_indexes
from ckptflow.tensors.recipes import Stored, Tensor, stored_in

# Where accelerate and Trainer save the model within a step's folder, and where others do.
_SUBFOLDER = re.compile(r"pytorch_model_fsdp_\d+|model")
_OPTIMIZERS = {"optimizer", "optimizers", "optim"}
_TRAINING_STATE = {"lr_scheduler", "scheduler", "dataloader", "train_state", "rng_state"}


class Dcp(Store):
    def __init__(self, entry: str = "") -> None:
        self._entry = entry  # the state dict to take, if it is not the model's

    def find(self, folder: Place) -> list[Place]:
        """Return a DCP checkpoint's ``.metadata`` files, then its chunk files; [] if none."""
        for candidate in (folder, folder / "pytorch_model_fsdp_0", folder / "model"):
            chunk_files = candidate.glob("__*.distcp")
            if chunk_files and not _is_torch_dist(candidate):
                indexes = list_indexes(candidate)
                if indexes[0].name != INDEX:  # each rank wrote its own index
                    require_indexes(indexes)
                elif not indexes[0].exists():
                    raise IncompleteError(
                        f"{candidate} is incomplete: {INDEX} is missing. It is written last, and "
                        "`cp *` skips it. Wait for the save to end, or copy it again."
                    )
                return [*indexes, *chunk_files]
        return []

    def root(self, folder: Place) -> Place:
        """Return the config's folder: the parent if given a subfolder such as ``model``."""
        is_subfolder = _SUBFOLDER.fullmatch(folder.name) and list_indexes(folder)[0].exists()
        return folder.parent if is_subfolder and not (folder / "config.json").exists() else folder

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        """Return the model's tensors, joined from their chunks, without the training state.

        Messages for the user about what was skipped are appended to ``notes``.
        """
        folder = files[0].parent
        indexes = [file for file in files if file.name.endswith(INDEX)]
        index = Index(folder) if files[0].name == INDEX else RankIndexes(indexes)
        optimizer_keys = _find_optimizer_keys(index)
        paths = {key: index.path_of(key) for key in index.shapes if key not in optimizer_keys}
        name_by_key = _find_model_names(
            _under(self._entry, paths, folder) if self._entry else paths
        )
        if not name_by_key:
            raise CkptflowError(
                f"{folder} holds no weights of a model. If it is the optimizer's folder, set "
                "source.path to the one above it."
            )
        tensors = index.tensors(lambda key: key in name_by_key)
        refuse_copied_files(tensors.values())
        file_count = count(len(files) - len(indexes), "file")
        notes.append(f"Joined a distributed checkpoint of {file_count}.")
        if optimizer_keys or any(folder.parent.glob("optim*/*.distcp")):
            notes.append(OPTIMIZER_NOTE)
        other_keys = [
            key for key in index.shapes if key not in name_by_key and key not in optimizer_keys
        ]
        if other_keys:
            notes.append(
                f"Skipped tensors that are outside the model: {join_first_few(other_keys)}."
            )
        indexed = {*index.list_files(), *(file.name for file in indexes)}
        unindexed_files = [file.name for file in files if file.name not in indexed and file.size()]
        notes += skipped_names_note(
            [*_list_other_entries(index, name_by_key, other_keys), *unindexed_files]
        )
        return {name_by_key[key]: tensor for key, tensor in tensors.items()}


def _is_torch_dist(folder: Place) -> bool:
    """Return whether the folder is Megatron's ``torch_dist`` format, which is read elsewhere."""
    return "sharded_backend" in (optional_json(folder / "metadata.json") or {})


def _find_optimizer_keys(index: Index | RankIndexes) -> set[str]:
    """Return the keys of optimizer state, found by its name or by its ``param_groups``."""
    # An optimizer's state dict has the keys "param_groups" and "state" side by side.
    optimizer_paths = {
        path[: path.index("param_groups")]
        for path in index.paths.values()
        if "param_groups" in path
    }

    def is_optimizer(path: KeyPath) -> bool:
        in_state = "state" in path and path[: path.index("state")] in optimizer_paths
        return in_state or not _OPTIMIZERS.isdisjoint(path[:-1])

    return {key for key in index.shapes if is_optimizer(index.path_of(key))}


def _list_other_entries(
    index: Index | RankIndexes, model_keys: Collection[str], other_keys: list[str]
) -> list[str]:
    """Return the names of the outermost dicts that hold ``other_keys`` but none of the model.

    With the model at ``app.model``, the key ``app.ema.fc.weight`` gives ``app.ema``. Scalars and
    training state are left out.
    """
    model_paths = map(index.path_of, model_keys)
    model_ancestors = {path[:depth] for path in model_paths for depth in range(len(path))}
    entries = set()
    for key in other_keys:
        path = index.path_of(key)
        # A lone number is a step or a loss.
        if math.prod(index.shapes[key]) > 1 and _TRAINING_STATE.isdisjoint(path):
            depth = 0
            while depth < len(path) and path[:depth] in model_ancestors:
                depth += 1
            entries.add(".".join(path[:depth]))
    return sorted(entries)


def _under(entry: str, paths: dict[str, KeyPath], folder: Place) -> dict[str, KeyPath]:
    """Return the paths within the dict that ``entry`` names, such as "app.ema", from there on."""
    wanted = tuple(entry.split("."))
    found = {
        key: path[len(wanted) :] for key, path in paths.items() if path[: len(wanted)] == wanted
    }
    if not found or not all(found.values()):
        raise no_such_entry_error(folder, entry, (path[0] for path in paths.values()))
    return found


def _find_model_names(paths: dict[str, KeyPath]) -> dict[str, str]:
    """Map the checkpoint key of each of the model's tensors to its name within the model.

    ``paths`` gives each key's nested dict keys. Wrappers such as ``state_dict`` or ``model`` are
    stripped one by one, and tensors outside them are dropped.
    """
    paths = {key: path for key, path in paths.items() if _TRAINING_STATE.isdisjoint(path[:-1])}
    while prefix := _find_model_prefix(paths.values()):
        depth = len(prefix)
        paths = {
            key: path[depth:]
            for key, path in paths.items()
            if path[:depth] == prefix and len(path) > depth
        }
    return {key: ".".join(path) for key, path in paths.items()}


def _find_model_prefix(paths: Collection[KeyPath]) -> KeyPath:
    """Return the path of the outermost dict that is named like a model.

    The path is empty if two such dicts are equally deep, or if weights are at the top level.
    """
    if any(len(path) == 1 and path[0].endswith(".weight") for path in paths):
        return ()
    prefixes = {
        path[: depth + 1] for path in paths for depth, name in enumerate(path[:-1]) if name in NESTS
    }
    shortest = min(map(len, prefixes), default=0)
    outermost = [prefix for prefix in prefixes if len(prefix) == shortest]
    return outermost[0] if len(outermost) == 1 else ()


def refuse_copied_files(tensors: Collection[Tensor]) -> None:
    """Refuse two files with the same weights, as when one rank's was copied over another's.

    With equal shards every rank's file has the same structure, so only the checksums show this.
    """
    matrices: dict[str, list[Stored]] = defaultdict(list)
    for tensor in tensors:
        for chunk in stored_in(tensor):
            if chunk.checksummed and len(chunk.shape) > 1:
                matrices[chunk.path].append(chunk)
    path_by_checksums: dict[object, str] = {}
    for path, chunks in matrices.items():
        checksums = tuple(chunk.checksummed for chunk in chunks)
        other = path_by_checksums.setdefault(checksums, path)
        if other != path:
            raise CkptflowError(f"{path} holds the same weights as {other}. {COPY_AGAIN}")
