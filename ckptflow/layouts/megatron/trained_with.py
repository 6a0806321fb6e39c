"""What a Megatron model was trained with: the settings in its ``args``, and those refused."""

import re
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from ckptflow.base.errors import CkptflowError, UnsupportedError, join_first_few
from ckptflow.layouts.checkpoint import UnknownSetting
from ckptflow.layouts.configs import unknown_settings
from ckptflow.layouts.megatron import hybrid, model_args
from ckptflow.model.config import format_setting, is_enabled
from ckptflow.model.mappings import Args
from ckptflow.model.settings import Settings

# Arguments that change outputs, with the only value that is supported unless a block reads them.
_FIXED = {
    "rotary_interleaved": False,
    "squared_relu": False,
    "rotary_scale_factor": 1,
    "layer_types": "full_attention",
}
# Arguments that change outputs unless they are off.
_MUST_BE_OFF = (
    "activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear",
    "apply_residual_connection_post_layernorm", "attn_logit_softcapping",
    "custom_model_provider_path", "enable_mhc_connections", "experimental_attention_variant",
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_encoded_json", "heterogeneous_layers_config_path",
    "hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model",
    "moe_apply_probs_on_input", "moe_expert_capacity_factor", "moe_expert_rank_capacity_factor",
    "moe_latent_size", "moe_mlp_glu_interleave_size", "moe_num_hash_layers",
    "moe_router_force_biased", "moe_router_force_load_balancing",
    "moe_router_topk_limited_devices", "moe_shared_expert_glu_interleave_size",
    "moe_shortcut_connection", "mrope_section", "mtp_hsm", "mtp_use_repeated_layer",
    "no_rope_freq", "qk_l2_norm", "retro_add_retriever", "use_legacy_models", "use_mup",
    "wide_residual", "wide_residual_num_streams", "yaml_cfg",
)  # fmt: skip
_BALANCING = "moe_router_load_balancing_type"
_OTHER_ROUTINGS = ("sinkhorn", "quantile_balancing")
# Each names the code that builds some of the layers.
_SPECS = ("spec", "mtp_layer_spec", "mtp_layer_spec_transform")
_STOCK_SPECS = re.compile(
    r"megatron\.(core\.models\.gpt\.(gpt_layer|experimental_attention_variant_module)_specs"
    r"|training\.models\.gpt)\.\w+"
    r"|megatron\.core\.models\.(hybrid|mamba)\.\w+_layer_specs\.(hybrid|mamba)_stack_spec"
    r"|megatron\.bridge\.models\.gpt(_provider|\.gpt_builder)\.\w+"
    # These differ from the stock spec only in having no query norm where there is no query rank.
    r"|megatron\.bridge\.models\.deepseek\.attention\."
    r"(get_deepseek_decoder_block_spec|replace_mla_self_attention)"
    # These have QK norms over all heads, which shows in the shapes.
    r"|megatron\.bridge\.models\.(minimax_m2|olmoe)\.\w+_provider\.(minimax_m2|olmoe)_layer_spec"
    # These keep transformers' Gated DeltaNet, which shows in the keys.
    r"|slime_plugins\.models\.(qwen3_5|qwen3_next)\.get_(qwen3_5|qwen3_next)_spec"
    r"|slime_plugins\.models\.qwen3_5_vl\.get_qwen3_5_vl_model_provider"
    r"|nemo\.collections\.llm\.gpt\.model\.base\.\w+"
)
_ROLLOUT_ENGINES = ("sglang_", "vllm_")


class TrainingRecord(NamedTuple):
    """One record of a run's settings, under the names of Megatron-LM's arguments."""

    name: str
    args: Args
    settings: Settings = {}  # noqa: RUF012 (those that have no such name)
    is_model_config: bool = False  # it has only the model's settings, so any switch may matter
    model_type: str = ""  # of the text model, if its class shows that
    multimodal_config: dict[str, Any] = {}  # noqa: RUF012 (config.json, around the text model's)


@cache
def _read_harmless_arguments() -> frozenset[str]:
    listing = resources.files(__package__).joinpath("harmless_arguments.txt").read_text()
    return frozenset(re.sub("#.*", "", listing).split())


