"""Kimi K2.5: Kimi K2 with MoonViT, which every stack copies whole."""

import re

from ckptflow.blocks.vision import VisionBlock, linear, norm
from ckptflow.families.ignored_settings import UNTIED_HEAD
from ckptflow.families.stack_support import StackSupport, in_bridge_and_verl, in_swift
from ckptflow.families.vision_family import (
    PROJECTOR,
    VISION,
    ConfigKey,
    Tensors,
    VisionFamily,
    build_encoder,
    build_projector,
    rename_keys,
    vision_keys,
)
from ckptflow.model.block import TensorSpec
from ckptflow.model.mappings import SWIFT
from ckptflow.model.settings import Settings
from ckptflow.tensors.operations import concat, rotary

_ENCODER, _PROJECTOR = "vision_tower.", "mm_projector."
_SIZE, _FFN_SIZE = "vision_hidden_size", "vision_ffn_size"


class _Ends(VisionBlock):
    TENSORS = {
        **linear("patch_embed.proj", _SIZE, 3, "vision_patch_size", "vision_patch_size"),
        "patch_embed.pos_emb.weight": TensorSpec(
            "vision_position_rows", "vision_position_columns", _SIZE
        ),
        **norm("encoder.final_layernorm"),
    }


class _Layer(VisionBlock):
    TENSORS = {
        **norm("norm0"),
        **linear("wqkv", "qkv_size", _SIZE),
        **linear("wo", _SIZE, _SIZE),
        **norm("norm1"),
        **linear("mlp.fc0", _FFN_SIZE, _SIZE),
        **linear("mlp.fc1", _SIZE, _FFN_SIZE),
    }


class _Projector(VisionBlock):
    TENSORS = {
        **norm("pre_norm"),
        **linear("proj.0", "merged_size", "merged_size"),
        **linear("proj.2", "hidden_size", "merged_size"),
    }


_IN_MEMORY = r"model\.vision_tower\.layers\.(\d+)\."
_PUBLISHED = r"vision_tower.encoder.blocks.\1."
# From the keys that transformers has in memory, and from the mixture that it saves.
_TO_PUBLISHED = {
    _IN_MEMORY + r"norm1\.": _PUBLISHED + "norm0.",
    _IN_MEMORY + r"norm2\.": _PUBLISHED + "norm1.",
    _IN_MEMORY + r"mlp\.fc1\.": _PUBLISHED + "mlp.fc0.",
    _IN_MEMORY + r"mlp\.fc2\.": _PUBLISHED + "mlp.fc1.",
    _IN_MEMORY + r"attn\.proj\.": _PUBLISHED + "wo.",
    _IN_MEMORY: _PUBLISHED,
    r"model\.vision_tower\.final_layernorm\.": "vision_tower.encoder.final_layernorm.",
    r"model\.vision_tower\.patch_embed\.pos_emb\.position_embeddings": (
        "vision_tower.patch_embed.pos_emb.weight"
    ),
    r"(model\.vision_tower|vision_tower\.encoder)\.patch_embed\.": "vision_tower.patch_embed.",
    r"model\.mm_projector\.in_proj\.": "mm_projector.proj.0.",
    r"model\.mm_projector\.out_proj\.": "mm_projector.proj.2.",
    r"model\.mm_projector\.": _PROJECTOR,
}


def _to_published_keys(tensors: Tensors, settings: Settings) -> Tensors:
    """Rename the tensors. In memory q, k and v are apart, with each head's rows in halves."""
    tensors = dict(rename_keys(tensors, _TO_PUBLISHED))
    heads = settings.get("vision_heads")
    for query_key in [key for key in tensors if re.search(r"\.attn\.q_proj\.\w+$", key)]:
        keys = [query_key.replace("q_proj", f"{name}_proj") for name in "qkv"]
        if not all(key in tensors for key in keys):
            continue  # the missing one is reported later
        q, k, v = (tensors[key] for key in keys)
        are_alike = len({(each.dtype, each.shape) for each in (q, k, v)}) == 1
        if are_alike and type(heads) is int and heads > 0 and q.shape and q.shape[0] % heads == 0:
            q, k = (rotary(each, q.shape[0] // heads, to_halves=False) for each in (q, k))
            tensors[query_key.replace("attn.q_proj", "wqkv")] = concat([q, k, v])
            for key in keys:
                del tensors[key]
    return tensors


def _in_vision_config(default: int, key: str, publishers_key: str) -> ConfigKey:
    return ConfigKey(default, f"vision_config.{key}", f"vision_config.{publishers_key}")


_CODE = "modeling_kimi_k25.py"
_IN_BRIDGE = StackSupport(
    bridge_code=r"kimi_vl\.kimi_k25_vl_\w+\.KimiK25VLModel(Provider|Config|Builder)",
    prefixes={_ENCODER: _ENCODER, _PROJECTOR: _PROJECTOR},
    lists_layers=True,
    needed_file=_CODE,
    ignored_settings=(UNTIED_HEAD,),
)
_IN_SWIFT = in_swift(
    "kimi_k25",
    needed_file=_CODE,
    prefixes={prefix: f"visual.{prefix}" for prefix in (_ENCODER, _PROJECTOR)},
    lists_layers=True,
)

FAMILIES = [
    VisionFamily(
        model_type="kimi_k25",
        hf_class="KimiK25ForConditionalGeneration",
        other_classes=("Kimi_K25ForConditionalGeneration",),
        has_remote_code=True,
        text_types=("kimi_k2", "deepseek_v3"),
        build_components=lambda settings: {
            VISION: build_encoder(settings, _Ends, _Layer, _ENCODER, "encoder.blocks.{layer}."),
            PROJECTOR: build_projector(settings, _Projector, _PROJECTOR),
        },
        stacks=in_bridge_and_verl(_IN_BRIDGE) | {SWIFT: _IN_SWIFT},
        config_keys={
            "vision_layers": _in_vision_config(27, "num_hidden_layers", "vt_num_hidden_layers"),
            "vision_hidden_size": _in_vision_config(1152, "hidden_size", "vt_hidden_size"),
            "vision_ffn_size": _in_vision_config(4304, "intermediate_size", "vt_intermediate_size"),
            "vision_heads": _in_vision_config(16, "num_attention_heads", "vt_num_attention_heads"),
            "vision_position_rows": _in_vision_config(64, "pos_emb_height", "init_pos_emb_height"),
            "vision_position_columns": _in_vision_config(64, "pos_emb_width", "init_pos_emb_width"),
            "vision_position_frames": _in_vision_config(4, "pos_emb_time", "init_pos_emb_time"),
            **vision_keys(
                vision_activation=("hidden_act", "gelu_pytorch_tanh"),
                vision_patch_size=("patch_size", 14),
                vision_rope_theta=("rope_parameters.rope_theta", 1e4),
                vision_merge_kernel=("merge_kernel_size", (2, 2)),
            ),
            "projector_norm_eps": ConfigKey(
                1e-5, "projection_layer_norm_eps", "vision_config.projector_ln_eps"
            ),
            "image_token_id": ConfigKey(163605, "image_token_id", "media_placeholder_token_id"),
        },
        usual_vision_config={
            "merge_type": "sd2_tpool",
            "mm_hidden_size": 1152,
            "mm_projector_type": "patchmerger",
            "pos_emb_type": "divided_fixed",
            "projector_hidden_act": "gelu",
            "text_hidden_size": 7168,
            "video_attn_type": "spatial_temporal",
        },
        text_prefix="language_model.model.",
        head_prefix="language_model.",
        to_published_keys=_to_published_keys,
    )
]
