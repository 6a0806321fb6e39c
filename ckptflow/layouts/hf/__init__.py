"""Hugging Face folders, of safetensors or of .bin files, and bare state dicts."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, ClassVar

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError, UnsupportedError, join_first_few
from ckptflow.containers.base import Item
from ckptflow.containers.state_dict import strip_wrappers
from ckptflow.families import Clip, Decoder, Unsupported
from ckptflow.families.vision_family import VISION, VISION_SETTINGS
from ckptflow.layouts.base import (
    Items,
    Package,
    ParsedFiles,
    existing,
    main_dtype,
    one_file,
)
from ckptflow.layouts.checkpoint import SIDECAR, Attachments, Description, Options
from ckptflow.layouts.hf import (
    class_names,
    clip,
    config_patch,
    decoder,
    decoder_config,
    decoder_names,
    multimodal_config,
    multimodal_names,
    shards,
)
from ckptflow.layouts.hf.files import HfFiles
from ckptflow.layouts.openai_clip import warn_of_missing_parts
from ckptflow.layouts.table import Box, Entry, expand, place_in_one_file
from ckptflow.layouts.vision_rules import list_vision_rules
from ckptflow.model.config import get_typed
from ckptflow.model.rule import Rule, Rules
from ckptflow.model.settings import Settings
from ckptflow.storage import Place
from ckptflow.storage.files import json_bytes, read_json
from ckptflow.tensors.dtypes import FLOATS
from ckptflow.tensors.recipes import Tensor, rows

CONFIG = decoder.CONFIG
_HEADS = re.compile(r"(.*\.)?(lm_head|decoder|embed_out|proj_out)\.(weight|bias)")
_TIED_BY_THE_FLAG = re.compile(_HEADS.pattern + r"|(.*\.)?(en|de)coder\.embed_tokens\.weight")

# Takes the tensors and config that were saved, and returns those to read in their place.
Rewrite = Callable[[dict[str, Tensor], dict[str, Any]], tuple[dict[str, Tensor], dict[str, Any]]]


def no_rewrite(
    saved: dict[str, Tensor], config: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    return saved, config


class HuggingFace(HfFiles):
    name = "hf"
    group = "hf"
    architectures = (Decoder, Clip, Unsupported)
    option_names = ("max_shard_size", "shards")
    quantize_choices: ClassVar[tuple[str, ...]] = ("fp8", "int4", "mxfp4", "base")
    latent_norm_eps = 1e-6
    layer_blocks = None
    sidecar_settings = frozenset({"post_norm", "shared"})

    @property
    def allowed_settings(self) -> frozenset[str]:
        of_decoders = decoder_config.supported_settings().union(VISION_SETTINGS)
        return of_decoders | clip.SUPPORTED_SETTINGS | self.sidecar_settings

    def rules(self, arch: Decoder | Clip, options: Options) -> Rules:
        if isinstance(arch, Decoder):
            return decoder_names.list_rules(arch) + list_vision_rules(arch)
        return list(clip.TABLE.items())

    def entries(self, arch: Any, options: Options) -> Iterable[Entry]:
        """Return the tensors to store, unchanged if the architecture is unsupported."""
        if not isinstance(arch, Unsupported):
            return super().entries(arch, options)
        return [
            Entry("", name, shape, (Box(name, 0, rows(shape)),), Rule(""))
            for name, shape in arch.tensors.items()
        ]

    def entries_to_write(self, arch: Any, options: Options) -> Iterable[Entry]:
        if isinstance(arch, Decoder) and arch.vision_family:
            rules = multimodal_names.list_published_rules(arch, options.separate_experts)
            return expand(rules, arch, options, place_in_one_file)
        return self.entries(arch, options)

    def stores_ties(self, options: Options) -> bool:
        return False

    def omitted(self, description: Description) -> Collection[str]:
        if not isinstance(description.arch, Unsupported) or self.container == "torch":
            return description.arch.ties()
        # Omit only the weights that tie_word_embeddings ties again on loading. transformers would
        # leave any other omitted weight random, even if it shared a storage in the source.
        if description.attachments.hf_config.get("tie_word_embeddings") is not True:
            return ()
        return [alias for alias in description.arch.shared if _TIED_BY_THE_FLAG.fullmatch(alias)]

    def read(self, files: list[Place], root: Place, known: Settings) -> ParsedFiles:
        return self.read_as(read_config(root), files, root, known)

    def read_as(
        self,
        config: dict[str, Any],
        files: list[Place],
        root: Place,
        known: Settings,
        unsupported_reason: str = "",
        rewrite: Rewrite = no_rewrite,
    ) -> ParsedFiles:
        """Read the weight files as the model that ``config`` describes.

        An unsupported architecture is read as plain tensors under their own keys, and a non-empty
        ``unsupported_reason`` forces that. ``rewrite`` may first replace the tensors and config.
        ``known`` has the settings from outside the weight files: the user's, the base model's and
        ckptflow.json's.
        """
        notes: list[str] = []
        saved, config = rewrite(self.saved_tensors(files, root, notes), config)
        try:
            if unsupported_reason:
                raise UnsupportedError(unsupported_reason)
            # This comes before any prefix is stripped: an unknown model may have a ``module``.
            reader = choose_reader(config, known)
            parsed = reader(config, strip_wrappers(saved, root), known)
        except UnsupportedError as reason:
            parsed = _read_unsupported(
                config, strip_wrappers(saved, root, is_supported=False), known
            )
            parsed.unsupported_reason = str(reason)
        parsed.notes += notes
        return parsed

    def unsupported_values(self, arch: Decoder | Clip) -> Iterable[str]:
        return list_unsupported_values(arch) if isinstance(arch, Decoder) else ()

    def complete_options(self, arch: Any, options: Options) -> Options:
        if options.shards and options.max_shard_size:
            raise CkptflowError("Set target.shards or target.max_shard_size, not both.")
        if options.shards or options.max_shard_size:
            return options
        return Options(max_shard_size=2 * 10**9)  # one core at a time can write or hash a file

    def package(self, description: Description, options: Options, items: Items) -> Package:
        """Plan the shards, their index and config.json."""
        arch, config, warnings = description.arch, output_config(description), []
        if isinstance(arch, Clip) and not arch.post_norm:
            warnings = warn_of_missing_parts(clip.TABLE, arch)
        if isinstance(arch, Decoder) and description.attachments.original_class:
            config, warnings = _restore_class(config, description.attachments.original_class, arch)
        if isinstance(arch, Decoder) and not options.separate_experts:
            warnings += multimodal_names.warn_of_square_experts(arch)
        config = config_patch.merge_nested(config, description.attachments.quantization_keys)
        dtype = main_dtype(_list_unquantised(items) if options.quantize else items)
        if config and "float" in dtype:
            set_dtype(config, dtype)
        shard_items = shards.divide(items, options)
        names = shards.file_names(self.stem, self.suffix, len(shard_items))
        # A .bin file can hold two names for one storage, which a strict load then finds.
        shared = arch.shared if isinstance(arch, Unsupported) else {}
        aliases = shared if self.container == "torch" else {}
        weights = []
        for name, items_in_shard in zip(names, shard_items, strict=True):
            keys = {entry.key for entry, _ in items_in_shard}
            aliases_in_shard = {alias: key for alias, key in aliases.items() if key in keys}
            weights.append(one_file(name, self.container, items_in_shard, aliases=aliases_in_shard))
        empty = decoder_names.empty_shared_experts(arch) if isinstance(arch, Decoder) else {}
        if isinstance(arch, Decoder) and (vision := arch.vision_family):
            empty = {multimodal_names.to_published_key(key, vision): empty[key] for key in empty}
        if empty:  # these go in the last shard; they have no bytes, and so need no entries
            file, entries = weights[-1]
            empty_items = [Item((key,), dtype, shape) for key, shape in empty.items()]
            weights[-1] = replace(file, items=[*file.items, *empty_items]), entries
        small_files = {CONFIG: json_bytes(config)} if config else {}
        if len(shard_items) > 1:
            small_files[self.index_name] = shards.index_bytes([file for file, _ in weights])
        notes = []
        if shared and not aliases and (omitted := self.omitted(description)):
            pairs = join_first_few(f"{alias} as {shared[alias]}" for alias in omitted)
            notes.append(f"Tensors that share a storage are stored once: {pairs}.")
        original = json.loads(description.original_config_text)
        changes = list(config_patch.list_changes(original, config)) if original else []
        return Package(weights, small_files, warnings, notes, config_changes=changes)


class HuggingFaceBin(HuggingFace):
    name = "hf_bin"
    stem, suffix, container = "pytorch_model", ".bin", "torch"
    quantize_choices = ()


def _list_unquantised(items: Items) -> Items:
    """Return the tensors that are in floats, and are no scales. config.json gives their dtype."""
    return [
        (entry, item) for entry, item in items if item.key == (entry.key,) and item.dtype in FLOATS
    ]


def output_config(description: Description) -> dict[str, Any]:
    """Return an output's config.json, before its dtype is set and source.treat_as is undone."""
    arch, attachments = description.arch, description.attachments
    if isinstance(arch, Decoder):
        text = text_output_config(arch, attachments)
        if arch.vision_family:
            return multimodal_config.build_config(arch, text, attachments.multimodal_config)
        return text
    if isinstance(arch, Clip):
        written = clip.build_config(arch, attachments.hf_config)
        return config_patch.patch_clip(attachments.whole_config, written)
    return attachments.hf_config


