"""Megatron's ``args``: the facts in them, the ones we write, and the flags to launch with."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ckptflow.containers import pickling
from ckptflow.containers.state_dict import children
from ckptflow.errors import CkptflowError
from ckptflow.families import Clip, Decoder
from ckptflow.families.base import Facts
from ckptflow.layouts.base import as_config, stated
from ckptflow.model import Cargo, Options

VOCAB_MULTIPLE = 128
TRAINING_STATE = ("optimizer", "opt_param_scheduler", "rng_state", "rerun_state", "chained_")
_SIZES = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "ffn_hidden_size",
    "num_heads": "num_attention_heads",
    "norm_eps": "layernorm_epsilon",
}
_DECODER = _SIZES | {
    "head_dim": "kv_channels",
    "num_kv_heads": "num_query_groups",
    "vocab_size": "vocab_size",
    "rope_theta": "rotary_base",
    "context_length": "max_position_embeddings",
    "qkv_bias": "add_qkv_bias",
    "qk_norm": "qk_layernorm",
}
_EXPERTS = {
    "num_experts": "num_experts",
    "ffn_size": "moe_ffn_hidden_size",
    "experts_per_token": "moe_router_topk",
}
# Arguments that change outputs, with the only value that the decoder family covers.
_FIXED = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "add_bias_linear": False,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "squared_relu": False,
    "apply_layernorm_1p": False,
}
_ALSO_FIXED = {
    "softmax_type": "vanilla",
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    **dict.fromkeys(
        (
            "activation_func_clamp_value", "apply_residual_connection_post_layernorm",
            "attention_output_gate", "enable_mhc_connections", "experimental_attention_variant",
            "glu_linear_offset", "heterogeneous_layers_config_path", "hybrid_layer_pattern",
            "hybrid_override_pattern", "is_hybrid_model",
            "layernorm_zero_centered_gamma", "moe_apply_probs_on_input", "moe_latent_size",
            "moe_mlp_glu_interleave_size", "moe_router_enable_expert_bias", "moe_router_group_topk",
            "moe_shared_expert_intermediate_size", "mtp_num_layers", "multi_latent_attention",
            "no_rope_freq", "qk_l2_norm", "quick_geglu", "softmax_scale", "use_legacy_models",
            "use_mup", "window_attn_skip_freq",
        ),
        False,
    ),
}  # fmt: skip


def read_args(state: dict[Any, Any]) -> dict[str, Any]:
    """The pickled Namespace as a dict. Values of classes that are not installed stay inert."""
    args = dict(children(state.get("args")) or {})
    args.setdefault("layernorm_epsilon", args.get("norm_epsilon"))
    return args


def training_notes(keys: Iterable[Any]) -> list[str]:
    if any(isinstance(key, str) and key.startswith(TRAINING_STATE) for key in keys):
        return ["Optimizer and RNG state were passed over without being read."]
    return []


def clip_facts(args: dict[str, Any]) -> Facts:
    return stated(args, {"num_heads": "num_attention_heads", "norm_eps": "layernorm_epsilon"})


def decoder_facts(args: dict[str, Any], where: Path) -> Facts:
    if args.get("use_rotary_position_embeddings"):
        args = args | {"position_embedding_type": "rope"}
    for key, value in (_FIXED | _ALSO_FIXED).items():
        if args.get(key) not in (None, value):
            shown = args[key] if isinstance(args[key], str | int | float) else "..."
            raise CkptflowError(
                f"{where} was trained with {key}={shown}, which no supported family has."
            )
    facts = stated(args, _DECODER)
    if args.get("group_query_attention") is False:  # num_query_groups is then a stale default
        facts.pop("num_kv_heads", None)
    # Before 0.18, which brought null_tokenizer_eod_id, it added an end-of-document token.
    adds_one = args.get("tokenizer_type") == "NullTokenizer" and "null_tokenizer_eod_id" not in args
    if adds_one and type(facts.get("vocab_size")) is int:
        facts["vocab_size"] += 1
    if (untied := args.get("untie_embeddings_and_output_weights")) is not None:
        facts["tied_embeddings"] = not untied
    if args.get("num_experts"):
        facts |= _expert_facts(args, where)
    linear = args.get("rotary_seq_len_interpolation_factor")
    if args.get("use_rope_scaling"):
        if linear:
            raise CkptflowError(f"{where} scales RoPE in two ways at once, which is not supported.")
        facts |= {"rope_type": "llama3", "rope_factor": args.get("rope_scaling_factor", 8.0)}
    elif linear:
        facts |= {"rope_type": "linear", "rope_factor": linear}
    elif "use_rope_scaling" in args:
        facts["rope_type"] = "default"
    if (window := args.get("window_size")) and window[0] >= 0:
        facts["sliding_window"] = window[0] + 1
    return facts


def _expert_facts(args: dict[str, Any], where: Path) -> Facts:
    if any(every != 1 for every in _listed(args.get("moe_layer_freq", 1))):
        raise CkptflowError(
            f"{where} mixes dense and expert layers (moe_layer_freq): not supported."
        )
    if "sinkhorn" in _listed(args.get("moe_router_load_balancing_type")):
        raise CkptflowError(
            f"{where} was trained with sinkhorn routing, which weighs experts as no supported "
            "family does."
        )
    return stated(args, _EXPERTS) | {"normalize_router": not args.get("moe_router_pre_softmax")}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def padded_vocab(size: int, tp: int) -> int:
    multiple = VOCAB_MULTIPLE * tp
    return -(-size // multiple) * multiple


def obstacles(arch: Decoder | Clip) -> Iterator[str]:
    if isinstance(arch, Clip):
        return
    if not arch.standard_llama3_bands:
        yield "Llama 3 RoPE scaling with other bands than 1, 4 and 8192"
    if not float(arch.rope_theta).is_integer():
        yield f"the fractional rope_theta={arch.rope_theta}"
    if arch.rope_type == "linear" and not float(arch.rope_factor).is_integer():
        yield f"the fractional RoPE factor {arch.rope_factor}"
    if arch.experts_per_token == 1 and arch.normalize_router:
        yield "one expert per token with normalised routing"


def _decoder_args(arch: Decoder) -> dict[str, Any]:
    args = as_config(arch, _DECODER) | _FIXED
    args |= {
        "rotary_base": int(arch.rope_theta),
        "seq_length": arch.context_length,
        "group_query_attention": arch.num_kv_heads != arch.num_heads,
        "untie_embeddings_and_output_weights": not arch.tied_embeddings,
        "add_position_embedding": True,  # Megatron's default, and compared on load; RoPE ignores it
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
        "use_rope_scaling": arch.rope_type == "llama3",
        "num_experts": None,
    }
    if arch.rope_type == "llama3":
        args["rope_scaling_factor"] = float(arch.rope_factor)
    if arch.rope_type == "linear":
        args["rotary_seq_len_interpolation_factor"] = int(arch.rope_factor)
    if arch.sliding_window:
        args["window_size"] = (arch.sliding_window - 1, 0)
    if arch.num_experts:
        args |= as_config(arch, _EXPERTS) | {"moe_router_pre_softmax": not arch.normalize_router}
    return args


def written_args(arch: Decoder | Clip, options: Options, dtype: str, form: str) -> dict[str, Any]:
    args = _decoder_args(arch) if isinstance(arch, Decoder) else as_config(arch, _SIZES)
    if args.get("num_experts") and form == "torch":
        args["moe_grouped_gemm"] = False  # it has other names, and would load no expert
    optional = {
        # Without it Megatron pads the tokenizer's size, and drops any rows past that.
        "padded_vocab_size": padded_vocab(arch.vocab_size, options.tp),
        "virtual_pipeline_model_parallel_size": options.vpp if options.vpp > 1 else None,
        "decoder_first_pipeline_num_layers": options.first_stage_layers,
        "decoder_last_pipeline_num_layers": options.last_stage_layers,
    }
    args |= {key: value for key, value in optional.items() if value}
    return args | {
        "norm_epsilon": arch.norm_eps,  # its name in older releases
        "tensor_model_parallel_size": options.tp,
        "pipeline_model_parallel_size": options.pp,
        "expert_model_parallel_size": options.ep,
        "transformer_impl": "local" if options.norms == "local" else "transformer_engine",
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        "ckpt_format": form,
    }


def common_state(args: dict[str, Any]) -> dict[str, Any]:
    namespace = pickling.instance("argparse.Namespace", args)
    return {"args": namespace, "checkpoint_version": 3.0, "iteration": 0}


# What --use-checkpoint-args does not restore. Flags that are off or absent are left out.
_FLAGS = {
    "tensor_model_parallel_size": "--tensor-model-parallel-size",
    "pipeline_model_parallel_size": "--pipeline-model-parallel-size",
    "virtual_pipeline_model_parallel_size": "--num-virtual-stages-per-pipeline-rank",
    "decoder_first_pipeline_num_layers": "--decoder-first-pipeline-num-layers",
    "decoder_last_pipeline_num_layers": "--decoder-last-pipeline-num-layers",
    "expert_model_parallel_size": "--expert-model-parallel-size",
    "transformer_impl": "--transformer-impl",
    "norm_epsilon": "--norm-epsilon",
    "use_rope_scaling": "--use-rope-scaling",
    "rope_scaling_factor": "--rope-scaling-factor",
    "rotary_seq_len_interpolation_factor": "--rotary-seq-len-interpolation-factor",
    "window_size": "--window-size",
    "qk_layernorm": "--qk-layernorm",
    "bf16": "--bf16",
    "fp16": "--fp16",
}
OUTPUT = "{output}"  # stands for the output folder, whose path no checksummed file may hold


def launch_warnings(arch: Decoder) -> list[str]:
    if arch.rope_type == "linear":
        keyword = f"seq_len_interpolation_factor={arch.rope_factor:g}"
    elif arch.rope_type == "llama3" and arch.rope_factor != 8:
        keyword = f"rope_scaling_factor={arch.rope_factor:g}"
    else:
        return []
    return [
        f"Make sure that your script passes {keyword} to GPTModel. Megatron-LM's gpt_builders.py "
        "accepts the flag but does not pass it on, which changes outputs."
    ]


def launch_flags(args: dict[str, Any], cargo: Cargo) -> list[str]:
    flags = [f"--load {OUTPUT}", "--use-checkpoint-args"]
    for key, flag in _FLAGS.items():
        value = args.get(key)
        if key.endswith("parallel_size") and (args["ckpt_format"] == "torch_dist" or value == 1):
            continue
        if value is True:
            flags.append(flag)
        elif value:
            flags.append(f"{flag} {','.join(map(str, value)) if type(value) is tuple else value}")
    if args.get("num_experts") and args["tensor_model_parallel_size"] > 1:
        flags.append("--sequence-parallel")  # Megatron requires it to train experts with TP
    if "tokenizer_config.json" in cargo.side_files:
        flags += ["--tokenizer-type HuggingFaceTokenizer", f"--tokenizer-model {OUTPUT}"]
    return flags
