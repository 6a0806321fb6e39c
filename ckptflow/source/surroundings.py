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
    base: str | None = None  # source.base, or else a folder with a config that the source leads to
    tokenizer: str | None = None  # where the tokenizer is from, if not from the root folder
    named: str | None = None  # the same, if the user named it
    extra_files: dict[str, str] = {}
    not_copied: list[str] = []
    configs: list[str] = []
    base_tokenizer: dict[str, str] = {}  # the base's tokenizer files
    listing: Listing = Listing()


def surroundings_of(
    layout: Layout, weights: list[Place], root: Place, outer: Place, scope: Place, source: Source
) -> Surroundings:
    """``outer`` is the folder whose other contents are left behind: the root, or one above it.

    ``scope`` is the folder in which every file gets a role.
    """
    companions = layout.companions(weights, root)
    files = {n: p for n, p in _files_in(root).items() if not roles.is_ignored(n, source.ignore)}
    if isinstance(layout, Sharded) and root in weights[0].parent.parents:  # under any name
        files = {n: p for n, p in files.items() if not p.is_relative_to(weights[0].parent)}
    base = next((folder for folder in companions.bases if optional_json(folder / CONFIG)), None)
    if source.base:
        base = _base_folder(source.base)
    in_base = _files_in(base) if base and base != root else {}
    lent = _without_weights(in_base)
    tokenizer = _tokenizer(layout, root, companions, source, base)
    own = {name: path for name, path in files.items() if extra_files.is_tokenizer_file(name)}
    if tokenizer:
        borrowed = extra_files.tokenizer_in(tokenizer)
        own = borrowed if source.tokenizer else _without_outranked(borrowed, own) | own
    # Files of two tokenizers must not mix.
    carried = {n: p for n, p in (lent | files).items() if not extra_files.has_tokenizer([n])} | own
    configs = [path for path in companions.configs if path.is_file()]
    for folder in dict.fromkeys(filter(None, (root, weights[0].parent, base, tokenizer))):
        configs += (path for path in sorted(folder.glob("*.json")) if path.is_file())
    read = {*weights, *layout.markers(weights), *companions.configs}
    read.update([base / CONFIG] if base else [])
    left = {f"{name} of the base" for name in in_base if name not in lent}
    left.update(_unfetched_by_folder(source.unfetched, root))
    if _is_own_folder(outer, weights):
        left.update(extra_files.not_copied(outer, [*read, *carried.values()]))
    listing = Listing()
    if user_place(source.path).is_dir() or _is_own_folder(scope, weights):
        on_the_hub = {name: Place(source.hub or "", name) for name in source.unfetched}
        listing = roles.list_folder(scope, read, set(carried.values()), source.ignore, on_the_hub)
    of_base = {n: str(p) for n, p in in_base.items() if extra_files.is_tokenizer_file(n)}
    return Surroundings(
        base=str(base) if base else None,
        tokenizer=str(tokenizer) if tokenizer else None,
        named=str(tokenizer) if source.tokenizer else None,
        extra_files={name: str(path) for name, path in sorted(carried.items())},
        not_copied=sorted(left),
        configs=list(map(str, configs)),
        base_tokenizer=of_base,
        listing=listing,
    )


def _unfetched_by_folder(names: list[str], root: Place) -> Iterator[str]:
    """A folder of which nothing was fetched is named whole."""
    for name in names:
        top, slash, _ = name.partition("/")
        yield top + slash if slash and not (root / top).is_dir() and top != root.name else name


def _without_outranked(borrowed: dict[str, Place], own: dict[str, Place]) -> dict[str, Place]:
    """Drop the borrowed files that transformers would prefer to the source's own settings."""
    config = optional_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else None
    outranking: list[str] = []
    if (config or {}).get("chat_template") or any(n.startswith("chat_template.") for n in own):
        outranking += ("chat_template.", "additional_chat_templates/")
    if (config or {}).get("eos_token"):
        outranking.append("special_tokens_map.json")
    return {name: path for name, path in borrowed.items() if not name.startswith(tuple(outranking))}


def _model_config(folder: Place) -> dict[str, Any] | None:
    """None unless the folder is one model's own, so that all in it may belong to that model."""
    if (folder / CONFIG).is_file():
        return optional_json(folder / CONFIG)
    return read_sidecar(folder).hf_config if (folder / SIDECAR).is_file() else None


def _files_in(folder: Place) -> dict[str, Place]:
    config = _model_config(folder)
    if config is None:
        return extra_files.usual_in(folder)
    return extra_files.in_model_folder(folder, config)


def _without_weights(files: dict[str, Place]) -> dict[str, Place]:
    """A base lends no weights, nor the list of modules that would call for them."""
    weighty = {name.partition("/")[0] for name in files if extra_files.is_weight_file(name)}
    unwanted = weighty | {extra_files.MODULES} if weighty else set()
    return {name: path for name, path in files.items() if name.partition("/")[0] not in unwanted}


def _base_folder(text: str) -> Place:
    path = existing_place(text, "source.base")
    return path if path.is_dir() else path.parent


def _tokenizer(
    layout: Layout, root: Place, companions: Companions, source: Source, base: Place | None
) -> Place | None:
    if source.tokenizer:
        given = existing_place(source.tokenizer, "source.tokenizer")
        if not extra_files.has_tokenizer(extra_files.tokenizer_in(given)):
            raise CkptflowError(f"{source.tokenizer} holds no tokenizer. Check source.tokenizer.")
        return given
    if _holds_vocabulary(root):
        return None
    places = list(companions.tokenizers)
    if layout.group == "meta":  # where LLaMA 1 and Llama 2 keep it
        places.append(root.parent / "tokenizer.model")
    if base:
        places.append(base)
    return next(filter(_holds_vocabulary, [*places, *companions.bases]), None)


def _holds_vocabulary(path: Place) -> bool:
    readable = path.is_dir() or path.is_file()
    return readable and extra_files.has_vocabulary(extra_files.tokenizer_in(path))


def _is_own_folder(folder: Place, weights: list[Place]) -> bool:
    """A lone file's neighbours may have nothing to do with it."""
    configs = (folder / name for name in (CONFIG, SIDECAR, "params.json", ADAPTER_CONFIG))
    return len(weights) > 1 or weights[0].parent != folder or any(c.is_file() for c in configs)