def text_output_config(arch: Decoder, attachments: Attachments) -> dict[str, Any]:
    """Return the config.json that a decoder's text model would have alone."""
    written = decoder_config.build_config(arch, attachments.hf_config)
    config = config_patch.patch_decoder(attachments.whole_config, written, arch)
    if attachments.original_class:
        return class_names.without_added_keys(config, attachments.whole_config)
    return config


def list_unsupported_values(arch: Decoder) -> list[str]:
    """Describe each setting that would read back differently from the model's config.json."""
    text_model = arch.without(VISION)
    unsupported = list(decoder_config.unsupported_values(text_model))
    if unsupported or not arch.vision_family:
        return unsupported
    config = multimodal_config.build_config(arch, decoder_config.build_config(arch, {}), {})
    text = multimodal_config.text_config(config)
    return list(decoder_config.list_lost_settings(text_model, text, arch.hf_model_type))


def _restore_class(
    config: dict[str, Any], original_class: dict[str, Any], arch: Decoder
) -> tuple[dict[str, Any], list[str]]:
    """Undo source.treat_as. Return the config, and a warning if the class no longer fits."""
    if restored := class_names.with_original_class(config, original_class, arch.family):
        return restored, []
    old, new = map(class_names.get_class_name, (original_class, config))
    return config, [f"The model no longer has the head of a {old}, so it is written as a {new}."]


