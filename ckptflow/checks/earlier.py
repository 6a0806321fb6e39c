"""Outputs of earlier releases: which differences from today's are only improvements since."""

import json
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import some
from ckptflow.families import Decoder, Opaque
from ckptflow.families.base import Facts
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.output.manifest import REVISION, Manifest, Settings, settings_of
from ckptflow.output.outline import Outline
from ckptflow.source import side_files
from ckptflow.source.facts import GIVEN
from ckptflow.source.sidecar import read_sidecar
from ckptflow.storage import Place

ADVICE = "An earlier ckptflow wrote this output"


def compare(folder: Place, manifest: Manifest, outline: Outline) -> tuple[list[str], list[str]]:
    """How a published folder is another conversion than this one, and else what it lacks."""
    now, then = settings_of(outline), manifest.settings
    if manifest.revision >= REVISION:
        return now.unlike(then), []
    lacks = []
    if (rows := outline.output.options.padded_vocab) and "padded_vocab" not in then.options:
        then = replace(then, options=then.options | {"padded_vocab": rows})  # torch_dist had none
    if rows and rows > outline.output.arch.facts()["vocab_size"]:
        lacks.append("padding rows that stay out of Megatron's loss, as rows of zeros may not")
    if manifest.revision == 1:
        then, more = _since_first_release(folder, then, now, outline)
        lacks += more
    return now.unlike(then), lacks


def _since_first_release(
    folder: Place, then: Settings, now: Settings, outline: Outline
) -> tuple[Settings, list[str]]:
    """Return the settings of a 0.1.0 output with its known gaps filled, and name those gaps."""
    lacks = _in_the_layout(outline)
    architecture = then.architecture
    if isinstance(outline.source.arch, Decoder):
        architecture = Decoder.simplified(architecture)
    if (size := outline.source.unproven_vocab_size) and architecture.get("vocab_size") == size:
        lacks.append(f"the embedding rows past {size:,}, which nothing proves to be padding")
        architecture = architecture | {"vocab_size": now.architecture["vocab_size"]}
    for name in _labels_found_since(architecture, outline):
        lacks.append(f"{name}={now.architecture[name]}")
        architecture = architecture | {name: now.architecture[name]}
    then = replace(then, architecture=architecture)
    if added := _added_files(now, then, outline):
        lacks.append(some(added))
        then = replace(then, side_files=now.side_files)
    if keys := _mended_keys(read_sidecar(folder).hf_config, outline.output.attachments.hf_config):
        lacks.append(f"the right {some(keys)} in its config")
        then = replace(then, carried=now.carried)
    return then, lacks


def advice(lacks: list[str]) -> str:
    return (
        f"{ADVICE}, so it lacks {'; '.join(lacks)}. Set output.overwrite=true to convert it again."
    )


def _in_the_layout(outline: Outline) -> list[str]:
    description, layout, lacks = outline.output, LAYOUTS[outline.output.layout], []
    if layout.source == "megatron" and (
        description.options.norms == "te" or layout.name == "megatron_dist"
    ):
        lacks.append("the _extra_state entries that a strict load with Transformer Engine needs")
    if layout.name == "megatron_dist":
        lacks.append("the args that Megatron-Bridge reads")
    if layout.name == "mistral":
        lacks.append("max_position_embeddings in params.json")
    if isinstance(arch := description.arch, Opaque):
        dropped = [name for name in arch.shared if name not in layout.omitted(description)]
        if outline.dtype.endswith("16") and any(map(arch.keeps_float32, arch.tensors)):
            lacks.append("float32 in the routers and delta nets that had it")
        if dropped:
            lacks.append(f"{some(dropped)}, which transformers may not tie to another tensor")
    return lacks


def _labels_found_since(then: Facts, outline: Outline) -> list[str]:
    """0.1.0 guessed these where Megatron's args lack them. They change no output."""
    now, origins = outline.source.arch.facts(), outline.source.origins
    if LAYOUTS[outline.source.layout].source != "megatron":
        return []
    labels = ("context_length", "model_type", "tied_embeddings")
    return [n for n in labels if then.get(n) != now.get(n) and origins.get(n) != GIVEN]


def _added_files(now: Settings, then: Settings, outline: Outline) -> list[str]:
    """Side files that were there for 0.1.0 to take, and that it passed over or wrote wrongly."""
    files = outline.output.attachments.side_files
    if any(
        now.side_files.get(name) != sha256 and not (name in files and files[name].text)
        for name, sha256 in then.side_files.items()
    ):
        return []
    added = [name for name in files if now.side_files.get(name) != then.side_files.get(name)]
    # Had one of the usual files lain there, or been named, 0.1.0 would have taken it.
    looked_in = LAYOUTS[outline.source.layout].root(Place(outline.source.path))
    for name in added:
        file = files[name]
        lay_there = Place(file.path) == looked_in / name or file.named
        if side_files.is_usual(name) and lay_there and not file.renamed:
            return []
    return added


def _mended_keys(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Token ids, keys that a base gives, and Infinity, which the commands turned into null."""
    changed = [key for key in then | now if json.dumps(then.get(key)) != json.dumps(now.get(key))]
    as_then = json.loads(json.dumps(now), parse_constant=lambda _: None)
    mended = [
        key
        for key in changed
        if key in TOKEN_IDS or not then.keys() - TOKEN_IDS or as_then.get(key) == then.get(key)
    ]
    return mended if mended == changed else []
