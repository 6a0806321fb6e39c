"""Reads a decoder from transformers' files."""

from ckptflow.base.errors import UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.decoder import MTP
from ckptflow.families.family import Family
from ckptflow.families.registry import find_vision_family
from ckptflow.families.vision_family import VISION, VisionFamily
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.hf import decoder_config, decoder_names, multimodal_config, multimodal_names
from ckptflow.layouts.hf.decoder_config import CONFIG
from ckptflow.layouts.hf.decoder_names import Tensors
from ckptflow.layouts.hf.rope import Config
from ckptflow.layouts.measuring import measure
from ckptflow.model.rule import as_rules
from ckptflow.model.settings import Settings

__all__ = ["CONFIG"]
_HEAD_SETTINGS = ("vocab_size", "num_labels", "score_bias")


def identify_family(config: Config, known: Settings) -> Family:
    """Return the family that the config names or, if there is none, that the settings name."""
    if not config and not known.get("model_type"):
        raise UnsupportedError("there is no config.json beside it")
    return decoder_config.get_family(multimodal_config.text_config(config) if config else known)


def read(family: Family, config: Config, saved: Tensors, known: Settings) -> ParsedFiles:
    """Read a decoder from its config, which may be empty, and its ``saved`` tensors.

    ``known`` has the settings from outside the weight files: the user's, the base model's and
    ckptflow.json's.
    """
    outer_config, config = config, multimodal_config.text_config(config)
    vision = find_vision_family(outer_config.get("model_type"))
    vision_settings = multimodal_config.read_vision_settings(outer_config, vision) if vision else {}
    vision = vision or find_vision_family(known.get("vision_type"))
    embedding = decoder_names.find_key("embed", family)
    head = decoder_names.find_key("head", family)
    tied = known.get("tied_embeddings")
    if config:
        tied = (dict(family.config_defaults) | config).get("tie_word_embeddings", tied)
    if config and not tied and decoder_names.is_headless(saved, family):
        raise UnsupportedError("it was saved without its head")
    tensors = _normalize_keys(saved, family, vision, known | vision_settings)
    if tied and head in tensors:
        tensors.setdefault(embedding, tensors[head])  # a tied pair may be saved under either name
    parsed = ParsedFiles(
        architecture_class=Decoder,
        stored={"": tensors},
        defaults={"context_length": 2048},
        renamed=not saved.keys() <= tensors.keys(),
    )
    if config:
        parsed.settings, parsed.unknown_settings, parsed.hf_config = decoder_config.read(config)
        parsed.config, parsed.whole_config = CONFIG, config
        parsed.implied = {"sliding_window": None, "context_length": family.default_context_length}
        if known.get("tied_embeddings") is False and head in tensors:
            parsed.settings.pop("tied_embeddings", None)  # the user says that the head is not tied
    else:
        parsed.measured = _measure_without_config(family, tensors, known)
        parsed.defaults["tied_embeddings"] = head not in tensors
    if vision and vision_settings:
        parsed.settings |= vision_settings
        parsed.multimodal_config = outer_config
        parsed.unknown_settings += multimodal_config.list_unknown_vision_keys(outer_config, vision)
    _drop_unused(parsed, family.list_unused_keys(known | parsed.settings))
    mtp = decoder_names.mtp_keys(tensors, (known | parsed.settings).get("num_layers"), family)
    if tensors:
        parsed.measured |= _measure_mtp(mtp, family)
    encoder = multimodal_names.list_vision_keys(tensors) if vision or family.multimodal_type else []
    parsed.components = {MTP: [("", key) for key in mtp], VISION: [("", key) for key in encoder]}
    return parsed


def _drop_unused(parsed: ParsedFiles, keys: list[str]) -> None:
    tensors = parsed.stored[""]
    if dropped := [key for key in keys if tensors.pop(key, None)]:
        parsed.renamed = True
        parsed.notes.append(
            f"Dropped {len(dropped)} tensors that the model never uses, such as {dropped[0]}."
        )


def _normalize_keys(
    saved: Tensors, family: Family, vision: VisionFamily | None, settings: Settings
) -> Tensors:
    """Return the tensors under the text family's keys, and the vision encoder's publisher's."""
    if vision or family.multimodal_type:
        saved = multimodal_names.with_text_model_keys(saved)
    if vision:
        saved = vision.to_published_keys(saved, settings)
    transposed: set[str] = set()
    embedding = saved.get(decoder_names.find_key("embed", family))
    if embedding and embedding.shape and multimodal_names.has_transposed_experts(vision):
        transposed = multimodal_names.list_transposed_experts(saved, embedding.shape[-1])
    return decoder_names.normalize_keys(saved, family, transposed)


def _measure_without_config(family: Family, tensors: Tensors, known: Settings) -> Settings:
    """Infer a decoder's settings from its tensors' shapes, where it has no config.json."""
    settings = measure(decoder_names.family_table(family), Decoder, tensors)
    layers_may_differ = known.get("dense_ffn_size") or not family.is_llama_like
    if layers_may_differ:  # only layer 0 was measured, so keep just the head's settings
        settings = {name: settings[name] for name in _HEAD_SETTINGS if name in settings}
    else:
        settings = {"qkv_bias": False, "qk_norm": False} | settings
    return settings | {"model_type": family.model_type, **family.fixed_settings}


def _measure_mtp(keys: list[str], family: Family) -> Settings:
    """Count the MTP layers in their keys, and see whether they have a copy of the embedding."""
    own_rules = as_rules(family.mtp.tensors) if family.mtp else {}
    own = (key for key, rule in own_rules.items() if rule.names == ("mtp_proj",))
    projections = (".eh_proj.weight", "mtp.fc.weight", *own)
    layers = sum(key.endswith(projections) for key in keys)
    if family.mtp and any(key.startswith(family.mtp.layer_prefix) for key in keys):
        layers = layers or 1  # its projection is then reported as missing
    settings: Settings = {"mtp_layers": layers}
    may_have_copies = not family.mtp or family.mtp.copies
    if may_have_copies and any(key.endswith((".eh_proj.weight", ".e_proj.weight")) for key in keys):
        has_embedding = any(
            key.endswith((".embed_tokens.weight", ".tok_emb.weight")) for key in keys
        )
        settings["mtp_repeats_vocabulary"] = has_embedding
    return settings
