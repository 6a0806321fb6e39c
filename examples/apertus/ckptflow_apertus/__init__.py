"""Adds Apertus to ckptflow: a Llama with QK norms, and an ungated MLP with the xIELU activation."""

from ckptflow.plugins import Attention, Family, Plugin, boolean_key
from ckptflow_apertus.block import XieluMlp
from ckptflow_apertus.reference import ATTENTION_KEYS, XIELU_MLP

APERTUS = Family(
    model_type="apertus",
    hf_class="ApertusForCausalLM",
    blocks=(Attention, XieluMlp),
    fixed_settings={"qk_norm": True, "mlp_activation": "xielu"},
    tensor_names={"attention_layernorm.weight": "attention_norm"},
    fixed_config={"hidden_act": "xielu"},
    config_mappings=(boolean_key("attention_bias", "qkv_bias", "out_bias"),),
    config_defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 12e6,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 12e6,
            "factor": 8.0,
            "original_max_position_embeddings": 8192,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    },
    default_context_length=65536,
)

PLUGIN = Plugin(families=[APERTUS], references=[XIELU_MLP, ATTENTION_KEYS])