def known_arguments() -> frozenset[str]:
    checked = {*_FIXED, *_MUST_BE_OFF, *_SPECS, _BALANCING}
    return _read_harmless_arguments() | model_args.list_args_that_are_read() | checked


def list_unknown_args(record: TrainingRecord) -> list[UnknownSetting]:
    """Return the arguments that are switched on and that ckptflow does not know."""
    other_programs: tuple[str, ...] = _ROLLOUT_ENGINES
    if "hf_checkpoint" in record.args:  # slime adds the arguments of SGLang's request router
        other_programs += ("router_",)
    args = {key: value for key, value in record.args.items() if not key.startswith(other_programs)}
    unknown = []
    for setting in unknown_settings(args, known_arguments(), record.name):
        # A model config has no training options, so any flag that is on may change outputs.
        if record.is_model_config and setting.text.endswith("=True"):
            setting = UnknownSetting(setting.text, setting.config, may_change_outputs=True)
        unknown.append(setting)
    return unknown


def without_mrope(record: TrainingRecord) -> TrainingRecord:
    """Return a vision-language model's record as its text model's, which has ordinary RoPE."""
    args = dict(record.args)
    section = args.pop("mrope_section", None)
    if args.get("position_embedding_type") != "mrope":
        return record._replace(args=args)
    settings = record.settings | ({"mrope_section": section} if is_enabled(section) else {})
    return record._replace(args=args | {"position_embedding_type": "rope"}, settings=settings)


def read_settings(record: TrainingRecord, has_experts: bool, where: str) -> Settings:
    """Return the settings in one record, or refuse a model that no family supports."""
    args = hybrid.as_gpt_args(record.args)
    if not has_experts:  # the MoE arguments are then unused defaults
        args = {k: v for k, v in args.items() if not k.startswith("moe_") and k != "num_experts"}
    if refused := _list_refused_args(args):
        raise unsupported_training_error(where, join_first_few(refused, 8))
    try:
        settings = model_args.read_args(args, where)
    except UnsupportedError as reason:
        raise unsupported_training_error(where, str(reason)) from None
    if record.is_model_config and "activation" not in args:  # verl does not save activation_func
        settings.pop("mlp_activation", None)
    return settings | record.settings


def unsupported_training_error(where: str, settings: str) -> CkptflowError:
    return CkptflowError(f"{where} was trained with {settings}, which no supported family has.")


def list_args_unlike_llama(args: Args) -> list[str]:
    """Describe each argument that tells families apart and does not have a Llama's value."""
    return [
        format_setting(key, args[key])
        for key, usual in model_args.llama_values().items()
        if args.get(key) not in (None, usual) and (is_enabled(args[key]) or usual is True)
    ]


def _list_refused_args(args: Args) -> list[str]:
    """Describe each argument that changes outputs, and that no block supports."""
    refused = [
        key
        for key, supported in _FIXED.items()
        if any(value not in (None, supported) for value in _as_list(args.get(key)))
    ]
    refused += [key for key in _MUST_BE_OFF if any(map(is_enabled, _as_list(args.get(key))))]
    if any(method in _OTHER_ROUTINGS for method in _as_list(args.get(_BALANCING))):
        refused.append(_BALANCING)
    read_by_blocks = model_args.list_args_of_selected_blocks(args)
    described = [format_setting(key, args[key]) for key in refused if key not in read_by_blocks]
    return described + _list_custom_specs(args)


def _list_custom_specs(args: Args) -> list[str]:
    """Describe each layer spec that is not a stock one, by its full name."""
    custom = []
    for key in _SPECS:
        parts = _as_list(args.get(key))
        if not any(map(is_enabled, parts)):
            continue
        if not all(isinstance(part, str) for part in parts):
            custom.append(format_setting(key, args[key]))
        elif not _STOCK_SPECS.fullmatch(name := ".".join(parts)):
            custom.append(f"{key}={name:.200}")
    return custom


def _as_list(value: Any) -> list[Any]:
    """Return an argument's values, whether it has one or one for each layer."""
    return list(value) if isinstance(value, list | tuple) else [value]
