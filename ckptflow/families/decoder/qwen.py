from ckptflow.families.decoder.blocks import Attention, Experts, GatedMlp
from ckptflow.families.decoder.family import Family, register

register(
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        implied={"qkv_bias": True},
        defaults={"num_key_value_heads": 32},
        usual=True,
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        implied={"qk_norm": True},
        defaults={"num_key_value_heads": 32, "head_dim": 128},
        usual=True,
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        layer=lambda *_: (Attention, Experts),
        implied={"qk_norm": True},
        keys={
            "ffn_size": "moe_intermediate_size",
            "num_experts": "num_experts",
            "experts_per_token": "num_experts_per_tok",
            "normalize_router": "norm_topk_prob",
        },
        defaults={"num_key_value_heads": 4, "norm_topk_prob": False},
        usual=True,
    ),
)
