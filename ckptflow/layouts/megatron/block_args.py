"""Each block's facts among Megatron's arguments: a function that writes, and one that reads."""

import math
from typing import Any, NoReturn

from ckptflow.base.errors import UnsupportedError
from ckptflow.families import Decoder
from ckptflow.families.base import Positive, Repeats, RepeatsOrZero, Settings
from ckptflow.families.decoder.blocks.attention import FULL, LINEAR, WINDOW
from ckptflow.families.decoder.blocks.mlp import DENSE, EXPERTS
from ckptflow.families.decoder.spellings import config_value
from ckptflow.layouts.configs import as_config, format_setting, get_typed, is_enabled, pick_settings

Args = dict[str, Any]
_ARGS = "Its record of training"
_TANH_GELUS = ("fast_gelu", "openai_gelu")
_EXPERTS = {
    "num_experts": "num_experts",
    "ffn_size": "moe_ffn_hidden_size",
    "experts_per_token": "moe_router_topk",
}
# Facts that an argument states by being there: None is their neutral value.
_ROUTER = {
    "router_scale": "moe_router_topk_scaling_factor",
    "expert_groups": "moe_router_num_groups",
    "chosen_groups": "moe_router_group_topk",
    "shared_ffn_size": "moe_shared_expert_intermediate_size",
    "shared_gate": "moe_shared_expert_gate",
}
_LATENT = {
    "kv_rank": "kv_lora_rank",
    "head_dim": "qk_head_dim",
    "rope_head_dim": "qk_pos_emb_head_dim",
    "value_head_dim": "v_head_dim",
}
_DELTA_NET = {
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_key_dim": "linear_key_head_dim",
    "delta_value_dim": "linear_value_head_dim",
    "delta_conv_size": "linear_conv_kernel_dim",
}
# Arguments that this file reads and a Llama leaves off, with the values that are off too.
SWITCHES = {
    "activation": "silu", "activation_func_clamp_value": None, "add_bias_linear": None,
    "apply_layernorm_1p": None, "attention_output_gate": None, "glu_linear_offset": None,
    "experimental_attention_variant": None, "layernorm_zero_centered_gamma": None,
    "linear_attention_freq": None, "moe_layer_freq": 1, "moe_router_enable_expert_bias": None,
    "moe_router_group_topk": None, "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1, "moe_shared_expert_gate": None,
    "moe_shared_expert_intermediate_size": None, "mtp_num_layers": None,
    "multi_latent_attention": None, "normalization": "RMSNorm", "openai_gelu": None,
    "partial_rotary_factor": 1, "position_embedding_type": "rope", "quick_geglu": None,
    "rotary_percent": 1, "softmax_scale": None, "softmax_type": "vanilla", "swiglu": True,
    "window_attn_skip_freq": None,
}  # fmt: skip
KEYS = {
    *SWITCHES, *_EXPERTS.values(), *_ROUTER.values(), *_LATENT.values(), *_DELTA_NET.values(),
    "gated_linear_unit", "moe_router_pre_softmax", "q_lora_rank", "window_size",
}  # fmt: skip


def written(arch: Decoder) -> Args:
    args = _trunk_args(arch) | _attention_args(arch) | _activation_args(arch)
    if arch.kv_rank:
        args |= _latent_args(arch)
    if LINEAR in arch.attention_pattern:
        args |= _delta_net_args(arch)
    return args | (_expert_args(arch) if arch.num_experts else {"num_experts": None})


def read(args: Args, has_experts: bool) -> Settings:
    """Raises UnsupportedError with the arguments that cannot be."""
    settings = _trunk_facts(args) | _attention_facts(args) | _activation_facts(args)
    if args.get("multi_latent_attention"):
        settings |= _latent_facts(args)
    if args.get("experimental_attention_variant"):
        settings |= _delta_net_facts(args)
    return settings | (_expert_facts(args) if has_experts else {})


def refuse(args: Args, *keys: str) -> NoReturn:
    raise UnsupportedError(
        ", ".join(format_setting(key, args.get(key)) for key in keys if key in args)
    )


def _by_presence(args: Args, keys: dict[str, str]) -> Settings:
    neutral = Decoder.neutral_settings()
    return {setting: args[key] or neutral[setting] for setting, key in keys.items() if key in args}


def _ones(args: Args, key: str, off_at: int) -> list[bool]:
    """A list with a 1 or a 0 for each layer, or a period in which one layer is unlike the rest."""
    value = config_value(args, key, Repeats | list[int | bool], where=_ARGS)
    if isinstance(value, list):
        return [bool(each) for each in value]
    return [number != off_at % value for number in range(value)]


