"""GLM-4.5V: GLM-4.5-Air with a vision encoder."""

from ckptflow.blocks.vision import VIDEO_PATCH, VisionBlock, gated_mlp, linear, norm
from ckptflow.families.built_in import glm
from ckptflow.families.ignored_settings import NO_ROPE_SCALING, UNTIED_HEAD
from ckptflow.families.stack_support import (
    IgnoredSetting,
    StackSupport,
    in_bridge_and_verl,
    in_swift,
)
from ckptflow.families.vision_family import (
    PROJECTOR,
    VISION,
    ConfigKey,
    VisionFamily,
    build_encoder,
    build_projector,
    renaming,
    token_id_keys,
    vision_keys,
)
from ckptflow.model.block import TensorSpec
from ckptflow.model.mappings import SWIFT

_PREFIX = "model.visual."
_MROPE_SECTION = (8, 12, 12)
_TOKEN_IDS = {
    "vision_start_token_id": ConfigKey(151339, "image_start_token_id"),
    "vision_end_token_id": ConfigKey(151340, "image_end_token_id"),
    **token_id_keys(
        image_token_id=151363,
        video_token_id=151364,
        video_start_token_id=151341,
        video_end_token_id=151342,
    ),
}


class _Ends(VisionBlock):
    TENSORS = {
        **linear("patch_embed.proj", *VIDEO_PATCH),
        **norm("post_conv_layernorm", bias=False),
        "embeddings.position_embedding.weight": TensorSpec(
            "patches_per_image", "vision_hidden_size"
        ),
        **norm("post_layernorm", bias=False),
    }


class _Layer(VisionBlock):
    TENSORS = {
        **norm("norm1", bias=False),
        **linear("attn.qkv", "qkv_size", "vision_hidden_size", bias="vision_qkv_bias"),
        **linear("attn.proj", "vision_hidden_size", "vision_hidden_size", bias=False),
        **norm("norm2", bias=False),
        # The config's intermediate_size is the merger's.
        **gated_mlp("mlp", "vision_hidden_size", "vision_out_size", bias=False),
    }


class _Merger(VisionBlock):
    TENSORS = {
        **linear("downsample", "vision_out_size", "vision_hidden_size", *["vision_merge_size"] * 2),
        **linear("merger.proj", "vision_out_size", "vision_out_size", bias=False),
        **norm("merger.post_projection_norm", "vision_out_size"),
        **gated_mlp("merger", "vision_out_size", "vision_ffn_size", bias=False),
    }


_IN_BRIDGE = StackSupport(
    bridge_code=r"glm_vl\.glm_45v_provider\.GLM45VModelProvider",
    prefixes={_PREFIX: "visual."},
    has_mtp=False,
    lists_layers=True,
    ignored_settings=(
        NO_ROPE_SCALING,
        glm.ONE_SHARED_EXPERT,
        IgnoredSetting("expert_groups", 1, "moe_router_num_groups"),
        IgnoredSetting("chosen_groups", 1, "moe_router_group_topk"),
        UNTIED_HEAD,
        IgnoredSetting("mrope_section", _MROPE_SECTION, "mrope_section"),
        *(IgnoredSetting(name, key.default, key.paths[0]) for name, key in _TOKEN_IDS.items()),
    ),
)
_IN_SWIFT = in_swift("glm4v_moe", prefixes={_PREFIX: "visual.visual."}, lists_layers=True)

FAMILIES = [
    VisionFamily(
        model_type="glm4v_moe",
        hf_class="Glm4vMoeForConditionalGeneration",
        text_types=("glm4_moe",),
        build_components=lambda settings: {
            VISION: build_encoder(settings, _Ends, _Layer, _PREFIX),
            PROJECTOR: build_projector(settings, _Merger, _PREFIX),
        },
        stacks=in_bridge_and_verl(_IN_BRIDGE) | {SWIFT: _IN_SWIFT},
        config_keys={
            **vision_keys(
                vision_layers=("depth", 24),
                vision_hidden_size=("hidden_size", 1536),
                vision_ffn_size=("intermediate_size", 13696),
                vision_heads=("num_heads", 12),
                vision_activation=("hidden_act", "silu"),
                vision_norm_eps=("rms_norm_eps", 1e-5),
                vision_qkv_bias=("attention_bias", False),
                vision_channels=("in_channels", 3),
                vision_image_size=("image_size", 336),
                vision_patch_size=("patch_size", 14),
                vision_temporal_patch_size=("temporal_patch_size", 2),
                vision_rope_theta=("rope_parameters.rope_theta", 1e4),
                vision_merge_size=("spatial_merge_size", 2),
                vision_out_size=("out_hidden_size", 4096),
            ),
            **_TOKEN_IDS,
        },
        default_mrope_section=_MROPE_SECTION,
        text_config_type="glm4v_moe_text",
        text_defaults={"attention_bias": True, "max_position_embeddings": 65536},
        text_constants={"use_qk_norm": False},
        ties_if_text_config_does=True,
        to_published_keys=renaming({r"visual\.": _PREFIX}),
    )
]
