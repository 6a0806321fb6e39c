from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.families.config_mappings import boolean_key
from ckptflow.families.family import Family

FAMILIES = [
    Family(
        model_type="seed_oss",
        hf_class="SeedOssForCausalLM",
        blocks=(Attention, GatedMlp),
        config_mappings=(
            boolean_key("attention_bias", "qkv_bias"),
            boolean_key("attention_out_bias", "out_bias"),
            boolean_key("mlp_bias", "mlp_bias"),
        ),
        config_defaults={"attention_bias": True, "num_key_value_heads": 8, "head_dim": 128},
        default_context_length=524288,
        ignored_config_keys=("residual_dropout",),
    )
]
