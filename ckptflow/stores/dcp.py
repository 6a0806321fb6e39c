"""torch's distributed checkpoint as trainers write it: a nest of dicts, one of them the model."""

import math
import re
from collections import defaultdict
from collections.abc import Collection

from ckptflow.base.errors import CkptflowError, some
from ckptflow.base.units import count
from ckptflow.containers.base import KeyPath
from ckptflow.containers.distributed import INDEX, Index
from ckptflow.containers.state_dict import NESTS, skipped_names_note
from ckptflow.storage import Place
from ckptflow.storage.files import optional_json
from ckptflow.stores.base import COPY_AGAIN, OPTIMIZER_NOTE, Store
from ckptflow.stores.rank_indexes import RankIndexes, list_indexes, require_indexes
from ckptflow.tensors.recipes import Stored, Tensor, stored_in

# Where accelerate and Trainer put the model's part of a step, and where others do.
_SUBFOLDER = re.compile(r"pytorch_model_fsdp_\d+|model")
_OPTIMIZERS = {"optimizer", "optimizers", "optim"}
_PROGRESS = {"lr_scheduler", "scheduler", "dataloader", "train_state", "rng_state"}


class Dcp(Store):
    def find(self, folder: Place) -> list[Place]:
        for place in (folder, folder / "pytorch_model_fsdp_0", folder / "model"):
            chunk_files = place.glob("__*.distcp")
            if chunk_files and not _is_torch_dist(place):
                indexes = list_indexes(place)
                if indexes[0].name != INDEX:
                    require_indexes(indexes)
                elif not indexes[0].exists():
                    raise CkptflowError(
                        f"{place} is incomplete: {INDEX} is missing. It is written last, and "
                        "`cp *` skips it. Wait for the save to end, or copy it again."
                    )
                return [*indexes, *chunk_files]
        return []

    def root(self, folder: Place) -> Place:
        is_part = _SUBFOLDER.fullmatch(folder.name) and list_indexes(folder)[0].exists()
        return folder.parent if is_part and not (folder / "config.json").exists() else folder

    def read(self, files: list[Place], notes: list[str]) -> dict[str, Tensor]:
        folder = files[0].parent
        indexes = [file for file in files if file.name.endswith(INDEX)]
        index = Index(folder) if files[0].name == INDEX else RankIndexes(indexes)
        optimizers = _optimizer_keys(index)
        names = _model_names(
            {key: index.path_of(key) for key in index.shapes if key not in optimizers}
        )
        if not names:
            raise CkptflowError(
                f"{folder} holds no weights of a model. If it is the optimizer's folder, set "
                "source.path to the one above it."
            )
        tensors = index.tensors(names.__contains__)
        refuse_copied_files(tensors.values())
        chunk_files = count(len(files) - len(indexes), "file")
        notes.append(f"Joined a distributed checkpoint of {chunk_files}.")
        if optimizers or any(folder.parent.glob("optim*/*.distcp")):
            notes.append(OPTIMIZER_NOTE)
        if others := [key for key in index.shapes if key not in names and key not in optimizers]:
            notes.append(f"Skipped tensors that are outside the model: {some(others)}.")
        indexed = {*index.list_files(), *(file.name for file in indexes)}
        stray = [file.name for file in files if file.name not in indexed and file.size()]
        notes += skipped_names_note([*_list_other_entries(index, names, others), *stray])
        return {names[key]: tensor for key, tensor in tensors.items()}


def _is_torch_dist(folder: Place) -> bool:
    return "sharded_backend" in (optional_json(folder / "metadata.json") or {})


def _optimizer_keys(index: Index | RankIndexes) -> set[str]:
    """An optimizer is known by its name or, under any other, by its ``param_groups``."""
    owners = {p[: p.index("param_groups")] for p in index.paths.values() if "param_groups" in p}

    def is_optimizer(path: KeyPath) -> bool:
        in_state = "state" in path and path[: path.index("state")] in owners
        return in_state or not _OPTIMIZERS.isdisjoint(path[:-1])

    return {key for key in index.shapes if is_optimizer(index.path_of(key))}


def _list_other_entries(
    index: Index | RankIndexes, model_keys: Collection[str], other_keys: list[str]
) -> list[str]:
    """Return the outermost entries that hold the other tensors, such as ``app.ema``."""
    model_paths = map(index.path_of, model_keys)
    around_model = {path[:depth] for path in model_paths for depth in range(len(path))}
    entries = set()
    for key in other_keys:
        path = index.path_of(key)
        # A lone number is a step or a loss.
        if math.prod(index.shapes[key]) > 1 and _PROGRESS.isdisjoint(path):
            depth = next((d for d in range(len(path)) if path[:d] not in around_model), len(path))
            entries.add(".".join(path[:depth]))
    return sorted(entries)


def _model_names(paths: dict[str, KeyPath]) -> dict[str, str]:
    """The keys of the model's tensors, and the name of each within the model."""
    paths = {key: path for key, path in paths.items() if _PROGRESS.isdisjoint(path[:-1])}
    while nest := _model_nest(paths.values()):
        depth = len(nest)
        paths = {k: p[depth:] for k, p in paths.items() if p[:depth] == nest and p[depth:]}
    return {key: ".".join(path) for key, path in paths.items()}


def _model_nest(paths: Collection[KeyPath]) -> KeyPath:
    """The outermost dict with a model's name; none if two tie, or weights lie at the top."""
    if any(len(path) == 1 and path[0].endswith(".weight") for path in paths):
        return ()
    nests = {p[: depth + 1] for p in paths for depth, name in enumerate(p[:-1]) if name in NESTS}
    least = min(map(len, nests), default=0)
    outermost = [nest for nest in nests if len(nest) == least]
    return outermost[0] if len(outermost) == 1 else ()


def refuse_copied_files(tensors: Collection[Tensor]) -> None:
    """Even shares make files of one shape, so one rank's file can stand in another's place."""
    matrices: dict[str, list[Stored]] = defaultdict(list)
    for tensor in tensors:
        for chunk in stored_in(tensor):
            if chunk.checksummed and len(chunk.shape) > 1:
                matrices[chunk.path].append(chunk)
    first_with: dict[object, str] = {}
    for path, chunks in matrices.items():
        other = first_with.setdefault(tuple(chunk.checksummed for chunk in chunks), path)
        if other != path:
            raise CkptflowError(f"{path} holds the same weights as {other}. {COPY_AGAIN}")
