"""Gemma 3 from 4B up: its text model with SigLIP's vision encoder."""

from dataclasses import replace

from ckptflow.blocks.vision import VisionBlock, linear, norm
from ckptflow.families.built_in import gemma
from ckptflow.families.stack_support import IgnoredSetting
from ckptflow.families.vision_family import (
    PROJECTOR,
    VISION,
    ConfigKey,
    VisionFamily,
    build_encoder,
    build_projector,
    renaming,
    vision_keys,
)
from ckptflow.model.block import TensorSpec
from ckptflow.model.mappings import MegatronMapping
from ckptflow.model.rule import COLUMNS, Rule

_ENCODER, _PROJECTOR = "vision_tower.vision_model.", "multi_modal_projector."
_SIZE, _FFN_SIZE, _HAS_HEAD = "vision_hidden_size", "vision_ffn_size", "vision_pooling_head"


class _Ends(VisionBlock):
    TENSORS = {
        **linear(
            "embeddings.patch_embedding", _SIZE, "vision_channels", *["vision_patch_size"] * 2
        ),
        "embeddings.position_embedding.weight": TensorSpec("patches_per_image", _SIZE),
        **norm("post_layernorm"),
        # SigLIP's pooling head, which Gemma does not use and the published models lack.
        "head.probe": TensorSpec(1, 1, _SIZE, when=_HAS_HEAD),
        "head.attention.in_proj_weight": TensorSpec("qkv_size", _SIZE, when=_HAS_HEAD),
        "head.attention.in_proj_bias": TensorSpec("qkv_size", when=_HAS_HEAD),
        **linear("head.attention.out_proj", _SIZE, _SIZE, when=_HAS_HEAD),
        **linear("head.layernorm", _SIZE, when=_HAS_HEAD),
        **linear("head.mlp.fc1", _FFN_SIZE, _SIZE, when=_HAS_HEAD),
        **linear("head.mlp.fc2", _SIZE, _FFN_SIZE, when=_HAS_HEAD),
    }


class _Layer(VisionBlock):
    TENSORS = {
        **norm("layer_norm1"),
        **linear("self_attn.q_proj", _SIZE, _SIZE),
        **linear("self_attn.k_proj", _SIZE, _SIZE),
        **linear("self_attn.v_proj", _SIZE, _SIZE),
        **linear("self_attn.out_proj", _SIZE, _SIZE),
        **norm("layer_norm2"),
        **linear("mlp.fc1", _FFN_SIZE, _SIZE),
        **linear("mlp.fc2", _SIZE, _FFN_SIZE),
    }


class _Projector(VisionBlock):
    TENSORS = {
        **norm("mm_soft_emb_norm", bias=False),
        "mm_input_projection_weight": TensorSpec(_SIZE, "hidden_size"),
    }
    megatron = MegatronMapping(
        tensors={
            "mm_soft_embed_norm.weight": "mm_soft_emb_norm.weight",
            "proj.weight": Rule("mm_input_projection_weight", COLUMNS, transposed=True),
        },
        te_modules=("mm_soft_embed_norm", f"{_PROJECTOR}proj"),
    )

    def tp_dimensions_if_rebuilt(self) -> dict[str, int]:
        return {"outputs of the projector": self.hidden_size}


# Bridge builds the projector for the published sizes.
_IGNORED_BY_BRIDGE = (
    IgnoredSetting("vision_image_size", 896, "vision_projector_config.image_size"),
    IgnoredSetting("vision_patch_size", 14, "vision_projector_config.patch_dim"),
    IgnoredSetting("tokens_per_image", 256, "vision_projector_config.tokens_per_image"),
    IgnoredSetting("vision_norm_eps", 1e-6, "vision_projector_config.layernorm_epsilon"),
    IgnoredSetting(_HAS_HEAD, False),
)

FAMILIES = [
    VisionFamily(
        model_type="gemma3",
        hf_class="Gemma3ForConditionalGeneration",
        text_types=("gemma3_text",),
        build_components=lambda settings: {
            VISION: build_encoder(settings, _Ends, _Layer, _ENCODER, "encoder.layers.{layer}."),
            PROJECTOR: build_projector(settings, _Projector, _PROJECTOR),
        },
        stacks={
            name: replace(
                of_text.ignoring(*_IGNORED_BY_BRIDGE),
                prefixes={_ENCODER: "vision_tower.", _PROJECTOR: _PROJECTOR},
                rebuilt=(PROJECTOR,),
                bridge_code=r"gemma_vl\.gemma3_vl_provider\.Gemma3VLModelProvider"
                r"|gemma\.gemma3_provider\.gemma3_layer_spec",
            )
            for name, of_text in gemma.STACKS.items()
        },
        config_keys={
            **vision_keys(
                vision_layers=("num_hidden_layers", 12),
                vision_hidden_size=("hidden_size", 768),
                vision_ffn_size=("intermediate_size", 3072),
                vision_heads=("num_attention_heads", 12),
                vision_activation=("hidden_act", "gelu_pytorch_tanh"),
                vision_norm_eps=("layer_norm_eps", 1e-6),
                vision_pooling_head=("vision_use_head", True),
                vision_channels=("num_channels", 3),
                vision_image_size=("image_size", 224),
                vision_patch_size=("patch_size", 16),
            ),
            "tokens_per_image": ConfigKey(256, "mm_tokens_per_image"),
            "image_token_id": ConfigKey(262144, "image_token_index", "image_token_id"),
        },
        text_prefix="language_model.model.",
        head_prefix="language_model.",
        to_published_keys=renaming(
            {
                r"(model\.)?vision_tower\.(vision_model\.)?": _ENCODER,
                r"model\.multi_modal_projector\.": _PROJECTOR,
            }
        ),
    )
]
