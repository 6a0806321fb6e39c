"""``hf://org/name[@revision]``: one set of weights, at one commit, cached or streamed."""

import fnmatch
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, join_first_few
from ckptflow.base.units import show_size
from ckptflow.layouts.hf import adapter
from ckptflow.layouts.hf.shards import weight_map
from ckptflow.layouts.megatron.folders import TRACKER
from ckptflow.source.computed import needs_base_weights
from ckptflow.source.locate import Locator
from ckptflow.source.roles import is_ignored
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from ckptflow.storage.files import read_json, read_text
from ckptflow.storage.hub import SCHEME, hub_errors
from ckptflow.tokenizers import extra_files

__all__ = ["SCHEME"]
_ADDRESS = re.compile(r"hf://([\w.-]+(?:/[\w.-]+)?)/?(?:@([\w./-]+))?")
_CONFIGS = ("config.json", "params.json", "ckptflow.json", "checklist.chk", "*_config.json")
# Sets of weights by the ``source=`` that covers them, the preferred first.
_WEIGHT_PATTERNS = (
    ("hf", "model.safetensors"),
    ("hf", "model.safetensors.index.json"),
    ("hf", "pytorch_model.bin"),
    ("hf", "pytorch_model.bin.index.json"),
    *(("hf", name) for name in adapter.WEIGHTS),
    ("meta", "consolidated.safetensors"),
    ("meta", "consolidated.safetensors.index.json"),
    ("meta", "consolidated-*-of-*.safetensors"),
    ("meta", "consolidated.*.pth"),
    ("meta", "original/consolidated.*.pth"),
    ("meta", "merged.pth"),
    ("openai_clip", "open_clip_model.safetensors"),
    ("openai_clip", "open_clip_pytorch_model.bin"),
    ("mindspore", "*.ckpt"),
    ("codegeex", "mp_rank_*_model_states.pt"),
    ("megatron", TRACKER),
    ("megatron", "state_dict_tp_*.pt"),
)


def is_remote(source: Source, locator: Locator) -> bool:
    """Return whether the source, its tokenizer or its base is on the Hub."""
    places = (source.path, source.tokenizer, locator.with_default_base(source).base)
    return any(place.startswith(SCHEME) for place in places if place)


def parse(address: str) -> tuple[str, str | None]:
    """Split hf://org/name[@revision] into the repository's id and the revision, or None."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise CkptflowError("A Hub source is written hf://org/name or hf://org/name@revision.")
    repo, revision = match.groups()
    return repo, revision


def fetch(source: Source, locator: Locator | None = None) -> Source:
    """Download what is on the Hub, and return the source with the paths of the downloads.

    With ``source.stream``, weights are not downloaded, and their path is pinned to a commit.
    """
    locator = locator or Locator()
    if source.path.startswith(SCHEME):
        folder, pinned, unfetched = _fetch_repository(
            source.path, source.layout, source.stream, source.ignore
        )
        source = replace(source, path=str(folder), hub=pinned, unfetched=unfetched)
    source = locator.with_default_base(source)
    if source.base and source.base.startswith(SCHEME):
        # With no layout, only the base's config and tokenizer are downloaded.
        needs_weights = source.from_base or needs_base_weights(locator.find_weights(source))
        layout = "hf" if needs_weights else None
        folder, pinned, _ = _fetch_repository(source.base, layout, source.stream)
        source = replace(source, base=str(folder), base_hub=pinned)
    if source.tokenizer and source.tokenizer.startswith(SCHEME):
        folder, _, _ = _fetch_repository(source.tokenizer, layout=None, stream=False)
        source = replace(source, tokenizer=str(folder))
    return source


def _fetch_repository(
    address: str, layout: str | None, stream: bool, ignore: Sequence[str] = ()
) -> tuple[Place, str, list[str]]:
    """Download a Hub repository's weights in ``layout``, with its tokenizer and config files.

    Return the local folder, the address pinned to a commit, and the files that were not downloaded.
    With no ``layout``, no weights are downloaded. With a layout and ``stream``, nothing is, and the
    folder is the remote one.
    """
    import huggingface_hub as hub

    repo, revision = parse(address)
    with hub_errors(address):
        if hub.constants.HF_HUB_OFFLINE:
            cached = _find_in_cache(repo, revision, layout, address)
            return cached, f"{SCHEME}{repo}@{cached.name}", []
        info = hub.model_info(repo, revision=revision, timeout=60)
        listed = [file.rfilename for file in info.siblings or ()]
        wanted = [name for name in listed if not is_ignored(name, ignore)]
        pinned = f"{SCHEME}{repo}@{info.sha}"
        if stream and layout:
            first = _match_preferred_weights(wanted, layout)[:1]
            return Place(pinned, _find_weights_subfolder(first)), pinned, []

        def download(name: str) -> Place:
            return Place(hub.hf_hub_download(repo, name, revision=info.sha))

        weights = _list_weight_files(wanted, layout, download) if layout else []
        if layout and not weights:
            raise CkptflowError(
                f"{address} holds no weights in a layout that source={layout} downloads. For "
                "GGUF or a trainer's shards, set source.stream=true."
            )
        prefix = _find_weights_subfolder(weights)
        extra_names = _list_extra_files(wanted, prefix, download)
        if layout:  # an extra file may hold weights: a part of the model in a subfolder
            weights += [name for name in extra_names if extra_files.is_weight_file(name)]
        names = [name for name in extra_names if not extra_files.is_weight_file(name)] + weights
        if not names:
            raise CkptflowError(f"{address} holds no tokenizer or config. Check its name.")
        uncached_urls = [
            hub.hf_hub_url(repo, name, revision=info.sha)
            for name in weights
            if not isinstance(hub.try_to_load_from_cache(repo, name, revision=info.sha), str)
        ]
        needed_bytes = sum(hub.get_hf_file_metadata(url).size or 0 for url in uncached_urls)
        _require_disk_space(Path(hub.constants.HF_HUB_CACHE), needed_bytes)
        paths = [download(name) for name in names]
        if uncached_urls or not layout:
            # Downloading by branch name makes the cache record its commit, for use offline.
            hub.hf_hub_download(repo, names[0], revision=revision)
        depth = names[0].count("/")
        snapshot = paths[0].parents[depth]
        return snapshot / prefix, pinned, _list_unfetched(listed, names)


def _find_in_cache(repo: str, revision: str | None, layout: str | None, address: str) -> Place:
    """Return the snapshot in the cache, or raise an error unless it has one set of weights."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    home = Place(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    branch = home / "refs" / (revision or "main")
    # refs/<branch> holds a commit hash. A revision with no such file is taken as a hash itself.
    snapshot = home / "snapshots" / (read_text(branch).strip() if branch.is_file() else branch.name)
    present = [name for name in snapshot.listing() if (snapshot / name).is_file()]
    lacking = [] if present else ["every file"]
    if present and layout:
        weights = _list_weight_files(present, layout, snapshot.joinpath)
        lacking = [name for name in weights if name not in present]
        if not weights and not any(map(extra_files.is_weight_file, present)):
            lacking = ["the weights"]
    if lacking:
        raise CkptflowError(
            f"{address} is not available offline: the cache lacks {join_first_few(lacking)}. Unset "
            "HF_HUB_OFFLINE, and run this once to download the rest."
        )
    return snapshot