def _trunk_args(arch: Decoder) -> Args:
    centred = arch.norm_type == "zero_centred"
    return {
        "normalization": "LayerNorm" if arch.has_norm_bias else "RMSNorm",
        "apply_layernorm_1p": centred,
        "layernorm_zero_centered_gamma": centred,
        "add_bias_linear": arch.mlp_bias,
        "mtp_num_layers": arch.mtp_layers or None,
    }


def _trunk_facts(args: Args) -> Settings:
    settings = _by_presence(args, {"mtp_layers": "mtp_num_layers"})
    offsets = ("apply_layernorm_1p", "layernorm_zero_centered_gamma")
    centred, kind = any(map(args.get, offsets)), args.get("normalization")
    if kind not in (None, "RMSNorm", "LayerNorm") or (centred and kind == "LayerNorm"):
        refuse(args, "normalization", *offsets)
    if kind == "LayerNorm":
        settings["norm_type"] = "layer"
    elif any(key in args for key in offsets):
        settings["norm_type"] = "zero_centred" if centred else "rms"
    if (biased := args.get("add_bias_linear")) is not None:
        settings |= {"out_bias": biased, "mlp_bias": biased}
    return settings | ({"qkv_bias": True} if biased else {})


def _attention_args(arch: Decoder) -> Args:
    args: Args = {"window_size": (arch.sliding_window - 1, 0) if arch.sliding_window else None}
    if WINDOW in arch.attention_pattern:
        layers = range(arch.num_layers)
        args["window_attn_skip_freq"] = [int(arch.attention_at(n) == WINDOW) for n in layers]
    if arch.attention_gate:
        args["attention_output_gate"] = True
    if arch.attention_sinks:
        args["softmax_type"] = "learnable"
    if arch.query_scalar:
        args["softmax_scale"] = arch.query_scalar**-0.5
    return args


def _attention_facts(args: Args) -> Settings:
    settings = _by_presence(args, {"attention_gate": "attention_output_gate"})
    if (softmax := args.get("softmax_type")) not in (None, "vanilla", "learnable"):
        refuse(args, "softmax_type")
    if softmax:
        settings["attention_sinks"] = softmax == "learnable"
    if args.get("softmax_scale"):
        scale = config_value(args, "softmax_scale", Positive, where=_ARGS)
        settings["query_scalar"] = round(math.exp(-2 * math.log(max(scale, 1e-9))), 6)
    if window := window_of(args, _ARGS):
        settings |= {"sliding_window": window, "attention_pattern": ""}
        if args.get("window_attn_skip_freq") is not None:
            ones = _ones(args, "window_attn_skip_freq", off_at=-1)
            settings["attention_pattern"] = "".join(WINDOW if one else FULL for one in ones)
    return settings


def window_of(args: Args, where: str) -> int | None:
    """Megatron counts the tokens before the current one, and -1 is all of them."""
    sides = get_typed(args, "window_size", list, where) or [-1]
    before = config_value({"window_size": sides[0]}, "window_size", int, where=where)
    return before + 1 if before >= 0 else None


def _activation_args(arch: Decoder) -> Args:
    args: Args = {"swiglu": arch.mlp_activation == "swiglu", "squared_relu": False}
    if arch.mlp_activation == "clamped_swiglu":
        clamp = {"activation_func_clamp_value": arch.swiglu_limit, "glu_linear_offset": 1.0}
        # The fused activation clamps before it adds the bias, and the model clamps after.
        return args | {"quick_geglu": True, "bias_gelu_fusion": False} | clamp
    if arch.mlp_activation != "swiglu":  # only the fused GELU is the tanh form
        args["bias_gelu_fusion"] = arch.mlp_activation != "gelu"
    return args | ({"gated_linear_unit": True} if arch.mlp_activation == "geglu" else {})


def _activation_facts(args: Args) -> Settings:
    """``swiglu`` also stands for a config's ``gated_linear_unit``, beside ``activation``."""
    function, gated = args.get("activation"), args.get("swiglu")
    clamping = ("glu_linear_offset", "activation_func_clamp_value")
    if args.get("quick_geglu") or function == "quick_gelu":
        if args.get(clamping[0]) != 1 or not args.get(clamping[1]):
            refuse(args, "quick_geglu", "activation", *clamping)
        return {"mlp_activation": "clamped_swiglu", "swiglu_limit": args[clamping[1]]}
    if any(map(args.get, clamping)) or args.get("openai_gelu"):
        refuse(args, *(key for key in (*clamping, "openai_gelu") if args.get(key)))
    if gated is None and function in (None, "silu"):
        return {}
    if gated and function in (None, "silu"):
        return {"mlp_activation": "swiglu"}
    if function not in (None, "gelu", *_TANH_GELUS):
        refuse(args, "activation", "swiglu")
    fused = args.get("bias_gelu_fusion", args.get("bias_activation_fusion", True))
    tanh = function in _TANH_GELUS or bool(fused)
    if not gated and not args.get("gated_linear_unit"):
        return {"mlp_activation": "gelu_tanh" if tanh else "gelu"}
    if not tanh:
        refuse(args, "activation", "swiglu", "gated_linear_unit")
    return {"mlp_activation": "geglu"}


