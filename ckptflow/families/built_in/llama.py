from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.families.config_mappings import ATTENTION_BIAS, boolean_key
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import UNROUNDED_YARN, rope_types_besides
from ckptflow.families.stack_support import AS_IN_MEGATRON, in_swift
from ckptflow.model.mappings import BRIDGE, SLIME, SWIFT, VERL

FAMILIES = [
    Family(
        model_type="llama",
        hf_class="LlamaForCausalLM",
        blocks=(Attention, GatedMlp),
        config_mappings=(ATTENTION_BIAS, boolean_key("mlp_bias", "mlp_bias")),
        is_preferred=True,
        is_llama_like=True,
        stacks={
            BRIDGE: AS_IN_MEGATRON,
            VERL: AS_IN_MEGATRON.ignoring(rope_types_besides("llama3", "yarn"), UNROUNDED_YARN),
            SWIFT: in_swift("llama"),
            SLIME: AS_IN_MEGATRON,
        },
    )
]
