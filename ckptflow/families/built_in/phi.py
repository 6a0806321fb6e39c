from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.families.family import Family

FAMILIES = [
    Family(
        model_type="phi3",
        hf_class="Phi3ForCausalLM",
        blocks=(Attention, GatedMlp),
        config_keys={
            "sliding_window": "sliding_window",
            "rotary_fraction": "partial_rotary_factor",
        },
        config_defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
        default_context_length=4096,
        # Written if no id is known, since transformers would take 32,000.
        fixed_config={"pad_token_id": None},
        ignored_config_keys=(
            "embd_pdrop",
            "full_attn_mod",
            "interpolate_factor",
            "original_max_position_embeddings",
            "pad_token_id",
            "resid_pdrop",
        ),
        supports_rope_scaling=False,  # it takes "yarn" to mean LongRoPE
        has_remote_code=True,
        tensor_names={
            "self_attn.qkv_proj.weight": ("q", "k", "v"),
            "mlp.gate_up_proj.weight": ("gate", "up"),
        },
        is_preferred=True,
    )
]
