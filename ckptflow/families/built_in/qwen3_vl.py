"""Qwen3-VL, Qwen3.5 and Qwen3.6, which have the same vision encoder."""

from dataclasses import replace
from typing import Any

from ckptflow.blocks.experts import EXPERT
from ckptflow.blocks.vision import VIDEO_PATCH, VisionBlock, linear, norm
from ckptflow.families.built_in import qwen3_next
from ckptflow.families.ignored_settings import EVEN_LINEAR_LAYERS, NO_DENSE_LAYERS, NO_ROPE_SCALING
from ckptflow.families.stack_support import IgnoredSetting, StackSupport, in_swift
from ckptflow.families.vision_family import (
    DEEPSTACK,
    PROJECTOR,
    VISION,
    VISION_COMPONENTS,
    VisionFamily,
    build_encoder,
    build_projector,
    renaming,
    token_id_keys,
    vision_keys,
)
from ckptflow.model.block import TensorSpec
from ckptflow.model.component import Component
from ckptflow.model.mappings import BRIDGE, MBRIDGE, SLIME, SWIFT, VERL, MegatronMapping
from ckptflow.model.rule import COLUMNS, ROWS, Rule, Table
from ckptflow.model.settings import Settings

_PREFIX = "model.visual."
_FROM_BASE_CLASS = renaming({r"visual\.": _PREFIX})


def _linear_rules(module: str, name: str, split: int, **more: Any) -> Table:
    """Return the rules for the linear layer ``name``, which is ``module`` in Megatron."""
    weight = Rule(f"{name}.weight", split, **more)
    bias = replace(weight, tensors=f"{name}.bias", split=ROWS if split == ROWS else None)
    return {f"{module}.weight": weight, f"{module}.bias": bias}


def _norm_rules(key_prefix: str, name: str) -> Table:
    return {key_prefix + part: Rule(f"{name}.{part}") for part in ("weight", "bias")}


class _Patches(VisionBlock):
    TENSORS = {
        **linear("patch_embed.proj", *VIDEO_PATCH),
        "pos_embed.weight": TensorSpec("vision_positions", "vision_hidden_size"),
    }
    megatron = MegatronMapping(tensors={name: name for name in TENSORS})


class _Layer(VisionBlock):
    TENSORS = {
        **norm("norm1"),
        **linear("attn.qkv", "qkv_size", "vision_hidden_size"),
        **linear("attn.proj", "vision_hidden_size", "vision_hidden_size"),
        **norm("norm2"),
        **linear("mlp.linear_fc1", "vision_ffn_size", "vision_hidden_size"),
        **linear("mlp.linear_fc2", "vision_hidden_size", "vision_ffn_size"),
    }
    megatron = MegatronMapping(
        tensors={
            **_norm_rules("self_attention.linear_qkv.layer_norm_", "norm1"),
            # transformers has all queries, all keys and all values. Megatron goes head by head.
            **_linear_rules(
                "self_attention.linear_qkv", "attn.qkv", ROWS, interleave="vision_heads", sections=3
            ),
            **_linear_rules("self_attention.linear_proj", "attn.proj", COLUMNS),
            **_norm_rules("mlp.linear_fc1.layer_norm_", "norm2"),
            **_linear_rules("mlp.linear_fc1", "mlp.linear_fc1", ROWS),
            **_linear_rules("mlp.linear_fc2", "mlp.linear_fc2", COLUMNS),
        }
    )

    def tp_dimensions_if_rebuilt(self) -> dict[str, int]:
        return {
            "heads of the vision encoder": self.vision_heads,
            "MLP rows of the vision encoder": self.vision_ffn_size,
        }


class _Merger(VisionBlock):
    """Makes one token of neighbouring patches."""

    TENSORS = {
        **norm("norm"),
        **linear("linear_fc1", "merged_size", "merged_size"),
        **linear("linear_fc2", "vision_out_size", "merged_size"),
    }
    megatron = MegatronMapping(
        tensors={
            **_norm_rules("patch_norm.", "norm"),
            **_linear_rules("linear_fc1", "linear_fc1", ROWS),
            **_linear_rules("linear_fc2", "linear_fc2", COLUMNS),
        },
        te_modules=("patch_norm",),
    )


class _DeepstackMerger(_Merger):
    TENSORS = _Merger.TENSORS | norm("norm", "merged_size")


def _build_components(settings: Settings) -> dict[str, Component]:
    components = {
        VISION: build_encoder(settings, _Patches, _Layer, _PREFIX),
        PROJECTOR: build_projector(settings, _Merger, f"{_PREFIX}merger."),
    }
    if count := len(settings.get("deepstack_layers", ())):
        components[DEEPSTACK] = Component(
            layers=((_DeepstackMerger.from_settings(settings),),) * count,
            prefix=_PREFIX,
            layer_prefix="deepstack_merger_list.{layer}.",
        )
    return components


def _stacked_experts(transposed: bool) -> Table:
    gate_up = Rule((f"{EXPERT}gate", f"{EXPERT}up"), stacked=True, transposed=transposed)
    return {
        "mlp.experts.gate_up_proj": gate_up,
        "mlp.experts.down_proj": replace(gate_up, tensors=f"{EXPERT}down"),
    }


