"""Qwen2.5-VL: Qwen2 with a vision encoder that attends in windows."""

from ckptflow.blocks.vision import VIDEO_PATCH, VisionBlock, gated_mlp, linear, norm
from ckptflow.families.built_in.qwen3_vl import QWEN_TOKEN_IDS
from ckptflow.families.ignored_settings import NO_ROPE_SCALING, NO_WINDOW, NO_WINDOW_IN_SWIFT
from ckptflow.families.stack_support import (
    IgnoredSetting,
    StackSupport,
    in_bridge_and_verl,
    in_swift,
)
from ckptflow.families.vision_family import (
    PROJECTOR,
    VISION,
    VisionFamily,
    build_encoder,
    build_projector,
    renaming,
    vision_keys,
)
from ckptflow.model.mappings import SWIFT

_MROPE_SECTION = (16, 24, 24)


class _Patches(VisionBlock):
    TENSORS = linear("patch_embed.proj", *VIDEO_PATCH, bias=False)


class _Layer(VisionBlock):
    TENSORS = {
        **norm("norm1", bias=False),
        **linear("attn.qkv", "qkv_size", "vision_hidden_size"),
        **linear("attn.proj", "vision_hidden_size", "vision_hidden_size"),
        **norm("norm2", bias=False),
        **gated_mlp("mlp", "vision_hidden_size", "vision_ffn_size", bias=True),
    }


class _Merger(VisionBlock):
    TENSORS = {
        **norm("ln_q", bias=False),
        **linear("mlp.0", "merged_size", "merged_size"),
        **linear("mlp.2", "vision_out_size", "merged_size"),
    }


_IN_BRIDGE = StackSupport(
    bridge_code=r"qwen_vl\.qwen25_vl_provider\.Qwen25VLModelProvider",
    prefixes={"visual.": "visual."},
    ignored_settings=(
        NO_ROPE_SCALING,
        NO_WINDOW,
        IgnoredSetting("mrope_section", _MROPE_SECTION, "mrope_section"),
    ),
)
_IN_SWIFT = in_swift(
    "qwen2_5_vl", prefixes={"visual.": "visual.visual."}, ignored_settings=(NO_WINDOW_IN_SWIFT,)
)

FAMILIES = [
    VisionFamily(
        model_type="qwen2_5_vl",
        hf_class="Qwen2_5_VLForConditionalGeneration",
        text_types=("qwen2",),
        build_components=lambda settings: {
            VISION: build_encoder(settings, _Patches, _Layer, "visual."),
            PROJECTOR: build_projector(settings, _Merger, "visual.merger."),
        },
        stacks=in_bridge_and_verl(_IN_BRIDGE) | {SWIFT: _IN_SWIFT},
        config_keys={
            **vision_keys(
                vision_layers=("depth", 32),
                vision_hidden_size=("hidden_size", 3584),
                vision_ffn_size=("intermediate_size", 3420),
                vision_heads=("num_heads", 16),
                vision_activation=("hidden_act", "silu"),
                vision_window_size=("window_size", 112),
                vision_full_attention_layers=("fullatt_block_indexes", (7, 15, 23, 31)),
                vision_channels=("in_channels", 3),
                vision_patch_size=("patch_size", 14),
                vision_temporal_patch_size=("temporal_patch_size", 2),
                vision_rope_theta=("rope_parameters.rope_theta", 1e4),
                vision_merge_size=("spatial_merge_size", 2),
                vision_out_size=("out_hidden_size", 3584),
                tokens_per_second=("tokens_per_second", 4),
            ),
            **QWEN_TOKEN_IDS,
        },
        usual_vision_config={"in_chans": 3, "spatial_patch_size": 14},
        default_mrope_section=_MROPE_SECTION,
        text_config_type="qwen2_5_vl_text",
        text_defaults={
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
            "num_key_value_heads": 8,
            "max_window_layers": 80,
        },
        may_have_flat_config=True,
        ties_if_text_config_does=True,
        text_prefix="model.",
        to_published_keys=renaming({r"model\.visual\.": "visual."}),
    )
]
