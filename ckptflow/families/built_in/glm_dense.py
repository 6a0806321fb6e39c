"""GLM-4-9B and GLM-Edge. The later GLM-4-0414, whose model_type is glm4, has more norms."""

from ckptflow.blocks.mlp import GatedMlp
from ckptflow.blocks.rope_variants import InterleavedRopeAttention
from ckptflow.families.config_mappings import boolean_key
from ckptflow.families.family import Family

FAMILIES = [
    Family(
        model_type="glm",
        hf_class="GlmForCausalLM",
        blocks=(InterleavedRopeAttention, GatedMlp),
        fixed_settings={"rope_interleaved": True},
        config_keys={"rotary_fraction": "partial_rotary_factor"},
        config_mappings=(boolean_key("attention_bias", "qkv_bias"),),
        config_defaults={
            "attention_bias": True,
            "head_dim": 128,
            "num_key_value_heads": 2,
            "partial_rotary_factor": 0.5,
            "rms_norm_eps": 1.5625e-7,
        },
        default_context_length=131072,
        # Written if no id is known, since transformers would take 151,329.
        fixed_config={"pad_token_id": None},
        ignored_config_keys=("pad_token_id",),
        tensor_names={"mlp.gate_up_proj.weight": ("gate", "up")},
        required_setting="rope_interleaved",
    )
]
