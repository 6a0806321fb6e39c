"""Finds what goes with a source's weights: its base model, its tokenizer and its other files."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.base import Companions, Layout
from ckptflow.layouts.checkpoint import SIDECAR
from ckptflow.layouts.hf.adapter import ADAPTER_CONFIG
from ckptflow.layouts.hf.decoder import CONFIG
from ckptflow.layouts.hf.sharded import Sharded
from ckptflow.source import roles
from ckptflow.source.roles import Listing
from ckptflow.source.settings import Source
from ckptflow.source.sidecar import read_sidecar
from ckptflow.storage import Place, existing_place, user_place
from ckptflow.storage.files import optional_json
from ckptflow.tokenizers import extra_files


class Surroundings(Struct, frozen=True):
    """The base model, the tokenizer and the other files that go with a source's weights."""

    base: str | None = None  # source.base, or else a folder with a config that the source leads to
    tokenizer: str | None = None  # where the tokenizer is from, if not from the root folder
    explicit_tokenizer: str | None = None  # the same, if it is from source.tokenizer
    extra_files: dict[str, str] = {}
    not_copied: list[str] = []
    configs: list[str] = []
    base_tokenizer: dict[str, str] = {}  # the base's tokenizer files
    listing: Listing = Listing()


def find_surroundings(
    layout: Layout, weights: list[Place], root: Place, outer: Place, scope: Place, source: Source
) -> Surroundings:
    """Find a source's base model and tokenizer, and decide which of its files are copied.

    ``root`` is the checkpoint's folder. ``outer`` is the folder whose other contents are reported
    as not copied: the root, or one above it. ``scope`` is the folder in which every file is
    classified, so that unread tensors are noticed.
    """
    companions = layout.companions(weights, root)
    source_files = _find_source_files(layout, weights, root, source)
    base = next((folder for folder in companions.bases if optional_json(folder / CONFIG)), None)
    if source.base:
        base = _resolve_base_folder(source.base)
    base_files = _find_extra_files(base) if base and base != root else {}
    from_base = _drop_weight_files(base_files)

    tokenizer = _find_tokenizer(layout, root, companions, source, base)
    tokenizer_files = _keep_tokenizer_files(source_files)
    if tokenizer:
        external_files = extra_files.tokenizer_in(tokenizer)
        if source.tokenizer:
            tokenizer_files = external_files
        else:
            tokenizer_files = (
                _drop_overriding_files(external_files, tokenizer_files) | tokenizer_files
            )
    # Files of two tokenizers must not mix, so drop them all and add back the chosen ones.
    copied = {
        name: path
        for name, path in (from_base | source_files).items()
        if not extra_files.has_tokenizer([name])
    }
    copied |= tokenizer_files

    configs = [path for path in companions.configs if path.is_file()]
    config_folders = [folder for folder in (root, weights[0].parent, base, tokenizer) if folder]
    for folder in dict.fromkeys(config_folders):
        configs += (path for path in sorted(folder.glob("*.json")) if path.is_file())
    read = {*weights, *layout.markers(weights), *companions.configs}
    if base:
        read.add(base / CONFIG)

    not_copied = {f"{name} of the base" for name in base_files if name not in from_base}
    not_copied.update(_group_unfetched_by_folder(source.unfetched, root))
    if _belongs_to_model(outer, weights):
        not_copied.update(extra_files.not_copied(outer, [*read, *copied.values()]))
    listing = Listing()
    if user_place(source.path).is_dir() or _belongs_to_model(scope, weights):
        on_the_hub = {name: Place(source.hub or "", name) for name in source.unfetched}
        listing = roles.list_folder(scope, read, set(copied.values()), source.ignore, on_the_hub)
    base_tokenizer = _keep_tokenizer_files(base_files)
    return Surroundings(
        base=str(base) if base else None,
        tokenizer=str(tokenizer) if tokenizer else None,
        explicit_tokenizer=str(tokenizer) if source.tokenizer else None,
        extra_files={name: str(path) for name, path in sorted(copied.items())},
        not_copied=sorted(not_copied),
        configs=list(map(str, configs)),
        base_tokenizer={name: str(path) for name, path in base_tokenizer.items()},
        listing=listing,
    )


