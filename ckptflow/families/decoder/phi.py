from ckptflow.families.decoder.blocks import Attention, GatedMlp
from ckptflow.families.decoder.family import Family, register

register(
    Family(
        "phi3",
        "Phi3ForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        default_context_length=4096,
        keys={"sliding_window": "sliding_window", "rotary_fraction": "partial_rotary_factor"},
        defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
        scales_rope=False,  # it takes "yarn" to mean LongRoPE
        harmless="embd_pdrop full_attn_mod interpolate_factor original_max_position_embeddings "
        "pad_token_id resid_pdrop",
        fixed={"pad_token_id": None},  # written if none is known: transformers would take 32,000
        own_code=True,
        names={"self_attn.qkv_proj.weight": "q k v", "mlp.gate_up_proj.weight": "gate up"},
        usual=True,
    )
)