def _latent_args(arch: Decoder) -> Args:
    return as_config(arch, _LATENT) | {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": arch.q_rank or None,
        "kv_channels": arch.value_head_dim,  # only the local attention reads it
    }


def _latent_facts(args: Args) -> Settings:
    if args.get("qk_layernorm") is False:
        refuse(args, "multi_latent_attention", "qk_layernorm")
    heads = pick_settings(args, {"num_kv_heads": "num_attention_heads"})
    sizes = pick_settings(args, _LATENT) | _by_presence(args, {"q_rank": "q_lora_rank"})
    return heads | sizes | {"qk_norm": False}


def _delta_net_args(arch: Decoder) -> Args:
    return as_config(arch, _DELTA_NET) | {
        "experimental_attention_variant": "gated_delta_net",
        "linear_attention_freq": [
            int(arch.attention_at(number) == LINEAR) for number in range(arch.num_layers)
        ],
    }


def _delta_net_facts(args: Args) -> Settings:
    if args["experimental_attention_variant"] not in ("gated_delta_net", "gdn"):
        refuse(args, "experimental_attention_variant")
    if window_of(args, _ARGS) or args.get("linear_attention_freq") is None:
        refuse(args, "experimental_attention_variant", "window_size", "linear_attention_freq")
    ones = _ones(args, "linear_attention_freq", off_at=-1)
    pattern = "".join(LINEAR if one else FULL for one in ones)
    return pick_settings(args, _DELTA_NET) | {"attention_pattern": pattern}


def _expert_args(arch: Decoder) -> Args:
    args = as_config(arch, _EXPERTS)
    args["moe_router_pre_softmax"] = not arch.normalize_router
    neutral = arch.neutral_settings()
    args |= {
        key: v
        for setting, key in _ROUTER.items()
        if (v := getattr(arch, setting)) != neutral[setting]
    }
    if arch.expert_groups > 1:
        args["moe_router_group_topk"] = arch.chosen_groups
    if arch.has_sigmoid_router:
        args |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        args["moe_router_dtype"] = "fp32"  # as transformers computes it
    if arch.dense_ffn_size:
        args["ffn_hidden_size"] = arch.dense_ffn_size
        args["moe_layer_freq"] = [int(arch.has_experts_at(n)) for n in range(arch.num_layers)]
    return args


def _expert_facts(args: Args) -> Settings:
    settings = pick_settings(args, _EXPERTS) | _by_presence(args, _ROUTER) | _router_facts(args)
    if not args.get("moe_router_group_topk") and "expert_groups" in settings:
        settings |= {"expert_groups": 1, "chosen_groups": 1}
    if is_enabled(args.get("moe_layer_freq")):
        ones = _ones(args, "moe_layer_freq", off_at=0)
        if not isinstance(args["moe_layer_freq"], list | tuple):  # the first of each period
            ones = [not one for one in ones]
        settings["mlp_pattern"] = "".join(EXPERTS if one else DENSE for one in ones)
        settings |= pick_settings(args, {"dense_ffn_size": "ffn_hidden_size"})
    return settings


def _router_facts(args: Args) -> Settings:
    score, balanced = args.get("moe_router_score_function"), "moe_router_enable_expert_bias"
    if score not in (None, "softmax", "sigmoid"):
        refuse(args, "moe_router_score_function")
    if bool(args.get(balanced)) != (score == "sigmoid"):
        refuse(args, "moe_router_score_function", balanced)
    settings: Settings = {"router_score": score} if score else {}
    chosen, groups = (
        config_value(args, key, RepeatsOrZero, 0, _ARGS)
        for key in ("moe_router_topk", "moe_router_group_topk")
    )
    if score == "sigmoid":
        settings["normalize_router"] = chosen != 1
    elif "moe_router_pre_softmax" in args:
        settings["normalize_router"] = not args["moe_router_pre_softmax"]
    grouped = groups and groups != args.get("moe_router_num_groups")
    if grouped and chosen // groups != (2 if score == "sigmoid" else 1):
        refuse(args, "moe_router_topk", "moe_router_group_topk")
    return settings
