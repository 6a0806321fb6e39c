"""DeepSeek-V2 and V3, which Moonlight and Kimi K2 follow."""

from dataclasses import replace
from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.experts import Experts, choose_mlp
from ckptflow.blocks.latent_attention import LatentAttention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.families.family import Family, MtpNames
from ckptflow.families.ignored_settings import UNTIED_HEAD
from ckptflow.families.stack_support import WITH_LISTED_LAYERS, in_bridge_and_verl, in_swift
from ckptflow.model.config import Config, ConfigMapping, read_count, read_size
from ckptflow.model.mappings import SLIME, SWIFT, VERL
from ckptflow.model.settings import Settings


def _read_groups(config: Config) -> Settings:
    """Return the settings of group-limited routing. One group of one means no limit."""
    method = config.get("topk_method")
    if method not in (None, "greedy", "group_limited_greedy", "noaux_tc"):
        raise UnsupportedError(f"topk_method={method!s:.40} is not supported")
    if method == "greedy":
        return {"expert_groups": 1, "chosen_groups": 1}
    if config.get("topk_group") == 0:  # transformers then masks every expert's score
        raise UnsupportedError("topk_group=0 is not supported")
    return {
        "expert_groups": read_count(config, "n_group") or 1,
        "chosen_groups": read_count(config, "topk_group") or 1,
    }


def _write_groups(settings: Settings) -> dict[str, Any]:
    method = "group_limited_greedy" if settings["expert_groups"] > 1 else "greedy"
    return {
        "n_group": settings["expert_groups"],
        "topk_group": settings["chosen_groups"],
        "topk_method": "noaux_tc" if settings["router_score"] == "sigmoid" else method,
    }


def shared_experts(key: str) -> ConfigMapping:
    """Map the key that counts the shared experts, each of which has a routed expert's size."""

    def read(config: Config) -> Settings:
        count = read_size(config, key)
        return {"shared_ffn_size": count * read_size(config, "moe_intermediate_size")}

    def write(settings: Settings) -> dict[str, Any]:
        return {key: settings["shared_ffn_size"] // settings["ffn_size"]}

    return ConfigMapping(("shared_ffn_size",), (key,), read, write)


def _read_dense_layers(config: Config) -> Settings:
    return {
        "dense_layers": read_count(config, "first_k_dense_replace"),
        "dense_ffn_size": read_size(config, "intermediate_size"),
    }


def _write_dense_layers(settings: Settings) -> dict[str, Any]:
    dense_layers = settings["dense_layers"] if settings["num_experts"] else settings["num_layers"]
    return {
        "first_k_dense_replace": dense_layers,
        "intermediate_size": settings["dense_ffn_size"] or settings["ffn_size"],
    }


EXPERT_GROUPS = ConfigMapping(
    settings=("expert_groups", "chosen_groups"),
    keys=("n_group", "topk_group", "topk_method"),
    read=_read_groups,
    write=_write_groups,
)
SHARED_EXPERTS = shared_experts("n_shared_experts")
FIRST_LAYERS_DENSE = ConfigMapping(
    settings=("dense_layers", "dense_ffn_size"),
    keys=("first_k_dense_replace", "intermediate_size"),
    read=_read_dense_layers,
    write=_write_dense_layers,
)
Q_RANK = ConfigMapping(
    settings=("q_rank",),
    keys=("q_lora_rank",),
    read=lambda config: {"q_rank": read_size(config, "q_lora_rank")},
    write=lambda settings: {"q_lora_rank": settings["q_rank"] or None},
)
_V2_EXPERT_KEYS = {"num_experts": "n_routed_experts", "router_scale": "routed_scaling_factor"}
EXPERT_KEYS = _V2_EXPERT_KEYS | {"normalize_router": "norm_topk_prob"}
SIGMOID_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
MTP = MtpNames(
    config_key="num_nextn_predict_layers",
    layer_prefix="model.layers.{layer}.",
    tensors={
        "model.layers.{layer}.enorm.weight": "mtp_embed_norm",
        "model.layers.{layer}.hnorm.weight": "mtp_hidden_norm",
        "model.layers.{layer}.eh_proj.weight": "mtp_proj",
        "model.layers.{layer}.shared_head.norm.weight": "mtp_final_norm",
    },
    copies={
        "model.layers.{layer}.embed_tokens.weight": "embed",
        "model.layers.{layer}.shared_head.head.weight": "head",
    },
)
# As later publishers have it: with Megatron's name for the last norm, and no copies.
MTP_AS_IN_MEGATRON = MTP._replace(
    tensors={
        key.replace("shared_head.norm", "final_layernorm"): name
        for key, name in MTP.tensors.items()
    },
    copies={},
)

IN_BRIDGE = WITH_LISTED_LAYERS.ignoring(UNTIED_HEAD)

V3 = Family(
    model_type="deepseek_v3",
    hf_class="DeepseekV3ForCausalLM",
    blocks=(LatentAttention, GatedMlp, Experts),
    choose_blocks=lambda settings, layer: (LatentAttention, choose_mlp(settings, layer)),
    fixed_settings={"router_score": "sigmoid"},
    config_keys=EXPERT_KEYS,
    config_mappings=(Q_RANK, EXPERT_GROUPS, SHARED_EXPERTS, FIRST_LAYERS_DENSE),
    config_defaults={
        "q_lora_rank": 1536,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    },
    default_context_length=4096,
    config_aliases={"num_local_experts": "num_experts", "head_dim": "rope_head_dim"},
    fixed_config=SIGMOID_ROUTER | {"rope_interleave": True},
    ignored_config_keys=("aux_loss_alpha", "ep_size", "head_dim", "qk_head_dim", "seq_aux"),
    has_remote_code=True,
    mtp=MTP,
    required_setting="kv_rank",
    is_preferred=True,
    stacks={
        **in_bridge_and_verl(IN_BRIDGE),
        SWIFT: in_swift("deepseek_v3", lists_layers=True),
        SLIME: WITH_LISTED_LAYERS,
    },
)
_V2 = replace(
    V3,
    model_type="deepseek_v2",
    hf_class="DeepseekV2ForCausalLM",
    fixed_settings={"normalize_router": False},  # transformers ignores norm_topk_prob
    config_keys=_V2_EXPERT_KEYS,
    config_defaults={
        "q_lora_rank": 1536,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
    },
    default_context_length=2048,
    config_aliases={"num_experts": "num_experts"},
    fixed_config={"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
    classifiers=("Sequence",),
    mtp=None,
    stacks={VERL: IN_BRIDGE, SWIFT: in_swift("deepseek_v2", lists_layers=True)},
)

FAMILIES = [V3, _V2, replace(V3, model_type="kimi_k2", is_preferred=False)]
