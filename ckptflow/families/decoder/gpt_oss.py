from ckptflow.families.decoder.blocks import Attention, Experts
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import ATTENTION_BIAS, windows
from ckptflow.families.rule import ROW_BY_ROW, Rule

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}

register(
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        layer=lambda *_: (Attention, Experts),
        default_context_length=131072,
        implied={"attention_sinks": True, "mlp_bias": True, "mlp_activation": "clamped_swiglu"},
        keys={
            "num_experts": "num_local_experts",
            "experts_per_token": "num_experts_per_tok",
            "swiglu_limit": "swiglu_limit",
        },
        spellings=(ATTENTION_BIAS, windows(lambda _, number: number % 2 == 0)),
        defaults={"attention_bias": True, "sliding_window": 128, "head_dim": 64}
        | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "swiglu_limit": 7.0}
        | {"rope_theta": 150000.0, "rope_parameters": _YARN | {"truncate": False}},
        aliases={"num_experts": "num_experts"},
        fixed={"swiglu_alpha": 1.702},
        harmless="experts_per_token initial_context_length",
        names={
            "self_attn.sinks": "sinks",
            "mlp.router.weight": "router",
            "mlp.router.bias": "router_bias",
            "mlp.experts.gate_up_proj": Rule(
                "expert_gate expert_up", interleave=ROW_BY_ROW, transposed=True, stacked=True
            ),
            "mlp.experts.gate_up_proj_bias": Rule(
                "expert_gate_bias expert_up_bias", interleave=ROW_BY_ROW, stacked=True
            ),
            "mlp.experts.down_proj": Rule("expert_down", transposed=True, stacked=True),
            "mlp.experts.down_proj_bias": Rule("expert_down_bias", stacked=True),
        },
        usual=True,
    )
)
