"""Outputs of earlier releases: which differences from today's are only improvements since."""

import json
from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import join_first_few
from ckptflow.families import Decoder, Unsupported
from ckptflow.layouts import LAYOUTS, gguf, hf
from ckptflow.layouts.base import TOKEN_IDS
from ckptflow.layouts.checkpoint import ExtraFile
from ckptflow.layouts.hf import rope
from ckptflow.layouts.megatron import bridge_config, tokenizer_config
from ckptflow.model.settings import Settings
from ckptflow.output.manifest import REVISION, Manifest, OutputSettings, settings_of
from ckptflow.output.outline import SourceAndOutput
from ckptflow.source.resolve import GIVEN
from ckptflow.source.sidecar import read_sidecar
from ckptflow.storage import Place
from ckptflow.tokenizers import extra_files

ADVICE = "An earlier ckptflow wrote this output"
_REBUILT_KEYS = ("architectures", "model_type", "first_k_dense_replace", "full_attention_interval")
# These are copied from any folder since revision 3.
_NEWLY_USUAL = ("video_preprocessor_config.json", "audio_tokenizer_config.json")


def compare(
    folder: Place, manifest: Manifest, conversion: SourceAndOutput
) -> tuple[list[str], list[str]]:
    """Compare a published folder with the conversion that is asked for now.

    Return the differences that make it another conversion, and the improvements that it lacks only
    because an earlier release wrote it.
    """
    now, then = settings_of(conversion), manifest.settings
    if manifest.revision >= REVISION:
        return now.list_differences(then), []
    lacks = []
    if (rows := conversion.output.options.padded_vocab) and "padded_vocab" not in then.options:
        then = replace(then, options=then.options | {"padded_vocab": rows})  # torch_dist had none
    if rows and rows > conversion.output.arch.settings["vocab_size"]:
        lacks.append("padding rows that stay out of Megatron's loss, as rows of zeros may not")
    if LAYOUTS[now.layout].group == "megatron":
        then, more = _fill_megatron_gaps(then, now, conversion)
        lacks += more
    if manifest.revision == 1:
        then, more = _fill_first_release_gaps(then, now, conversion)
        lacks += more
    if _has_default_context_length(then, conversion):
        length = now.architecture["context_length"]
        lacks.append(f"the context length of {length:,} that transformers gives the source")
        then = replace(then, architecture=then.architecture | {"context_length": length})
    if added := _added_files(now, then, conversion, manifest.revision):
        lacks.append(join_first_few(added))
        then = replace(then, extra_files=now.extra_files)
    keys = _corrected_config_keys(
        read_sidecar(folder).hf_config, conversion.output.attachments.hf_config
    )
    if keys:
        then = replace(then, carried=now.carried)
    lost = _keys_lost_from_config(folder, conversion)
    if keys or lost:
        lacks.append(f"the right {join_first_few(keys + lost)} in its config")
    if then.layout == gguf.Gguf.name and not now.list_differences(then):
        lacks += gguf.list_outdated_keys(folder, conversion.output)
    # With that key wrong, transformers builds another model.
    return now.list_differences(then) + [
        key for key in lost if key == "first_k_dense_replace"
    ], lacks


def _fill_megatron_gaps(
    then: OutputSettings, now: OutputSettings, conversion: SourceAndOutput
) -> tuple[OutputSettings, list[str]]:
    """Return the settings of a Megatron output with its gaps filled, and name those gaps."""
    lacks, arch, name = [], conversion.output.arch, tokenizer_config.CONFIG
    is_torch_dist = now.layout == "megatron_dist"
    if is_torch_dist and isinstance(arch, Decoder) and bridge_config.is_needed(arch):
        lacks.append("the run_config.yaml that Megatron-Bridge needs to build this model")
    copied = conversion.source.attachments.extra_files.get(name, ExtraFile()).sha256 or None
    if then.extra_files.get(name) == copied != now.extra_files.get(name):
        lacks.append(f"the class or end token that Megatron needs in {name}")
        then = replace(then, extra_files=then.extra_files | {name: now.extra_files.get(name, "")})
    return then, lacks


def _fill_first_release_gaps(
    then: OutputSettings, now: OutputSettings, conversion: SourceAndOutput
) -> tuple[OutputSettings, list[str]]:
    """Return the settings of a 0.1.0 output with its known gaps filled, and name those gaps."""
    lacks = _gaps_in_layout(conversion)
    architecture = then.architecture
    if isinstance(conversion.source.arch, Decoder):
        architecture = Decoder.normalize_settings(architecture)
    if (size := conversion.source.unproven_vocab_size) and architecture.get("vocab_size") == size:
        lacks.append(f"the embedding rows past {size:,}, which nothing proves to be padding")
        architecture = architecture | {"vocab_size": now.architecture["vocab_size"]}
    for name in _wrongly_guessed_settings(architecture, conversion):
        lacks.append(f"{name}={now.architecture[name]}")
        architecture = architecture | {name: now.architecture[name]}
    return replace(then, architecture=architecture), lacks


