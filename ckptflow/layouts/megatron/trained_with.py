"""What a Megatron model was trained with: the facts in its ``args``, and the settings we refuse."""

import math
import re
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError, UnsupportedError, some
from ckptflow.families.base import Facts
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import shown, stated, switched_on, typed, unknown_settings
from ckptflow.layouts.hf.decoder import rope_facts

Args = dict[str, Any]

SIZES = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "ffn_hidden_size",
    "num_heads": "num_attention_heads",
    "norm_eps": "layernorm_epsilon",
}
DECODER = SIZES | {
    "head_dim": "kv_channels",
    "num_kv_heads": "num_query_groups",
    "rope_theta": "rotary_base",
    "context_length": "max_position_embeddings",
    "qkv_bias": "add_qkv_bias",
    "qk_norm": "qk_layernorm",
}
EXPERTS = {
    "num_experts": "num_experts",
    "ffn_size": "moe_ffn_hidden_size",
    "experts_per_token": "moe_router_topk",
}
# Arguments that change outputs, with the only value that the decoder family covers.
LLAMA_LIKE = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "add_bias_linear": False,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "squared_relu": False,
    "apply_layernorm_1p": False,
}
_FIXED = LLAMA_LIKE | {
    "activation": "silu",  # our name for the function in a config
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    "partial_rotary_factor": 1,
    "rotary_scale_factor": 1,
    "softmax_type": "vanilla",
    "layer_types": "full_attention",
}
# Arguments that change outputs unless they are off.
_OFF = """
activation_func_clamp_value activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
apply_residual_connection_post_layernorm attention_output_gate attn_logit_softcapping
custom_model_provider_path enable_mhc_connections experimental_attention_variant glu_linear_offset
heterogeneous_block_specs heterogeneous_layers_config_encoded_json heterogeneous_layers_config_path
hybrid_layer_pattern hybrid_override_pattern is_hybrid_model layernorm_zero_centered_gamma
moe_apply_probs_on_input moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_latent_size
moe_mlp_glu_interleave_size moe_num_hash_layers moe_router_enable_expert_bias
moe_router_force_biased moe_router_force_load_balancing moe_router_group_topk
moe_router_topk_limited_devices moe_shared_expert_intermediate_size moe_shortcut_connection
mrope_section mtp_num_layers multi_latent_attention no_rope_freq qk_l2_norm quick_geglu
retro_add_retriever softmax_scale spec use_legacy_models use_mup wide_residual
wide_residual_num_streams window_attn_skip_freq yaml_cfg
""".split()  # noqa: SIM905
_ALSO_READ = """
group_query_attention moe_router_load_balancing_type moe_router_pre_softmax norm_epsilon
rope_scaling rope_scaling_factor rotary_seq_len_interpolation_factor
untie_embeddings_and_output_weights use_rope_scaling use_rotary_position_embeddings window_size
""".split()  # noqa: SIM905
_OTHER_ROUTINGS = ("sinkhorn", "quantile_balancing")
_STOCK_SPECS = re.compile(
    r"megatron\.(core\.models\.gpt\.gpt_layer_specs|training\.models\.gpt)\.\w+"
    r"|megatron\.bridge\.models\.gpt(_provider|\.gpt_builder)\.\w+"
    r"|nemo\.collections\.llm\.gpt\.model\.base\.\w+"
)
_ROLLOUT_ENGINES = ("sglang_", "vllm_")


class Training(NamedTuple):
    """One record of a run's settings, under the names of Megatron-LM's arguments."""

    name: str
    args: Args
    facts: Facts = {}  # noqa: RUF012 (those that have no such name)
    closed: bool = False  # it holds only the model's settings, so any unknown switch is suspect


@cache
def known_arguments() -> frozenset[str]:
    listing = resources.files(__package__).joinpath("harmless_arguments.txt").read_text()
    harmless = re.sub("#.*", "", listing).split()
    return frozenset({*DECODER.values(), *EXPERTS.values(), *_FIXED, *_OFF, *_ALSO_READ, *harmless})


