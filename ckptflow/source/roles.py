"""Gives every file of a source's folder a role, so that no trained tensor is left out unnoticed."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from ckptflow.base import limits
from ckptflow.base.errors import some
from ckptflow.base.text import printable
from ckptflow.base.threads import on_threads
from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.source.tensor_files import Contents, contents_of, is_training_state
from ckptflow.storage import Place
from ckptflow.storage.remote import REQUESTS_AT_ONCE
from ckptflow.stores import runs
from ckptflow.tokenizers import extra_files

READ, COPIED, IGNORED, IRRELEVANT = "read", "copied", "ignored", "irrelevant"
OTHER_WEIGHTS, UNKNOWN = "other weights", "unknown"

# Folders whose tensors are another model, or an export of this one.
_OTHER_MODELS = ("critic", "ref", "original", "onnx", "openvino", "coreml", "metal")
_LOGS = ("runs", "logs", "outputs", "wandb", "tensorboard", "rollout", "checkpoints")
# A trainer's shards, which lie beside the whole weights that were joined from them.
_SHARDS = re.compile(
    r"(model_world_size_\d+_rank_\d+|\w*mp_rank_\w+|model_optim_rng|pytorch_model_fsdp\w*)\.(pt|bin)"
    r"|shard-\d+-.*\.safetensors"
)
_WHOLE_MODEL = re.compile(r"(model|pytorch_model|consolidated)([-.]\d+(-of-\d+)?)?\.\w+")
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d+)|(?<=\.)\d+(?=\.)")
_TEXT_SUFFIXES = (".json", ".jsonl", ".md", ".txt", ".yaml", ".py", ".png", ".jpg", ".log", ".csv")
_NEARLY_ALL = 0.9


class Listing(Struct, frozen=True):
    """A source's files, by their paths from its folder. Listing them opens none."""

    roles: dict[str, str] = {}  # those that their names or their use decide
    unread: dict[str, str] = {}  # the full path of each file whose header must be looked at


class WhatWasRead(NamedTuple):
    sizes: list[int]  # the number of elements in each tensor
    is_adapter: bool
    has_config: bool
    is_supported: bool  # then it is known which tensors the model has


class Roles(NamedTuple):
    by_file: dict[str, str]
    not_read: list[str]  # what the verdict names
    unaccounted: list[str]  # a description of each file whose role is unknown


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    """Whether a glob matches the path, a folder that it is in, or the file's own name."""
    parts = name.rstrip("/").split("/")
    names = [*itertools.accumulate(parts, "{}/{}".format), parts[-1]]
    return any(fnmatch.filter(names, pattern.rstrip("/")) for pattern in patterns)


def list_folder(
    folder: Place,
    read: Collection[Place],
    copied: Collection[Place],
    ignore: Collection[str],
    unfetched: dict[str, Place],
) -> Listing:
    """``unfetched`` are the files that the Hub has in this folder and the cache has not."""
    holders = {parent for path in (*read, *copied) for parent in path.parents}
    modules = extra_files.module_folders(folder / extra_files.MODULES)
    listing = Listing({}, {})
    for name, path in (dict(_walk(folder, folder, holders)) | unfetched).items():
        if is_training_state(name) and not (path in read and "optim_states" in name):
            listing.roles[name] = IRRELEVANT
        elif path in copied:
            listing.roles[name] = COPIED
            is_declared = extra_files.is_usual(path.name) or path.parent.name in modules
            if not is_declared and _may_hold_tensors(name, path):
                listing.unread[name] = str(path)
        elif path in read or extra_files.is_config(name):
            listing.roles[name] = READ
        elif is_ignored(name, ignore):
            listing.roles[name] = IGNORED
        elif name.endswith("/"):
            listing.roles[name] = IRRELEVANT if _is_set_apart(path) else OTHER_WEIGHTS
        elif _may_hold_tensors(name, path):
            listing.unread[name] = str(path)
        else:
            listing.roles[name] = IRRELEVANT
    return listing


def _walk(folder: Place, top: Place, holders: set[Place]) -> Iterator[tuple[str, Place]]:
    """Yield each file. A folder that is not looked into is yielded whole, ending in a slash."""
    for path in sorted(folder.iterdir()):
        name = printable(path.relative_to(top).as_posix())
        if _is_hidden(path.name):
            continue
        if not path.is_dir():
            yield name, path
        elif path in holders:
            yield from _walk(path, top, holders)
        elif _is_set_apart(path) and not _is_log_folder(name):
            yield f"{name}/", path
        else:
            yield from _files_below(name, path)


def _files_below(name: str, folder: Place) -> list[tuple[str, Place]]:
    inside = sorted(itertools.islice(folder.storage.walk(str(folder)), limits.EXTRA_FILES + 1))
    if len(inside) > limits.EXTRA_FILES:
        return [(f"{name}/", folder)]
    return [(f"{name}/{printable(each)}", folder / each) for each in inside if not _is_hidden(each)]


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__pycache__")) for part in name.split("/"))


