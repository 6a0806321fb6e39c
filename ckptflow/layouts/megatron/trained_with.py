"""What a Megatron model was trained with: the facts in its ``args``, and the settings we refuse."""

import re
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError, UnsupportedError, some
from ckptflow.families.base import Settings
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import format_setting, is_enabled, pick_settings, unknown_settings
from ckptflow.layouts.megatron import block_args, hybrid, rope_args
from ckptflow.layouts.megatron.block_args import Args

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
# Arguments that change outputs, with the only value that is covered.
_FIXED = {
    "rotary_interleaved": False,
    "squared_relu": False,
    "rotary_scale_factor": 1,
    "layer_types": "full_attention",
}
# Arguments that change outputs unless they are off.
_OFF = """
activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
apply_residual_connection_post_layernorm attn_logit_softcapping custom_model_provider_path
enable_mhc_connections heterogeneous_block_specs heterogeneous_layers_config_encoded_json
heterogeneous_layers_config_path hybrid_layer_pattern hybrid_override_pattern is_hybrid_model
moe_apply_probs_on_input moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_latent_size
moe_mlp_glu_interleave_size moe_num_hash_layers moe_router_force_biased
moe_router_force_load_balancing moe_router_topk_limited_devices
moe_shared_expert_glu_interleave_size moe_shortcut_connection mrope_section mtp_hsm
mtp_use_repeated_layer no_rope_freq qk_l2_norm retro_add_retriever use_legacy_models use_mup
wide_residual wide_residual_num_streams yaml_cfg
""".split()  # noqa: SIM905
_ALSO_READ = """
group_query_attention moe_router_load_balancing_type norm_epsilon
untie_embeddings_and_output_weights
""".split()  # noqa: SIM905
# Each names the code that builds some of the layers.
_SPECS = ("spec", "mtp_layer_spec", "mtp_layer_spec_transform")
# Some families have these and others do not, so they too can be why no family fits.
_TELLING = {
    "add_qkv_bias": None, "qk_layernorm": None, "window_size": None, "num_experts": None,
    "moe_router_pre_softmax": None, "use_rope_scaling": None,
    "rotary_seq_len_interpolation_factor": None,
}  # fmt: skip
_OTHER_ROUTINGS = ("sinkhorn", "quantile_balancing")
_STOCK_SPECS = re.compile(
    r"megatron\.(core\.models\.gpt\.(gpt_layer|experimental_attention_variant_module)_specs"
    r"|training\.models\.gpt)\.\w+"
    r"|megatron\.bridge\.models\.gpt(_provider|\.gpt_builder)\.\w+"
    # These differ from the stock spec only in having no query norm where there is no query rank.
    r"|megatron\.bridge\.models\.deepseek\.attention\."
    r"(get_deepseek_decoder_block_spec|replace_mla_self_attention)"
    r"|nemo\.collections\.llm\.gpt\.model\.base\.\w+"
)
_ROLLOUT_ENGINES = ("sglang_", "vllm_")


class Training(NamedTuple):
    """One record of a run's settings, under the names of Megatron-LM's arguments."""

    name: str
    args: Args
    settings: Settings = {}  # noqa: RUF012 (those that have no such name)
    closed: bool = False  # it holds only the model's settings, so any unknown switch is suspect


@cache
def known_arguments() -> frozenset[str]:
    listing = resources.files(__package__).joinpath("harmless_arguments.txt").read_text()
    harmless = re.sub("#.*", "", listing).split()
    read = {*DECODER.values(), *block_args.KEYS, *rope_args.KEYS, *_ALSO_READ}
    return frozenset({*read, *_FIXED, *_OFF, *_SPECS, *harmless})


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


def decoder_facts(training: Training, has_experts: bool, where: str) -> Settings:
    args = hybrid.as_gpt_args(training.args)
    settings = pick_settings(args, DECODER)
    # num_query_groups may be a stale default, and kv_channels is not a latent head's size.
    if args.get("group_query_attention") is False:
        settings.pop("num_kv_heads", None)
    if args.get("multi_latent_attention"):
        settings.pop("head_dim", None)
    if (untied := args.get("untie_embeddings_and_output_weights")) is not None:
        settings["tied_embeddings"] = not untied
    try:
        if refused := _not_covered(args, has_experts):
            raise UnsupportedError(some(refused, 8))
        settings |= rope_args.read(args, where) | block_args.read(args, has_experts)
    except UnsupportedError as reason:
        raise no_family_has(where, str(reason)) from None
    if training.closed and "activation" not in args:  # verl drops the function
        settings.pop("mlp_activation", None)
    return settings | training.settings


def no_family_has(where: str, settings: str) -> CkptflowError:
    return CkptflowError(f"{where} was trained with {settings}, which no supported family has.")


def unlike_llama(args: Args) -> list[str]:
    return [
        format_setting(key, args[key])
        for key, usual in (block_args.SWITCHES | _TELLING).items()
        if args.get(key) not in (None, usual) and (is_enabled(args[key]) or usual is True)
    ]


def _not_covered(args: Args, has_experts: bool) -> list[str]:
    if not has_experts:
        args = {key: value for key, value in args.items() if not key.startswith("moe_")}
    refused = [
        key
        for key, neutral in _FIXED.items()
        if any(value not in (None, neutral) for value in _each(args.get(key)))
    ]
    refused += [key for key in _OFF if any(map(is_enabled, _each(args.get(key))))]
    if any(kind in _OTHER_ROUTINGS for kind in _each(args.get("moe_router_load_balancing_type"))):
        refused.append("moe_router_load_balancing_type")
    return [format_setting(key, args[key]) for key in refused] + _custom_specs(args)


def _custom_specs(args: Args) -> list[str]:
    """Names are given in full, since their ends are what tells them apart."""
    custom = []
    for key in _SPECS:
        if not any(map(is_enabled, parts := _each(args.get(key)))):
            continue
        if not all(isinstance(part, str) for part in parts):
            custom.append(format_setting(key, args[key]))
        elif not _STOCK_SPECS.fullmatch(name := ".".join(parts)):
            custom.append(f"{key}={name:.200}")
    return custom


def _each(value: Any) -> list[Any]:
    """Several arguments take one value, or one for each layer."""
    return list(value) if isinstance(value, list | tuple) else [value]
