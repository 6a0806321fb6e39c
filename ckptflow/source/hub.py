"""``hf://org/name[@revision]``: one set of weights, fetched into the cache at one commit."""

import fnmatch
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, TransientError
from ckptflow.base.units import show_size
from ckptflow.layouts.hf import adapter
from ckptflow.layouts.hf.shards import weight_map
from ckptflow.layouts.megatron.folders import TRACKER
from ckptflow.source import side_files
from ckptflow.source.computed import lacks_its_base
from ckptflow.source.locate import with_default_base
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from ckptflow.storage.files import read_json, read_text

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([\w.-]+(?:/[\w.-]+)?)/?(?:@([\w./-]+))?")
_CONFIGS = ("config.json", "params.json", "ckptflow.json", "checklist.chk", "*_config.json")
# Sets of weights by the ``source=`` that covers them, the preferred first.
_SETS = (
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


def is_remote(source: Source) -> bool:
    places = (source.path, source.tokenizer, with_default_base(source).base)
    return any(place.startswith(SCHEME) for place in places if place)


def parse(address: str) -> tuple[str, str | None]:
    if not (match := _ADDRESS.fullmatch(address)):
        raise CkptflowError("A Hub source is written hf://org/name or hf://org/name@revision.")
    return match[1], match[2]


def fetch(source: Source, headers_into: Path | None = None) -> Source:
    """The source with local paths. Given a folder, weights not yet cached are only outlined."""
    if source.path.startswith(SCHEME):
        folder, pinned, unfetched = _fetch(source.path, source.layout, headers_into)
        source = replace(source, path=str(folder), hub=pinned, unfetched=unfetched)
    source = with_default_base(source)
    if source.base and source.base.startswith(SCHEME):
        layout = "hf" if lacks_its_base(source) else None
        scratch = headers_into / ".base" if headers_into and layout else None
        folder, pinned, _ = _fetch(source.base, layout, scratch)
        source = replace(source, base=str(folder), base_hub=pinned)
    if source.tokenizer and source.tokenizer.startswith(SCHEME):
        source = replace(source, tokenizer=str(_fetch(source.tokenizer, None, None)[0]))
    return source


def _fetch(
    address: str, layout: str | None, headers_into: Path | None
) -> tuple[PurePath, str, list[str]]:
    """The local folder, the pinned address, and what was not fetched. No layout, no weights."""
    import huggingface_hub as hub

    repo, revision = parse(address)
    with _hub_errors(address):
        if hub.constants.HF_HUB_OFFLINE:
            cached = Path(hub.snapshot_download(repo, revision=revision, local_files_only=True))
            return cached, f"{SCHEME}{repo}@{cached.name}", []
        info = hub.model_info(repo, revision=revision, timeout=60)
        listed = [file.rfilename for file in info.siblings or ()]
        pinned = f"{SCHEME}{repo}@{info.sha}"

        def download(name: str) -> Place:
            return Place(hub.hf_hub_download(repo, name, revision=info.sha))

        weights = _one_set(listed, layout, address) if layout else []
        if weights and weights[0].endswith(".index.json"):
            weights += sorted(set(weight_map(download(weights[0])).values()))
        if weights == [TRACKER]:
            tracked = read_text(download(TRACKER)).strip()
            weights += [n for n in listed if n.startswith((f"{tracked}/", f"iter_{tracked:0>7}/"))]
        prefix = "original/" if weights and weights[0].startswith("original/") else ""
        small = _small_files(listed, prefix, download)
        if layout:  # a part of the model in a subfolder
            weights += [name for name in small if side_files.is_weight_file(name)]
        names = [name for name in small if not side_files.is_weight_file(name)] + weights
        if not names:
            raise CkptflowError(f"{address} holds no tokenizer or config. Check its name.")
        unfetched = _unfetched(listed, names)
        urls = {
            name: hub.hf_hub_url(repo, name, revision=info.sha)
            for name in weights
            if not isinstance(hub.try_to_load_from_cache(repo, name, revision=info.sha), str)
        }
        absent = {name: hub.get_hf_file_metadata(url).size or 0 for name, url in urls.items()}
        if headers_into and absent:
            for name in names:
                (headers_into / name).parent.mkdir(parents=True, exist_ok=True)
                if name in absent:
                    _outline(urls[name], headers_into / name, absent[name])
                else:
                    (headers_into / name).symlink_to(download(name))
            return headers_into / prefix, pinned, unfetched
        _require_room(Path(hub.constants.HF_HUB_CACHE), sum(absent.values()))
        paths = [download(name) for name in names]
        if absent or not layout:  # the cache learns which commit the branch is at, for use offline
            hub.hf_hub_download(repo, names[0], revision=revision)
        return paths[0].parents[names[0].count("/")] / prefix, pinned, unfetched


def _small_files(listed: list[str], prefix: str, download: Callable[[str], Place]) -> list[str]:
    inside = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
    config, modules = {}, []
    if "config.json" in inside:
        config = read_json(download(prefix + "config.json"))
    if side_files.MODULES in inside:
        modules = side_files.module_folders(download(prefix + side_files.MODULES))
    names = side_files.travelling(inside, config, modules)
    names += [
        n for n in inside if "/" not in n and any(fnmatch.fnmatchcase(n, c) for c in _CONFIGS)
    ]
    return [prefix + name for name in dict.fromkeys(names)]


def _unfetched(listed: list[str], fetched: list[str]) -> list[str]:
    """A folder of which nothing is fetched is named whole."""
    used_folders = {name.partition("/")[0] for name in fetched if "/" in name}
    names = []
    for name in sorted(set(listed) - set(fetched)):
        top, nested, _ = name.partition("/")
        if not name.startswith(".") and not side_files.is_config(name):
            names.append(f"{top}/" if nested and top not in used_folders else name)
    return list(dict.fromkeys(names))


def _one_set(names: list[str], layout: str, address: str) -> list[str]:
    for source, pattern in _SETS:
        if layout in ("auto", source) and (found := fnmatch.filter(names, pattern)):
            return found
    raise CkptflowError(f"{address} holds no weights in a layout that source={layout} reads.")


def _outline(url: str, path: Path, size: int) -> None:
    """A sparse file with the real header and length."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
    )

    if path.suffix != ".safetensors":
        raise CkptflowError(
            f"This downloads no weights, and the first bytes of {path.name} do not describe it. "
            "Download the model with `hf download`, then run this again."
        )

    def first_bytes(count: int) -> bytes:
        reply = get_session().get(
            url, headers=build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        )
        hf_raise_for_status(reply)
        return bytes(reply.content[:count])

    head = first_bytes(min(8 + int.from_bytes(first_bytes(8), "little"), limits.HEADER_BYTES))
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)


def _require_room(cache: Path, needed: int) -> None:
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
    if needed > free:
        raise CkptflowError(
            f"The download needs {show_size(needed)}, and {cache} has {show_size(free)} free. "
            "Free some space, or set HF_HUB_CACHE."
        )


@contextmanager
def _hub_errors(address: str) -> Iterator[None]:
    """The client's own messages are left out: they can quote signed URLs."""
    from huggingface_hub import constants, errors

    try:
        yield
    except CkptflowError:
        raise
    except Exception as error:
        chain = [error, error.__cause__ or error]
        replies = (getattr(each, "response", None) for each in chain)
        status = next((reply.status_code for reply in replies if reply is not None), None)
        network = any(type(each).__module__.startswith(("http", "requests")) for each in chain)
        if (status and (status in (408, 429) or status >= 500)) or (network and not status):
            raise TransientError(
                f"The Hub did not answer for {address} ({status or type(chain[1]).__name__}). "
                "Try again later, or set HF_HUB_OFFLINE=1 to use what is cached."
            ) from None
        if status or isinstance(error, errors.HFValidationError | errors.LocalEntryNotFoundError):
            unasked = "offline" if constants.HF_HUB_OFFLINE else "bad name"
            why = f"HTTP {status}" if status else unasked
            raise CkptflowError(
                f"{address} is not available ({why}). Check the name and the revision; for a gated "
                "or private model, accept its terms and run `hf auth login`."
            ) from None
        raise
