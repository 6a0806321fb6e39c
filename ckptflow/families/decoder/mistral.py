from ckptflow.families.decoder.blocks import Attention, Experts, GatedMlp
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import windows

register(
    Family(
        "mistral",
        "MistralForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        default_context_length=131072,
        keys={"sliding_window": "sliding_window"},
        defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        usual=True,
    ),
    Family(
        "ministral",
        "MinistralForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        default_context_length=131072,
        spellings=(windows(lambda *_: True),),
        defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        usual=True,
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        layer=lambda *_: (Attention, Experts),
        default_context_length=131072,
        aliases={"num_experts": "num_experts"},
        keys={
            "sliding_window": "sliding_window",
            "num_experts": "num_local_experts",
            "experts_per_token": "num_experts_per_tok",
        },
        defaults={"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        names={
            "block_sparse_moe.gate.weight": "router",
            "block_sparse_moe.experts.{expert}.w1.weight": "expert_gate",
            "block_sparse_moe.experts.{expert}.w3.weight": "expert_up",
            "block_sparse_moe.experts.{expert}.w2.weight": "expert_down",
        },
        usual=True,
    ),
)