def _is_log_folder(name: str) -> bool:
    return name.partition("/")[0] in _LOGS


def _is_set_apart(folder: Place) -> bool:
    """Whether a folder is another step of the run, an output of ours, or logs."""
    is_step = runs.iteration_of(folder) is not None or folder.name in ("release", "LATEST")
    return is_step or folder.name in _LOGS or (folder / MANIFEST).is_file()


def _may_hold_tensors(name: str, path: Place) -> bool:
    """Opening a file costs a request in a bucket, and a run can have thousands of logs."""
    if _is_log_folder(name):
        return extra_files.is_weight_file(name)
    return path.is_local or not name.endswith(_TEXT_SUFFIXES)


def assign_roles(listing: Listing, model: WhatWasRead) -> Roles:
    """Read the headers of the unread files, and say what each is to the model that was read."""
    paths = list(map(Place, listing.unread.values()))
    workers = REQUESTS_AT_ONCE if any(path.is_remote for path in paths) else 1
    found = on_threads(_contents, paths, workers)
    contents = {name: each for name, each in zip(listing.unread, found, strict=True) if each}
    sets: dict[str, dict[str, Contents]] = defaultdict(dict)
    for name, each in contents.items():
        sets[_SHARD_NUMBER.sub("N", name)][name] = each
    roles = dict.fromkeys(listing.unread, IRRELEVANT) | listing.roles
    for files in sets.values():
        role = _role_of(files, model)
        # Remote code may load any file that lies beside it.
        may_stay_copied = role != UNKNOWN or not model.is_supported
        roles |= {name: role for name in files if roles[name] != COPIED or not may_stay_copied}
    unknown = [name for name, role in roles.items() if role == UNKNOWN]
    named = [name for name, role in roles.items() if role in (OTHER_WEIGHTS, IGNORED, UNKNOWN)]
    named += [f"{name} (copied)" for name in contents if roles[name] == COPIED]
    return Roles(
        _with_folders_joined(roles),
        sorted(named),
        [_describe(name, contents[name]) for name in unknown],
    )


def _contents(path: Place) -> Contents | None:
    if _SHARDS.fullmatch(path.name):
        return Contents(None, other_format=True)
    return contents_of(path)


def _role_of(files: dict[str, Contents], model: WhatWasRead) -> str:
    """``files`` are one file, or the numbered shards of one set of weights."""
    first = next(iter(files))
    folder, _, file_name = first.rpartition("/")
    in_another_model = not {*folder.split("/")}.isdisjoint(_OTHER_MODELS) or _is_log_folder(first)
    if in_another_model or any(each.other_format for each in files.values()):
        return OTHER_WEIGHTS
    if file_name.startswith("consolidated."):  # Meta's and Mistral's copy of the model
        return OTHER_WEIGHTS
    if any(each.sizes is None for each in files.values()):
        return OTHER_WEIGHTS if _WHOLE_MODEL.fullmatch(file_name) else UNKNOWN
    sizes = [size for each in files.values() for size in (each.sizes or {}).values()]
    if _is_lora(files[first]):
        # Trainers leave an adapter beside the weights that they merged it into. But verl's
        # merger leaves the untrained base, with the adapter in a subfolder.
        is_leftover = not folder and model.has_config
        return OTHER_WEIGHTS if is_leftover or model.is_adapter else UNKNOWN
    # One copy of a model may store a tied head that another does not.
    without_head = sum(model.sizes) - max(model.sizes, default=0)
    is_whole = sum(sizes) >= _NEARLY_ALL * without_head and len(sizes) > min(
        len(model.sizes) // 2, 8
    )
    return OTHER_WEIGHTS if is_whole else UNKNOWN


def _is_lora(contents: Contents) -> bool:
    return any(".lora_" in key for key in contents.sizes or ())


def _describe(name: str, contents: Contents) -> str:
    if contents.sizes is None:
        return f"{name} holds tensors that cannot be listed"
    if _is_lora(contents):
        return (
            f"{name} holds a LoRA adapter. To merge it, set source.path to it, and source.base to "
            "the model that it was trained from"
        )
    return f"{name} holds {some((key or 'one tensor' for key in contents.sizes), 2)}"


def _with_folders_joined(roles: dict[str, str]) -> dict[str, str]:
    """A subfolder in which nothing matters gets one entry, so that new logs change nothing."""
    relevant = {name.partition("/")[0] for name, role in roles.items() if role != IRRELEVANT}
    joined = {}
    for name, role in sorted(roles.items()):
        top, slash, _ = name.partition("/")
        joined[name if top in relevant else top + slash] = role
    return joined
