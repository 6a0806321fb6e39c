"""DeepSeek-V2 and V3, which Moonlight and Kimi K2 follow."""

from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.families.base import Settings
from ckptflow.families.decoder.blocks import LatentAttention
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import Config, Spelling, repeats, size


def _read_groups(config: Config) -> Settings:
    method = config.get("topk_method")
    if method not in (None, "greedy", "group_limited_greedy", "noaux_tc"):
        raise UnsupportedError(f"topk_method={method!s:.40} is not supported")
    if method == "greedy":
        return {"expert_groups": 1, "chosen_groups": 1}
    if config.get("topk_group") == 0:  # transformers then masks every expert's score
        raise UnsupportedError("topk_group=0 is not supported")
    return {
        "expert_groups": repeats(config, "n_group") or 1,
        "chosen_groups": repeats(config, "topk_group") or 1,
    }


def _write_groups(arch: Any) -> dict[str, Any]:
    method = "group_limited_greedy" if arch.expert_groups > 1 else "greedy"
    return {
        "n_group": arch.expert_groups,
        "topk_group": arch.chosen_groups,
        "topk_method": "noaux_tc" if arch.has_sigmoid_router else method,
    }


GROUPS = Spelling(
    ("expert_groups", "chosen_groups"),
    ("n_group", "topk_group", "topk_method"),
    _read_groups,
    _write_groups,
)
SHARED = Spelling(
    ("shared_ffn_size",),
    ("n_shared_experts",),
    lambda c: {"shared_ffn_size": size(c, "n_shared_experts") * size(c, "moe_intermediate_size")},
    lambda arch: {"n_shared_experts": arch.shared_ffn_size // arch.ffn_size},
)
DENSE_FIRST = Spelling(
    ("dense_layers", "dense_ffn_size"),
    ("first_k_dense_replace", "intermediate_size"),
    lambda config: {
        "dense_layers": repeats(config, "first_k_dense_replace"),
        "dense_ffn_size": size(config, "intermediate_size"),
    },
    lambda arch: {
        "first_k_dense_replace": arch.dense_layers if arch.num_experts else arch.num_layers,
        "intermediate_size": arch.dense_ffn_size or arch.ffn_size,
    },
)
Q_RANK = Spelling(
    ("q_rank",),
    ("q_lora_rank",),
    lambda config: {"q_rank": size(config, "q_lora_rank")},
    lambda arch: {"q_lora_rank": arch.q_rank or None},
)
EXPERT_KEYS = {
    "ffn_size": "moe_intermediate_size",
    "num_experts": "n_routed_experts",
    "experts_per_token": "num_experts_per_tok",
    "normalize_router": "norm_topk_prob",
    "router_scale": "routed_scaling_factor",
}
SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    layer=lambda arch, number: (LatentAttention, arch.mlp_at(number)),
    default_context_length=4096,
    implied={"router_score": "sigmoid"},
    needs="kv_rank",
    keys=EXPERT_KEYS
    | {"kv_rank": "kv_lora_rank", "value_head_dim": "v_head_dim"}
    | {"head_dim": "qk_nope_head_dim", "rope_head_dim": "qk_rope_head_dim"},
    spellings=(Q_RANK, GROUPS, SHARED, DENSE_FIRST),
    defaults={"q_lora_rank": 1536, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}
    | {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    aliases={"num_local_experts": "num_experts", "head_dim": "rope_head_dim"},
    fixed=SIGMOID | {"rope_interleave": True},
    harmless="aux_loss_alpha ep_size head_dim qk_head_dim seq_aux",
    own_code=True,
    names={
        "self_attn.q_proj.weight": "latent_q",
        "self_attn.q_a_proj.weight": "q_down",
        "self_attn.q_a_layernorm.weight": "q_down_norm",
        "self_attn.q_b_proj.weight": "q_up",
        "self_attn.kv_a_proj_with_mqa.weight": "kv_down",
        "self_attn.kv_a_layernorm.weight": "kv_down_norm",
        "self_attn.kv_b_proj.weight": "kv_up",
        "self_attn.o_proj.weight": "latent_o",
    },
    mtp="numbered on",
    usual=True,
)
_V2 = V3._replace(
    model_type="deepseek_v2",
    hf_class="DeepseekV2ForCausalLM",
    default_context_length=2048,
    implied={"normalize_router": False},  # transformers passes over norm_topk_prob
    keys={name: key for name, key in V3.keys.items() if name != "normalize_router"},
    defaults={"q_lora_rank": 1536, "n_shared_experts": 2, "routed_scaling_factor": 1.0}
    | {"topk_method": "greedy"},
    aliases={"num_experts": "num_experts"},
    fixed={"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
    scorers=("Sequence",),
    mtp="",
)
register(V3, _V2, V3._replace(model_type="kimi_k2", usual=False))
