"""Gives every file of a source's folder a role, so that no trained tensor is left out unnoticed."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from ckptflow.base import limits
from ckptflow.base.errors import join_first_few
from ckptflow.base.text import printable
from ckptflow.base.threads import map_on_threads
from ckptflow.layouts.checkpoint import MANIFEST
from ckptflow.source.tensor_files import Contents, is_training_state, read_contents
from ckptflow.storage import Place
from ckptflow.storage.remote import REQUESTS_AT_ONCE
from ckptflow.stores import runs
from ckptflow.tokenizers import extra_files

READ, COPIED, IGNORED, IRRELEVANT = "read", "copied", "ignored", "irrelevant"
OTHER_WEIGHTS, UNKNOWN = "other weights", "unknown"

# Folders whose tensors are another model, or an export of this one.
_OTHER_MODEL_FOLDERS = ("critic", "ref", "original", "onnx", "openvino", "coreml", "metal")
_LOG_FOLDERS = ("runs", "logs", "outputs", "wandb", "tensorboard", "rollout", "checkpoints")
# A trainer's shards, which are often kept beside the whole weights that were merged from them.
_TRAINER_SHARD = re.compile(
    r"(model_world_size_\d+_rank_\d+|\w*mp_rank_\w+|model_optim_rng|pytorch_model_fsdp\w*)\.(pt|bin)"
    r"|shard-\d+-.*\.safetensors"
)
_WHOLE_MODEL_FILE = re.compile(r"(model|pytorch_model|consolidated)([-.]\d+(-of-\d+)?)?\.\w+")
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d+)|(?<=\.)\d+(?=\.)")
_TEXT_SUFFIXES = (".json", ".jsonl", ".md", ".txt", ".yaml", ".py", ".png", ".jpg", ".log", ".csv")
_WHOLE_MODEL_FRACTION = 0.9


class Listing(Struct, frozen=True):
    """A source's files, by their paths from its folder. Listing them opens none."""

    roles: dict[str, str] = {}  # of the files whose name or use decides their role
    unread: dict[str, str] = {}  # the full path of each file whose header must be looked at


class WhatWasRead(NamedTuple):
    """The properties of the loaded model that decide the roles of the other files."""

    sizes: list[int]  # the number of elements in each tensor
    is_adapter: bool
    has_config: bool
    is_supported: bool  # then it is known which tensors the model has


class Roles(NamedTuple):
    by_file: dict[str, str]
    not_read: list[str]  # what the verdict names
    unaccounted: list[str]  # a description of each file whose role is unknown


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a glob matches the path, a folder that it is in, or the file's own name."""
    parts = name.rstrip("/").split("/")
    paths_from_top = itertools.accumulate(parts, "{}/{}".format)  # a, a/b, a/b/c
    names = [*paths_from_top, parts[-1]]
    return any(fnmatch.filter(names, pattern.rstrip("/")) for pattern in patterns)


def list_folder(
    folder: Place,
    read: Collection[Place],
    copied: Collection[Place],
    ignore: Collection[str],
    unfetched: dict[str, Place],
) -> Listing:
    """List a folder's files, with a role (read, copied, ignored...) where no header is needed.

    Files that may hold tensors go into ``unread``, for ``assign_roles`` to open. ``read`` and
    ``copied`` are the files that the conversion uses. ``unfetched`` are the files of this folder
    that are on the Hub but not in the cache.
    """
    used_folders = {parent for path in (*read, *copied) for parent in path.parents}
    modules = extra_files.module_folders(folder / extra_files.MODULES)
    listing = Listing({}, {})
    files = dict(_walk(folder, folder, used_folders)) | unfetched
    for name, path in files.items():
        # DeepSpeed ZeRO keeps the fp32 master weights in its optimizer files.
        has_master_weights = "optim_states" in name and path in read
        if is_training_state(name) and not has_master_weights:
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
            listing.roles[name] = IRRELEVANT if _is_unrelated_folder(path) else OTHER_WEIGHTS
        elif _may_hold_tensors(name, path):
            listing.unread[name] = str(path)
        else:
            listing.roles[name] = IRRELEVANT
    return listing


def _walk(folder: Place, top: Place, used_folders: set[Place]) -> Iterator[tuple[str, Place]]:
    """Yield each file under ``folder``, as its name relative to ``top`` and its path.

    A folder that is not looked into is yielded as one entry, whose name ends in a slash.
    ``used_folders`` hold files that are read or copied, and are always looked into.
    """
    for path in sorted(folder.iterdir()):
        name = printable(path.relative_to(top).as_posix())
        if _is_hidden(path.name):
            continue
        if not path.is_dir():
            yield name, path
        elif path in used_folders:
            yield from _walk(path, top, used_folders)
        elif _is_unrelated_folder(path) and not _is_log_folder(name):
            yield f"{name}/", path
        else:
            yield from _list_subfolder(name, path)


def _list_subfolder(name: str, folder: Place) -> list[tuple[str, Place]]:
    """Return the files under a subfolder, or the subfolder itself if it has too many."""
    inside = sorted(itertools.islice(folder.storage.walk(str(folder)), limits.EXTRA_FILES + 1))
    if len(inside) > limits.EXTRA_FILES:
        return [(f"{name}/", folder)]
    return [(f"{name}/{printable(each)}", folder / each) for each in inside if not _is_hidden(each)]


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__pycache__")) for part in name.split("/"))


