"""Finds what goes with a source's weights: its base model, its tokenizer and its other files."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptflow.errors import CkptflowError
from ckptflow.files import read_json
from ckptflow.layouts.base import Companions, Layout
from ckptflow.layouts.hf.decoder import CONFIG
from ckptflow.model import RECORD
from ckptflow.paths import local_path
from ckptflow.request import Source
from ckptflow.source import side_files
from ckptflow.source.record import read_record
from ckptflow.source.side_files import GENERATION


class Surroundings(Struct, frozen=True):
    base: str | None = None  # source.base, or else a folder with a config that the source leads to
    tokenizer: str | None = None  # where the tokenizer is from, if not from the root folder
    named: str | None = None  # the same, if the user named it
    side_files: dict[str, str] = {}
    left_behind: list[str] = []
    configs: list[str] = []


def surroundings_of(
    layout: Layout, weights: list[Path], root: Path, source: Source
) -> Surroundings:
    companions = layout.companions(weights, root)
    files = _files_in(root)
    base = next((folder for folder in companions.bases if (folder / CONFIG).is_file()), None)
    from_base: dict[str, Path] = side_files.usual_in(base) if base else {}
    if source.base:
        base = _base_folder(source.base)
        from_base = _files_in(base)
    tokenizer = _tokenizer(layout, root, companions, source, base)
    carried = _without_weights(from_base) | files
    if tokenizer:
        own = side_files.tokenizer_in(tokenizer)
        if GENERATION in files and not source.tokenizer:
            own.pop(GENERATION, None)
    else:
        own = {name: path for name, path in files.items() if side_files.is_tokenizer_file(name)}
    # Files of two tokenizers must not mix.
    carried = {n: path for n, path in carried.items() if not side_files.has_tokenizer([n])} | own
    configs = [path for path in companions.configs if path.is_file()]
    for folder in dict.fromkeys(filter(None, (root, weights[0].parent, base, tokenizer))):
        configs += (path for path in sorted(folder.glob("*.json")) if path.is_file())
    used = [*carried.values(), *companions.configs, *([base / CONFIG] if base else [])]
    left = _left_behind(layout, weights, root, used)
    return Surroundings(
        base=str(base) if base else None,
        tokenizer=str(tokenizer) if tokenizer else None,
        named=str(tokenizer) if source.tokenizer else None,
        side_files={name: str(path) for name, path in sorted(carried.items())},
        left_behind=sorted({*left, *source.unfetched}),
        configs=list(map(str, configs)),
    )


def _model_config(folder: Path) -> dict[str, Any] | None:
    """None unless the folder is one model's own, so that all in it may belong to that model."""
    if (folder / CONFIG).is_file():
        return read_json(folder / CONFIG)
    return read_record(folder).hf_config if (folder / RECORD).is_file() else None


def _files_in(folder: Path) -> dict[str, Path]:
    config = _model_config(folder)
    if config is None:
        return side_files.usual_in(folder)
    return side_files.in_model_folder(folder, config)


def _without_weights(files: dict[str, Path]) -> dict[str, Path]:
    """A base lends no weights, nor the list of modules that would call for them."""
    weighty = {name.partition("/")[0] for name in files if side_files.is_weight_file(name)}
    unwanted = weighty | {side_files.MODULES} if weighty else set()
    return {name: path for name, path in files.items() if name.partition("/")[0] not in unwanted}


def _base_folder(text: str) -> Path:
    path = local_path(text, "source.base")
    return path if path.is_dir() else path.parent


def _tokenizer(
    layout: Layout, root: Path, companions: Companions, source: Source, base: Path | None
) -> Path | None:
    if source.tokenizer:
        given = local_path(source.tokenizer, "source.tokenizer")
        if not _holds_tokenizer(given):
            raise CkptflowError(f"{source.tokenizer} holds no tokenizer. Check source.tokenizer.")
        return given
    if _holds_tokenizer(root):
        return None
    places = list(companions.own_tokenizers)
    if layout.source == "meta":  # where LLaMA 1 and Llama 2 keep it
        places.append(root.parent / "tokenizer.model")
    if source.base and base:
        places.append(base)
    return next(filter(_holds_tokenizer, [*places, *companions.named_tokenizers]), None)


def _holds_tokenizer(path: Path) -> bool:
    return path.exists() and side_files.has_tokenizer(side_files.tokenizer_in(path))


def _left_behind(layout: Layout, weights: list[Path], root: Path, used: list[Path]) -> list[str]:
    """A lone file's neighbours are named only if they share a model's folder with it."""
    in_own_folder = _model_config(root) is not None or weights[0].parent != root
    if not in_own_folder and not (root / "params.json").is_file() and len(weights) == 1:
        return []
    return side_files.left_behind(root, [*weights, *used, *layout.markers(weights)])
