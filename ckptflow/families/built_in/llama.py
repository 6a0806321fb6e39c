from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.families.config_mappings import ATTENTION_BIAS, boolean_key
from ckptflow.families.family import Family

FAMILIES = [
    Family(
        model_type="llama",
        hf_class="LlamaForCausalLM",
        blocks=(Attention, GatedMlp),
        config_mappings=(ATTENTION_BIAS, boolean_key("mlp_bias", "mlp_bias")),
        is_preferred=True,
        is_llama_like=True,
    )
]