def _has_default_context_length(then: OutputSettings, conversion: SourceAndOutput) -> bool:
    """Return whether it has Llama's default, which earlier releases wrote for any family."""
    now = conversion.source.arch.settings.get("context_length")
    is_implied = conversion.source.origins.get("context_length") == "implied"
    return is_implied and then.architecture.get("context_length") == 2048 != now


def _keys_lost_from_config(folder: Place, conversion: SourceAndOutput) -> list[str]:
    """Return the keys that an earlier release dropped or changed when it rebuilt config.json."""
    if LAYOUTS[conversion.output.layout].group != "hf":
        return []
    then, now = hf.read_config(folder), hf.output_config(conversion.output)
    lost = [key for key in _REBUILT_KEYS if key in now and then.get(key) != now[key]]
    if isinstance(conversion.output.arch, Decoder):
        then_rope = {*(then.get("rope_parameters") or ()), *(then.get("rope_scaling") or ())}
        unknown = (now.get("rope_scaling") or {}).keys() - then_rope - rope.KNOWN_KEYS
        lost += [f"rope_scaling.{key}" for key in sorted(unknown)]
    return lost


def advice(lacks: list[str]) -> str:
    return (
        f"{ADVICE}, so it lacks {'; '.join(lacks)}. Set output.overwrite=true to convert it again."
    )


def _gaps_in_layout(conversion: SourceAndOutput) -> list[str]:
    """Name what 0.1.0 left out of the weights and metadata of this layout."""
    description, layout, lacks = conversion.output, LAYOUTS[conversion.output.layout], []
    if layout.group == "megatron" and (
        description.options.norms == "te" or layout.name == "megatron_dist"
    ):
        lacks.append("the _extra_state entries that a strict load with Transformer Engine needs")
    if layout.name == "megatron_dist":
        lacks.append("the args that Megatron-Bridge reads")
    if layout.name == "mistral":
        lacks.append("max_position_embeddings in params.json")
    if isinstance(arch := description.arch, Unsupported):  # re-sharded with its own keys
        if conversion.dtype.endswith("16") and any(map(arch.keeps_float32, arch.tensors)):
            lacks.append("float32 in the routers and linear attention layers that had it")
        # 0.1.0 dropped every tied tensor. Today only those that transformers ties again are.
        still_dropped = layout.omitted(description)
        if written_today := [name for name in arch.ties() if name not in still_dropped]:
            names = join_first_few(written_today)
            lacks.append(f"{names}, which transformers may not tie to another tensor")
    return lacks


def _wrongly_guessed_settings(then: Settings, conversion: SourceAndOutput) -> list[str]:
    """Return the settings that 0.1.0 guessed wrongly from Megatron's args. None changes logits."""
    now, origins = conversion.source.arch.settings, conversion.source.origins
    if LAYOUTS[conversion.source.layout].group != "megatron":
        return []
    labels = ("context_length", "model_type", "tied_embeddings")
    return [n for n in labels if then.get(n) != now.get(n) and origins.get(n) != GIVEN]


def _added_files(
    now: OutputSettings, then: OutputSettings, conversion: SourceAndOutput, revision: int
) -> list[str]:
    """Return the files that were there for that release, and that it skipped or wrote wrongly."""
    originals = conversion.source.attachments.extra_files  # before a layout adds keys to one
    files = {
        n: originals.get(n, file) for n, file in conversion.output.attachments.extra_files.items()
    }
    if any(
        now.extra_files.get(name) != sha256 and not (name in files and files[name].text)
        for name, sha256 in then.extra_files.items()
    ):
        return []
    added = [name for name in files if now.extra_files.get(name) != then.extra_files.get(name)]
    if revision > 1:
        is_known_gap = all(name in _NEWLY_USUAL or files[name].text for name in added)
        return added if is_known_gap else []
    # 0.1.0 copied the usual files of the source's folder and of a named one, so any such is new.
    looked_in = LAYOUTS[conversion.source.layout].root(Place(conversion.source.path))
    for name in added:
        file = files[name]
        lay_there = Place(file.path) == looked_in / name or file.named
        was_usual = extra_files.is_usual(name) and name not in _NEWLY_USUAL
        if was_usual and lay_there and not file.renamed:
            return []
    return added


def _corrected_config_keys(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return the config keys that differ, if each is one that an earlier release got wrong.

    Those are token ids, keys that a base gives, and Infinity, which was turned into null.
    """
    changed = [key for key in then | now if json.dumps(then.get(key)) != json.dumps(now.get(key))]
    as_then = json.loads(json.dumps(now), parse_constant=lambda _: None)
    mended = [
        key
        for key in changed
        if key in TOKEN_IDS or not then.keys() - TOKEN_IDS or as_then.get(key) == then.get(key)
    ]
    return mended if mended == changed else []
