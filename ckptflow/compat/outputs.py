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
from ckptflow.source.resolve import FROM_MODEL_KEYS
from ckptflow.source.sidecar import read_sidecar
from ckptflow.storage import Place
from ckptflow.tokenizers import extra_files

ADVICE = "An earlier ckptflow wrote this output"
_REBUILT_KEYS = ("architectures", "model_type", "first_k_dense_replace", "full_attention_interval")
# These are copied from any folder since revision 3.
_STANDARD_SINCE_REVISION_3 = ("video_preprocessor_config.json", "audio_tokenizer_config.json")


def compare(
    folder: Place, manifest: Manifest, conversion: SourceAndOutput
) -> tuple[list[str], list[str]]:
    """Compare the existing output in ``folder`` with the conversion that is asked for now.

    Return the differences that make it another conversion, and the improvements that it lacks only
    because an earlier release wrote it. Each such improvement is patched into the earlier settings,
    so that it does not also count as a difference.
    """
    current, earlier = settings_of(conversion), manifest.settings
    if manifest.revision >= REVISION:
        return current.list_differences(earlier), []
    lacks = []
    padded_rows = conversion.output.options.padded_vocab
    if padded_rows and "padded_vocab" not in earlier.options:  # torch_dist outputs recorded none
        earlier = replace(earlier, options=earlier.options | {"padded_vocab": padded_rows})
    if padded_rows and padded_rows > conversion.output.arch.settings["vocab_size"]:
        lacks.append("padding rows that stay out of Megatron's loss, as rows of zeros may not")
    if LAYOUTS[current.layout].group == "megatron":
        earlier, more_lacks = _fill_megatron_gaps(earlier, current, conversion)
        lacks += more_lacks
    if manifest.revision == 1:
        earlier, more_lacks = _fill_first_release_gaps(earlier, current, conversion)
        lacks += more_lacks
    if _has_default_context_length(earlier, conversion):
        length = current.architecture["context_length"]
        lacks.append(f"the context length of {length:,} that transformers gives the source")
        earlier = replace(earlier, architecture=earlier.architecture | {"context_length": length})
    if added := _added_files(current, earlier, conversion, manifest.revision):
        lacks.append(join_first_few(added))
        earlier = replace(earlier, extra_files=current.extra_files)
    corrected_keys = _corrected_config_keys(
        read_sidecar(folder).hf_config, conversion.output.attachments.hf_config
    )
    if corrected_keys:
        earlier = replace(earlier, carried=current.carried)
    lost_keys = _keys_lost_from_config(folder, conversion)
    if corrected_keys or lost_keys:
        lacks.append(f"the right {join_first_few(corrected_keys + lost_keys)} in its config")
    if earlier.layout == gguf.Gguf.name and not current.list_differences(earlier):
        lacks += gguf.list_outdated_keys(folder, conversion.output)
    # With first_k_dense_replace wrong, transformers builds another model.
    breaking_keys = [key for key in lost_keys if key == "first_k_dense_replace"]
    return current.list_differences(earlier) + breaking_keys, lacks


def _fill_megatron_gaps(
    earlier: OutputSettings, current: OutputSettings, conversion: SourceAndOutput
) -> tuple[OutputSettings, list[str]]:
    """Patch an earlier Megatron output's settings with what ckptflow has improved since.

    Return the patched settings, and a description of each improvement that the output lacks.
    """
    lacks, arch, name = [], conversion.output.arch, tokenizer_config.CONFIG
    is_torch_dist = current.layout == "megatron_dist"
    if is_torch_dist and isinstance(arch, Decoder) and bridge_config.is_needed(arch):
        lacks.append("the run_config.yaml that Megatron-Bridge needs to build this model")
    source_sha256 = conversion.source.attachments.extra_files.get(name, ExtraFile()).sha256 or None
    was_copied_unchanged = earlier.extra_files.get(name) == source_sha256
    if was_copied_unchanged and current.extra_files.get(name) != source_sha256:
        lacks.append(f"the class or end token that Megatron needs in {name}")
        earlier = replace(
            earlier, extra_files=earlier.extra_files | {name: current.extra_files.get(name, "")}
        )
    return earlier, lacks


def _fill_first_release_gaps(
    earlier: OutputSettings, current: OutputSettings, conversion: SourceAndOutput
) -> tuple[OutputSettings, list[str]]:
    """Patch the settings of an output of ckptflow 0.1.0 with what has been corrected since.

    Return the patched settings, and a description of each correction that the output lacks.
    """
    lacks = _gaps_in_layout(conversion)
    architecture = earlier.architecture
    if isinstance(conversion.source.arch, Decoder):
        architecture = Decoder.normalize_settings(architecture)
    size = conversion.source.unproven_vocab_size  # 0.1.0 may have trimmed the rows to this size
    if size and architecture.get("vocab_size") == size:
        lacks.append(f"the embedding rows past {size:,}, which nothing proves to be padding")
        architecture = architecture | {"vocab_size": current.architecture["vocab_size"]}
    for name in _wrongly_guessed_settings(architecture, conversion):
        lacks.append(f"{name}={current.architecture[name]}")
        architecture = architecture | {name: current.architecture[name]}
    return replace(earlier, architecture=architecture), lacks