def read_config(folder: Place) -> dict[str, Any]:
    return read_json(folder / CONFIG) if existing(folder, CONFIG) else {}


def choose_reader(config: dict[str, Any], known: Settings) -> Callable[..., ParsedFiles]:
    """Return the function that reads a model with this config, or raise UnsupportedError."""
    if config.get("model_type") in clip.TYPES:
        return clip.read
    return partial(decoder.read, decoder.identify_family(config, known))


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Set the dtype in place, in nested configs too, under the keys of transformers 4 and 5."""
    config |= {"dtype": dtype, "torch_dtype": dtype}
    for key, inner in config.items():
        if isinstance(inner, dict) and (inner.get("dtype") or inner.get("torch_dtype")):
            config[key] = dict(inner)
            set_dtype(config[key], dtype)


def _read_unsupported(
    config: dict[str, Any], tensors: dict[str, Tensor], known: Settings
) -> ParsedFiles:
    """Describe an unsupported architecture by its keys, shapes and tied weights alone.

    ``known["shared"]`` has the tied weights that an earlier conversion recorded in ckptflow.json,
    since it stored each only once.
    """
    first_names: dict[Tensor, str] = {}
    original_by_alias = {}

    def original_first(name: str) -> tuple[bool, bool]:
        # transformers keeps the embedding (T5's is "shared") and ties the heads to it.
        return bool(_HEADS.fullmatch(name)), "shared" not in name

    for name in sorted(tensors, key=original_first):
        tensor = tensors[name]
        if not tensor.size:
            continue
        first_name = first_names.setdefault(tensor, name)
        if first_name != name:
            original_by_alias[name] = first_name
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    for alias, name in get_typed(known, "shared", dict, SIDECAR).items():
        if isinstance(name, str) and name in tensors and alias != name:
            shapes.setdefault(alias, shapes[name])
            original_by_alias[alias] = name
    settings = {
        "model_type": str(config.get("model_type", "state dict")),
        "shared": original_by_alias,
    }
    settings["tensors"] = {name: shapes[name] for name in sorted(shapes, key=shards.natural_order)}
    inner = config.get("text_config")
    layers = (inner if isinstance(inner, dict) else config).get("num_hidden_layers")
    mtp = decoder_names.mtp_keys(tensors, layers)
    return ParsedFiles(
        architecture_class=Unsupported,
        stored={"": tensors},
        settings=settings,
        config=CONFIG,
        hf_config=config,
        components={"mtp": [("", key) for key in mtp]},
    )