def _list_weight_files(
    listed: list[str], layout: str, download: Callable[[str], Place]
) -> list[str]:
    """Return the files of one set of weights. Its index or tracker is downloaded to list them."""
    weights = _match_preferred_weights(listed, layout)
    if weights and weights[0].endswith(".index.json"):
        weights += sorted(set(weight_map(download(weights[0])).values()))
    if weights == [TRACKER]:  # Megatron's file with the latest iteration, or "release"
        iteration = read_text(download(TRACKER)).strip()
        weights += [
            name for name in listed if name.startswith((f"{iteration}/", f"iter_{iteration:0>7}/"))
        ]
    return weights


def _find_weights_subfolder(weights: list[str]) -> str:
    """Return "original/" if the weights are in that subfolder, as Meta's are, or else ""."""
    return "original/" if weights and weights[0].startswith("original/") else ""


def _list_extra_files(
    listed: list[str], prefix: str, download: Callable[[str], Place]
) -> list[str]:
    """Return the tokenizer, config and other files under ``prefix`` that go with the weights."""
    inside = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
    config, modules = {}, []
    if "config.json" in inside:
        config = read_json(download(prefix + "config.json"))
    if extra_files.MODULES in inside:
        modules = extra_files.module_folders(download(prefix + extra_files.MODULES))
    names = extra_files.select_files_to_copy(inside, config, modules)
    for name in inside:
        if "/" not in name and any(fnmatch.fnmatchcase(name, pattern) for pattern in _CONFIGS):
            names.append(name)
    return [prefix + name for name in dict.fromkeys(names)]


def _list_unfetched(listed: list[str], fetched: list[str]) -> list[str]:
    names = sorted(set(listed) - set(fetched))
    return [name for name in names if not name.startswith(".") and not extra_files.is_config(name)]


def _match_preferred_weights(names: list[str], layout: str) -> list[str]:
    """Return the names that match the first of the layout's patterns that any name matches."""
    for source, pattern in _WEIGHT_PATTERNS:
        if layout in ("auto", source) and (found := fnmatch.filter(names, pattern)):
            return found
    return []


def _require_disk_space(cache: Path, needed: int) -> None:
    nearest_existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
    free = shutil.disk_usage(nearest_existing).free
    if needed > free:
        raise CkptflowError(
            f"The download needs {show_size(needed)}, and {cache} has {show_size(free)} free. "
            "Free some space, or set HF_HUB_CACHE."
        )
