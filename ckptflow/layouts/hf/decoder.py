"""Reads a decoder from transformers' files."""

from ckptflow.base.errors import CkptflowError, UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.base import Settings
from ckptflow.families.decoder.family import FIRST_FAMILIES, Family
from ckptflow.layouts.base import ParsedFiles
from ckptflow.layouts.hf import decoder_config, decoder_names
from ckptflow.layouts.hf.decoder_config import CONFIG
from ckptflow.layouts.hf.decoder_names import Tensors
from ckptflow.layouts.hf.rope import Config
from ckptflow.layouts.table import measure

__all__ = ["CONFIG"]
_HEAD_FACTS = ("vocab_size", "num_labels", "score_bias")
# Release 0.1.0 read a model with any of these as one of no known family.
_NEWER_FACTS = ("out_bias", "mlp_bias", "dense_ffn_size", "num_labels", "yarn_beta_fast")


def family_of(config: Config, known: Settings) -> Family:
    if not config and not known.get("model_type"):
        raise UnsupportedError("there is no config.json beside it")
    return decoder_config.family_in(decoder_config.text_config(config) if config else known)


def was_opaque(config: Config) -> bool:
    """Whether release 0.1.0 had no family for a model that has one now."""
    try:
        if family_of(config, {}).model_type not in FIRST_FAMILIES:
            return True
        settings = Decoder.normalize_settings(decoder_config.read(config).settings)
    except (CkptflowError, TypeError):  # reading it says what is wrong
        return False
    has_window = config.get("use_sliding_window") and config.get("sliding_window", True)
    return bool(has_window) or any(map(settings.get, _NEWER_FACTS))


def read(family: Family, config: Config, saved: Tensors, known: Settings) -> ParsedFiles:
    config, rules = decoder_config.text_config(config), decoder_names.family_table(family)
    embedding, head = (decoder_names.key_of(kind, rules) for kind in ("embed", "head"))
    tied = known.get("tied_embeddings")
    if config:
        tied = config.get("tie_word_embeddings", family.defaults.get("tie_word_embeddings", tied))
    if config and not tied and decoder_names.is_headless(saved, family):
        raise UnsupportedError("it was saved without its head")
    tensors = decoder_names.usual_names(saved, family)
    if tied and head in tensors:
        tensors.setdefault(embedding, tensors[head])  # a tied pair may be saved under either name
    parsed = ParsedFiles(
        architecture_class=Decoder, stored={"": tensors}, defaults={"context_length": 2048}
    )
    parsed.renamed = not saved.keys() <= tensors.keys()
    if config:
        parsed.settings, parsed.unknown_settings, parsed.hf_config = decoder_config.read(config)
        parsed.config, parsed.whole_config = CONFIG, config
        parsed.implied = {"sliding_window": None, "context_length": family.default_context_length}
        if known.get("tied_embeddings") is False and head in tensors:
            parsed.settings.pop("tied_embeddings", None)  # the user says that the head is its own
    else:
        parsed.measured = _measured(family, tensors, known)
        parsed.defaults["tied_embeddings"] = head not in tensors
    mtp = decoder_names.mtp_keys(tensors, (known | parsed.settings).get("num_layers"))
    if tensors:
        parsed.measured |= _mtp_facts(mtp)
    tower = decoder_names.vision_encoder_keys(tensors) if family.with_vision else []
    parsed.parts = {"mtp": [("", key) for key in mtp], "vision": [("", key) for key in tower]}
    return parsed


def _measured(family: Family, tensors: Tensors, known: Settings) -> Settings:
    settings = measure(decoder_names.family_table(family), Decoder, tensors)
    unlike_layers = known.get("dense_ffn_size") or family.model_type not in FIRST_FAMILIES
    if unlike_layers:  # the first does not speak for them all
        settings = {name: settings[name] for name in _HEAD_FACTS if name in settings}
    else:
        settings = {"qkv_bias": False, "qk_norm": False} | settings
    return settings | {"model_type": family.model_type, **family.implied}


def _mtp_facts(keys: list[str]) -> Settings:
    layers = sum(key.endswith((".eh_proj.weight", "mtp.fc.weight")) for key in keys)
    settings: Settings = {"mtp_layers": layers}
    if any(key.endswith(".eh_proj.weight") for key in keys):
        settings["mtp_repeats_vocabulary"] = any(
            key.endswith(".embed_tokens.weight") for key in keys
        )
    return settings