_ENCODER_KEYS = vision_keys(
    vision_layers=("depth", 27),
    vision_hidden_size=("hidden_size", 1152),
    vision_ffn_size=("intermediate_size", 4304),
    vision_heads=("num_heads", 16),
    vision_activation=("hidden_act", "gelu_pytorch_tanh"),
    vision_channels=("in_channels", 3),
    vision_patch_size=("patch_size", 16),
    vision_temporal_patch_size=("temporal_patch_size", 2),
    vision_rope_theta=("rope_parameters.rope_theta", 1e4),
    vision_positions=("num_position_embeddings", 2304),
    vision_merge_size=("spatial_merge_size", 2),
    vision_out_size=("out_hidden_size", 3584),
)
QWEN_TOKEN_IDS = token_id_keys(
    image_token_id=151655,
    video_token_id=151656,
    vision_start_token_id=151652,
    vision_end_token_id=151653,
)

_IN_BRIDGE = StackSupport(
    bridge_code=r"qwen_vl\.qwen3_vl_provider\.Qwen3VL(MoE)?ModelProvider",
    prefixes={
        f"{_PREFIX}blocks.": "vision_model.decoder.layers.",
        f"{_PREFIX}deepstack_merger_list.": "vision_model.decoder.deepstack_merger_list.",
        _PREFIX: "vision_model.",
    },
    rebuilt=VISION_COMPONENTS,
    ignored_settings=(
        NO_ROPE_SCALING,
        IgnoredSetting("vision_activation", "gelu_pytorch_tanh"),
        IgnoredSetting("vision_rope_theta", 1e4),
        IgnoredSetting("vision_merge_size", 2, "spatial_merge_size"),
    ),
)
_IN_VERL = replace(
    _IN_BRIDGE,
    assumption="that the projector's GELU can be the tanh approximation, as in verl's Bridge",
)
_SWIFT_PREFIXES = {_PREFIX: "visual.visual."}
_QWEN3_5_IN_BRIDGE = (
    r"qwen_vl\.qwen35_vl_\w+\.Qwen35VL(MoE)?Model(Provider|Config|Builder)"
    r"|qwen_vl\.modeling_qwen35\.hybrid_model\.qwen35_vl_hybrid_stack_spec"
)

_QWEN3_VL = VisionFamily(
    model_type="qwen3_vl",
    hf_class="Qwen3VLForConditionalGeneration",
    text_types=("qwen3",),
    build_components=_build_components,
    stacks={
        BRIDGE: _IN_BRIDGE,
        VERL: _IN_VERL,
        SWIFT: in_swift("qwen3_vl", prefixes=_SWIFT_PREFIXES),
    },
    config_keys={
        **_ENCODER_KEYS,
        **vision_keys(deepstack_layers=("deepstack_visual_indexes", (8, 16, 24))),
        **QWEN_TOKEN_IDS,
    },
    default_mrope_section=(24, 20, 20),
    interleaves_mrope=True,
    text_config_type="qwen3_vl_text",
    text_defaults={"rope_theta": 5e5, "max_position_embeddings": 128000},
    text_constants={"use_sliding_window": False},
    to_published_keys=_FROM_BASE_CLASS,
)
_QWEN3_VL_MOE = replace(
    _QWEN3_VL,
    model_type="qwen3_vl_moe",
    hf_class="Qwen3VLMoeForConditionalGeneration",
    text_types=("qwen3_moe",),
    stacks={
        BRIDGE: _IN_BRIDGE.ignoring(*NO_DENSE_LAYERS),
        VERL: _IN_VERL.ignoring(*NO_DENSE_LAYERS),
        SWIFT: in_swift("qwen3_vl_moe", prefixes=_SWIFT_PREFIXES).ignoring(*NO_DENSE_LAYERS),
    },
    text_config_type="qwen3_vl_moe_text",
    text_defaults={**_QWEN3_VL.text_defaults, "num_key_value_heads": 16},
    text_constants={**_QWEN3_VL.text_constants, "norm_topk_prob": True},
    text_tensor_names=_stacked_experts(transposed=True),
)
_QWEN3_5 = VisionFamily(
    model_type="qwen3_5",
    hf_class="Qwen3_5ForConditionalGeneration",
    text_types=("qwen3_5_text",),
    build_components=_build_components,
    stacks={
        BRIDGE: replace(_IN_BRIDGE, is_hybrid=True, bridge_code=_QWEN3_5_IN_BRIDGE),
        VERL: replace(_IN_VERL, lists_layers=True).ignoring(EVEN_LINEAR_LAYERS),
        SWIFT: qwen3_next.with_delta_net_in_swift("qwen3_5", prefixes=_SWIFT_PREFIXES),
        SLIME: StackSupport(
            prefixes={_PREFIX: _PREFIX},
            ignored_settings=(NO_ROPE_SCALING,),
            lists_layers=True,
            flags=("--spec slime_plugins.models.qwen3_5_vl get_qwen3_5_vl_model_provider",),
        ),
        MBRIDGE: StackSupport(prefixes={_PREFIX: "vision_model."}),
    },
    config_keys={
        **_ENCODER_KEYS,
        **token_id_keys(
            image_token_id=248056,
            video_token_id=248057,
            vision_start_token_id=248053,
            vision_end_token_id=248054,
        ),
    },
    default_mrope_section=(11, 11, 10),
    interleaves_mrope=True,
    to_published_keys=_FROM_BASE_CLASS,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    model_type="qwen3_5_moe",
    hf_class="Qwen3_5MoeForConditionalGeneration",
    text_types=("qwen3_5_moe_text",),
    stacks={
        **_QWEN3_5.stacks,
        SWIFT: qwen3_next.with_delta_net_in_swift("qwen3_5_moe", prefixes=_SWIFT_PREFIXES),
    },
    text_tensor_names=_stacked_experts(transposed=False),
)

FAMILIES = [_QWEN3_VL, _QWEN3_VL_MOE, _QWEN3_5, _QWEN3_5_MOE]
