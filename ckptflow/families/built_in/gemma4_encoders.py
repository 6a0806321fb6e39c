"""Gemma 4 with its vision encoder, and any audio encoder. The stacks keep transformers' own."""

from dataclasses import replace

from ckptflow.blocks.vision import VisionBlock, linear
from ckptflow.families.built_in import gemma4
from ckptflow.families.stack_support import IgnoredSetting, in_swift
from ckptflow.families.vision_family import (
    AUDIO,
    AUDIO_PROJECTOR,
    PROJECTOR,
    VISION,
    ConfigKey,
    VisionFamily,
    build_encoder,
    build_projector,
    token_id_keys,
    vision_keys,
)
from ckptflow.model.block import TensorSpec
from ckptflow.model.component import Component
from ckptflow.model.mappings import BRIDGE, SWIFT
from ckptflow.model.settings import Settings

_MODULES = ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio.")
_VISION, _AUDIO = "vision_hidden_size", "audio_hidden_size"
_Specs = dict[str, TensorSpec]


def _norms(size: str, *modules: str) -> _Specs:
    return {f"{module}.weight": TensorSpec(size) for module in modules}


def _clippable(when: str, modules: dict[str, tuple[str, str]]) -> _Specs:
    """Return the tensors of linear layers, which have bounds if the setting ``when`` says so."""
    tensors = {}
    for module, axes in modules.items():
        tensors[f"{module}.linear.weight"] = TensorSpec(*axes)
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            tensors[f"{module}.{bound}"] = TensorSpec(when=when)
    return tensors


class _VisionEnds(VisionBlock):
    TENSORS = {
        "patch_embedder.input_proj.weight": TensorSpec(_VISION, "patch_features"),
        "patch_embedder.position_embedding_table": TensorSpec(2, "vision_positions", _VISION),
        "std_bias": TensorSpec(_VISION, when="vision_standardize"),
        "std_scale": TensorSpec(_VISION, when="vision_standardize"),
    }

    @property
    def patch_features(self) -> int:
        return 3 * self.vision_patch_size**2


