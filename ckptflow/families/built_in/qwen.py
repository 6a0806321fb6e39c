"""Qwen2 and Qwen3, dense and with experts."""

from typing import Any

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import SHARED, Experts, choose_mlp
from ckptflow.blocks.mlp import GatedMlp, hf_mlp_names
from ckptflow.blocks.patterns import DENSE, EXPERTS, has_experts
from ckptflow.families.config_mappings import (
    ATTENTION_BIAS,
    boolean_key,
    layer_numbers,
    sliding_windows,
)
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import (
    NO_DENSE_LAYERS,
    NO_WINDOW,
    NO_WINDOW_IN_SWIFT,
    NORMALIZED_ROUTER,
    UNROUNDED_YARN,
    dense_layers_besides,
    rope_types_besides,
)
from ckptflow.families.stack_support import AS_IN_MEGATRON, in_swift
from ckptflow.model.config import Config, ConfigMapping, config_value, read_count, read_size
from ckptflow.model.mappings import BRIDGE, SLIME, SWIFT, VERL
from ckptflow.model.settings import Count, Settings


def _read_dense_layers(config: Config) -> Settings:
    """Return which layers are dense, and their MLP's size.

    Every ``decoder_sparse_step``-th layer has experts, unless ``mlp_only_layers`` lists it.
    """
    dense = set(config_value(config, "mlp_only_layers", list[int], []))
    step = config_value(config, "decoder_sparse_step", Count, 1)
    letters = (
        DENSE if layer in dense or (layer + 1) % step else EXPERTS
        for layer in layer_numbers(config)
    )
    return {
        "mlp_pattern": "".join(letters),
        "dense_ffn_size": read_size(config, "intermediate_size"),
    }


def _write_dense_layers(settings: Settings) -> dict[str, Any]:
    dense = [layer for layer in range(settings["num_layers"]) if not has_experts(settings, layer)]
    config: dict[str, Any] = {"mlp_only_layers": dense, "decoder_sparse_step": 1}
    if dense:
        config["intermediate_size"] = settings["dense_ffn_size"]
    return config


def _is_late_layer(config: Config, layer: int) -> bool:
    return layer >= read_count(config, "max_window_layers", 28)


def _is_early_even_layer(config: Config, layer: int) -> bool:
    return not _is_late_layer(config, layer) and layer % 2 == 0


DENSE_LAYERS = ConfigMapping(
    settings=("dense_layers", "mlp_pattern", "dense_ffn_size"),
    keys=("mlp_only_layers", "decoder_sparse_step", "intermediate_size"),
    read=_read_dense_layers,
    write=_write_dense_layers,
)
ROUTER_KEY = {"normalize_router": "norm_topk_prob"}
SHARED_EXPERT_KEY = {"shared_ffn_size": "shared_expert_intermediate_size"}
SHARED_EXPERT_NAMES = hf_mlp_names("mlp.shared_expert", SHARED)
_LATE_WINDOWS = sliding_windows(_is_late_layer, "max_window_layers", has_switch=True)
_EVEN_WINDOWS = sliding_windows(_is_early_even_layer, "max_window_layers", has_switch=True)
# Qwen3-MoE has its window in every layer or in none.
_ALL_WINDOWS = sliding_windows(lambda config, layer: True, has_switch=True)._replace(
    settings=("sliding_window",)
)

_IN_BRIDGE = AS_IN_MEGATRON.ignoring(rope_types_besides("yarn"), NO_WINDOW)
_IN_VERL = _IN_BRIDGE.ignoring(UNROUNDED_YARN)
_STACKS = {BRIDGE: _IN_BRIDGE, VERL: _IN_VERL, SLIME: AS_IN_MEGATRON}
_IGNORED_IN_SWIFTS_MOE = (NO_WINDOW_IN_SWIFT, *dense_layers_besides(0, in_swift=True))

QWEN2 = Family(
    model_type="qwen2",
    hf_class="Qwen2ForCausalLM",
    blocks=(Attention, GatedMlp),
    fixed_settings={"qkv_bias": True},
    config_mappings=(_LATE_WINDOWS,),
    config_defaults={"num_key_value_heads": 32, "sliding_window": 4096},
    default_context_length=32768,
    is_preferred=True,
    is_llama_like=True,
    stacks=_STACKS | {SWIFT: in_swift("qwen2").ignoring(NO_WINDOW_IN_SWIFT)},
)

FAMILIES = [
    QWEN2,
    Family(
        model_type="qwen3",
        hf_class="Qwen3ForCausalLM",
        blocks=(Attention, GatedMlp),
        fixed_settings={"qk_norm": True},
        config_mappings=(_LATE_WINDOWS, ATTENTION_BIAS),
        config_defaults={"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096},
        default_context_length=32768,
        is_preferred=True,
        is_llama_like=True,
        stacks=_STACKS | {SWIFT: in_swift("qwen3").ignoring(NO_WINDOW_IN_SWIFT)},
    ),
    Family(
        model_type="qwen2_moe",
        hf_class="Qwen2MoeForCausalLM",
        blocks=(Attention, GatedMlp, Experts),
        choose_blocks=lambda settings, layer: (Attention, choose_mlp(settings, layer)),
        fixed_settings={"shared_gate": True},
        config_keys=ROUTER_KEY | SHARED_EXPERT_KEY,
        config_mappings=(DENSE_LAYERS, _EVEN_WINDOWS, boolean_key("qkv_bias", "qkv_bias")),
        config_defaults={
            "qkv_bias": True,
            "norm_topk_prob": False,
            "num_key_value_heads": 16,
            "sliding_window": 4096,
        },
        default_context_length=32768,
        tensor_names=SHARED_EXPERT_NAMES,
        is_preferred=True,
        stacks={SWIFT: in_swift("qwen2_moe").ignoring(*_IGNORED_IN_SWIFTS_MOE)},
    ),
    Family(
        model_type="qwen3_moe",
        hf_class="Qwen3MoeForCausalLM",
        blocks=(Attention, GatedMlp, Experts),
        choose_blocks=lambda settings, layer: (Attention, choose_mlp(settings, layer)),
        fixed_settings={"qk_norm": True},
        config_keys=ROUTER_KEY,
        config_mappings=(DENSE_LAYERS, _ALL_WINDOWS, ATTENTION_BIAS),
        config_defaults={"num_key_value_heads": 4, "norm_topk_prob": False, "sliding_window": 4096},
        default_context_length=32768,
        config_aliases={"num_experts": "num_experts"},
        is_preferred=True,
        is_llama_like=True,
        stacks={
            BRIDGE: _IN_BRIDGE.ignoring(*NO_DENSE_LAYERS),
            VERL: _IN_VERL.ignoring(*NO_DENSE_LAYERS, NORMALIZED_ROUTER),
            SWIFT: in_swift("qwen3_moe").ignoring(*_IGNORED_IN_SWIFTS_MOE),
            SLIME: AS_IN_MEGATRON,
        },
    ),
]
