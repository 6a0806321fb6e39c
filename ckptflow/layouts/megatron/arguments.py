"""The ``args`` that we write for Megatron, and the flags to launch with."""

from collections.abc import Iterator
from typing import Any

from ckptflow.containers import pickling
from ckptflow.containers.unpickling import StandIn
from ckptflow.families import Clip, Decoder
from ckptflow.layouts.checkpoint import Attachments, Options
from ckptflow.layouts.configs import as_config
from ckptflow.layouts.megatron.trained_with import DECODER, EXPERTS, LLAMA_LIKE, SIZES

VOCAB_MULTIPLE = 128
STATES = frozenset(
    {*DECODER, *EXPERTS, "vocab_size", "tied_embeddings", "sliding_window", "normalize_router"}
    | {"rope_type=linear", "rope_type=llama3", "rope_factor"}
)
# Megatron-Bridge reads these with no default. --use-checkpoint-args passes over a None.
_FOR_BRIDGE = {
    "bias_swiglu_fusion": True,
    "fp16_lm_cross_entropy": False,
    "heterogeneous_layers_config_path": None,
    "init_method_xavier_uniform": False,
    "init_model_with_meta_device": False,
    "moe_grouped_gemm": None,
    "mtp_num_layers": None,
    "multi_latent_attention": False,
    "no_persist_layer_norm": False,
    "overlap_p2p_comm": False,
    "qk_l2_norm": False,
    "spec": None,
    "use_legacy_models": False,
}


def padded_vocab(size: int, tp: int) -> int:
    multiple = VOCAB_MULTIPLE * tp
    return -(-size // multiple) * multiple


def obstacles(arch: Decoder | Clip) -> Iterator[str]:
    if isinstance(arch, Clip):
        return
    if not float(arch.rope_theta).is_integer():
        yield f"the fractional rope_theta={arch.rope_theta}"
    if arch.rope_type == "linear" and not float(arch.rope_factor).is_integer():
        yield f"the fractional RoPE factor {arch.rope_factor}"
    if arch.experts_per_token == 1 and arch.normalize_router:
        yield "one expert per token with normalised routing"


def _decoder_args(arch: Decoder) -> dict[str, Any]:
    args = as_config(arch, DECODER) | LLAMA_LIKE | _FOR_BRIDGE
    args |= {
        "vocab_size": arch.vocab_size,
        "rotary_base": int(arch.rope_theta),
        "seq_length": arch.context_length,
        "group_query_attention": arch.num_kv_heads != arch.num_heads,
        "untie_embeddings_and_output_weights": not arch.tied_embeddings,
        "add_position_embedding": True,  # Megatron's default, and compared on load; RoPE ignores it
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
        "use_rope_scaling": arch.rope_type == "llama3",
        "window_size": (arch.sliding_window - 1, 0) if arch.sliding_window else None,
        "num_experts": None,
    }
    if arch.rope_type == "llama3":
        args["rope_scaling_factor"] = float(arch.rope_factor)
    if arch.rope_type == "linear":
        args["rotary_seq_len_interpolation_factor"] = int(arch.rope_factor)
    if arch.num_experts:
        args |= as_config(arch, EXPERTS) | {"moe_router_pre_softmax": not arch.normalize_router}
    return args


def written_args(arch: Decoder | Clip, options: Options, dtype: str, form: str) -> dict[str, Any]:
    args = _decoder_args(arch) if isinstance(arch, Decoder) else as_config(arch, SIZES)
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
        "params_dtype": StandIn(f"torch.{dtype}"),
        "ckpt_format": form,
        "no_save_optim": True,
        "no_save_rng": True,
        # Any value here would override the user's flags under --use-checkpoint-args.
        "tokenizer_type": "HuggingFaceTokenizer" if options.tokenizer_model else None,
        "tokenizer_model": options.tokenizer_model,
    }


def common_state(args: dict[str, Any], options: Options) -> dict[str, Any]:
    namespace = pickling.instance("argparse.Namespace", args)
    return {"args": namespace, "checkpoint_version": 3.0, "iteration": options.iteration or 0}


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


def launch_flags(args: dict[str, Any], options: Options, attachments: Attachments) -> list[str]:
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
    if options.iteration:  # Megatron looks for both, except in a release
        flags += ["--no-load-optim", "--no-load-rng"]
    if "tokenizer_config.json" in attachments.side_files and not options.tokenizer_model:
        flags += ["--tokenizer-type HuggingFaceTokenizer", f"--tokenizer-model {OUTPUT}"]
    return flags
