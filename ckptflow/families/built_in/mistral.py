from ckptflow.blocks.attention import Attention
from ckptflow.blocks.experts import Experts
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.families.config_mappings import sliding_windows
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import rope_types_besides
from ckptflow.families.stack_support import AS_IN_MEGATRON
from ckptflow.model.mappings import BRIDGE, VERL

MIXTRAL_NAMES = {
    "block_sparse_moe.gate.weight": "router",
    "block_sparse_moe.experts.{expert}.w1.weight": "experts.{expert}.gate",
    "block_sparse_moe.experts.{expert}.w3.weight": "experts.{expert}.up",
    "block_sparse_moe.experts.{expert}.w2.weight": "experts.{expert}.down",
}

FAMILIES = [
    Family(
        model_type="mistral",
        hf_class="MistralForCausalLM",
        blocks=(Attention, GatedMlp),
        config_keys={"sliding_window": "sliding_window"},
        config_defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        default_context_length=131072,
        is_preferred=True,
        is_llama_like=True,
        stacks={
            BRIDGE: AS_IN_MEGATRON.ignoring(rope_types_besides("yarn")),
            VERL: AS_IN_MEGATRON.ignoring(rope_types_besides()),
        },
    ),
    Family(
        model_type="ministral",
        hf_class="MinistralForCausalLM",
        blocks=(Attention, GatedMlp),
        config_mappings=(sliding_windows(lambda config, layer: True),),
        config_defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        default_context_length=131072,
        is_preferred=True,
    ),
    Family(
        model_type="mixtral",
        hf_class="MixtralForCausalLM",
        blocks=(Attention, Experts),
        config_keys={
            "sliding_window": "sliding_window",
            "ffn_size": "intermediate_size",
            "num_experts": "num_local_experts",
        },
        config_defaults={"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        default_context_length=131072,
        config_aliases={"num_experts": "num_experts"},
        tensor_names=MIXTRAL_NAMES,
        is_preferred=True,
        is_llama_like=True,
    ),
]
