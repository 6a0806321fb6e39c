"""GLM-4.5 to 4.7: DeepSeek-V3's experts with ordinary attention, or with latent in 4.7-Flash."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts, choose_mlp
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.blocks.patterns import DENSE, EXPERTS, has_experts
from ckptflow.families.built_in import deepseek
from ckptflow.families.config_mappings import boolean_key, layer_numbers
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import (
    UNROUNDED_YARN,
    WHOLE_ROPE,
    dense_layers_besides,
    rope_types_besides,
)
from ckptflow.families.stack_support import WITH_LISTED_LAYERS, IgnoredSetting, in_swift
from ckptflow.model.config import Config, ConfigMapping, config_value, read_size
from ckptflow.model.mappings import BRIDGE, SLIME, SWIFT, VERL
from ckptflow.model.settings import Settings


def mlp_layer_types(count_dense_layers: Callable[[Config], int]) -> ConfigMapping:
    """Map ``mlp_layer_types``. Without that key, the function counts the first, dense layers."""

    def read(config: Config) -> Settings:
        dense_layers = count_dense_layers(config)
        default = ["dense" if layer < dense_layers else "sparse" for layer in layer_numbers(config)]
        mlp_types = config_value(config, "mlp_layer_types", list[str], default)
        return {
            "mlp_pattern": "".join(EXPERTS if each == "sparse" else DENSE for each in mlp_types),
            "dense_ffn_size": read_size(config, "intermediate_size"),
        }

    def write(settings: Settings) -> dict[str, Any]:
        layers = range(settings["num_layers"])
        mlp_types = ["sparse" if has_experts(settings, layer) else "dense" for layer in layers]
        return first_layers.write(settings) | {"mlp_layer_types": mlp_types}

    first_layers = deepseek.FIRST_LAYERS_DENSE
    names, keys = (*first_layers.settings, "mlp_pattern"), (*first_layers.keys, "mlp_layer_types")
    return ConfigMapping(names, keys, read, write)


ONE_DENSE_LAYER_UNLESS_LISTED = mlp_layer_types(lambda config: 1)
_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "norm_topk_prob": True}
ONE_SHARED_EXPERT = IgnoredSetting(
    "shared_ffn_size", lambda settings: settings["ffn_size"], "moe_shared_expert_intermediate_size"
)

_IN_BRIDGE = deepseek.IN_BRIDGE.ignoring(ONE_SHARED_EXPERT, rope_types_besides("yarn"))

FAMILIES = [
    Family(
        model_type="glm4_moe",
        hf_class="Glm4MoeForCausalLM",
        blocks=(Attention, GatedMlp, Experts),
        choose_blocks=lambda settings, layer: (Attention, choose_mlp(settings, layer)),
        fixed_settings={"router_score": "sigmoid"},
        config_keys={
            **deepseek.EXPERT_KEYS,
            "qk_norm": "use_qk_norm",
            "rotary_fraction": "partial_rotary_factor",
        },
        config_mappings=(
            deepseek.EXPERT_GROUPS,
            deepseek.SHARED_EXPERTS,
            deepseek.FIRST_LAYERS_DENSE,
            boolean_key("attention_bias", "qkv_bias"),
        ),
        config_defaults={
            **_DEFAULTS,
            "partial_rotary_factor": 0.5,
            "first_k_dense_replace": 1,
            "use_qk_norm": False,
            "routed_scaling_factor": 1.0,
            "num_key_value_heads": 8,
        },
        default_context_length=131072,
        config_aliases={"num_local_experts": "num_experts"},
        fixed_config=deepseek.SIGMOID_ROUTER,
        classifiers=(),
        mtp=deepseek.MTP,
        is_preferred=True,
        stacks={
            BRIDGE: _IN_BRIDGE,
            VERL: _IN_BRIDGE.ignoring(WHOLE_ROPE, UNROUNDED_YARN),
            SWIFT: in_swift("glm4_moe", lists_layers=True),
            SLIME: WITH_LISTED_LAYERS,
        },
    ),
    replace(
        deepseek.V3,
        model_type="glm4_moe_lite",
        hf_class="Glm4MoeLiteForCausalLM",
        config_mappings=(
            deepseek.Q_RANK,
            deepseek.EXPERT_GROUPS,
            deepseek.SHARED_EXPERTS,
            ONE_DENSE_LAYER_UNLESS_LISTED,
        ),
        config_defaults=_DEFAULTS | {"q_lora_rank": 768, "routed_scaling_factor": 1.8},
        default_context_length=202752,
        classifiers=(),
        has_remote_code=False,
        is_preferred=False,
        stacks={
            BRIDGE: deepseek.IN_BRIDGE,
            VERL: deepseek.IN_BRIDGE.ignoring(*dense_layers_besides(1)),
            SWIFT: in_swift("glm4_moe_lite", lists_layers=True).ignoring(
                *dense_layers_besides(1, in_swift=True)
            ),
            SLIME: WITH_LISTED_LAYERS,
        },
    ),
]
