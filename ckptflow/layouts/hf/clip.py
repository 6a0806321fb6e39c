"""CLIP in transformers: whole, or the vision encoder with or without its projection."""

from typing import Any

from msgspec.structs import replace

from ckptflow.base.errors import UnsupportedError
from ckptflow.families.clip import SIMILARITY, Clip
from ckptflow.families.vision_family import VISION
from ckptflow.layouts.base import TOKEN_IDS, ParsedFiles
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.hf import generic_keys
from ckptflow.layouts.hf.decoder import CONFIG
from ckptflow.layouts.measuring import measure
from ckptflow.model.config import as_config, get_typed, pick_settings
from ckptflow.model.rule import TEXT, Rule, in_component, with_biases
from ckptflow.model.settings import Settings
from ckptflow.tensors.recipes import Tensor

TYPES = ("clip", "clip_vision_model")
_BLOCK = {
    "layer_norm1.weight": "attention_norm",
    **{f"self_attn.{n}_proj.weight": n for n in "qkv"},
    "self_attn.out_proj.weight": "o",
    "layer_norm2.weight": "mlp_norm",
    "mlp.fc1.weight": "up",
    "mlp.fc2.weight": "down",
}
_NORMS = {
    "vision_model.pre_layrnorm.weight": Rule("pre_norm", component=VISION),  # so spelt
    "vision_model.post_layernorm.weight": Rule("post_norm", component=VISION),
    "text_model.final_layer_norm.weight": Rule("final_norm", component=TEXT),
}
_VISION_ENDS = {
    "vision_model.embeddings.class_embedding": "class_token",
    "vision_model.embeddings.patch_embedding.weight": "patches",
    "vision_model.embeddings.position_embedding.weight": "positions",
    "visual_projection.weight": "projection",
}
_TEXT_ENDS = {
    "text_model.embeddings.token_embedding.weight": "embed",
    "text_model.embeddings.position_embedding.weight": "positions",
    "text_projection.weight": "projection",
}
TABLE = {
    **in_component(VISION, _VISION_ENDS),
    **in_component(TEXT, _TEXT_ENDS),
    "logit_scale": Rule("logit_scale", component=SIMILARITY),
    **with_biases(_NORMS),
    **in_component(VISION, with_biases(_BLOCK), "vision_model.encoder.layers.{layer}."),
    **in_component(TEXT, with_biases(_BLOCK), "text_model.encoder.layers.{layer}."),
}
_SIZE_KEYS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "intermediate_size",
    "num_heads": "num_attention_heads",
}
_SHARED_KEYS = {"activation": "hidden_act", "norm_eps": "layer_norm_eps"}
_VISION_KEYS = _SIZE_KEYS | _SHARED_KEYS
_VISION_KEYS |= {"patch_size": "patch_size", "image_size": "image_size", "channels": "num_channels"}
_TEXT_KEYS = {f"text_{setting}": key for setting, key in _SIZE_KEYS.items()} | _SHARED_KEYS
_TEXT_KEYS |= {"vocab_size": "vocab_size", "context_length": "max_position_embeddings"}
_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
SUPPORTED_SETTINGS = frozenset({*_VISION_KEYS, *_TEXT_KEYS, "embed_size"}) - {"activation"}
SUPPORTED_SETTINGS |= {"activation=quick_gelu", "activation=gelu"}
_RECOGNISED_KEYS = {*_VISION_KEYS.values(), *_TEXT_KEYS.values(), *generic_keys.IGNORED_CONFIG_KEYS}
_RECOGNISED_KEYS |= {"attention_dropout", "dropout", "logit_scale_init_value", "projection_dim"}
_RECOGNISED_KEYS |= {"text_config", "text_config_dict", "vision_config", "vision_config_dict"}


def read(config: dict[str, Any], tensors: dict[str, Tensor], known: Settings) -> ParsedFiles:
    """Read a CLIPModel or a CLIP vision encoder from its config and tensors.

    ``known`` has the settings from outside the weight files: the user's, the base model's and
    ckptflow.json's.
    """
    if "embeddings.class_embedding" in tensors:  # as a freshly built CLIPVisionModel saves
        tensors = {f"vision_model.{key}": tensor for key, tensor in tensors.items()}
    if any(key.startswith("classifier.") for key in tensors):
        raise UnsupportedError("a CLIP with a classifier is not known")

    def encoder_config(name: str, default_heads: int) -> dict[str, Any]:
        """Return the "vision" or "text" config, over transformers' defaults."""
        nested = get_typed(config, f"{name}_config", dict, CONFIG)
        nested = nested | get_typed(config, f"{name}_config_dict", dict, CONFIG)
        has_both_encoders = config["model_type"] == "clip"
        defaults = _DEFAULTS | {"num_attention_heads": default_heads}
        return defaults | (nested if has_both_encoders else config)

    vision, text = encoder_config("vision", 12), encoder_config("text", 8)
    if vision["hidden_act"] not in ("quick_gelu", "gelu"):
        raise UnsupportedError(f"hidden_act={vision['hidden_act']!r} is not supported")
    measured = measure(TABLE, Clip, tensors)
    settings, token_ids = pick_settings(vision, _VISION_KEYS), {}
    if config["model_type"] == "clip":
        if pick_settings(text, _SHARED_KEYS) != pick_settings(vision, _SHARED_KEYS):
            raise UnsupportedError("its encoders differ in activation or epsilon")
        settings |= {"text_num_layers": measured.get("text_num_layers", 12), "post_norm": True}
        settings |= pick_settings(text, _TEXT_KEYS)
        token_ids = {key: text[key] for key in TOKEN_IDS if key in text}
    elif "post_norm" not in known:  # only ckptflow's own record may say there is no post_layernorm
        settings["post_norm"] = True
    unknown = unknown_settings(config | vision | text, _RECOGNISED_KEYS, CONFIG)
    return ParsedFiles(
        architecture_class=Clip,
        stored={"": tensors},
        measured=measured,
        settings=settings,
        config=CONFIG,
        unknown_settings=[replace(each, kept_in_hf=True) for each in unknown],
        hf_config=token_ids,
        whole_config=config,
    )


def build_config(arch: Clip, other_keys: dict[str, Any]) -> dict[str, Any]:
    """Return a CLIP's config.json. ``other_keys``, from the source, may give the token ids."""
    projection = {"projection_dim": arch.embed_size} if arch.embed_size else {}
    vision = (
        as_config(arch.settings, _VISION_KEYS) | projection | {"model_type": "clip_vision_model"}
    )
    if not arch.text_num_layers:
        name = "CLIPVisionModelWithProjection" if projection else "CLIPVisionModel"
        return vision | {"architectures": [name]}
    # OpenAI's text encoder pools at the end-of-text token, which is the vocabulary's last.
    ids = {"bos_token_id": arch.vocab_size - 2, "eos_token_id": arch.vocab_size - 1}
    ids |= {key: other_keys[key] for key in TOKEN_IDS if key in other_keys}
    return projection | {
        "architectures": ["CLIPModel"],
        "model_type": "clip",
        "vision_config": vision,
        "text_config": as_config(arch.settings, _TEXT_KEYS) | projection | ids,
    }
