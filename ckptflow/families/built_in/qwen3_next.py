"""Qwen3-Next, and the text model of Qwen3.5 and 3.6: Gated DeltaNet among gated attention."""

from dataclasses import replace
from typing import Any

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts, choose_mlp
from ckptflow.blocks.gated_delta_net import GatedDeltaNet
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.blocks.patterns import FULL, LINEAR, attention_type
from ckptflow.families.built_in import qwen
from ckptflow.families.config_mappings import (
    all_but_every_nth,
    list_layer_types,
    read_attention_pattern,
)
from ckptflow.families.family import Family, MtpNames
from ckptflow.families.ignored_settings import (
    EVEN_LINEAR_LAYERS,
    EVEN_LINEAR_LAYERS_IN_SWIFT,
    NO_DENSE_LAYERS,
    NO_ROPE_SCALING,
    NORMALIZED_ROUTER,
    WHOLE_ROPE,
    rope_types_besides,
)
from ckptflow.families.stack_support import WITH_LISTED_LAYERS, StackSupport, in_swift
from ckptflow.model.block import Block
from ckptflow.model.config import Config, ConfigMapping
from ckptflow.model.mappings import BRIDGE, SLIME, SWIFT, VERL
from ckptflow.model.rule import Rule, ShortTable
from ckptflow.model.settings import Settings


def _choose_blocks(settings: Settings, layer: int) -> tuple[type[Block], ...]:
    is_linear = attention_type(settings, layer) == LINEAR
    attention = GatedDeltaNet if is_linear else Attention
    return attention, choose_mlp(settings, layer)


def _read_layer_types(config: Config) -> Settings:
    is_linear = all_but_every_nth("full_attention_interval", 4)
    return {"attention_pattern": read_attention_pattern(config, LINEAR, is_linear)}


def _write_layer_types(settings: Settings) -> dict[str, Any]:
    """Return ``layer_types``, and ``full_attention_interval`` if the layers follow one.

    SGLang reads only the interval.
    """
    config: dict[str, Any] = {"layer_types": list_layer_types(settings)}
    layers = settings["num_layers"]
    # Counted from 1, so that the first layer with full attention gives the interval.
    full_layers = [layer + 1 for layer in range(layers) if attention_type(settings, layer) == FULL]
    if full_layers:
        interval = full_layers[0]
        if full_layers == list(range(interval, layers + 1, interval)):
            config["full_attention_interval"] = interval
    return config


_LAYER_TYPES = ConfigMapping(
    settings=("attention_pattern",),
    keys=("layer_types", "full_attention_interval"),
    read=_read_layer_types,
    write=_write_layer_types,
)
_MTP = MtpNames(
    config_key="mtp_num_hidden_layers",
    layer_prefix="mtp.layers.0.",
    tensors={
        "mtp.pre_fc_norm_embedding.weight": "mtp_embed_norm",
        "mtp.pre_fc_norm_hidden.weight": "mtp_hidden_norm",
        "mtp.fc.weight": "mtp_proj",
        "mtp.norm.weight": "mtp_final_norm",
    },
    copies={},
)
_COMMON_NAMES: ShortTable = {
    "self_attn.q_proj.weight": Rule(("q", "q_gate"), interleave="num_heads"),
    **qwen.SHARED_EXPERT_NAMES,
}

_AS_GPT_MODEL = WITH_LISTED_LAYERS.ignoring(rope_types_besides())
_NEXT_IN_BRIDGE = _AS_GPT_MODEL.ignoring(NORMALIZED_ROUTER, *NO_DENSE_LAYERS)


def with_delta_net_in_swift(model_type: str, **differences: Any) -> StackSupport:
    support = in_swift(model_type, lists_layers=True, **differences)
    return support.ignoring(EVEN_LINEAR_LAYERS_IN_SWIFT)


def _in_slime(module: str) -> StackSupport:
    spec = f"--spec slime_plugins.models.{module} get_{module}_spec"
    return replace(WITH_LISTED_LAYERS, flags=(spec,))


