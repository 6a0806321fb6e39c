"""Qwen3-Next, and the text model of Qwen3.5 and 3.6: delta nets among gated attention."""

from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.qwen import (
    DENSE_LAYERS,
    EXPERT_KEYS,
    ROUTER_KEY,
    SHARED_KEY,
    SHARED_NAMES,
)
from ckptflow.families.decoder.spellings import LINEAR_LAYERS
from ckptflow.families.rule import Rule

_KEYS = {
    "rotary_fraction": "partial_rotary_factor",
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_key_dim": "linear_key_head_dim",
    "delta_value_dim": "linear_value_head_dim",
    "delta_conv_size": "linear_conv_kernel_dim",
}
_NAMES: dict[str, str | Rule] = {
    "self_attn.q_proj.weight": Rule("q q_gate", interleave="num_heads"),
    "linear_attn.conv1d.weight": "conv_q conv_k conv_v",
    "linear_attn.A_log": "delta_log_rate",
    "linear_attn.dt_bias": "delta_a_bias",
    "linear_attn.norm.weight": "delta_norm",
    "linear_attn.out_proj.weight": "delta_o",
    **SHARED_NAMES,
}
_DENSE = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    layer=lambda arch, number: (arch.mixer_at(number), arch.mlp_at(number)),
    default_context_length=32768,
    implied={"norm_type": "zero_centred", "qk_norm": True, "attention_gate": True},
    keys=_KEYS,
    spellings=(LINEAR_LAYERS,),
    defaults={"partial_rotary_factor": 0.25, "head_dim": 256, "num_key_value_heads": 4},
    fixed={"attn_output_gate": True, "mtp_use_dedicated_embeddings": False}
    | {"output_gate_type": "swish"},
    harmless="mamba_ssm_dtype",
    scorers=("Sequence",),
    with_vision="qwen3_5",
    names={
        **_NAMES,
        "linear_attn.in_proj_qkv.weight": "delta_q delta_k delta_v",
        **{f"linear_attn.in_proj_{n}.weight": f"delta_{n}" for n in "zba"},
    },
    mtp="apart",
    usual=True,
)
_SPARSE = _DENSE._replace(
    model_type="qwen3_5_moe_text",
    hf_class="Qwen3_5MoeForCausalLM",
    implied={**_DENSE.implied, "shared_gate": True},
    keys=_KEYS | EXPERT_KEYS | SHARED_KEY,
    defaults={**_DENSE.defaults, "num_key_value_heads": 2},
    fixed={**_DENSE.fixed, "norm_topk_prob": True},
    scorers=(),
    with_vision="qwen3_5_moe",
    usual=False,
)
_NEXT = _SPARSE._replace(
    model_type="qwen3_next",
    hf_class="Qwen3NextForCausalLM",
    keys={**_SPARSE.keys, **ROUTER_KEY},
    spellings=(LINEAR_LAYERS, DENSE_LAYERS),
    defaults={**_SPARSE.defaults, "norm_topk_prob": True},
    fixed=_DENSE.fixed,
    scorers=("Sequence", "Token"),
    with_vision="",
    names={
        **_NAMES,
        "linear_attn.in_proj_qkvz.weight": Rule(
            "delta_q delta_k delta_v delta_z", interleave="delta_key_heads"
        ),
        "linear_attn.in_proj_ba.weight": Rule("delta_b delta_a", interleave="delta_key_heads"),
    },
    usual=True,
)
register(_DENSE, _SPARSE, _NEXT)