def _is_log_folder(name: str) -> bool:
    return name.partition("/")[0] in _LOG_FOLDERS


def _is_unrelated_folder(folder: Place) -> bool:
    """Return whether a folder is another step of the run, an output of ckptflow, or logs."""
    is_step = runs.iteration_of(folder) is not None or folder.name in ("release", "LATEST")
    return is_step or folder.name in _LOG_FOLDERS or (folder / MANIFEST).is_file()


def _may_hold_tensors(name: str, path: Place) -> bool:
    """Return whether a file's header is worth reading.

    Opening a file costs a request in a bucket, and a run can have thousands of logs.
    """
    if _is_log_folder(name):
        return extra_files.is_weight_file(name)
    return path.is_local or not name.endswith(_TEXT_SUFFIXES)


def assign_roles(listing: Listing, model: WhatWasRead) -> Roles:
    """Read the headers of the unread files, and give each a role relative to the loaded model."""
    paths = list(map(Place, listing.unread.values()))
    workers = REQUESTS_AT_ONCE if any(path.is_remote for path in paths) else 1
    found = map_on_threads(_read_contents, paths, workers)
    contents = {
        name: file_contents
        for name, file_contents in zip(listing.unread, found, strict=True)
        if file_contents
    }
    shard_sets: dict[str, dict[str, Contents]] = defaultdict(dict)
    for name, file_contents in contents.items():
        shard_sets[_SHARD_NUMBER.sub("N", name)][name] = file_contents
    roles = dict.fromkeys(listing.unread, IRRELEVANT) | listing.roles
    for files in shard_sets.values():
        role = _choose_role(files, model)
        # An unsupported model's remote code may load any file beside it, so such files stay copied.
        may_stay_copied = role != UNKNOWN or not model.is_supported
        for name in files:
            if not (may_stay_copied and roles[name] == COPIED):
                roles[name] = role
    unknown = [name for name, role in roles.items() if role == UNKNOWN]
    not_read = [name for name, role in roles.items() if role in (OTHER_WEIGHTS, IGNORED, UNKNOWN)]
    not_read += [f"{name} (copied)" for name in contents if roles[name] == COPIED]
    return Roles(
        _collapse_irrelevant_folders(roles),
        sorted(not_read),
        [_describe_unknown_file(name, contents[name]) for name in unknown],
    )


def _read_contents(path: Place) -> Contents | None:
    if _TRAINER_SHARD.fullmatch(path.name):
        return Contents(None, other_format=True)
    return read_contents(path)


def _choose_role(files: dict[str, Contents], model: WhatWasRead) -> str:
    """Return OTHER_WEIGHTS if unread files are another model or a copy of this one, else UNKNOWN.

    ``files`` is one file, or the numbered shards of one set of weights. UNKNOWN means that they may
    be a part of the model that was read.
    """
    first = next(iter(files))
    folder, _, file_name = first.rpartition("/")
    if any(part in _OTHER_MODEL_FOLDERS for part in folder.split("/")) or _is_log_folder(first):
        return OTHER_WEIGHTS
    if any(contents.other_format for contents in files.values()):
        return OTHER_WEIGHTS
    if file_name.startswith("consolidated."):  # Meta's and Mistral's copy of the model
        return OTHER_WEIGHTS
    if any(contents.sizes is None for contents in files.values()):
        return OTHER_WEIGHTS if _WHOLE_MODEL_FILE.fullmatch(file_name) else UNKNOWN
    sizes = [size for contents in files.values() for size in (contents.sizes or {}).values()]
    if _is_lora(files[first]):
        # Trainers leave an adapter beside the weights that they merged it into. But verl's
        # merger leaves the untrained base, with the adapter in a subfolder.
        is_leftover = not folder and model.has_config
        return OTHER_WEIGHTS if is_leftover or model.is_adapter else UNKNOWN
    # Files about as large as the model are taken for a copy of it. One copy may store a tied head
    # that another does not, so the largest tensor is not counted.
    elements_without_head = sum(model.sizes) - max(model.sizes, default=0)
    has_enough_elements = sum(sizes) >= _WHOLE_MODEL_FRACTION * elements_without_head
    has_enough_tensors = len(sizes) > min(len(model.sizes) // 2, 8)
    return OTHER_WEIGHTS if has_enough_elements and has_enough_tensors else UNKNOWN


def _is_lora(contents: Contents) -> bool:
    return any(".lora_" in key for key in contents.sizes or ())


def _describe_unknown_file(name: str, contents: Contents) -> str:
    if contents.sizes is None:
        return f"{name} holds tensors that cannot be listed"
    if _is_lora(contents):
        return (
            f"{name} holds a LoRA adapter. To merge it, set source.path to it, and source.base to "
            "the model that it was trained from"
        )
    return f"{name} holds {join_first_few((key or 'one tensor' for key in contents.sizes), 2)}"


def _collapse_irrelevant_folders(roles: dict[str, str]) -> dict[str, str]:
    """Give a subfolder of only irrelevant files one entry, so that new logs change nothing."""
    relevant = {name.partition("/")[0] for name, role in roles.items() if role != IRRELEVANT}
    collapsed = {}
    for name, role in sorted(roles.items()):
        top, slash, _ = name.partition("/")
        collapsed[name if top in relevant else top + slash] = role
    return collapsed