def _find_source_files(
    layout: Layout, weights: list[Place], root: Place, source: Source
) -> dict[str, Place]:
    """Return the source's own files to copy, without ignored files or its folder of shards."""
    files = {
        name: path
        for name, path in _find_extra_files(root).items()
        if not roles.is_ignored(name, source.ignore)
    }
    shard_folder = weights[0].parent  # it may have any name
    if isinstance(layout, Sharded) and root in shard_folder.parents:
        return {name: path for name, path in files.items() if not path.is_relative_to(shard_folder)}
    return files


def _keep_tokenizer_files(files: dict[str, Place]) -> dict[str, Place]:
    return {name: path for name, path in files.items() if extra_files.is_tokenizer_file(name)}


def _group_unfetched_by_folder(names: list[str], root: Place) -> Iterator[str]:
    """Yield the files that were not downloaded, or their folder if none of its files were."""
    for name in names:
        top_folder, slash, _ = name.partition("/")
        whole_folder_unfetched = (
            bool(slash) and not (root / top_folder).is_dir() and top_folder != root.name
        )
        yield top_folder + slash if whole_folder_unfetched else name


def _drop_overriding_files(external: dict[str, Place], own: dict[str, Place]) -> dict[str, Place]:
    """Return another folder's tokenizer files, without any that would override the source's own.

    transformers prefers those files to the chat template or end token that the source sets.
    """
    config: dict[str, Any] = {}
    if "tokenizer_config.json" in own:
        config = optional_json(own["tokenizer_config.json"]) or {}
    overriding: list[str] = []
    if config.get("chat_template") or any(name.startswith("chat_template.") for name in own):
        overriding += ("chat_template.", "additional_chat_templates/")
    if config.get("eos_token"):
        overriding.append("special_tokens_map.json")
    return {name: path for name, path in external.items() if not name.startswith(tuple(overriding))}


def _read_model_config(folder: Place) -> dict[str, Any] | None:
    """Return the folder's Hugging Face config, or None if it is not the folder of one model.

    Everything in a model's own folder may belong to that model.
    """
    if (folder / CONFIG).is_file():
        return optional_json(folder / CONFIG)
    if not (folder / SIDECAR).is_file():
        return None
    sidecar = read_sidecar(folder)
    return sidecar.hf_config | sidecar.original_class


def _find_extra_files(folder: Place) -> dict[str, Place]:
    """Return the tokenizer, config and other files of a folder that are copied to an output."""
    config = _read_model_config(folder)
    if config is None:
        return extra_files.usual_in(folder)
    return extra_files.in_model_folder(folder, config)


def _drop_weight_files(files: dict[str, Place]) -> dict[str, Place]:
    """Return a base's files without weight files, or the subfolders that hold any.

    sentence-transformers' modules.json is then dropped too, since it would refer to them.
    """
    with_weights = {name.partition("/")[0] for name in files if extra_files.is_weight_file(name)}
    unwanted = (with_weights | {extra_files.MODULES}) if with_weights else set()
    return {name: path for name, path in files.items() if name.partition("/")[0] not in unwanted}


def _resolve_base_folder(text: str) -> Place:
    path = existing_place(text, "source.base")
    return path if path.is_dir() else path.parent


def _find_tokenizer(
    layout: Layout, root: Place, companions: Companions, source: Source, base: Place | None
) -> Place | None:
    """Return the path to take the tokenizer from, or None if the root has one or none is found."""
    if source.tokenizer:
        given = existing_place(source.tokenizer, "source.tokenizer")
        if not extra_files.has_tokenizer(extra_files.tokenizer_in(given)):
            raise CkptflowError(f"{source.tokenizer} holds no tokenizer. Check source.tokenizer.")
        return given
    if _has_vocabulary(root):
        return None
    places = list(companions.tokenizers)
    if layout.group == "meta":  # where LLaMA 1 and Llama 2 keep it
        places.append(root.parent / "tokenizer.model")
    if base:
        places.append(base)
    places += companions.bases
    return next((place for place in places if _has_vocabulary(place)), None)


def _has_vocabulary(path: Place) -> bool:
    readable = path.is_dir() or path.is_file()
    return readable and extra_files.has_vocabulary(extra_files.tokenizer_in(path))


def _belongs_to_model(folder: Place, weights: list[Place]) -> bool:
    """Return whether all of a folder's files belong to the model with these weights.

    They need not if the weights are one file in a folder with no config.
    """
    configs = (folder / name for name in (CONFIG, SIDECAR, "params.json", ADAPTER_CONFIG))
    return (
        len(weights) > 1
        or weights[0].parent != folder
        or any(config.is_file() for config in configs)
    )
