"""Hugging Face's shard files and their index."""

import bisect
import itertools
import math
import re

from ckptflow.base.errors import CkptflowError, IncompleteError, bullets
from ckptflow.containers.base import FileSpec
from ckptflow.containers.state_dict import read_state_dict
from ckptflow.layouts.base import Items, require_files
from ckptflow.layouts.checkpoint import Options
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json
from ckptflow.tensors.recipes import Stored


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts layer 2 before layer 10."""
    return [piece.zfill(12) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]


def weight_map(index: Place) -> dict[str, str]:
    """Read an index's map of tensor names to files, refusing paths outside its folder."""
    mapping = read_json(index).get("weight_map")
    if not (
        isinstance(mapping, dict) and mapping and all(type(v) is str for v in mapping.values())
    ):
        raise CkptflowError(f"{index} has no weight_map of names to files. Download it again.")
    for name in set(mapping.values()):
        # Only the name is checked: in a Hub cache every file is a link out of the folder.
        if name.startswith("/") or ".." in Place(name).parts or not name.isprintable():
            raise CkptflowError(f"{index} points outside its folder, at {name!r}. Do not trust it.")
    return mapping


def listed_files(index: Place) -> list[Place]:
    """Return the shards that an index lists, all of which must exist."""
    files = [index.parent / name for name in sorted(set(weight_map(index).values()))]
    require_files(index.parent, files)
    return files


def numbered_files(folder: Place, stem: str, suffix: str) -> list[Place]:
    """Return the shards of a folder with no index, whose names say how many there are."""
    pattern = re.compile(rf"{stem}-\d{{5}}-of-(\d{{5}}){re.escape(suffix)}")
    counts = [int(match[1]) for path in folder.iterdir() if (match := pattern.fullmatch(path.name))]
    numbers = range(1, max(counts, default=0) + 1)
    files = [folder / f"{stem}-{n:05d}-of-{len(numbers):05d}{suffix}" for n in numbers]
    require_files(folder, files)
    return files


def read(files: list[Place], index: Place, notes: list[str], entry: str = "") -> dict[str, Stored]:
    """Return the tensors of one file or of all shards, checked against the index if it exists.

    ``entry`` names the state dict to take, where a file has several.
    """
    if len(files) == 1 and not (index.is_file() and _lists_only(index, files[0])):
        if re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.", files[0].name):  # "of" 2 or more
            raise CkptflowError(
                f"{files[0]} is one shard of several. Set source.path to its folder."
            )
        return read_state_dict(files[0], notes, entry)
    if entry:
        raise CkptflowError(f"{index.parent} has one state dict, so leave out source.state_dict.")
    if not index.is_file():
        return _read_unindexed_shards(files, notes)
    listed = {key: index.parent / name for key, name in weight_map(index).items()}
    tensors, problems = {}, []
    for path in files:
        for key, tensor in read_state_dict(path, notes).items():
            if listed.pop(key, None) != path:
                problems.append(f"{path.name} holds {key}, which the index does not put there")
            tensors[key] = tensor
    problems += [f"{key} is not in {path.name}" for key, path in listed.items()]
    if problems:
        raise IncompleteError(
            f"{index} disagrees with its files. Download the folder again.{bullets(problems)}"
        )
    return tensors


def _read_unindexed_shards(files: list[Place], notes: list[str]) -> dict[str, Stored]:
    """Return the tensors of shards that have no index, refusing a name that two of them have."""
    tensors: dict[str, Stored] = {}
    for path in files:
        for key, tensor in read_state_dict(path, notes).items():
            if tensors.setdefault(key, tensor) is not tensor:
                raise CkptflowError(f"{path} holds {key}, and so does another shard.")
    return tensors


def _lists_only(index: Place, file: Place) -> bool:
    return {index.parent / name for name in weight_map(index).values()} == {file}


def divide(items: Items, options: Options) -> list[Items]:
    """Split the tensors, in order, into ``shards`` files or files of up to ``max_shard_size``."""
    # A quantised weight is several tensors, which stay in one file.
    weights = [list(group) for _, group in itertools.groupby(items, lambda pair: pair[0].key)]
    sizes = [sum(item.nbytes for _, item in weight) for weight in weights]
    return [
        [pair for weight in weights[start:stop] for pair in weight]
        for start, stop in itertools.pairwise(_choose_boundaries(sizes, options))
    ]


def _choose_boundaries(sizes: list[int], options: Options) -> list[int]:
    """Return the index of each shard's first weight, and then the number of weights."""
    offsets = list(itertools.accumulate(sizes, initial=0))

    def find_boundaries(limit: int) -> list[int]:
        """Return the shard boundaries that filling each shard up to ``limit`` bytes gives."""
        boundaries = [0]
        while boundaries[-1] < len(sizes):
            furthest = bisect.bisect_right(offsets, offsets[boundaries[-1]] + limit) - 1
            boundaries.append(max(furthest, boundaries[-1] + 1))
        return boundaries

    count = options.shards
    if count is None:
        return find_boundaries(options.max_shard_size or offsets[-1])
    if count > len(sizes):
        raise CkptflowError(f"target.shards={count} is more than the model's {len(sizes)} tensors.")

    def shard_bytes(bounds: tuple[int, int]) -> int:
        start, stop = bounds
        return offsets[stop] - offsets[start]

    # Binary search for the smallest size limit that gives at most ``count`` shards.
    limit = bisect.bisect_left(
        range(offsets[-1] + 1), True, key=lambda size: len(find_boundaries(size)) <= count + 1
    )
    boundaries = find_boundaries(limit)
    while len(boundaries) <= count:  # too few shards: halve the largest that has several tensors
        divisible = [
            (start, stop) for start, stop in itertools.pairwise(boundaries) if stop - start > 1
        ]
        start, stop = max(divisible, key=shard_bytes)
        middle = (offsets[start] + offsets[stop]) / 2
        nearest = min(range(start + 1, stop), key=lambda i: abs(offsets[i] - middle))
        bisect.insort(boundaries, nearest)
    return boundaries


def file_names(stem: str, suffix: str, count: int) -> list[str]:
    if count == 1:
        return [stem + suffix]
    return [f"{stem}-{number:05d}-of-{count:05d}{suffix}" for number in range(1, count + 1)]


def index_bytes(files: list[FileSpec]) -> bytes:
    """Return the content of the index file for these shards."""
    items = [(item, file.name) for file in files for item in file.items]
    metadata = {
        "total_size": sum(item.nbytes for item, _ in items),
        "total_parameters": sum(math.prod(item.shape) for item, _ in items),
    }
    names = {item.key[0]: name for item, name in items}
    names |= {alias: file.name for file in files for alias in file.aliases}
    return json_bytes({"metadata": metadata, "weight_map": names})
