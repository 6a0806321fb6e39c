"""GLM-4.5 to 4.7: DeepSeek-V3's experts on ordinary attention, or on its own in 4.7-Flash."""

from typing import Any

from ckptflow.families.base import Settings
from ckptflow.families.decoder import deepseek
from ckptflow.families.decoder.blocks import Attention
from ckptflow.families.decoder.blocks.mlp import DENSE, EXPERTS
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import (
    Config,
    Spelling,
    config_value,
    layer_numbers,
    size,
    switch,
)


def _read_mlp_types(config: Config) -> Settings:
    usual = ["sparse" if number else "dense" for number in layer_numbers(config)]
    listed = config_value(config, "mlp_layer_types", list[str], usual)
    return {
        "mlp_pattern": "".join(EXPERTS if kind == "sparse" else DENSE for kind in listed),
        "dense_ffn_size": size(config, "intermediate_size"),
    }


def _write_mlp_types(arch: Any) -> dict[str, Any]:
    listed = ["sparse" if arch.has_experts_at(n) else "dense" for n in range(arch.num_layers)]
    return deepseek.DENSE_FIRST.write(arch) | {"mlp_layer_types": listed}


_MLP_TYPES = Spelling(
    (*deepseek.DENSE_FIRST.settings, "mlp_pattern"),
    (*deepseek.DENSE_FIRST.keys, "mlp_layer_types"),
    _read_mlp_types,
    _write_mlp_types,
)
_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "norm_topk_prob": True}

register(
    Family(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        layer=lambda arch, number: (Attention, arch.mlp_at(number)),
        default_context_length=131072,
        implied={"router_score": "sigmoid"},
        keys=deepseek.EXPERT_KEYS
        | {"qk_norm": "use_qk_norm", "rotary_fraction": "partial_rotary_factor"},
        spellings=(
            *(deepseek.GROUPS, deepseek.SHARED, deepseek.DENSE_FIRST),
            switch("attention_bias", "qkv_bias"),
        ),
        defaults=_DEFAULTS
        | {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "use_qk_norm": False}
        | {"routed_scaling_factor": 1.0, "num_key_value_heads": 8},
        aliases={"num_local_experts": "num_experts"},
        fixed=deepseek.SIGMOID,
        scorers=(),
        mtp="numbered on",
        usual=True,
    ),
    deepseek.V3._replace(
        model_type="glm4_moe_lite",
        hf_class="Glm4MoeLiteForCausalLM",
        default_context_length=202752,
        spellings=(deepseek.Q_RANK, deepseek.GROUPS, deepseek.SHARED, _MLP_TYPES),
        defaults=_DEFAULTS | {"q_lora_rank": 768, "routed_scaling_factor": 1.8},
        scorers=(),
        own_code=False,
        usual=False,
    ),
)