class _VisionLayer(VisionBlock):
    TENSORS = {
        **_norms(_VISION, "input_layernorm", "post_attention_layernorm"),
        **_norms(_VISION, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        **_norms("vision_head_dim", "self_attn.q_norm", "self_attn.k_norm"),
        **_clippable(
            "vision_clipped_linears",
            {
                "self_attn.q_proj": ("q_size", _VISION),
                "self_attn.k_proj": ("kv_size", _VISION),
                "self_attn.v_proj": ("kv_size", _VISION),
                "self_attn.o_proj": (_VISION, "q_size"),
                "mlp.gate_proj": ("vision_ffn_size", _VISION),
                "mlp.up_proj": ("vision_ffn_size", _VISION),
                "mlp.down_proj": (_VISION, "vision_ffn_size"),
            },
        ),
    }

    @property
    def q_size(self) -> int:
        return self.vision_heads * self.vision_head_dim

    @property
    def kv_size(self) -> int:
        return self.vision_kv_heads * self.vision_head_dim


class _VisionProjector(VisionBlock):
    TENSORS = {"embedding_projection.weight": TensorSpec("hidden_size", _VISION)}


class _AudioEnds(VisionBlock):
    TENSORS = {
        "subsample_conv_projection.layer0.conv.weight": TensorSpec("first_channels", 1, 3, 3),
        "subsample_conv_projection.layer0.norm.weight": TensorSpec("first_channels"),
        "subsample_conv_projection.layer1.conv.weight": TensorSpec(
            "second_channels", "first_channels", 3, 3
        ),
        "subsample_conv_projection.layer1.norm.weight": TensorSpec("second_channels"),
        "subsample_conv_projection.input_proj_linear.weight": TensorSpec(_AUDIO, "frame_features"),
        **linear("output_proj", "audio_out_size", _AUDIO),
    }

    @property
    def first_channels(self) -> int:
        return self.audio_conv_channels[0]

    @property
    def second_channels(self) -> int:
        return self.audio_conv_channels[1]

    @property
    def frame_features(self) -> int:
        return self.first_channels // 4 * self.second_channels

    def check(self) -> None:
        if len(self.audio_conv_channels) != 2:
            raise ValueError("subsampling_conv_channels needs two numbers")


class _AudioLayer(VisionBlock):
    TENSORS = {
        **_norms(_AUDIO, "norm_pre_attn", "norm_post_attn", "norm_out"),
        **_norms(_AUDIO, "feed_forward1.pre_layer_norm", "feed_forward1.post_layer_norm"),
        **_norms(_AUDIO, "feed_forward2.pre_layer_norm", "feed_forward2.post_layer_norm"),
        **_norms(_AUDIO, "lconv1d.pre_layer_norm", "lconv1d.conv_norm"),
        "lconv1d.depthwise_conv1d.weight": TensorSpec(_AUDIO, 1, "audio_conv_size"),
        "self_attn.per_dim_scale": TensorSpec("head_dim"),
        "self_attn.relative_k_proj.weight": TensorSpec(_AUDIO, _AUDIO),
        **_clippable(
            "audio_clipped_linears",
            {
                "feed_forward1.ffw_layer_1": ("ffn_size", _AUDIO),
                "feed_forward1.ffw_layer_2": (_AUDIO, "ffn_size"),
                "feed_forward2.ffw_layer_1": ("ffn_size", _AUDIO),
                "feed_forward2.ffw_layer_2": (_AUDIO, "ffn_size"),
                **{f"self_attn.{name}_proj": (_AUDIO, _AUDIO) for name in "qkv"},
                "self_attn.post": (_AUDIO, _AUDIO),
                "lconv1d.linear_start": ("gated_size", _AUDIO),
                "lconv1d.linear_end": (_AUDIO, _AUDIO),
            },
        ),
    }

    @property
    def head_dim(self) -> int:
        return self.audio_hidden_size // self.audio_heads

    @property
    def ffn_size(self) -> int:
        return 4 * self.audio_hidden_size

    @property
    def gated_size(self) -> int:
        return 2 * self.audio_hidden_size


class _AudioProjector(VisionBlock):
    TENSORS = {"embedding_projection.weight": TensorSpec("hidden_size", "audio_out_size")}


def _build_components(settings: Settings) -> dict[str, Component]:
    vision, projector, audio, audio_projector = (f"model.{module}" for module in _MODULES)
    components = {
        VISION: build_encoder(
            settings, _VisionEnds, _VisionLayer, vision, "encoder.layers.{layer}."
        ),
        PROJECTOR: build_projector(settings, _VisionProjector, projector),
    }
    if settings["audio_layers"]:
        layers = ((_AudioLayer.from_settings(settings),),) * settings["audio_layers"]
        components[AUDIO] = Component((_AudioEnds.from_settings(settings),), layers, audio)
        components[AUDIO_PROJECTOR] = build_projector(settings, _AudioProjector, audio_projector)
    return components


def _only_with(name: str, other: str) -> IgnoredSetting:
    return IgnoredSetting(name, lambda settings: settings[name] if settings[other] else 0)


def _assume_in_swift(settings: Settings) -> str:
    if not settings["bidirectional_attention"]:
        return ""
    return (
        "that an image's tokens may see each other in all layers, as in ms-swift with "
        "--attention_backend unfused, or else in none"
    )


_IN_SWIFT = in_swift(
    "gemma4",
    prefixes={f"model.{module}": f"visual.{module}" for module in _MODULES},
    lists_layers=True,
    assumption=_assume_in_swift,
).ignoring(
    IgnoredSetting("window_rope_theta", 1e4, "rotary_base"),
    _only_with("kv_shared_layers", "per_layer_input_size"),
    _only_with("per_layer_input_size", "kv_shared_layers"),
    IgnoredSetting(
        "per_layer_vocab_size",
        lambda settings: settings["vocab_size"] if settings["per_layer_input_size"] else 0,
    ),
)

FAMILIES = [
    VisionFamily(
        model_type="gemma4",
        hf_class="Gemma4ForConditionalGeneration",
        text_types=("gemma4_text",),
        build_components=_build_components,
        stacks={
            BRIDGE: replace(
                gemma4.IN_BRIDGE,
                prefixes={f"model.{module}": module for module in _MODULES},
                bridge_code=r"gemma_vl\.gemma4_vl_(config|provider|builder)\.Gemma4\w*VL\w+"
                r"|gemma\.(gemma4_builder|modeling_gemma4)\.gemma4_(moe_layer|block)_spec",
            ),
            SWIFT: _IN_SWIFT,
        },
        config_keys={
            **vision_keys(
                vision_layers=("num_hidden_layers", 16),
                vision_hidden_size=("hidden_size", 768),
                vision_ffn_size=("intermediate_size", 3072),
                vision_heads=("num_attention_heads", 12),
                vision_kv_heads=("num_key_value_heads", 12),
                vision_head_dim=("head_dim", 64),
                vision_activation=("hidden_activation", "gelu_pytorch_tanh"),
                vision_norm_eps=("rms_norm_eps", 1e-6),
                vision_clipped_linears=("use_clipped_linears", False),
                vision_standardize=("standardize", False),
                vision_patch_size=("patch_size", 16),
                vision_positions=("position_embedding_size", 10240),
                vision_rope_theta=("rope_parameters.rope_theta", 100.0),
                vision_merge_size=("pooling_kernel_size", 3),
            ),
            **vision_keys(
                "audio_config",
                audio_layers=("num_hidden_layers", 12),
                audio_hidden_size=("hidden_size", 1024),
                audio_heads=("num_attention_heads", 8),
                audio_activation=("hidden_act", "silu"),
                audio_norm_eps=("rms_norm_eps", 1e-6),
                audio_clipped_linears=("use_clipped_linears", True),
                audio_conv_channels=("subsampling_conv_channels", (128, 32)),
                audio_conv_size=("conv_kernel_size", 5),
                audio_chunk_size=("attention_chunk_size", 12),
                audio_context_left=("attention_context_left", 13),
                audio_context_right=("attention_context_right", 0),
                audio_logit_cap=("attention_logit_cap", 50.0),
                audio_residual_weight=("residual_weight", 0.5),
                audio_out_size=("output_proj_dims", 1536),
            ),
            "bidirectional_attention": ConfigKey(None, "text_config.use_bidirectional_attention"),
            **token_id_keys(image_token_id=258880, video_token_id=258884, audio_token_id=258881),
        },
        optional_sections=("vision_config", "audio_config"),
        usual_vision_config={
            "max_position_embeddings": 131072,
            "attention_invalid_logits_value": -1e9,
            "gradient_clipping": 1e10,
        },
    )
]