def _has_default_context_length(earlier: OutputSettings, conversion: SourceAndOutput) -> bool:
    """Return whether an earlier output has a context length of 2048 by mistake.

    That is Llama's default, which earlier releases wrote for any family whose config gave none.
    """
    current_length = conversion.source.arch.settings.get("context_length")
    is_implied = conversion.source.origins.get("context_length") == "implied"
    return (
        is_implied and earlier.architecture.get("context_length") == 2048 and current_length != 2048
    )


def _keys_lost_from_config(folder: Place, conversion: SourceAndOutput) -> list[str]:
    """Return the keys that an earlier release dropped or changed when it rebuilt config.json."""
    if LAYOUTS[conversion.output.layout].group != "hf":
        return []
    earlier, current = hf.read_config(folder), hf.output_config(conversion.output)
    lost = [key for key in _REBUILT_KEYS if key in current and earlier.get(key) != current[key]]
    if isinstance(conversion.output.arch, Decoder):
        earlier_rope_keys = {
            *(earlier.get("rope_parameters") or ()),
            *(earlier.get("rope_scaling") or ()),
        }
        lost_rope_keys = (
            (current.get("rope_scaling") or {}).keys() - earlier_rope_keys - rope.KNOWN_KEYS
        )
        lost += [f"rope_scaling.{key}" for key in sorted(lost_rope_keys)]
    return lost


def advice(lacks: list[str]) -> str:
    return (
        f"{ADVICE}, so it lacks {'; '.join(lacks)}. Set output.overwrite=true to convert it again."
    )


def _gaps_in_layout(conversion: SourceAndOutput) -> list[str]:
    """Describe what ckptflow 0.1.0 left out of the weights and metadata of the output's layout."""
    description, layout, lacks = conversion.output, LAYOUTS[conversion.output.layout], []
    if layout.group == "megatron" and (
        description.options.norms == "te" or layout.name == "megatron_dist"
    ):
        lacks.append("the _extra_state entries that a strict load with Transformer Engine needs")
    if layout.name == "megatron_dist":
        lacks.append("the args that Megatron-Bridge reads")
    if layout.name == "mistral":
        lacks.append("max_position_embeddings in params.json")
    arch = description.arch
    if isinstance(arch, Unsupported):  # re-sharded with its own keys
        if conversion.dtype.endswith("16") and any(map(arch.keeps_float32, arch.tensors)):
            lacks.append("float32 in the routers and linear attention layers that had it")
        # 0.1.0 dropped every tied tensor. Today only those that transformers re-ties are dropped.
        still_dropped = layout.omitted(description)
        if written_today := [name for name in arch.ties() if name not in still_dropped]:
            names = join_first_few(written_today)
            lacks.append(f"{names}, which transformers may not tie to another tensor")
    return lacks


def _wrongly_guessed_settings(earlier: Settings, conversion: SourceAndOutput) -> list[str]:
    """Return the settings that 0.1.0 guessed wrongly from Megatron's args. None changes logits."""
    current, origins = conversion.source.arch.settings, conversion.source.origins
    if LAYOUTS[conversion.source.layout].group != "megatron":
        return []
    guessed = ("context_length", "model_type", "tied_embeddings")
    return [
        name
        for name in guessed
        if earlier.get(name) != current.get(name) and origins.get(name) != FROM_MODEL_KEYS
    ]


def _added_files(
    current: OutputSettings, earlier: OutputSettings, conversion: SourceAndOutput, revision: int
) -> list[str]:
    """Return the extra files, such as a tokenizer's, that an earlier release skipped or got wrong.

    Return [] if any difference between the two sets of files may come from a change in the source
    instead. ``revision`` is that of the earlier output, where 1 is ckptflow 0.1.0.
    """
    originals = conversion.source.attachments.extra_files  # before a layout adds keys to one
    files = {
        name: originals.get(name, file)
        for name, file in conversion.output.attachments.extra_files.items()
    }
    for name, earlier_sha256 in earlier.extra_files.items():
        is_generated = name in files and bool(files[name].text)
        if current.extra_files.get(name) != earlier_sha256 and not is_generated:
            return []  # a copied file has changed or gone
    added = [
        name for name in files if current.extra_files.get(name) != earlier.extra_files.get(name)
    ]
    if revision > 1:
        all_due_to_release = all(
            name in _STANDARD_SINCE_REVISION_3 or files[name].text for name in added
        )
        return added if all_due_to_release else []
    # 0.1.0 copied the standard files of the source's folder and of one that the user named. If the
    # output lacks such a file, the source has gained it since.
    source_folder = LAYOUTS[conversion.source.layout].root(Place(conversion.source.path))
    for name in added:
        file = files[name]
        is_in_searched_folder = Place(file.path) == source_folder / name or file.named
        was_standard = extra_files.is_usual(name) and name not in _STANDARD_SINCE_REVISION_3
        if was_standard and is_in_searched_folder and not file.renamed:
            return []
    return added


def _corrected_config_keys(earlier: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the config keys that differ, if an earlier release got each one wrong, or else [].

    It got wrong the token ids, the keys taken from a base model, and Infinity, which became null.
    """
    changed = [
        key
        for key in earlier | current
        if json.dumps(earlier.get(key)) != json.dumps(current.get(key))
    ]
    with_infinity_as_null = json.loads(json.dumps(current), parse_constant=lambda _: None)
    had_only_token_ids = not earlier.keys() - TOKEN_IDS  # so it took no keys from a base
    corrected = [
        key
        for key in changed
        if key in TOKEN_IDS
        or had_only_token_ids
        or with_infinity_as_null.get(key) == earlier.get(key)
    ]
    return corrected if corrected == changed else []