def unknown_in(training: Training) -> list[UnknownSetting]:
    # slime puts the arguments of SGLang's request router among Megatron's.
    foreign = (
        (*_ROLLOUT_ENGINES, "router_") if "hf_checkpoint" in training.args else _ROLLOUT_ENGINES
    )
    args = {key: value for key, value in training.args.items() if not key.startswith(foreign)}
    return [
        UnknownSetting(each.text, each.config, True)
        if training.closed and each.text.endswith("=True")
        else each
        for each in unknown_settings(args, known_arguments(), training.name)
    ]


def decoder_facts(training: Training, has_experts: bool, where: str) -> Facts:
    args = training.args
    if refused := _not_covered(args, has_experts):
        raise CkptflowError(
            f"{where} was trained with {some(refused, 8)}, which no supported family has."
        )
    facts = stated(args, DECODER) | _rope_facts(args, where)
    if args.get("group_query_attention") is False:  # num_query_groups is then a stale default
        facts.pop("num_kv_heads", None)
    if (untied := args.get("untie_embeddings_and_output_weights")) is not None:
        facts["tied_embeddings"] = not untied
    if has_experts:
        facts |= stated(args, EXPERTS)
        if "moe_router_pre_softmax" in args:
            facts["normalize_router"] = not args["moe_router_pre_softmax"]
    if window := window_of(args, where):
        facts["sliding_window"] = window
    return facts | training.facts


def window_of(args: Args, where: str) -> int | None:
    """Megatron counts the tokens before the current one, and -1 is all of them."""
    sides = typed(args, "window_size", list, where) or [-1]
    if type(sides[0]) is not int:
        raise CkptflowError(f"{where} has {shown('window_size', sides)}; expected two numbers.")
    return sides[0] + 1 if sides[0] >= 0 else None


def _not_covered(args: Args, has_experts: bool) -> list[str]:
    if args.get("use_rotary_position_embeddings"):
        args = args | {"position_embedding_type": "rope"}
    if not has_experts:
        args = {key: value for key, value in args.items() if not key.startswith("moe_")}
    refused = [
        key
        for key, neutral in _FIXED.items()
        if any(value not in (None, neutral) for value in _each(args.get(key)))
    ]
    refused += [
        key
        for key in _OFF
        if any(map(switched_on, _each(args.get(key)))) and not _changes_nothing(key, args)
    ]
    if any(kind in _OTHER_ROUTINGS for kind in _each(args.get("moe_router_load_balancing_type"))):
        refused.append("moe_router_load_balancing_type")
    return [shown(key, args[key]) for key in refused]


def _each(value: Any) -> list[Any]:
    """Several arguments take one value, or one for each layer."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _changes_nothing(key: str, args: Args) -> bool:
    """Whether an argument that is on is only another spelling of off."""
    value, head_size = args[key], args.get("kv_channels")
    match key:
        case "softmax_scale" if isinstance(value, float) and type(head_size) is int:
            return head_size > 0 and math.isclose(value**-2, head_size)
        case "moe_router_group_topk":
            return bool(value == args.get("moe_router_num_groups"))
        case "window_attn_skip_freq":
            every_layer = isinstance(value, list) and all(value)
            return every_layer or not window_of(args, "args")
        case "spec" if all(isinstance(part, str) for part in _each(value)):
            return bool(_STOCK_SPECS.fullmatch(".".join(_each(value))))
    return False


def _rope_facts(args: Args, where: str) -> Facts:
    scalings: list[Facts] = []
    if args.get("use_rope_scaling"):
        scalings.append(
            {"rope_type": "llama3", "rope_factor": args.get("rope_scaling_factor", 8.0)}
        )
    if linear := args.get("rotary_seq_len_interpolation_factor"):
        scalings.append({"rope_type": "linear", "rope_factor": linear})
    if as_in_hf := typed(args, "rope_scaling", dict, where):  # ms-swift
        try:
            scalings.append(rope_facts(as_in_hf, where)[0])
        except UnsupportedError as reason:
            raise CkptflowError(f"{where} was trained with rope_scaling: {reason}.") from None
    real = [s for s in scalings if s["rope_type"] != "default" and s["rope_factor"] != 1]
    if len(real) > 1:
        raise CkptflowError(f"{where} scales RoPE in two ways at once, which is not supported.")
    if real:
        return real[0]
    return {"rope_type": "default"} if scalings or "use_rope_scaling" in args else {}