_QWEN3_5 = Family(
    model_type="qwen3_5_text",
    hf_class="Qwen3_5ForCausalLM",
    blocks=(GatedDeltaNet, Attention, GatedMlp),
    choose_blocks=_choose_blocks,
    fixed_settings={"norm_type": "zero_centred", "qk_norm": True, "attention_gate": True},
    config_keys={"rotary_fraction": "partial_rotary_factor"},
    config_mappings=(_LAYER_TYPES,),
    config_defaults={"partial_rotary_factor": 0.25, "head_dim": 256, "num_key_value_heads": 4},
    default_context_length=32768,
    fixed_config={
        "attn_output_gate": True,
        "mtp_use_dedicated_embeddings": False,
        "output_gate_type": "swish",
    },
    ignored_config_keys=("mamba_ssm_dtype",),
    classifiers=("Sequence",),
    multimodal_type="qwen3_5",
    tensor_names={
        **_COMMON_NAMES,
        "linear_attn.in_proj_qkv.weight": ("delta_q", "delta_k", "delta_v"),
        "linear_attn.in_proj_z.weight": "delta_z",
        "linear_attn.in_proj_b.weight": "delta_b",
        "linear_attn.in_proj_a.weight": "delta_a",
    },
    mtp=_MTP,
    is_preferred=True,
    stacks={
        BRIDGE: StackSupport(
            is_hybrid=True,
            ignored_settings=(NO_ROPE_SCALING,),
            bridge_code=r"qwen\.modeling_qwen35\.\w+\."
            r"(Qwen35HybridModel(Config|Builder)|qwen35_hybrid_stack_spec)",
        ),
        VERL: _AS_GPT_MODEL.ignoring(EVEN_LINEAR_LAYERS),
        SLIME: _in_slime("qwen3_5"),
    },
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    model_type="qwen3_5_moe_text",
    hf_class="Qwen3_5MoeForCausalLM",
    blocks=(GatedDeltaNet, Attention, GatedMlp, Experts),
    fixed_settings={**_QWEN3_5.fixed_settings, "shared_gate": True},
    config_keys={**_QWEN3_5.config_keys, **qwen.SHARED_EXPERT_KEY},
    config_defaults={**_QWEN3_5.config_defaults, "num_key_value_heads": 2},
    fixed_config={**_QWEN3_5.fixed_config, "norm_topk_prob": True},
    classifiers=(),
    multimodal_type="qwen3_5_moe",
    is_preferred=False,
)
_QWEN3_NEXT = replace(
    _QWEN3_5_MOE,
    model_type="qwen3_next",
    hf_class="Qwen3NextForCausalLM",
    config_keys={**_QWEN3_5_MOE.config_keys, **qwen.ROUTER_KEY},
    config_mappings=(_LAYER_TYPES, qwen.DENSE_LAYERS),
    config_defaults={**_QWEN3_5_MOE.config_defaults, "norm_topk_prob": True},
    fixed_config=_QWEN3_5.fixed_config,
    classifiers=("Sequence", "Token"),
    multimodal_type="",
    tensor_names={
        **_COMMON_NAMES,
        "linear_attn.in_proj_qkvz.weight": Rule(
            ("delta_q", "delta_k", "delta_v", "delta_z"), interleave="delta_key_heads"
        ),
        "linear_attn.in_proj_ba.weight": Rule(("delta_b", "delta_a"), interleave="delta_key_heads"),
    },
    is_preferred=True,
    stacks={
        BRIDGE: _NEXT_IN_BRIDGE,
        VERL: _NEXT_IN_BRIDGE.ignoring(EVEN_LINEAR_LAYERS, WHOLE_ROPE),
        SWIFT: with_delta_net_in_swift("qwen3_next").ignoring(*NO_DENSE_LAYERS),
        SLIME: _in_slime("qwen3_next"),
    },
)

FAMILIES = [_QWEN3_5, _QWEN3_5_MOE, _QWEN3_NEXT]
