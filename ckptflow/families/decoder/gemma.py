from ckptflow.families.decoder.blocks import Attention, GatedMlp
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import ATTENTION_BIAS, Spelling, all_but_every, windows

_SCALAR = Spelling(
    ("query_scalar",),
    ("query_pre_attn_scalar",),
    lambda config: {"query_scalar": config["query_pre_attn_scalar"]},
    lambda arch: {"query_pre_attn_scalar": round(arch.query_scalar or arch.head_dim)},
)
_WINDOWS = windows(all_but_every("sliding_window_pattern", 6), "sliding_window_pattern")

register(
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        implied={"norm_type": "zero_centred", "post_norms": True, "scaled_embeddings": True}
        | {"qk_norm": True, "mlp_activation": "geglu"},
        keys={"window_rope_theta": "rope_local_base_freq"},
        spellings=(_SCALAR, _WINDOWS, ATTENTION_BIAS),
        # The published configs with a vision tower leave out most of these.
        defaults={"vocab_size": 262208, "head_dim": 256, "max_position_embeddings": 131072}
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
        | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        fixed={"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        harmless="_sliding_window_pattern cache_implementation hidden_act",
        scorers=("Sequence",),
        with_vision="gemma3",
        names={
            "post_attention_layernorm.weight": "attention_post_norm",
            "pre_feedforward_layernorm.weight": "mlp_norm",
            "post_feedforward_layernorm.weight": "mlp_post_norm",
        },
        usual=True,
    )
)
